"""Batched, grouped and int8 matrix products."""

from itertools import accumulate

import torch
from torch import Tensor

from vllm_ascend_mtp.simulator.operators.contract import (
    FLOAT,
    FP32,
    HALF,
    INT8,
    INT32,
    INT64,
    Contract,
    undefined,
)
from vllm_ascend_mtp.simulator.operators.formats import allow_nz, is_nz, require_nd
from vllm_ascend_mtp.simulator.operators.quantization import SCALAR_TYPES
from vllm_ascend_mtp.simulator.operators.registry import operator

_MAX_AXIS = 65535
# This many products of two int8 values sum to at most 2**24, which fp32 holds exactly.
_EXACT_DEPTH = 1024
_INT4_GROUP = 256
_INT8_OUTPUTS = {
    SCALAR_TYPES[dtype]: dtype for dtype in (torch.int32, torch.float16, torch.bfloat16)
}


def int8_product(x: Tensor, weight: Tensor) -> Tensor:
    """The exact int32 product of two int8 matrices."""
    parts = zip(x.split(_EXACT_DEPTH, 1), weight.split(_EXACT_DEPTH), strict=True)
    first, *rest = (torch.mm(left.float(), right.float()).int() for left, right in parts)
    return sum(rest, first)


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
    require_nd(check, "weight", weight)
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
    "npu_quant_matmul(Tensor x1, Tensor x2, Tensor scale, *, Tensor? offset=None,"
    " Tensor? pertoken_scale=None, Tensor? bias=None, int? output_dtype=None, int? x1_dtype=None,"
    " int? x2_dtype=None, int? pertoken_scale_dtype=None, int? scale_dtype=None,"
    " int[]? group_sizes=None, Tensor? y_scale=None) -> Tensor",
    source="ops-nn, aclnn_quant_matmul_v4.cpp, and torch_npu-npu_quant_matmul.md",
)
def quant_matmul(
    check: Contract,
    x1: Tensor,
    x2: Tensor,
    scale: Tensor,
    pertoken_scale: Tensor | None,
    bias: Tensor | None,
    output_dtype: int,
) -> Tensor:
    check.simulated("output_dtype", output_dtype, _INT8_OUTPUTS)
    dtype = _INT8_OUTPUTS[output_dtype]
    check.tensor("x1", x1, INT8, (None, None), nonempty=True)
    rows, depth = x1.shape
    check.tensor("x2", x2, INT8, (depth, None), nonempty=True)
    require_nd(check, "x1", x1)
    allow_nz(check, "x2", x2)
    width = x2.shape[1]
    check.require(
        min(depth, width) > 1 or not is_nz(x2),
        "an NZ x2 must have no axis of size 1",
        source="ops-nn, aclnnQuantMatmulWeightNz.md",
    )
    check.between("K", depth, 1, _MAX_AXIS)
    check.between("N", width, 1, _MAX_AXIS)
    scale_types, bias_types = _quant_matmul_types(dtype, pertoken_scale is not None)
    check.tensor("scale", scale, scale_types, (None,))
    check.one_of("the length of scale", scale.shape[0], (1, width))
    if pertoken_scale is not None:
        check.require(dtype != torch.int32, "an int32 output takes no pertoken_scale")
        check.tensor("pertoken_scale", pertoken_scale, FP32, (rows,))
    if bias is not None:
        check.tensor("bias", bias, bias_types, (width,))
    out = x1.new_empty((rows, width), dtype=dtype)
    if check.shapes_only:
        return out

    product = int8_product(x1, x2)
    if bias is not None and bias.dtype == torch.int32:
        product += bias
    if dtype == torch.int32:
        return product
    # An int64 scale holds the bits of an fp32 one in its low half.
    factors = scale.int().view(torch.float32) if scale.dtype == torch.int64 else scale.float()
    scaled = product * factors
    if pertoken_scale is not None:
        scaled *= pertoken_scale.unsqueeze(1)
    if bias is not None and bias.is_floating_point():
        scaled += bias
    return out.copy_(scaled)


def _quant_matmul_types(
    output: torch.dtype, per_token: bool
) -> tuple[tuple[torch.dtype, ...], tuple[torch.dtype, ...]]:
    """The dtypes that are allowed for the scale and for the bias."""
    wide = (torch.float32, torch.bfloat16)
    if output == torch.float16:
        # Without per-token scales an eager call also takes fp32, but a GE graph does not.
        return (FP32, (*INT32, *FP32)) if per_token else (INT64, INT32)
    return wide, INT32 if output == torch.int32 else (*INT32, *wide)


@operator(
    "npu_grouped_matmul(Tensor[] x, Tensor[] weight, *, Tensor[]? bias=None, Tensor[]? scale=None,"
    " Tensor[]? offset=None, Tensor[]? antiquant_scale=None, Tensor[]? antiquant_offset=None,"
    " Tensor[]? per_token_scale=None, Tensor? group_list=None, Tensor[]? activation_input=None,"
    " Tensor[]? activation_quant_scale=None, Tensor[]? activation_quant_offset=None,"
    " int? split_item=0, int? group_type=None, int? group_list_type=0, int? act_type=0,"
    " int[]? tuning_config=None, int? output_dtype=None, int? x_dtype=None,"
    " int? weight_dtype=None, int? scale_dtype=None, int? per_token_scale_dtype=None)"
    " -> Tensor[]",
    source="ops-transformer, aclnn_grouped_matmul.cpp, and torch_npu-npu_grouped_matmul.md",
)
def grouped_matmul(
    check: Contract,
    x: list[Tensor],
    weight: list[Tensor],
    bias: list[Tensor] | None,
    scale: list[Tensor] | None,
    per_token_scale: list[Tensor] | None,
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
    check.tensor("x", rows, (*FLOAT, *INT8), (None, None), contiguous=True)
    packed = rows.dtype == torch.int8 and experts.dtype == torch.int32
    check.tensor("weight", experts, INT32 if packed else (rows.dtype,), (None, rows.shape[1], None))
    check.require(
        experts.is_contiguous() or experts.mT.is_contiguous(),
        "weight must be contiguous or a transposed view, got strides {}",
        experts.stride(),
    )
    # Pairs of int4 are cast as int8, whose tiles are as many bytes wide, and then viewed as words.
    allow_nz(check, "weight", experts.view(torch.int8) if packed and is_nz(experts) else experts)
    groups, depth, width = experts.shape
    check.require(
        not is_nz(experts) or (depth % 16 == 0 and width * experts.element_size() % 32 == 0),
        "an NZ weight must fill whole tiles of 16 rows by 32 bytes, got K = {} and N = {}",
        depth,
        width,
    )
    if packed:
        width *= 8
        dtype = _int4_output_dtype(check, rows, experts, bias, scale, per_token_scale, output_dtype)
        check.require(group_list_type == 1 or groups == 1, "int4 weights take group_list as counts")
    else:
        check.require(not bias, "a bias is simulated only with int4 weights")
        dtype = _grouped_output_dtype(check, rows, experts, scale, per_token_scale, output_dtype)
    check.between("the number of groups", groups, 2 if group_list_type == 1 else 1, 1024)
    check.between("K", depth, 1, _MAX_AXIS)
    check.between("N", width, 1, _MAX_AXIS)
    if group_list is None:
        raise check.error("group_list is required with a single x and weight")
    check.tensor("group_list", group_list, INT64, (groups,))
    shape = (rows.shape[0], width)
    if check.shapes_only:
        return [rows.new_empty(shape, dtype=dtype)]

    listed = group_list.tolist()
    stops = list(accumulate(listed)) if group_list_type == 1 else listed
    # The docs require the total to equal M, but on hardware expert parallelism leaves unused rows.
    check.require(
        stops[-1] <= len(rows),
        "group_list must cover at most {} rows, got {}",
        len(rows),
        stops[-1],
    )
    sizes = [stop - start for start, stop in zip([0, *stops], stops, strict=False)]
    check.require(min(sizes) >= 0, "group_list must give no group a negative size, got {}", listed)
    sizes.append(len(rows) - stops[-1])
    out = undefined(rows, shape, torch.int32 if dtype == torch.int32 else torch.float32)
    quantized = rows.dtype == torch.int8
    inputs = (rows if quantized else rows.float()).split_with_sizes(sizes)
    outputs = out.split_with_sizes(sizes)
    for group in filter(sizes.__getitem__, range(groups)):
        if not quantized:
            torch.mm(inputs[group], experts[group].float(), out=outputs[group])
            continue
        if packed and scale and bias:
            product = _int4_product(inputs[group], experts[group], scale[0][group])
            outputs[group].copy_(product.add_(bias[0][group]))
            continue
        outputs[group].copy_(int8_product(inputs[group], experts[group]))
        if scale:
            outputs[group].mul_(scale[0][group])
    if per_token_scale:
        out *= per_token_scale[0].unsqueeze(1)
    if packed:
        # The kernel overwrites x (op_kernel/grouped_matmul_antiquant_a8w4_msd_pre.h).
        rows[: stops[-1]] = torch.iinfo(torch.int8).max
    return [out.to(dtype)]


def _int4_product(x: Tensor, packed: Tensor, scale: Tensor) -> Tensor:
    """The kernel splits x into two signed 4-bit halves, which subtracts 8 from each value."""
    pairs = packed.view(torch.int8)
    weight = torch.stack([pairs << 4 >> 4, pairs >> 4], dim=-1).flatten(1)
    factors = scale.int().view(torch.float32).repeat_interleave(len(weight) // len(scale), 0)
    return torch.mm(x.float() - 8, factors.mul_(weight))


def _int4_output_dtype(
    check: Contract,
    rows: Tensor,
    experts: Tensor,
    bias: list[Tensor] | None,
    scale: list[Tensor] | None,
    per_token_scale: list[Tensor] | None,
    output_dtype: int | None,
) -> torch.dtype:
    """The rules are those of "A8W4" without an offset, on CANN's page for aclnnGroupedMatmulV5.

    The page has a scale for each 256 inputs. `A8W4Tiling` also takes one for all of them, which is
    the only form that vllm-ascend serves.
    """
    groups, depth, words = experts.shape
    check.require(experts.is_contiguous(), "int4 weights must not be transposed")
    check.require(depth % 64 == 0, "K must be a multiple of 64 for int4, got {}", depth)
    check.between("K for int4", depth, 64, 18432)
    if not (bias and scale and per_token_scale):
        raise check.error("int4 weights need bias, scale and per_token_scale")
    check.tensor("bias", bias[0], FP32, (groups, 8 * words))
    check.tensor("scale", scale[0], INT64, (groups, None, 8 * words))
    check.require(
        scale[0].shape[1] == 1 or scale[0].shape[1] * _INT4_GROUP == depth,
        "a channel must have one scale, or one for each 256 of its {} inputs, got {}",
        depth,
        scale[0].shape[1],
    )
    check.tensor("per_token_scale", per_token_scale[0], FP32, rows.shape[:1])
    check.one_of("output_dtype", output_dtype, [SCALAR_TYPES[dtype] for dtype in HALF])
    return _INT8_OUTPUTS[output_dtype or 0]


def _grouped_output_dtype(
    check: Contract,
    rows: Tensor,
    experts: Tensor,
    scale: list[Tensor] | None,
    per_token_scale: list[Tensor] | None,
    output_dtype: int | None,
) -> torch.dtype:
    """Also checks the scales, whose dtype depends on the output's."""
    if rows.dtype != torch.int8:
        check.one_of("output_dtype", output_dtype, (None, SCALAR_TYPES[rows.dtype]))
        check.require(not scale and not per_token_scale, "only int8 inputs take scales")
        return rows.dtype
    check.simulated("output_dtype of int8 inputs", output_dtype, _INT8_OUTPUTS)
    dtype = _INT8_OUTPUTS[output_dtype or 0]
    if dtype == torch.int32:
        check.require(not scale and not per_token_scale, "an int32 output takes no scales")
        return dtype
    if not scale or len(scale) > 1 or len(per_token_scale or ()) > 1:
        raise check.error("a float output needs one scale, and at most one per_token_scale")
    scale_type = torch.bfloat16 if dtype == torch.bfloat16 else torch.float32
    check.tensor("scale", scale[0], (scale_type,), experts.shape[::2])
    if per_token_scale:
        check.tensor("per_token_scale", per_token_scale[0], FP32, rows.shape[:1])
    return dtype
