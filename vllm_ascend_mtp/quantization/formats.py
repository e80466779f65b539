"""Converts weights to the tiled NZ layout that the NPU's matrix units read, and back."""

import torch
import torch_npu

_ND, _NZ = 2, 29


def to_nz(weight: torch.Tensor) -> torch.Tensor:
    """Convert to NZ.

    The tiling depends on the whole shape, so never slice or reshape the result.
    """
    torch_npu.npu.config.allow_internal_format = True
    # For a view, the cast would convert the entire underlying storage.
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
    # In NZ, the grouped matmul needs whole tiles, and the ordinary one rejects an axis of size 1.
    if tiled and weight.shape[-2] % 16 == 0 and weight.shape[-1] * weight.element_size() % 32 == 0:
        weight.data = to_nz(weight.data)


def scale_bits(scales: torch.Tensor) -> torch.Tensor:
    """Some operators take an fp32 scale as the low half of a 64-bit word."""
    return scales.view(torch.int32).long() & 0xFFFFFFFF
