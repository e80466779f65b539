"""Redistributes packed tokens across TP ranks, from a split by heads to one by tokens and back."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from torch import Tensor
from vllm.distributed import get_tp_group

from vllm_ascend_mtp.attention.context import ranges
from vllm_ascend_mtp.attention.fused import Queries, each, project_heads

Attend = Callable[[Queries], Tensor]
"""Attention in the latent space."""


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
    """A `Deal`'s `tokens` and `places`, on the device."""

    dealt: Tensor
    places: Tensor

    def own(self, tokens: Tensor) -> Tensor:
        return tokens.index_select(0, self.dealt[get_tp_group().rank_in_group])

    def attend(self, attend: Attend, queries: Queries, key_up: Tensor, value_up: Tensor) -> Tensor:
        """As `attend_by_heads`, but `attend` gets all heads of this rank's share."""
        if _weights_move_less(self.dealt.shape[1], key_up, value_up):
            ups = (get_tp_group().all_gather(up, dim=0) for up in (key_up, value_up))
            return self._by_heads(attend_by_heads(attend, each(queries, self._by_tokens), *ups))

        def on_share(absorbed: Queries) -> Tensor:
            return self._by_heads(attend(each(absorbed, self._by_tokens)))

        return attend_by_heads(on_share, queries, key_up, value_up)

    def _by_tokens(self, own_heads: Tensor) -> Tensor:
        """`[tokens, heads of a rank, D]` to `[share, heads, D]`."""
        outgoing = own_heads.index_select(0, self.dealt.flatten()).unflatten(0, self.dealt.shape)
        return all_to_all(outgoing).transpose(0, 1).contiguous().flatten(1, 2)

    def _by_heads(self, own_tokens: Tensor) -> Tensor:
        outgoing = own_tokens.unflatten(1, (len(self.dealt), -1)).transpose(0, 1).contiguous()
        return all_to_all(outgoing).flatten(0, 1).index_select(0, self.places)


def attend_by_heads(attend: Attend, queries: Queries, key_up: Tensor, value_up: Tensor) -> Tensor:
    out = attend(queries._replace(query=project_heads(queries.query, key_up)))
    return project_heads(out, value_up)


def all_to_all(outgoing: Tensor) -> Tensor:
    return get_tp_group().device_communicator.all_to_all_single(outgoing)


def _weights_move_less(share: int, key_up: Tensor, value_up: Tensor) -> bool:
    """Whether gathering the weights moves less data than exchanging heads in the latent space.

    Heads are narrower outside the latent space, but exchanging them there needs all ranks' weights.
    """
    (_, nope, latent), value = key_up.shape, value_up.shape[-1]
    return latent * (nope + value) < share * (2 * latent - nope - value)
