"""Choosing, listing and bypassing the decode graphs of a `vllm.LLM`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from vllm_ascend_mtp.graphs.base import CapturedGraph

if TYPE_CHECKING:
    from vllm import LLM

MODES = ("acl", "torchair")


def graph_options(mode: str, sizes: Sequence[int]) -> dict[str, Any]:
    """Arguments for `LLM` that capture in `mode`, for batches of `sizes` requests."""
    if mode == "acl":
        return {"compilation_config": {"decode_cudagraph_capture_request_sizes": list(sizes)}}
    if mode == "torchair":
        torchair = {"enabled": True, "graph_batch_sizes": list(sizes)}
        return {"additional_config": {"torchair_graph_config": torchair}}
    raise ValueError(f"The graph mode is {mode!r}. Use one of {MODES}.")


def captured_graphs(llm: LLM) -> list[CapturedGraph]:
    """The first rank's graphs, in the order of their capture."""
    return [CapturedGraph(**graph) for graph in llm.collective_rpc("captured_graphs")[0]]


@contextmanager
def eager_decoding(llm: LLM) -> Iterator[None]:
    """In this context, decode steps run eagerly instead of replaying their graphs."""
    llm.collective_rpc("bypass_graphs", args=(True,))
    try:
        yield
    finally:
        llm.collective_rpc("bypass_graphs", args=(False,))
