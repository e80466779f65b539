"""Lets one process be rank 0 of a world whose other ranks do exactly as it does."""

from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import Backend

from vllm_ascend_mtp.simulator import runtime
from vllm_ascend_mtp.simulator.hccl.stream import finished_work


def stand_alone(ranks: int) -> None:
    """Start torch.distributed without a socket. Device collectives then run only on shapes."""
    runtime.alone.set()
    dist.Backend.register_backend("gloo", _MirroredHosts, devices=["cpu"])
    dist.init_process_group("hccl", store=dist.HashStore(), rank=0, world_size=ranks)


class _MirroredHosts(Backend):
    def __init__(self, store: dist.Store, rank: int, size: int, timeout: timedelta) -> None:
        super().__init__(rank, size)

    def getBackendName(self) -> str:
        return "gloo"

    def allreduce(self, tensors: list[Tensor], opts: Any) -> dist.Work:
        """vLLM gathers with a sum, for which each rank fills its own column."""
        (table,) = tensors
        if opts.reduceOp == dist.ReduceOp.SUM:
            if table.shape[-1:] != (self.size(),):
                raise NotImplementedError(
                    "Without its peers, a rank can only sum a tensor that has one column per rank."
                )
            table[..., 1:] = table[..., :1]
        return finished_work([])

    def allgather(self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Any) -> dist.Work:
        for output in outputs[0]:
            output.copy_(inputs[0])
        return finished_work([])

    def broadcast(self, tensors: list[Tensor], opts: Any) -> dist.Work:
        if opts.rootRank != self.rank():
            raise NotImplementedError("Without its peers, a rank cannot receive a broadcast.")
        return finished_work([])

    def barrier(self, opts: Any) -> dist.Work:
        return finished_work([])
