"""Trades a TP rank's heads of all packed tokens for all heads of a share of them, and back."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from torch import Tensor
from vllm.distributed import get_tp_group

from vllm_ascend_mtp.attention.context import ranges


class Deal(NamedTuple):
    """Each span is cut into 2N equal pieces, and rank r takes pieces r and 2N - 1 - r.

    The indexer's work grows with the position, and this evens it out. The last pieces overlap
    where the count does not divide, so no rank is empty and none needs padding.
    """

    offsets: np.ndarray
    """`[ranks, 2 * spans]`: where each piece starts in its span."""
    counts: np.ndarray
    tokens: np.ndarray
    """`[ranks, share]`"""

    @classmethod
    def of(cls, span_lengths: np.ndarray, ranks: int) -> Deal:
        counts, lengths = (-(-span_lengths // (2 * ranks))).repeat(2), span_lengths.repeat(2)
        early = np.arange(ranks)
        pieces = np.tile(np.stack([early, 2 * ranks - 1 - early], axis=1), len(span_lengths))
        offsets = np.minimum(pieces * counts, lengths - counts)
        firsts = (np.cumsum(span_lengths) - span_lengths).repeat(2) + offsets
        return cls(offsets, counts, np.stack([ranges(own, counts) for own in firsts]))

    @property
    def places(self) -> np.ndarray:
        """Where each token first appears among those of all ranks."""
        return np.unique(self.tokens, return_index=True)[1]


class TokenSplit(NamedTuple):
    """A deal's `tokens` and `places`, on the device."""

    dealt: Tensor
    places: Tensor

    def own(self, tokens: Tensor) -> Tensor:
        return tokens.index_select(0, self.dealt[get_tp_group().rank_in_group])

    def by_tokens(self, own_heads: Tensor) -> Tensor:
        """`[tokens, heads of a rank, D]` to `[share, heads, D]`."""
        outgoing = own_heads.index_select(0, self.dealt.flatten()).unflatten(0, self.dealt.shape)
        return all_to_all(outgoing).transpose(0, 1).contiguous().flatten(1, 2)

    def by_heads(self, own_tokens: Tensor) -> Tensor:
        outgoing = own_tokens.unflatten(1, (len(self.dealt), -1)).transpose(0, 1).contiguous()
        return all_to_all(outgoing).flatten(0, 1).index_select(0, self.places)


def all_to_all(outgoing: Tensor) -> Tensor:
    return get_tp_group().device_communicator.all_to_all_single(outgoing)
