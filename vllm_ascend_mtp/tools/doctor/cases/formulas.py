"""The fp32 arithmetic that several references share."""

import math

import torch
from torch import Tensor


def rms_norm(x: Tensor, gain: Tensor) -> Tensor:
    return x * (x.square().mean(-1, keepdim=True) + 1e-6).rsqrt() * gain


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat([-second, first], -1) * sin


def rotate_interleaved(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    return rotate(torch.cat([x[..., 0::2], x[..., 1::2]], -1), cos, sin)


def angles(*shape: int) -> dict[str, Tensor]:
    halves = torch.rand(*shape[:-1], shape[-1] // 2) * 2 * math.pi
    both = torch.cat([halves, halves], -1)
    return {"cos": both.cos().bfloat16(), "sin": both.sin().bfloat16()}


def attend(
    query: Tensor, key: Tensor, value: Tensor, seen: Tensor, scale: float
) -> tuple[Tensor, Tensor]:
    """One request, `[tokens, heads, D]`. Query `i` sees `seen[i]` keys; with none, it gets NaN."""
    key, value = (
        part.repeat_interleave(query.shape[1] // key.shape[1], 1) for part in (key, value)
    )
    scores = torch.einsum("qhd,khd->qhk", query, key) * scale
    scores.masked_fill_(torch.arange(len(key)) >= seen[:, None, None], -math.inf)
    lse = scores.logsumexp(-1, keepdim=True).masked_fill(seen[:, None, None] <= 0, math.nan)
    return torch.einsum("qhk,khd->qhd", scores.softmax(-1), value), lse


def joined(part: Tensor, rope: Tensor | None) -> Tensor:
    return part if rope is None else torch.cat([part, rope], -1)


def packed(*shape: int) -> Tensor:
    """Random rows of a sparse layer's int8 cache."""
    levels = torch.randint(-127, 128, (*shape, 512), dtype=torch.int8)
    ropes, scales = torch.randn(*shape, 64).bfloat16(), (0.5 + torch.rand(*shape, 4)) / 73
    return torch.cat([levels, ropes.view(torch.int8), scales.view(torch.int8)], -1)


def unpacked(rows: Tensor) -> tuple[Tensor, Tensor]:
    """The dequantized latents and the RoPE keys of packed int8 rows."""
    levels, ropes, scales = (part.contiguous() for part in rows.split([512, 128, 16], -1))
    latents = levels.view(-1, 128) * reinterpreted(scales.view(-1, 4), torch.float32).view(-1, 1)
    ropes = reinterpreted(ropes.view(-1, 2), torch.bfloat16)
    return latents.view(levels.shape), ropes.view(*rows.shape[:-1], 64)


def reinterpreted(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Flat, since GE and PyTorch give the result different shapes."""
    return x.view(dtype).view(-1)


def from_strips(cache: Tensor, strip: int) -> Tensor:
    """`[blocks, 128, 1, D]`, from a cache that holds `strip` channels of a block at a time."""
    by_token = cache.view(len(cache), -1, 128, strip).transpose(1, 2)
    return by_token.reshape(len(cache), 128, 1, -1)
