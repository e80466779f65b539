"""ACL graphs and their task groups."""

import contextlib
import functools
import itertools
import os
from collections.abc import Iterator
from typing import Any

import torch

from vllm_ascend_mtp.simulator import runtime
from vllm_ascend_mtp.simulator.npu import devices, streams
from vllm_ascend_mtp.simulator.rules import require

PoolHandle = tuple[int, int]

_CAPTURE_MODES = ("global", "thread_local", "relaxed")
_SOURCE = "torch_npu/npu/graphs.py"

_pool_numbers = itertools.count(1)


def graph_pool_handle() -> PoolHandle:
    return (0, next(_pool_numbers))


def is_current_stream_capturing() -> bool:
    return torch.accelerator.current_stream().is_capturing()


class NPUGraph:
    def __init__(self) -> None:
        self._graph = runtime.native().Graph()
        self._pool: PoolHandle | None = None

    def capture_begin(
        self, pool: PoolHandle | None = None, capture_error_mode: str = "global"
    ) -> None:
        require(
            capture_error_mode in _CAPTURE_MODES,
            f"capture_error_mode must be one of {_CAPTURE_MODES}",
            _SOURCE,
        )
        require(
            not runtime.serving.is_set(),
            "no graph may be captured once serving has begun, since a capture stalls every request",
            "this plugin's warm-up rule",
        )
        _require_capturable_environment()
        pool = pool or graph_pool_handle()
        self._graph.begin_capture(pool, capture_error_mode == "global")
        self._pool = pool

    def capture_end(self) -> None:
        self._graph.end_capture()

    @runtime.own_time
    def replay(self) -> None:
        self._graph.replay()

    def reset(self) -> None:
        self._graph.reset()

    def pool(self) -> PoolHandle | None:
        require(self._pool is not None, "a graph has no pool until it is captured", _SOURCE)
        return self._pool


class graph:
    def __init__(
        self,
        npu_graph: NPUGraph,
        pool: PoolHandle | None = None,
        stream: torch.Stream | None = None,
        auto_dispatch_capture: bool = False,
        capture_error_mode: str = "global",
    ) -> None:
        if auto_dispatch_capture:
            raise NotImplementedError(
                "auto_dispatch_capture is not simulated. Put each call that needs an update "
                "between graph_task_group_begin and graph_task_group_end."
            )
        stream = stream or _default_capture_stream(devices.current_device())
        self._capture = _capturing(npu_graph, pool, stream, capture_error_mode)

    def __enter__(self) -> None:
        self._capture.__enter__()

    def __exit__(self, *exception: Any) -> None:
        self._capture.__exit__(*exception)


def _require_capturable_environment() -> None:
    source = "torch_npu/csrc/core/npu/NPUGraph.cpp"
    require(
        os.environ.get("TASK_QUEUE_ENABLE") != "2",
        "no graph can be captured with TASK_QUEUE_ENABLE=2; set it to 0 or 1",
        source,
    )
    allocator_options = os.environ.get("PYTORCH_NPU_ALLOC_CONF", "").replace(" ", "").split(",")
    require(
        "pin_memory_expandable_segments:True" not in allocator_options,
        "no graph can be captured with pin_memory_expandable_segments in PYTORCH_NPU_ALLOC_CONF",
        source,
    )


@functools.cache
def _default_capture_stream(device: int) -> streams.Stream:
    return streams.Stream(device)


@contextlib.contextmanager
def _capturing(
    npu_graph: NPUGraph, pool: PoolHandle | None, stream: torch.Stream, mode: str
) -> Iterator[None]:
    devices.synchronize()
    with streams.stream(stream):
        npu_graph.capture_begin(pool, mode)
        try:
            yield
        except BaseException:
            npu_graph._graph.abandon_capture()
            raise
        npu_graph.capture_end()


def graph_task_group_begin(stream: torch.Stream) -> None:
    runtime.native().begin_task_group(stream)


def graph_task_group_end(stream: torch.Stream) -> object:
    return runtime.native().end_task_group(stream)


@runtime.own_time
def graph_task_update_begin(stream: torch.Stream, handle: object) -> None:
    runtime.native().begin_task_update(stream, handle)


@runtime.own_time
def graph_task_update_end(stream: torch.Stream) -> None:
    runtime.native().end_task_update(stream)
