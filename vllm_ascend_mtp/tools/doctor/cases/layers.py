"""Norms, activation, rope and the per-head matmul."""

import torch
import torch.nn.functional as F
import torch_npu

from vllm_ascend_mtp.tools.doctor.case import Case, half
from vllm_ascend_mtp.tools.doctor.cases.formulas import angles, rms_norm, rotate, rotate_interleaved


def _matmul_by_head(name: str, order: list[int]) -> Case:
    return Case(
        f"matmul by head, {name}",
        lambda _: {"x": half(4, 8, 128).permute(order).contiguous(), "weight": half(4, 128, 512)},
        lambda x, weight: torch_npu.npu_transpose_batchmatmul(
            x, weight, perm_x1=order, perm_x2=[0, 1, 2], perm_y=[1, 0, 2]
        ),
        lambda x, weight: torch.bmm(x.permute(order), weight).transpose(0, 1),
    )


CASES = [
    Case(
        "RMS norm of a slice",
        lambda _: {"x": half(8, 704), "gain": half(128)},
        lambda x, gain: torch_npu.npu_rms_norm(x[:, :128], gain, 1e-6)[0],
        lambda x, gain: rms_norm(x[:, :128], gain),
    ),
    Case(
        "RMS norm after a residual sum",
        lambda _: {"x": half(8, 256), "residual": half(8, 256), "gain": half(256)},
        lambda x, residual, gain: torch_npu.npu_add_rms_norm(x, residual, gain, 1e-6)[::2],
        lambda x, residual, gain: (rms_norm(x + residual, gain), x + residual),
    ),
    Case(
        "SwiGLU",
        lambda _: {"x": half(8, 256)},
        lambda x: torch_npu.npu_swiglu(x),
        lambda x: F.silu(x[:, :128]) * x[:, 128:],
    ),
    Case(
        "rope by halves",
        lambda _: {"x": half(1, 8, 4, 128), **angles(1, 8, 1, 128)},
        lambda x, cos, sin: torch_npu.npu_rotary_mul(x, cos, sin),
        rotate,
    ),
    Case(
        "rope, interleaved",
        lambda _: {"x": half(8, 4, 1, 64), **angles(8, 1, 1, 64)},
        lambda x, cos, sin: torch_npu.npu_interleave_rope(x, cos, sin),
        rotate_interleaved,
    ),
    _matmul_by_head("tokens first", [1, 0, 2]),
    _matmul_by_head("heads first", [0, 1, 2]),
]
