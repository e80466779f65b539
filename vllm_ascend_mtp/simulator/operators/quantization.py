"""Activations to int8: by a fixed scale, by each row's own, and after a norm or SwiGLU."""

import torch
from torch import Tensor

from vllm_ascend_mtp.simulator.operators.contract import (
    FLOAT,
    FP32,
    HALF,
    INT32,
    INT64,
    Contract,
    undefined,
)
from vllm_ascend_mtp.simulator.operators.formats import require_nd
from vllm_ascend_mtp.simulator.operators.norms import normalize
from vllm_ascend_mtp.simulator.operators.registry import operator

# A dtype passed for an `int` argument arrives as its c10::ScalarType number.
SCALAR_TYPES = {
    torch.int8: 1,
    torch.int32: 3,
    torch.float16: 5,
    torch.float32: 6,
    torch.qint8: 12,
    torch.bfloat16: 15,
}
# The widest output that fits the chip's buffer. The documented 10,496 is the input's width.
_WIDEST_GROUPED_SWIGLU = 5248


def saturate(values: Tensor) -> Tensor:
    return values.round_().nan_to_num_(0).clamp_(-128, 127).to(torch.int8)


def quantize_rows(x: Tensor) -> tuple[Tensor, Tensor]:
    """int8 rows and their fp32 scales. A row of zeros has scale 0, and one with a NaN has NaN."""
    x = x.float().contiguous()
    scales = x.abs().amax(-1).div_(127)
    return saturate(x / scales.unsqueeze(-1)), scales


@operator(
    "npu_quantize(Tensor input, Tensor scales, Tensor? zero_points, int dtype, int axis=1,"
    " bool div_mode=True) -> Tensor",
    source="ops-nn, ascend_quant_v2_tiling.cpp, and torch_npu-npu_quantize.md",
)
def quantize(
    check: Contract,
    input: Tensor,
    scales: Tensor,
    zero_points: Tensor | None,
    dtype: int,
    axis: int,
    div_mode: bool,
) -> Tensor:
    check.simulated("div_mode", div_mode, (False,))
    check.simulated("dtype", dtype, (SCALAR_TYPES[torch.qint8],))
    check.tensor("input", input, FLOAT, nonempty=True)
    check.simulated("axis", axis, (-1, input.dim() - 1))
    require_nd(check, "input", input)
    check.tensor("scales", scales, (input.dtype,), (None,))
    check.one_of("the length of scales", scales.shape[0], (1, input.shape[-1]))
    if zero_points is not None:
        check.tensor("zero_points", zero_points, (input.dtype,), scales.shape)
    out = torch.empty_like(input, dtype=torch.int8)
    if check.shapes_only:
        return out
    scaled = input.float() * scales
    return out.copy_(saturate(scaled if zero_points is None else scaled.add_(zero_points)))


@operator(
    "npu_dynamic_quant(Tensor input, *, Tensor? smooth_scales=None, Tensor? group_index=None,"
    ' int? dst_type=None, str quant_mode="pertoken", float dst_type_max=0.0) -> (Tensor, Tensor)',
    source="ops-nn, dynamic_quant_tiling.cpp, and torch_npu-npu_dynamic_quant.md",
)
def dynamic_quant(check: Contract, input: Tensor, dst_type: int | None) -> tuple[Tensor, Tensor]:
    check.simulated("dst_type", dst_type, (None, SCALAR_TYPES[torch.int8]))
    check.tensor("input", input, HALF, nonempty=True)
    check.between("the rank of input", input.dim(), 2, 8)
    require_nd(check, "input", input)
    if check.shapes_only:
        scales = input.new_empty(input.shape[:-1], dtype=torch.float32)
        return input.new_empty(input.shape, dtype=torch.int8), scales
    return quantize_rows(input)


@operator(
    "npu_add_rms_norm_dynamic_quant(Tensor x1, Tensor x2, Tensor gamma, *,"
    " Tensor? smooth_scale1=None, Tensor? smooth_scale2=None, Tensor? beta=None,"
    " float epsilon=1e-06, bool[2]? output_mask=None, int? y_dtype=None)"
    " -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
    source="ops-nn, add_rms_norm_dynamic_quant_tiling.cpp, and its op-plugin page",
)
def add_rms_norm_dynamic_quant(
    check: Contract,
    x1: Tensor,
    x2: Tensor,
    gamma: Tensor,
    beta: Tensor | None,
    epsilon: float,
    output_mask: list[bool] | None,
) -> tuple[Tensor, ...]:
    """The second result and its scales are absent. Their shape differs by graph mode."""
    check.simulated("output_mask", output_mask, (None, [True, False]))
    check.tensor("x1", x1, HALF, nonempty=True)
    check.between("the rank of x1", x1.dim(), 2, 8)
    check.tensor("x2", x2, (x1.dtype,), x1.shape)
    check.tensor("gamma", gamma, (x1.dtype,), x1.shape[-1:])
    if beta is not None:
        check.tensor("beta", beta, (x1.dtype,), gamma.shape)
    check.require(epsilon > 0, "epsilon must be positive, got {}", epsilon)
    residual = x1.new_empty(x1.shape)
    if check.shapes_only:
        rows = x1.new_empty(x1.shape, dtype=torch.int8)
        scales = x1.new_empty(x1.shape[:-1], dtype=torch.float32)
    else:  # Neither the sum nor its norm is rounded on the way.
        total = x1.float() + x2
        normed = normalize(total, gamma, epsilon)[0]
        rows, scales = quantize_rows(normed if beta is None else normed.add_(beta))
        residual.copy_(total)
    return rows, rows.new_empty(0), residual, scales, scales.new_empty(0)


@operator(
    "npu_dequant_swiglu_quant(Tensor x, *, Tensor? weight_scale=None,"
    " Tensor? activation_scale=None, Tensor? bias=None, Tensor? quant_scale=None,"
    " Tensor? quant_offset=None, Tensor? group_index=None, bool activate_left=False,"
    " int quant_mode=0, int? dst_type=None, int? round_mode=None, int? activate_dim=None,"
    " int swiglu_mode=0, float clamp_limit=7.0, float glu_alpha=1.702, float glu_bias=1.0)"
    " -> (Tensor, Tensor)",
    source="ops-nn, dequant_swiglu_quant_tiling.cpp, and torch_npu-npu_dequant_swiglu_quant.md",
)
def dequant_swiglu_quant(
    check: Contract,
    x: Tensor,
    weight_scale: Tensor | None,
    activation_scale: Tensor | None,
    group_index: Tensor | None,
    activate_left: bool,
    quant_mode: int,
) -> tuple[Tensor, Tensor]:
    check.simulated("quant_mode", quant_mode, (1,))
    check.tensor("x", x, INT32, (None, None), contiguous=True, nonempty=True)
    rows, width = x.shape[0], x.shape[1] // 2
    check.require(x.shape[1] % 2 == 0, "the last axis must be even, got {}", x.shape[1])
    groups = 1
    if group_index is not None:
        check.tensor("group_index", group_index, INT64, (None,), nonempty=True)
        groups = group_index.shape[0]
        check.between("the output's width with group_index", width, 64, _WIDEST_GROUPED_SWIGLU)
        check.require(width % 64 == 0, "the output's width must be a multiple of 64, got {}", width)
    if weight_scale is None or activation_scale is None:
        raise check.error("an int32 x needs weight_scale and activation_scale")
    check.tensor("weight_scale", weight_scale, FP32, (groups, 2 * width))
    check.tensor("activation_scale", activation_scale, FP32, (rows, 1))
    out, scales = undefined(x, (rows, width), torch.int8), undefined(x, (rows,), torch.float32)
    if check.shapes_only:
        return out, scales

    used = rows
    if group_index is not None:
        counts = group_index.tolist()
        check.indices("group_index", counts, 0, rows)
        used = sum(counts)
        check.between("the total of group_index", used, 0, rows)
        weight_scale = weight_scale.repeat_interleave(group_index, 0, output_size=used)
    left, right = (x[:used] * weight_scale).mul_(activation_scale[:used]).chunk(2, 1)
    gate, up = (left, right) if activate_left else (right, left)
    out[:used], scales[:used] = quantize_rows(torch.nn.functional.silu(gate).mul_(up))
    return out, scales
