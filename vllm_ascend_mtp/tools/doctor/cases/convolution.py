"""The short convolution of recurrent layers, which is built from plain operators."""

from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from vllm_ascend_mtp.recurrent.delta_rule import convolve
from vllm_ascend_mtp.recurrent.plan import convolution_inputs
from vllm_ascend_mtp.recurrent.store import Store
from vllm_ascend_mtp.tools.doctor.case import Case, Inputs, Outputs, half

_CHANNELS, _WINDOW, _SLOTS = 1024, 3, 16


def _convolution(lengths: list[int], in_rows: bool) -> Case:
    """A row keeps the window after each of its tokens, and a prompt only its last."""

    def inputs(_: int) -> Inputs:
        taps, kept = convolution_inputs(np.array(lengths), _WINDOW, every_token=in_rows)
        sources, targets = (torch.randperm(_SLOTS, dtype=torch.int32) for _ in range(2))
        return {
            "tokens": half(sum(lengths), _CHANNELS),
            "kernel": half(1 + _WINDOW, _CHANNELS),
            "windows": half(_SLOTS, _WINDOW, _CHANNELS),
            "sources": sources[None, : len(lengths)],
            "targets": targets[None, : len(kept) // _WINDOW],
            "taps": torch.from_numpy(taps).int(),
            "kept": torch.from_numpy(kept).int(),
        }

    def run(tokens: Tensor, kernel: Tensor, windows: Tensor, **plan: Tensor) -> Outputs:
        store = Store(windows)
        part: Any = SimpleNamespace(**plan, window_places=store.places(plan["targets"]))
        return convolve(tokens, kernel, store, part, 0), windows

    def reference(tokens: Tensor, kernel: Tensor, windows: Tensor, **plan: Tensor) -> Outputs:
        outs, kept = [], []
        for old, new in zip(windows[plan["sources"][0]], tokens.split(lengths), strict=True):
            seen = torch.cat([old, new])
            outs.append(F.silu(F.conv1d(seen.T, kernel.T[:, None], groups=_CHANNELS)).T)
            after_each = seen[1:].unfold(0, _WINDOW, 1).mT
            kept.append(after_each if in_rows else after_each[-1:])
        windows[plan["targets"][0]] = torch.cat(kept)
        return torch.cat(outs), windows

    name = f"short convolution, {'decode rows' if in_rows else 'prompts'}"
    return Case(name, inputs, run, reference, ("acl",) if in_rows else ())


CASES = [_convolution([4, 4, 4], in_rows=True), _convolution([150, 1, 2], in_rows=False)]
