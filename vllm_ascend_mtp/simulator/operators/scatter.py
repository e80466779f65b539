"""Writes rows at the given coordinates, which is how a cache of single keys is filled."""

from typing import Any

import torch
from torch import Tensor
from torch._subclasses.functional_tensor import CppFunctionalizeAPI

from vllm_ascend_mtp.simulator.operators.contract import FLOAT, INT32, INT64, Contract, undefined
from vllm_ascend_mtp.simulator.operators.registry import operator

_DATA = (*FLOAT, torch.bool, torch.int8, torch.int64)


@operator("npu_scatter_nd_update_(Tensor(a!) input, Tensor indices, Tensor updates) -> Tensor(a!)")
def scatter_nd_update_(check: Contract, input: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
    check.tensor("input", input, _DATA)
    check.between("the rank of input", input.dim(), 1, 8)
    check.tensor("indices", indices, INT32 + INT64)
    check.between("the rank of indices", indices.dim(), 2, 8)
    depth = indices.shape[-1]
    check.between("the last size of indices", depth, 1, input.dim())
    row_shape = input.shape[depth:]
    check.tensor("updates", updates, (input.dtype,), (*indices.shape[:-1], *row_shape))
    if check.shapes_only:
        return input
    coordinates = indices.reshape(-1, depth).long()
    # The fast kernel writes wherever an index points (CANN ops-nn, scatter_nd_update_hp.h).
    for size, column in zip(input.shape, coordinates.T.tolist(), strict=False):
        check.indices("indices", column, 0, size - 1)
    input.index_put_(coordinates.unbind(1), updates.reshape(len(coordinates), *row_shape))
    # The page does not say which of several writes to one place wins.
    places, writes = coordinates.unique(dim=0, return_counts=True)
    if len(places) < len(coordinates) and input.dtype != torch.bool:
        input.index_put_(places[writes > 1].unbind(1), undefined(input, ()))
    return input


@operator(
    "npu_scatter_nd_update(Tensor input, Tensor indices, Tensor updates) -> Tensor",
    forwards_to=scatter_nd_update_,
)
def scatter_nd_update(check: Contract, input: Tensor, **arguments: Any) -> Tensor:
    return scatter_nd_update_(check, input.clone(), **arguments)


def _functionalize(target: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
    """As in torch-npu, a traced graph holds the copying form and writes its result back."""
    api = CppFunctionalizeAPI()
    arguments = api.unwrap_tensors((target, indices, updates))
    with api.redispatch_to_next():
        updated = torch.ops.npu.npu_scatter_nd_update.default(*arguments)
    api.replace(target, updated)
    api.commit_update(target)
    api.sync(target)
    return target


_library = torch.library.Library("npu", "IMPL")
_library.impl("npu_scatter_nd_update_", _functionalize, "Functionalize")
