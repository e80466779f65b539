"""torch.distributed's collectives, each expressed as the tensors that ranks send and receive."""

import sys
from collections.abc import Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import Backend

from vllm_ascend_mtp.simulator import runtime
from vllm_ascend_mtp.simulator.hccl import buffers, collective
from vllm_ascend_mtp.simulator.hccl.communicator import SOURCE, Communicator
from vllm_ascend_mtp.simulator.hccl.stream import OwnStream
from vllm_ascend_mtp.simulator.rules import require

ByRank = dict[int, Tensor]

_REDUCIBLE = (
    *(torch.int8, torch.int16, torch.int32, torch.int64),
    *(torch.float16, torch.bfloat16, torch.float32),
    # torch_npu widens these to int32 and back.
    *(torch.bool, torch.uint8),
)


def register() -> None:
    collective.define()
    dist.Backend.register_backend("hccl", ProcessGroupHCCL, extended_api=True, devices=["npu"])
    c10d = SimpleNamespace(ProcessGroupHCCL=ProcessGroupHCCL)
    vars(sys.modules["torch_npu._C"])["_distributed_c10d"] = c10d


class ProcessGroupHCCL(Backend):
    Options = buffers.Options  # type: ignore[assignment]

    def __init__(self, group: Any, options: buffers.Options | None) -> None:
        rank, size = group.group_rank, group.group_size
        super().__init__(rank, size)
        options = options or buffers.Options()
        self._communicator = Communicator(group.store, rank, size, group.timeout, options)
        self._stream = OwnStream()
        self._rank = rank
        self._ranks = range(size)

    def shutdown(self) -> None:
        self._communicator.release_buffers()

    def getBackendName(self) -> str:
        return "hccl"

    def get_hccl_comm_name(self, rankid: int, init_comm: bool = True) -> str:
        if init_comm:
            self._communicator.admit("get_hccl_comm_name", 0)
        return self._communicator.name

    @runtime.own_time
    def allreduce(self, tensors: list[Tensor], opts: Any) -> dist.Work:
        (tensor,) = tensors
        return self._reduce("all_reduce", self._to_all(tensor), tensor, opts)

    @runtime.own_time
    def reduce(self, tensors: list[Tensor], opts: Any) -> dist.Work:
        (tensor,) = tensors
        result = tensor if self._rank == opts.rootRank else None
        return self._reduce(f"reduce to {opts.rootRank}", {opts.rootRank: tensor}, result, opts)

    @runtime.own_time
    def reduce_scatter(
        self, outputs: list[Tensor], inputs: list[list[Tensor]], opts: Any
    ) -> dist.Work:
        return self._reduce("reduce_scatter", self._by_rank(inputs[0]), outputs[0], opts)

    @runtime.own_time
    def reduce_scatter_single(self, output: Tensor, input: Tensor, opts: Any) -> dist.Work:
        return self._reduce("reduce_scatter_tensor", self._shards(input, output), output, opts)

    @runtime.own_time
    def allgather(self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Any) -> dist.Work:
        filled = self._by_rank(outputs[0])
        call = _describe("all_gather", *outputs[0])
        return self._issue(call, self._to_all(inputs[0]), filled, opts)

    @runtime.own_time
    def all_gather_single(self, output: Tensor, input: Tensor, opts: Any) -> dist.Work:
        call = _describe("all_gather_into_tensor", input)
        return self._issue(call, self._to_all(input), self._shards(output, input), opts)

    @runtime.own_time
    def broadcast(self, tensors: list[Tensor], opts: Any) -> dist.Work:
        (tensor,), root = tensors, opts.rootRank
        sent = self._to_all(tensor) if self._rank == root else {}
        return self._issue(_describe(f"broadcast from {root}", tensor), sent, {root: tensor}, opts)

    @runtime.own_time
    def gather(self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Any) -> dist.Work:
        (tensor,), root = inputs, opts.rootRank
        filled = self._by_rank(outputs[0]) if self._rank == root else {}
        return self._issue(_describe(f"gather to {root}", tensor), {root: tensor}, filled, opts)

    @runtime.own_time
    def scatter(self, outputs: list[Tensor], inputs: list[list[Tensor]], opts: Any) -> dist.Work:
        (tensor,), root = outputs, opts.rootRank
        sent = self._by_rank(inputs[0]) if self._rank == root else {}
        return self._issue(_describe(f"scatter from {root}", tensor), sent, {root: tensor}, opts)

    @runtime.own_time
    def alltoall(self, outputs: list[Tensor], inputs: list[Tensor], opts: Any) -> dist.Work:
        call = f"all_to_all of {inputs[0].dtype}"
        return self._issue(call, self._by_rank(inputs), self._by_rank(outputs), opts)

    @runtime.own_time
    def all_to_all_single(
        self,
        output: Tensor,
        input: Tensor,
        output_splits: list[int],
        input_splits: list[int],
        opts: Any,
    ) -> dist.Work:
        call = f"all_to_all_single of {input.dtype} rows {list(input.shape[1:])}"
        sent, filled = self._rows(input, input_splits), self._rows(output, output_splits)
        return self._issue(call, sent, filled, opts)

    @runtime.own_time
    def send(self, tensors: list[Tensor], target: int, tag: int) -> dist.Work:
        call = _describe(f"transfer from {self._rank} to {target}", *tensors)
        return self._issue(call, {target: tensors[0]}, {})

    @runtime.own_time
    def recv(self, tensors: list[Tensor], source: int, tag: int) -> dist.Work:
        call = _describe(f"transfer from {source} to {self._rank}", *tensors)
        return self._issue(call, {}, {source: tensors[0]})

    @runtime.own_time
    def barrier(self, opts: Any) -> dist.Work:
        nothing = self._to_all(torch.empty(0, dtype=torch.uint8, device="npu"))
        work = self._issue("barrier", nothing, nothing)
        torch.accelerator.current_stream().synchronize()
        return work

    def _to_all(self, tensor: Tensor) -> ByRank:
        return dict.fromkeys(self._ranks, tensor)

    def _by_rank(self, tensors: Sequence[Tensor]) -> ByRank:
        require(len(tensors) == len(self._ranks), "a list needs one tensor for each rank", SOURCE)
        return dict(enumerate(tensors))

    def _shards(self, whole: Tensor, shard: Tensor) -> ByRank:
        _require_contiguous(whole)
        require(
            whole.numel() == shard.numel() * len(self._ranks),
            "the whole tensor must be as large as the shards of all ranks together",
            SOURCE,
        )
        return self._by_rank(whole.view(len(self._ranks), *shard.shape).unbind())

    def _rows(self, tensor: Tensor, splits: list[int]) -> ByRank:
        _require_contiguous(tensor)
        splits = splits or [len(tensor) // len(self._ranks)] * len(self._ranks)
        require(sum(splits) == len(tensor), "the splits must add up to the row count", SOURCE)
        return self._by_rank(tensor.split(splits))

    def _reduce(self, kind: str, sent: ByRank, result: Tensor | None, opts: Any) -> dist.Work:
        reduction = opts.reduceOp.op.name
        part = next(iter(sent.values()))
        require(reduction in collective.REDUCTIONS, f"HCCL cannot reduce by {reduction}", SOURCE)
        require(part.dtype in _REDUCIBLE, f"HCCL cannot reduce {part.dtype}", SOURCE)
        filled = {} if result is None else self._to_all(result)
        return self._issue(_describe(f"{kind} ({reduction})", part), sent, filled, opts, reduction)

    def _issue(
        self,
        call: str,
        sent: ByRank,
        filled: ByRank,
        opts: Any = None,
        reduction: str | None = None,
    ) -> dist.Work:
        tensors = [*sent.values(), *filled.values()]
        _require_contiguous(*tensors)
        require(len({t.dtype for t in tensors}) == 1, "a collective takes one dtype", SOURCE)
        require(
            all(tensor.device.type == "npu" for tensor in tensors),
            "a collective takes only device tensors",
            SOURCE,
        )
        outputs = list(filled.values())[: 1 if reduction else None]
        self._communicator.admit(call, max(_size(list(sent.values())), _size(outputs)))
        launch = partial(
            torch.ops.npu_simulator.collective,
            *(self._communicator.name, call, list(sent.values()), list(sent)),
            *(outputs, list(filled), reduction),
        )
        if opts is not None and opts.asyncOp:
            return self._stream.start(launch, tensors)
        return self._stream.run(launch, outputs)


def _describe(kind: str, *tensors: Tensor) -> str:
    return f"{kind} of {tensors[0].dtype} " + ", ".join(str(list(t.shape)) for t in tensors)


def _require_contiguous(*tensors: Tensor) -> None:
    require(all(t.is_contiguous() for t in tensors), "HCCL takes only contiguous tensors", SOURCE)


def _size(tensors: list[Tensor]) -> int:
    return sum({id(tensor): tensor.nbytes for tensor in tensors}.values())
