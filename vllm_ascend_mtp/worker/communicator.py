"""vLLM's collectives, on HCCL."""

from __future__ import annotations

from types import SimpleNamespace
from typing import Any

import torch
from typing_extensions import override
from vllm.distributed.device_communicators.base_device_communicator import DeviceCommunicatorBase


class HcclCommunicator(DeviceCommunicatorBase):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        # Our MoE layers exchange tokens themselves. This is all that the runner asks of a manager.
        self.all2all_manager = SimpleNamespace(support_fault_tolerance=False)

    @override
    def all_reduce(self, input_: torch.Tensor) -> torch.Tensor:
        return super().all_reduce(input_.contiguous())

    @override
    def all_gather(self, input_: torch.Tensor, dim: int = -1) -> torch.Tensor:
        return super().all_gather(input_.contiguous(), dim)
