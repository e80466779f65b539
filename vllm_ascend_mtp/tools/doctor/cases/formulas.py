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
