"""What the fused operators should compute, in fp32 on the host."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

# Prime, so that no tile of a kernel lines up with it.
_PERIOD = 127


class Matrix:
    """A quantized weight with a scale per output.

    Its rows repeat, so any size is cheap to apply.
    """

    def __init__(self, inputs: int, outputs: int, generator: torch.Generator, bits: int) -> None:
        most = 2 ** (bits - 1) - 1
        shape = _PERIOD, inputs
        self._rows = torch.randint(-most, most + 1, shape, dtype=torch.int8, generator=generator)
        self._row_of_output = torch.arange(outputs) % _PERIOD
        self.scale = (1 + torch.rand(outputs, generator=generator)) / (most * inputs**0.5)

    def levels(self) -> Tensor:
        """`[outputs, inputs]`."""
        return self._rows.index_select(0, self._row_of_output)

    def floats(self) -> Tensor:
        return self.levels() * self.scale[:, None]

    def __call__(self, x: Tensor) -> Tensor:
        return (x @ self._rows.float().T)[..., self._row_of_output] * self.scale


def rms_norm(x: Tensor, norm: Any) -> Tensor:
    return F.rms_norm(x, x.shape[-1:], norm.weight.cpu().float(), norm.variance_epsilon)


def swiglu(x: Tensor) -> Tensor:
    gate, up = x.chunk(2, -1)
    return F.silu(gate) * up


def rotate(x: Tensor, angles: list[Tensor], interleaved: bool) -> Tensor:
    """Apply RoPE to the leading channels. Like the operators, it de-interleaves the pairs."""
    cos, sin = angles
    turning, rest = x.tensor_split([cos.shape[-1]], -1)
    first, second = (turning[..., ::2], turning[..., 1::2]) if interleaved else turning.chunk(2, -1)
    turned = torch.cat([first, second], -1) * cos + torch.cat([-second, first], -1) * sin
    return torch.cat([turned, rest], -1)


def attend(
    query: Tensor, key: Tensor, value: Tensor, seen: Tensor, scale: float, zeros: Tensor | int = 0
) -> tuple[Tensor, Tensor]:
    """Outputs and sums of exponentials, for `[..., tokens, heads, D]` inputs.

    `seen` is `[..., queries, keys]`. Each query also sees `zeros` entries that are all zero.
    """
    grouped = query.unflatten(-2, (key.shape[-2], -1))
    weights = (torch.einsum("...qngd,...knd->...qngk", grouped, key) * scale).exp()
    weights *= seen[..., None, None, :]
    total = weights.sum(-1, keepdim=True) + torch.as_tensor(zeros)[..., None, None, None]
    out = torch.einsum("...qngk,...knd->...qngd", weights / total, value)
    return out.flatten(-3, -2), total.flatten(-3, -2)


def delta_rule(
    state: Tensor, query: Tensor, key: Tensor, value: Tensor, gate: Tensor, beta: Tensor
) -> Iterator[tuple[Tensor, Tensor]]:
    """For each token of one sequence, its output and the `[heads, Dv, Dk]` state after it."""
    query, key = (part.repeat_interleave(len(state) // key.shape[1], 1) for part in (query, key))
    for q, k, v, g, b in zip(query, key, value, gate, beta, strict=True):
        state = state * g.exp()[:, None, None]
        correction = b[:, None] * (v - torch.einsum("hvk,hk->hv", state, k))
        state = state + torch.einsum("hv,hk->hvk", correction, k)
        yield torch.einsum("hvk,hk->hv", state, q) * q.shape[-1] ** -0.5, state
