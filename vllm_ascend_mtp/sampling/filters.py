"""Min-p, top-k and top-p, in that order, as a single threshold on each row's probabilities."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from vllm_ascend_mtp.sampling.groups import in_groups, pick_group

# Sorting takes about 20 bytes a logit, so a large batch goes in pieces of this many logits.
SORT_LOGITS = 1 << 26


class Filters(NamedTuple):
    """Each is `[rows, 1]`.

    A min-p of 0, a top-k of the vocabulary size and a top-p of 1 are off.
    """

    min_p: Tensor
    top_k: Tensor
    top_p: Tensor


class Cut(NamedTuple):
    """Tokens with a probability above `level` stay. Of ties, top-p may keep only the lowest ids."""

    level: Tensor
    """`[rows, 1]`"""
    places: Tensor
    """`[rows, groups]`: how many more tokens tied at `level` may stay, from this group on."""
    masses: Tensor
    """`[rows, groups]`: the total probability that stays in each group."""

    @classmethod
    def of(cls, probs: Tensor, filters: Filters, vocab_size: int) -> Cut:
        """`probs` are `[rows, groups, GROUP]` probabilities. Capturable."""
        step = max(SORT_LOGITS // vocab_size, 1)
        if len(probs) <= step:
            level, wanted = _find_level(probs, filters, vocab_size)
        else:
            pieces = zip(*(each.split(step) for each in (probs, *filters)), strict=True)
            found = [_find_level(piece, Filters(*own), vocab_size) for piece, *own in pieces]
            level, wanted = (torch.cat(parts) for parts in zip(*found, strict=True))
        above = torch.where(probs > level[:, None], probs, 0).sum(-1)
        tied = (probs == level[:, None]).sum(-1, dtype=torch.float32)
        needed = ((wanted - above.sum(-1, keepdim=True)) / level).ceil().clamp(min=1)
        places = needed - _sums_before(tied)
        return cls(level, places, above + level * torch.minimum(places.clamp(min=0), tied))

    def drops_in(self, group: Tensor, probs: Tensor) -> Tensor:
        """Which tokens are dropped, given the `[rows, GROUP]` probabilities of each row's group."""
        return _drops(probs, self.level, self.places.gather(1, group))

    def mask_(self, logits: Tensor, probs: Tensor, top_k: Tensor) -> None:
        """Masks the dropped logits over the whole vocabulary. Only processed logprobs need this."""
        vocab_size = logits.shape[1]
        dropped = _drops(probs, self.level[:, None], self.places[:, :, None])
        # Probabilities that underflow are all equal, so top-k has to compare the logits.
        kth = _kth(logits.sort(descending=True).values, top_k)
        logits.masked_fill_(dropped.flatten(1)[:, :vocab_size] | (logits < kth), -math.inf)


def _find_level(probs: Tensor, filters: Filters, vocab_size: int) -> tuple[Tensor, Tensor]:
    """The smallest probability that stays, and the mass that top-p needs (infinite if it is off).

    It sorts, because the vendor's operator takes no k above 1024 and is slower without a k.
    """
    descending = probs.flatten(1).sort(descending=True).values
    kth = _kth(descending, filters.top_k) * (filters.top_k < vocab_size)
    floor = torch.maximum(kth, descending[:, :1] * filters.min_p)
    ordered = in_groups(descending)
    before = _sums_before(ordered.sum(-1))

    group = _last(ordered[:, :, 0] >= floor)
    edge = pick_group(ordered, group)
    mass = before.gather(1, group) + (edge * (edge >= floor)).sum(-1, keepdim=True)
    wanted, is_off = mass * filters.top_p, filters.top_p >= 1

    group = _last(before < wanted)
    edge = pick_group(ordered, group)
    level = edge.gather(1, _last(_sums_before(edge) < wanted - before.gather(1, group)))
    level = torch.maximum(level.masked_fill(is_off, 0), floor)
    return level, wanted.masked_fill(is_off, math.inf)


def _drops(probs: Tensor, level: Tensor, places: Tensor) -> Tensor:
    tied = probs == level
    return (probs < level) | (tied & (tied.cumsum(-1, dtype=torch.float32) > places))


def _kth(descending: Tensor, top_k: Tensor) -> Tensor:
    return descending.gather(1, (top_k - 1).clamp(min=0).long())


def _sums_before(values: Tensor) -> Tensor:
    return values.cumsum(-1) - values


def _last(leading: Tensor) -> Tensor:
    """Where each row's leading true values end, or 0 if it has none."""
    return (leading.sum(-1, keepdim=True) - 1).clamp(min=0)
