"""RMS norms and SwiGLU."""

import torch
from torch import Tensor

from vllm_ascend_mtp.simulator.operators.contract import FLOAT, Contract
from vllm_ascend_mtp.simulator.operators.registry import operator


def normalize(x: Tensor, gamma: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
    """The RMS norm of fp32 `x` over gamma's axes, and the reciprocal of the RMS."""
    axes = tuple(range(-gamma.dim(), 0))
    rstd = (x * x).mean(axes, keepdim=True).add_(epsilon).rsqrt_()
    return (x * rstd).mul_(gamma), rstd


def _check_norm(check: Contract, x: Tensor, gamma: Tensor, epsilon: float) -> None:
    check.require(epsilon >= 0, "epsilon must not be negative, got {}", epsilon)
    check.require(
        gamma.dim() >= 1 and gamma.shape == x.shape[-gamma.dim() :],
        "gamma must have the trailing shape of the input {}, got {}",
        x.shape,
        gamma.shape,
    )


def _empty_rstd(x: Tensor, gamma: Tensor) -> Tensor:
    return x.new_empty((*x.shape[: -gamma.dim()], *[1] * gamma.dim()), dtype=torch.float32)


@operator(
    "npu_rms_norm(Tensor input, Tensor gamma, float epsilon=1e-06) -> (Tensor, Tensor)",
    source="ops-nn, rms_norm_tiling.cpp, and torch_npu-npu_rms_norm.md",
)
def rms_norm(
    check: Contract, input: Tensor, gamma: Tensor, epsilon: float
) -> tuple[Tensor, Tensor]:
    check.tensor("input", input, FLOAT)
    check.between("the rank of input", input.dim(), 2, 8)
    check.tensor("gamma", gamma, (input.dtype, torch.float32))
    _check_norm(check, input, gamma, epsilon)
    out = input.new_empty(input.shape)
    if check.shapes_only:
        return out, _empty_rstd(input, gamma)
    normed, rstd = normalize(input.float(), gamma, epsilon)
    return out.copy_(normed), rstd.contiguous()


@operator(
    "npu_add_rms_norm(Tensor x1, Tensor x2, Tensor gamma, float epsilon=1e-06)"
    " -> (Tensor, Tensor, Tensor)",
    source="ops-nn, add_rms_norm_tiling.cpp, and torch_npu-npu_add_rms_norm.md",
)
def add_rms_norm(
    check: Contract, x1: Tensor, x2: Tensor, gamma: Tensor, epsilon: float
) -> tuple[Tensor, Tensor, Tensor]:
    check.tensor("x1", x1, FLOAT, nonempty=True)
    check.between("the rank of x1", x1.dim(), 1, 8)
    check.tensor("x2", x2, (x1.dtype,), x1.shape)
    check.tensor("gamma", gamma, (x1.dtype,))
    _check_norm(check, x1, gamma, epsilon)
    out, residual = x1.new_empty(x1.shape), x1.new_empty(x1.shape)
    if check.shapes_only:
        return out, _empty_rstd(x1, gamma), residual
    total = x1.float() + x2
    normed, rstd = normalize(total, gamma, epsilon)
    return out.copy_(normed), rstd.contiguous(), residual.copy_(total)


@operator(
    "npu_swiglu(Tensor input, int dim=-1) -> Tensor",
    source="ops-nn, swi_glu_tiling.cpp, and torch_npu-npu_swiglu.md",
)
def swiglu(check: Contract, input: Tensor, dim: int) -> Tensor:
    check.tensor("input", input, FLOAT, contiguous=True, nonempty=True)
    check.between("the rank of input", input.dim(), 1, 8)
    check.between("dim", dim, -input.dim(), input.dim() - 1)
    shape = list(input.shape)
    check.require(shape[dim] % 2 == 0, "the split axis must be even, got {}", shape[dim])
    shape[dim] //= 2
    out = input.new_empty(shape)
    if check.shapes_only:
        return out
    gate, up = input.float().chunk(2, dim)
    return out.copy_(torch.nn.functional.silu(gate).mul_(up))
