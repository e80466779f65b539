"""Weights in the layout that the matrix units read, made once at load."""

import torch
import torch_npu

_ND, _NZ = 2, 29


def to_nz(weight: torch.Tensor) -> torch.Tensor:
    """Tiles follow the whole shape, so the result must never be sliced or reshaped."""
    torch_npu.npu.config.allow_internal_format = True
    # The cast would take in all of a larger tensor behind a view.
    if weight.nbytes != weight.untyped_storage().nbytes():
        weight = weight.clone(memory_format=torch.contiguous_format)
    return torch_npu.npu_format_cast(weight.contiguous(), _NZ)


def is_nz(weight: torch.Tensor) -> bool:
    return torch_npu.get_npu_format(weight) == _NZ


def to_nd(weight: torch.Tensor) -> torch.Tensor:
    return torch_npu.npu_format_cast(weight, _ND)


def lay_out(weight: torch.nn.Parameter, tiled: bool) -> None:
    """From `[..., out, in]` to `[..., in, out]`, never holding more than one extra copy."""
    weight.data = weight.data.mT.contiguous()
    # The grouped product takes only whole tiles, and the plain one no axis of size 1.
    if tiled and weight.shape[-2] % 16 == 0 and weight.shape[-1] * weight.element_size() % 32 == 0:
        weight.data = to_nz(weight.data)


def scale_bits(scales: torch.Tensor) -> torch.Tensor:
    """Some operators take an fp32 scale as the low half of a 64-bit word."""
    return scales.view(torch.int32).long() & 0xFFFFFFFF
