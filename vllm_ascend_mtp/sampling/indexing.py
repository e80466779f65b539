"""Tensor equivalents of the masked loads and stores in vLLM's Triton kernels.

A masked lane is still used as an index here, so each helper keeps it in range and without effect.
They use only operations that CANN keeps off the AI CPU. docs/simulator.md lists those to avoid.
"""

import torch
from torch import Tensor


def arange(count: int, like: Tensor) -> Tensor:
    return torch.arange(count, device=like.device)


def locate(boundaries: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The span that each of `count` packed items lies in, and its offset there.

    Items past the last boundary get the last span, at an offset of its length or more.
    """
    boundaries = boundaries.long()
    items = arange(count, boundaries)
    spans = (boundaries[1:-1] <= items[:, None]).sum(1)
    return spans, items - boundaries[spans]


def read_clamped(table: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    return table[torch.broadcast_tensors(rows, columns.clamp(0, table.shape[1] - 1))]


def put_where_(target: Tensor, index: tuple[Tensor, ...], live: Tensor, values: Tensor) -> None:
    """Store integers at the live lanes of `index`, which must be distinct.

    It adds differences, so a dead lane may share its index with a live one.
    """
    places = _flatten_index(target, index)
    add_at_(target.view(-1), (places,), (values - target.view(-1)[places]) * live)


def add_at_(target: Tensor, index: tuple[Tensor, ...], amounts: Tensor) -> None:
    """Add integers to a contiguous target, which must be small unless it is int32."""
    places = _flatten_index(target, index).expand_as(amounts).flatten()
    if target.dtype == torch.int32:
        target.view(-1).index_add_(0, places, amounts.int().flatten())
        return
    changes = target.new_zeros(target.shape, dtype=torch.int32)
    add_at_(changes.view(-1), (places,), amounts.flatten())
    target.add_(changes)


def _flatten_index(target: Tensor, index: tuple[Tensor, ...]) -> Tensor:
    places = index[0]
    for size, inner in zip(target.shape[1:], index[1:], strict=True):
        places = places * size + inner
    return places


def is_token(token_ids: Tensor, vocab_size: int) -> Tensor:
    return (token_ids >= 0) & (token_ids < vocab_size)


def add_at_tokens_(rows: Tensor, token_ids: Tensor, live: Tensor, amounts: Tensor) -> None:
    """Add `amounts` to each row at its live `token_ids`, skipping ids outside the row."""
    dead = ~(live & is_token(token_ids, rows.shape[1]))
    amounts = amounts.to(rows.dtype).masked_fill(dead, 0)
    rows.scatter_add_(1, token_ids.int().masked_fill(dead, 0).long(), amounts)


def mark_tokens(token_ids: Tensor, live: Tensor, vocab_size: int) -> Tensor:
    """A `[rows, vocab_size]` mask, true at each row's live `token_ids`."""
    dead = ~(live & is_token(token_ids, vocab_size))
    marks = live.new_zeros(len(token_ids), vocab_size + 1, dtype=torch.int8)
    marks.scatter_(1, token_ids.int().masked_fill(dead, vocab_size).long(), 1)
    return marks.view(torch.bool)[:, :vocab_size]
