"""Helpers for the fused attention operators that decode and prefill both use."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple, TypeVar

import torch
import torch.nn.functional as F
import torch_npu

FULL_MASK = 0
CAUSAL = 3
TREE = 9
_CAUSAL_MASK_SIDE = 2048
_MAX_MERGED = 16
_MAX_TRANSPOSED_ROW = 65535


class Queries(NamedTuple):
    query: torch.Tensor
    query_rope: torch.Tensor | None = None
    dequant_scale_query: torch.Tensor | None = None
    """`[..., heads, 1]`, for an int8 query."""


class Keys(NamedTuple):
    key: torch.Tensor
    value: torch.Tensor
    key_rope: torch.Tensor | None = None


class Partial(NamedTuple):
    """Attention over some of the keys: `[..., D]` outputs and their `[..., 1]` log-sum-exp."""

    out: torch.Tensor
    lse: torch.Tensor


Parts = TypeVar("Parts", Queries, Keys)


def each(parts: Parts, change: Callable[[torch.Tensor], torch.Tensor]) -> Parts:
    """Applies `change` to each of the parts that is not None."""
    changed: list[Any] = [None if part is None else change(part) for part in parts]
    return type(parts)(*changed)


def needs_heads_first(tokens: torch.Tensor) -> bool:
    """Whether `[..., heads, D]` rows are too long for the batched matmul to transpose."""
    return tokens.shape[-2] * tokens.shape[-1] > _MAX_TRANSPOSED_ROW


def project_heads(tokens: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    """`[tokens, heads, A]` times `[heads, A, B]`."""
    order = [1, 0, 2]
    if needs_heads_first(tokens):
        tokens, order = tokens.transpose(0, 1), [0, 1, 2]
    return torch_npu.npu_transpose_batchmatmul(
        tokens.contiguous(), weight, perm_x1=order, perm_x2=[0, 1, 2], perm_y=[1, 0, 2]
    )


def pad_heads(queries: Queries) -> Queries:
    """Pads the number of heads to a power of two, which absorbed MLA attention requires."""
    heads = queries.query.shape[-2]
    missing = (1 << (heads - 1).bit_length()) - heads
    return each(queries, lambda part: F.pad(part, (0, 0, 0, missing))) if missing else queries


@cache
def causal_mask(device: torch.device) -> torch.Tensor:
    """The operator's causal mode takes this fixed-size mask, whatever the sequence lengths are."""
    return torch.ones(_CAUSAL_MASK_SIDE, _CAUSAL_MASK_SIDE, dtype=torch.bool).triu(1).to(device)


def merge(parts: list[Partial]) -> Partial:
    """Merges partial results into the attention over all their keys, in fp32."""
    if len(parts) > _MAX_MERGED:
        return merge([merge(parts[:_MAX_MERGED]), *parts[_MAX_MERGED:]])
    first = parts[0]
    out, lse = torch_npu.npu_attention_update(
        [part.lse.contiguous().view(-1) for part in parts],
        [part.out.float().contiguous().flatten(0, -2) for part in parts],
        1,
    )
    return Partial(out.view(first.out.shape), lse.view(first.lse.shape))


def reinterpreted(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Views the same bytes as `dtype`.

    torchair's Bitcast needs each wide element in a row of its own, hence the two reshapes.
    """
    together = max(dtype.itemsize // tensor.element_size(), 1)
    return tensor.contiguous().view(-1, together).view(dtype).view(*tensor.shape[:-1], -1)


def join(outputs: list[torch.Tensor], num_tokens: int) -> torch.Tensor:
    """Concatenates the outputs, and appends zeros for the padding up to `num_tokens`."""
    if (padding := num_tokens - sum(len(out) for out in outputs)) > 0:
        outputs = [*outputs, outputs[0].new_zeros(padding, *outputs[0].shape[1:])]
    return outputs[0] if len(outputs) == 1 else torch.cat(outputs)
