"""The metadata for the recurrent layers in one pass of the target."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from torch import Tensor

from vllm_ascend_mtp.attention.context import ranges
from vllm_ascend_mtp.recurrent.store import Store


@dataclass
class Sequences:
    """Runs of tokens that each continue one request's state. Slots are `[layers, ...]`."""

    tokens: slice
    lengths: Tensor
    sources: Tensor
    """The slot that each sequence starts from."""
    targets: Tensor
    """The slots to write: one for each prompt's final state, or one for each token of a row."""
    window_places: Tensor
    """`targets`, converted by `Store.places` for the store of windows."""
    taps: Tensor
    kept: Tensor
    """`taps` and `kept` come from `convolution_inputs`."""


@dataclass
class RecurrentPlan:
    states: Store
    windows: Store
    layers: dict[str, int]
    """Maps a layer's name to its index in the first dimension of the slots."""
    rows: Sequences | None = None
    prompts: Sequences | None = None


def convolution_inputs(
    lengths: np.ndarray, window: int, every_token: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Indices into the sequences' old windows, followed by their tokens.

    The first array is `[1 + window, tokens]`, flattened: what each tap of the kernel multiplies.
    The second lists the new window after each sequence, or after every token.
    """
    sequences, offsets = np.repeat(np.arange(len(lengths)), lengths), ranges(0 * lengths, lengths)
    back = np.arange(-window, 1)[:, None]
    among_tokens = len(lengths) * window + np.arange(len(offsets)) + back
    taps = np.where(offsets + back >= 0, among_tokens, (sequences + 1) * window + offsets + back)
    kept = taps[1:] if every_token else taps[1:, np.cumsum(lengths) - 1]
    return taps.flatten(), kept.T.flatten()
