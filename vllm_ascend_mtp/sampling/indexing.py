"""What a Triton kernel does with program ids and masks, said with whole tensors.

A masked lane still indexes here, so every helper keeps such lanes in range and harmless.
"""

import torch
from torch import Tensor


def arange(count: int, like: Tensor) -> Tensor:
    return torch.arange(count, device=like.device)


def span_lengths(boundaries: Tensor) -> Tensor:
    return boundaries[1:] - boundaries[:-1]


def locate(boundaries: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The span that each of `count` packed items lies in, and its offset there.

    Items past the last boundary get the last span, at an offset of its length or more.
    """
    boundaries = boundaries.long()
    items = arange(count, boundaries)
    spans = torch.searchsorted(boundaries[1:], items, right=True)
    spans.clamp_(max=len(boundaries) - 2)
    return spans, items - boundaries[spans]


def read_clamped(table: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    return table[rows, columns.clamp(0, table.shape[1] - 1)]


def copy_where_(target: Tensor, live: Tensor, values: Tensor) -> None:
    target.copy_(torch.where(live, values, target))


def put_where_(target: Tensor, index: tuple[Tensor, ...], live: Tensor, values: Tensor) -> None:
    """Store integers at the live lanes of `index`, which must be distinct.

    It adds differences, so a dead lane may share its index with a live one.
    """
    add_at_(target, index, (values - target[index]) * live)


def add_at_(target: Tensor, index: tuple[Tensor, ...], amounts: Tensor) -> None:
    """`index_put_` with `accumulate`, which torchair cannot convert, for a contiguous target."""
    flat = index[0].long()
    for size, inner in zip(target.shape[1:], index[1:], strict=True):
        flat = flat * size + inner
    flat = flat.expand_as(amounts).flatten()
    target.view(-1).scatter_add_(0, flat, amounts.to(target.dtype).flatten())


def is_token(token_ids: Tensor, vocab_size: int) -> Tensor:
    return (token_ids >= 0) & (token_ids < vocab_size)


def add_at_tokens_(rows: Tensor, token_ids: Tensor, live: Tensor, amounts: Tensor) -> None:
    """Add `amounts` to each row at its live `token_ids`, skipping ids outside the row."""
    dead = ~(live & is_token(token_ids, rows.shape[1]))
    amounts = amounts.to(rows.dtype).masked_fill(dead, 0)
    rows.scatter_add_(1, token_ids.long().masked_fill(dead, 0), amounts)


def mark_tokens(token_ids: Tensor, live: Tensor, vocab_size: int) -> Tensor:
    """A `[rows, vocab_size]` mask, true at each row's live `token_ids`."""
    dead = ~(live & is_token(token_ids, vocab_size))
    marks = live.new_zeros(len(token_ids), vocab_size + 1)
    marks.scatter_(1, token_ids.long().masked_fill(dead, vocab_size), True)
    return marks[:, :vocab_size]
