"""Runs a functional FX graph as one launch, the way GE runs a static model."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._higher_order_ops.auto_functionalize import auto_functionalized_v2_dense
from torch.distributed.distributed_c10d import _resolve_process_group
from torch.fx import GraphModule

from vllm_ascend_mtp.simulator import npu, runtime
from vllm_ascend_mtp.simulator.torchair import source

_COPY_BACK = "aten.copy_.default"


class Executable:
    """Captured at its first call, and again if an input moves."""

    def __init__(self, lowered: str) -> None:
        self._forward = source.load(lowered)
        self._addresses: list[int] | None = None

    @runtime.own_time
    def __call__(self, *inputs: Tensor) -> list[Tensor | None]:
        addresses = [tensor.data_ptr() for tensor in inputs]
        if addresses != self._addresses:
            self._graph = npu.NPUGraph()
            with npu.graph(self._graph, pool=_pool()):
                self._outputs = self._forward(None, *inputs)
            self._addresses, self._inputs = addresses, inputs
        self._graph.replay()
        return [None if output is None else output.clone() for output in self._outputs]


@functools.cache
def _pool() -> npu.graphs.PoolHandle:
    return npu.graph_pool_handle()


def lower(graph: GraphModule) -> str:
    """The graph's source, with its cache writes back in place and its collectives on HCCL."""
    written = {node.args[0] for node in graph.graph.nodes if str(node.target) == _COPY_BACK}
    for node in graph.graph.nodes:
        if str(node.target) == "npu.npu_scatter_nd_update.default" and node.args[0] in written:
            node.target = torch.ops.npu.npu_scatter_nd_update_.default
            written.add(node)
        node.target = _LOWERED.get(str(node.target), node.target)
    return source.source_of(graph)


def write_in_place(operator: Any, **arguments: Any) -> Any:
    """Nodes are still in program order, so nothing reads the old contents afterwards."""
    return auto_functionalized_v2_dense(operator, _only_clone_these_bases=(), **arguments)


def copy_back(target: Tensor, value: Tensor) -> Tensor:
    return target if target is value else target.copy_(value)


def all_reduce(tensor: Tensor, reduction: str, group: Any) -> Tensor:
    result = tensor.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(
        result, getattr(dist.ReduceOp, reduction.upper()), _resolve_process_group(group)
    )
    return result


def all_gather(tensor: Tensor, ranks: int, group: Any) -> Tensor:
    result = tensor.new_empty(len(tensor) * ranks, *tensor.shape[1:])
    dist.all_gather_single(result, tensor, _resolve_process_group(group))
    return result


def reduce_scatter(tensor: Tensor, reduction: str, ranks: int, group: Any) -> Tensor:
    result = tensor.new_empty(len(tensor) // ranks, *tensor.shape[1:])
    operation = getattr(dist.ReduceOp, reduction.upper())
    dist.reduce_scatter_single(result, tensor, operation, _resolve_process_group(group))
    return result


def all_to_all(tensor: Tensor, received: list[int], sent: list[int], group: Any) -> Tensor:
    result = tensor.new_empty(sum(received), *tensor.shape[1:])
    dist.all_to_all_single(result, tensor, received, sent, _resolve_process_group(group))
    return result


def broadcast(tensor: Tensor, root: int, group: Any) -> Tensor:
    result = tensor.clone(memory_format=torch.contiguous_format)
    dist.broadcast(result, group=_resolve_process_group(group), group_src=root)
    return result


def already_done(tensor: Tensor) -> Tensor:
    return tensor


_LOWERED: dict[str, Callable[..., Any]] = {
    "auto_functionalized_v2": write_in_place,
    _COPY_BACK: copy_back,
    "_c10d_functional.all_reduce.default": all_reduce,
    "_c10d_functional.all_gather_into_tensor.default": all_gather,
    "_c10d_functional.reduce_scatter_tensor.default": reduce_scatter,
    "_c10d_functional.all_to_all_single.default": all_to_all,
    "_c10d_functional.broadcast.default": broadcast,
    "_c10d_functional.wait_tensor.default": already_done,
}
