"""Where a group's collectives run, after `ProcessGroupHCCL::collective` in torch_npu.

There, each group has its own stream, which first waits for the caller's stream. `Work.wait` then
makes the caller's stream wait for the group's. A synchronous call is equivalent to one on the
caller's stream, so it runs there.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import _create_work_from_future

from vllm_ascend_mtp.simulator import runtime
from vllm_ascend_mtp.simulator.npu import streams


class OwnStream:
    def __init__(self) -> None:
        self._stream: streams.Stream | None = None
        self._latest: _Started | None = None

    def start(self, launch: Callable[[], object], tensors: list[Tensor]) -> dist.Work:
        self._stream = self._stream or streams.Stream()
        self._stream.wait_stream(streams.current_stream())
        with streams.stream(self._stream):
            launch()
        self._latest = _Started(self._stream.record_event(), tensors)
        return self._latest

    def run(self, launch: Callable[[], object], outputs: list[Tensor]) -> dist.Work:
        if self._latest is not None and self._latest.tensors:
            self._latest.end.wait(streams.current_stream())
        launch()
        return finished_work(outputs)


def finished_work(outputs: list[Tensor]) -> dist.Work:
    done: torch.futures.Future[list[Tensor]] = torch.futures.Future()
    done.set_result(outputs)
    return _create_work_from_future(done)


class _Started(dist.Work):
    def __init__(self, end: streams.Event, tensors: list[Tensor]) -> None:
        super().__init__()
        self.end, self.tensors = end, tensors  # Their memory is not reused before the wait.

    @runtime.own_time
    def wait(self, timeout: Any = None) -> bool:
        self.end.wait(streams.current_stream())
        self.tensors = []
        return True
