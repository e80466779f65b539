"""A sparse layer's int8 cache row: the int8 latent, the RoPE key, and a scale for each tile."""

import torch
from torch import Tensor

from vllm_ascend_mtp.simulator.operators.cache import LATENT_DIM
from vllm_ascend_mtp.simulator.operators.quantization import saturate
from vllm_ascend_mtp.simulator.operators.rope import ROPE_DIM

_TILE = 128
_PARTS = (LATENT_DIM, 2 * ROPE_DIM, 4 * LATENT_DIM // _TILE)
PACKED_BYTES = sum(_PARTS)


def pack(latents: Tensor, ropes: Tensor, clip: Tensor) -> Tensor:
    """A tile is clipped at `clip` times its largest value."""
    tiles = latents.unflatten(-1, (-1, _TILE))
    most = tiles.abs().amax(-1, keepdim=True) * clip
    levels, scales = (
        saturate(tiles.clamp(-most, most) / (most / 127)).flatten(-2),
        most[..., 0] / 127,
    )
    return torch.cat([levels, ropes.contiguous().view(torch.int8), scales.view(torch.int8)], -1)


def unpack(rows: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The kernel rounds each latent to the query's dtype before it multiplies."""
    levels, ropes, scales = rows.split_with_sizes(_PARTS, -1)
    latents = levels.unflatten(-1, (-1, _TILE)) * scales.view(torch.float32).unsqueeze(-1)
    return latents.flatten(-2).to(dtype), ropes.view(dtype)
