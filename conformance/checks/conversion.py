"""Check 5: the real torchair converts the decode graphs from FX to GE, as the plugin asks it to."""

import importlib
import runpy
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any
from unittest import mock

import torch

from conformance.checks.findings import Finding, failed
from conformance.checks.graph_engine import DEVICE, graph_engine, process_groups

_ATTENTION = {"FusedInferAttentionScore", "SparseFlashAttention", "KvQuantSparseFlashAttention"}
_MODEL_PASSES = ("target", "draft")


def check(recorded: Path) -> Iterator[Finding]:
    # First, while torchair has yet to define its attention operator, as in a worker.
    yield from _check_entry_points()
    define_attention()
    files = sorted(recorded.rglob("*_rank0_*.py"))
    for part in _MODEL_PASSES:
        if not any(part in file.name for file in files):
            yield failed(part, "no run saved a graph of it")
    for file in files:
        subject = f"{file.parent.name}/{file.stem.partition('_rank')[0]}"
        yield _attempt(subject, partial(_convert_saved, file))


def define_attention() -> None:
    """torchair does so only at the operator's first use."""
    importlib.import_module("torchair.ops._npu_fused_infer_attention_score_v2")


def _plugin() -> ModuleType:
    """Without its cache module, which needs vLLM."""
    sys.modules.setdefault("vllm_ascend_mtp.graphs.cache", mock.Mock())
    return importlib.import_module("vllm_ascend_mtp.graphs.torchair")


def _attempt(subject: str, convert: Callable[[], None]) -> Finding:
    torch.compiler.reset()
    with graph_engine() as handover:
        try:
            convert()
        except Exception as error:
            cause = getattr(error, "inner_exception", error)
            handover.refusals.append(f"{type(cause).__name__}: {cause}"[:800])
    if handover.refusals:
        return failed(subject, "\n".join(dict.fromkeys(handover.refusals)))
    if len(handover.graphs) != 1:
        return failed(subject, f"GE got {len(handover.graphs)} graphs, not one")
    if any(part in subject for part in _MODEL_PASSES) and _ATTENTION.isdisjoint(handover.graphs[0]):
        return failed(subject, "the GE graph has lost its attention")
    return Finding(subject)


def _convert_saved(file: Path) -> None:
    """docs/simulator.md describes the file."""
    saved = runpy.run_path(str(file))
    forward = saved["forward"]
    forward.__globals__.update(saved, DEVICE=DEVICE)
    inputs = [_tensor(**described) for described in saved["INPUTS"]]
    with process_groups(saved["RANK"], saved["WORLD_SIZE"], saved["GROUPS"]):
        _plugin().TorchairGraphs(None).capture("saved", partial(forward, None, *inputs))


def _tensor(shape: Any, stride: Any, dtype: torch.dtype, parameter: bool) -> torch.Tensor:
    with torch.inference_mode(False):
        tensor = torch.empty_strided(shape, stride, dtype=dtype, device=DEVICE)
        return torch.nn.Parameter(tensor, requires_grad=False) if parameter else tensor


def _check_entry_points() -> Iterator[Finding]:
    """A saved graph is already traced, so it leaves out `torchair.ops` and `cache_compile`."""
    plugin = _plugin()
    query = torch.empty(2, 1, 4, 128, dtype=torch.bfloat16, device=DEVICE)
    keys, lengths = query.new_empty(2, 16, 4, 128), query.new_empty(2, dtype=torch.int64)
    attend = partial(plugin.paged_attention, num_query_heads=4, input_layout="BSND")
    step = _Step(attend, query, keys, lengths)

    def convert(cache: object) -> None:
        graphs = plugin.TorchairGraphs(cache)
        graphs.capture("attention", step.run)
        graphs.replay("attention")

    def load(cache: object) -> None:
        with mock.patch("torch._dynamo.convert_frame._compile", side_effect=RuntimeError("traced")):
            convert(cache)

    yield _attempt("attention", partial(convert, None))
    with tempfile.TemporaryDirectory() as folder:
        cache = SimpleNamespace(folder=lambda _: nullcontext(folder))
        yield _attempt("attention, saved to a cache", partial(convert, cache))
        yield _attempt("attention, loaded from a cache", partial(load, cache))


class _Step:
    def __init__(self, attend: Callable[..., Any], *tensors: torch.Tensor) -> None:
        self.attend = attend
        self.query, self.keys, self.lengths = tensors

    def run(self) -> None:
        out, _ = self.attend(self.lengths, query=self.query, key=self.keys, value=self.keys)
        self.query.copy_(out)
