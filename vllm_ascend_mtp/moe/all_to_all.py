"""Sends each token only to the ranks of its experts. The host waits for the counts of rows."""

from __future__ import annotations

from collections.abc import Generator
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor
from vllm.distributed.parallel_state import GroupCoordinator
from vllm.utils.math_utils import cdiv, round_up
from vllm.utils.torch_utils import async_tensor_h2d

from vllm_ascend_mtp.moe.exchange import ROOM_FOR_SKEW
from vllm_ascend_mtp.moe.experts import Experts
from vllm_ascend_mtp.moe.routing import first_experts, sort_by_expert, sum_by_token

T = TypeVar("T")
Stages = Generator[None, None, T]
"""Yields whenever rows have set out on HCCL's stream, so that other work can be queued beside them.

Every rank yields as often.
"""

ROUND_TOKENS = 4608
"""Of each rank at a time: a chunk of 4,096 tokens, and a step's rows."""


def to_the_end(stages: Stages[T]) -> T:
    try:
        while True:
            next(stages)
    except StopIteration as end:
        return end.value


class AllToAll:
    """The ranks may hold different numbers of tokens, from 1 to `most_tokens`."""

    def __init__(self, group: GroupCoordinator, experts: int, top_k: int, most_tokens: int) -> None:
        self.group, self.top_k = group, top_k
        self.firsts = first_experts(experts, group.world_size)
        # One token of every rank always fits, so cutting a round comes to an end.
        room = round_up(int(ROOM_FOR_SKEW * min(most_tokens, ROUND_TOKENS)), group.world_size)
        self.most_rows = room * top_k

    def run(
        self, experts: Experts, most: int, tokens: Tensor, weights: Tensor, ids: Tensor
    ) -> Stages[Tensor]:
        """`most` is the largest of the ranks' numbers of tokens."""
        return self._in_parts(cdiv(most, ROUND_TOKENS), experts, tokens, weights, ids)

    def run_fullest_round(self, experts: Experts, like: Tensor) -> None:
        """With the largest messages and the largest workspace that any routing can bring about."""
        ranks, count = self.group.world_size, self.most_rows // self.top_k
        ids = np.tile(np.array(self.firsts[:-1], np.int32), self.most_rows // ranks)
        on_device = async_tensor_h2d(ids.reshape(count, self.top_k), device=like.device)
        tokens, weights = (like.new_zeros(count, width) for width in (like.shape[1], self.top_k))
        to_the_end(self._round(experts, tokens, weights, on_device))

    def read_counts(self, counts: Tensor, rows: int) -> np.ndarray:
        """`[ranks, experts]`: what each rank sends each expert. This rank's add up to `rows`."""
        return self.group.all_gather(counts[None], dim=0).cpu().numpy()

    def _in_parts(self, parts: int, experts: Experts, *routed: Tensor) -> Stages[Tensor]:
        own, results = len(routed[0]), []
        step = cdiv(own, parts)
        for start in range(0, parts * step, step):
            # A rank that has run out of tokens sends its last one again.
            part = slice(min(start, own - 1), start + step)
            results.append((yield from self._round(experts, *(each[part] for each in routed))))
        return torch.cat(results)[:own] if parts > 1 else results[0]

    def _round(
        self, experts: Experts, tokens: Tensor, weights: Tensor, ids: Tensor
    ) -> Stages[Tensor]:
        rank, firsts, int8 = self.group.rank_in_group, self.firsts, experts.up.takes_int8
        rows, row_of_choice, counts, scales = sort_by_expert(
            tokens, ids, firsts[-1], [0, firsts[-1]], int8
        )
        by_expert = self.read_counts(counts, len(rows))
        by_rank = np.add.reduceat(by_expert, firsts[:-1], axis=1)
        # All ranks read the same table, so all of them cut the round, or none.
        if (parts := cdiv(int(by_rank.sum(0).max()), self.most_rows)) > 1:
            del rows
            return (yield from self._in_parts(parts, experts, tokens, weights, ids))
        sent, received = by_rank[rank].tolist(), by_rank[:, rank].tolist()
        # Each step takes the place of the one before, whose memory is then free.
        parcel = [rows, scales] if int8 else [rows]
        del rows
        parcel = yield from self._swap(parcel, sent, received)
        if any(received):
            parcel = [_run_arrivals(experts, parcel, by_expert[:, firsts[rank] : firsts[rank + 1]])]
        else:
            parcel = [tokens[:0]]
        parcel = yield from self._swap(parcel, received, sent)
        return sum_by_token(parcel[0], row_of_choice, weights)

    def _swap(
        self, parcel: list[Tensor], sent: list[int], received: list[int]
    ) -> Stages[list[Tensor]]:
        arrivals = [part.new_empty(sum(received), *part.shape[1:]) for part in parcel]
        pending = [
            torch.distributed.all_to_all_single(
                arrival, part, received, sent, self.group.device_group, async_op=True
            )
            for arrival, part in zip(arrivals, parcel, strict=True)
        ]
        yield
        for work in pending:
            work.wait()
        return arrivals


def _run_arrivals(experts: Experts, parcel: list[Tensor], counts: np.ndarray) -> Tensor:
    """Rows arrive by rank and then by expert, and go back so. It empties `parcel`."""
    ranks, local = counts.shape
    owners = np.tile(np.arange(local, dtype=np.int32), ranks).repeat(counts.ravel())
    ids = async_tensor_h2d(owners[:, None], device=parcel[0].device)
    rows, places, totals, scales = sort_by_expert(
        parcel[0], ids, local, [0, local], experts.up.takes_int8, *parcel[1:]
    )
    parcel.clear()
    rows = experts(rows, scales, totals, full=True)
    return sum_by_token(rows, places, None)
