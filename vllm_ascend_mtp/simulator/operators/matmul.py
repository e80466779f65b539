"""Batched and grouped matrix products."""

from itertools import accumulate

import torch
from torch import Tensor

from vllm_ascend_mtp.simulator.operators.contract import FLOAT, INT64, Contract, undefined
from vllm_ascend_mtp.simulator.operators.registry import operator

_MAX_AXIS = 65535
# A dtype passed for an `int?` argument arrives as its c10::ScalarType number.
_SCALAR_TYPES = {torch.float16: 5, torch.float32: 6, torch.bfloat16: 15}


@operator(
    "npu_transpose_batchmatmul(Tensor input, Tensor weight, *, Tensor? bias=None,"
    " Tensor? scale=None, int[]? perm_x1=None, int[]? perm_x2=None, int[]? perm_y=None,"
    " int? batch_split_factor=1) -> Tensor"
)
def transpose_batchmatmul(
    check: Contract,
    input: Tensor,
    weight: Tensor,
    perm_x1: list[int] | None,
    perm_x2: list[int] | None,
    perm_y: list[int] | None,
) -> Tensor:
    check.one_of("perm_x1", perm_x1, (None, [0, 1, 2], [1, 0, 2]))
    check.one_of("perm_x2", perm_x2, (None, [0, 1, 2]))
    check.one_of("perm_y", perm_y, (None, [1, 0, 2]))
    check.tensor("input", input, FLOAT, (None, None, None))
    transposed = perm_x1 == [1, 0, 2]
    x = input.transpose(0, 1) if transposed else input
    batch, rows, depth = x.shape
    check.tensor("weight", weight, (x.dtype,), (batch, depth, None))
    width = weight.shape[2]
    check.between("the batch", batch, 1, _MAX_AXIS)
    for name, size in (("K", depth), ("N", width)):
        check.between(name, size, 1, _MAX_AXIS)
        check.require(size % 16 == 0, "{} must be a multiple of 16, got {}", name, size)
    if transposed:
        check.between("batch * K of a transposed input", batch * depth, 1, _MAX_AXIS)
    out = x.new_empty((rows, batch, width))
    if check.shapes_only:
        return out
    return out.copy_(torch.bmm(x.float(), weight.float()).transpose(0, 1))


@operator(
    "npu_grouped_matmul(Tensor[] x, Tensor[] weight, *, Tensor[]? bias=None, Tensor[]? scale=None,"
    " Tensor[]? offset=None, Tensor[]? antiquant_scale=None, Tensor[]? antiquant_offset=None,"
    " Tensor[]? per_token_scale=None, Tensor? group_list=None, Tensor[]? activation_input=None,"
    " Tensor[]? activation_quant_scale=None, Tensor[]? activation_quant_offset=None,"
    " int? split_item=0, int? group_type=None, int? group_list_type=0, int? act_type=0,"
    " int[]? tuning_config=None, int? output_dtype=None, int? x_dtype=None,"
    " int? weight_dtype=None, int? scale_dtype=None, int? per_token_scale_dtype=None) -> Tensor[]"
)
def grouped_matmul(
    check: Contract,
    x: list[Tensor],
    weight: list[Tensor],
    group_list: Tensor | None,
    split_item: int | None,
    group_type: int | None,
    group_list_type: int | None,
    output_dtype: int | None,
) -> list[Tensor]:
    check.simulated("len(x)", len(x), (1,))
    check.simulated("len(weight)", len(weight), (1,))
    check.simulated("group_type", group_type, (0,))
    check.one_of("split_item", split_item, (2, 3))
    check.one_of("group_list_type", group_list_type, (0, 1))
    (rows,), (experts,) = x, weight
    check.tensor("x", rows, FLOAT, (None, None), contiguous=True)
    check.tensor("weight", experts, (rows.dtype,), (None, rows.shape[1], None))
    check.require(
        experts.is_contiguous() or experts.mT.is_contiguous(),
        "weight must be contiguous or a transposed view, got strides {}",
        experts.stride(),
    )
    check.one_of("output_dtype", output_dtype, (None, _SCALAR_TYPES[rows.dtype]))
    groups, depth, width = experts.shape
    check.between("the number of groups", groups, 2 if group_list_type == 1 else 1, 1024)
    check.between("K", depth, 1, _MAX_AXIS)
    check.between("N", width, 1, _MAX_AXIS)
    if group_list is None:
        raise check.error("group_list is required with a single x and weight")
    check.tensor("group_list", group_list, INT64, (groups,))
    shape = (rows.shape[0], width)
    if check.shapes_only:
        return [rows.new_empty(shape)]

    listed = group_list.tolist()
    stops = list(accumulate(listed)) if group_list_type == 1 else listed
    # The page wants the total to equal M, but expert parallelism leaves a tail on real hardware.
    check.require(
        stops[-1] <= len(rows),
        "group_list must cover at most {} rows, got {}",
        len(rows),
        stops[-1],
    )
    sizes = [stop - start for start, stop in zip([0, *stops], stops, strict=False)]
    check.require(min(sizes) >= 0, "group_list must give no group a negative size, got {}", listed)
    sizes.append(len(rows) - stops[-1])
    out = undefined(rows, shape, torch.float32)
    inputs, outputs = rows.float().split_with_sizes(sizes), out.split_with_sizes(sizes)
    for group in range(groups):
        if sizes[group]:
            torch.mm(inputs[group], experts[group].float(), out=outputs[group])
    return [out.to(rows.dtype)]
