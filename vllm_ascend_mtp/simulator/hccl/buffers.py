"""The device memory that a communicator keeps, outside torch's allocator."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import torch

from vllm_ascend_mtp.simulator import runtime
from vllm_ascend_mtp.simulator.rules import require

_SOURCE = "CANN's page on HCCL_BUFFSIZE, and torch_npu's on hccl_buffer_size"
_SIZE = "hccl_buffer_size"


@dataclass(slots=True)
class Options:
    hccl_config: dict[str, int | str] = field(default_factory=dict, init=False)

    def buffer_mb(self) -> int:
        """The group's own setting takes precedence over HCCL_BUFFSIZE."""
        others = sorted(self.hccl_config.keys() - {_SIZE})
        require(not others, f"hccl_config's {others} are not simulated", _SOURCE)
        size = self.hccl_config[_SIZE] if self.hccl_config else environment_mb()
        require(type(size) is int and size >= 1, f"{_SIZE} must be 1 or more: {size!r}", _SOURCE)
        return int(size)


def environment_mb() -> int:
    text = os.environ.get("HCCL_BUFFSIZE", "200")
    require(text.isdecimal() and int(text), f"HCCL_BUFFSIZE must be 1 or more: {text!r}", _SOURCE)
    return int(text)


def hold(megabytes: int) -> Callable[[], object]:
    """Reserve a send buffer and a receive buffer. Call the result to release them."""
    device = torch.accelerator.current_device_index()
    change = partial(runtime.native().hold_outside_allocator, device)
    change(2 * megabytes << 20)
    return partial(change, -2 * megabytes << 20)


def held_bytes() -> int:
    """The memory that all communicators hold on the current device."""
    return runtime.native().hold_outside_allocator(torch.accelerator.current_device_index(), 0)
