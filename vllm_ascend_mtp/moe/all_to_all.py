"""Sends each token only to the ranks of its experts. The host waits for the counts of rows."""

from __future__ import annotations

from collections import deque
from collections.abc import Generator, Iterator
from itertools import zip_longest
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
"""A generator that yields after starting a transfer on HCCL's stream, so other work can overlap it.

Every rank yields the same number of times.
"""
_Sorted = tuple[Tensor, Tensor, Tensor, Tensor]

ROUND_TOKENS = 2304
"""Each rank's tokens in a round: 2,048 plus a share of a step's rows. It bounds the workspace."""
_ROUNDS_AT_ONCE = 3
"""One round is being sent, one is at the experts, and one is being returned."""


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
        # A round of one token per rank always fits, so `run` cannot split the rounds forever.
        room = round_up(int(ROOM_FOR_SKEW * min(most_tokens, ROUND_TOKENS)), group.world_size)
        self.most_rows = room * top_k
        """The most rows that a rank sends or receives in a round."""

    def run(
        self, experts: Experts, most: int, tokens: Tensor, weights: Tensor, ids: Tensor
    ) -> Stages[Tensor]:
        """`most` is the largest of the ranks' numbers of tokens."""
        rounds = cdiv(most, ROUND_TOKENS)
        # A single round is sorted first, because sorting also counts its rows.
        ready = [self._sort(experts, tokens, ids)] if rounds == 1 else []
        while True:  # All ranks read the same counts, so they all choose the same number of rounds.
            counts = self.read_counts(ids, rounds, ready[0][2] if ready else None)
            received = np.add.reduceat(counts.sum(1), self.firsts[:-1], axis=1)
            busiest = int(max(received.max(), counts.sum(2).max()))
            if busiest <= self.most_rows:
                return self._in_rounds(experts, counts, ready, tokens, weights, ids)
            rounds, ready = cdiv(rounds * busiest, self.most_rows), []

    def run_fullest(self, experts: Experts, like: Tensor, passes: int) -> None:
        """Runs the largest messages and workspace of any routing, `passes` at a time."""
        ranks, rows = self.group.world_size, self.most_rows * _ROUNDS_AT_ONCE
        counts = np.zeros((_ROUNDS_AT_ONCE, ranks, self.firsts[-1]), np.int64)
        counts[..., self.firsts[:-1]] = self.most_rows // ranks
        ids = np.tile(np.array(self.firsts[:-1], np.int32), rows // ranks).reshape(-1, self.top_k)
        choices = like.new_zeros(ids.shape), async_tensor_h2d(ids, device=like.device)
        tokens = like.new_zeros(len(ids), like.shape[1])
        stages = [self._in_rounds(experts, counts, [], tokens, *choices) for _ in range(passes)]
        deque(zip_longest(*stages), maxlen=0)

    def read_counts(self, ids: Tensor, rounds: int, own: Tensor | None) -> np.ndarray:
        """`[rounds, ranks, experts]`: the rows that each rank sends each expert."""
        if own is None:
            size = rounds * cdiv(len(ids), rounds), self.firsts[-1]
            chosen = ids.new_zeros(size, dtype=torch.float32)
            chosen[: len(ids)].scatter_(1, ids.long(), 1)
            own = chosen.unflatten(0, (rounds, -1)).sum(1)
        table = self.group.all_gather(own.view(1, rounds, -1), dim=0).cpu().numpy()
        return table.astype(np.int64).swapaxes(0, 1)

    def _sort(self, experts: Experts, tokens: Tensor, ids: Tensor) -> _Sorted:
        count = self.firsts[-1]
        return sort_by_expert(tokens, ids, count, [0, count], experts.up.takes_int8)

    def _in_rounds(
        self, experts: Experts, counts: np.ndarray, ready: list[_Sorted], *routed: Tensor
    ) -> Stages[Tensor]:
        """The rounds are staggered, so that rows travel while the experts work on others."""
        size = cdiv(len(routed[0]), len(counts))
        results: list[Tensor] = []
        under_way: deque[Iterator[None]] = deque(maxlen=_ROUNDS_AT_ONCE)
        for turn in range(len(counts) + _ROUNDS_AT_ONCE - 1):
            if turn:
                yield
            if turn < len(counts):
                parts = (each[turn * size : (turn + 1) * size] for each in routed)
                under_way.appendleft(self._round(experts, counts[turn], ready, results, *parts))
            for stages in under_way:
                next(stages, None)
        return torch.cat(results) if len(results) > 1 else results[0]

    def _round(
        self,
        experts: Experts,
        counts: np.ndarray,
        ready: list[_Sorted],
        results: list[Tensor],
        tokens: Tensor,
        weights: Tensor,
        ids: Tensor,
    ) -> Stages[None]:
        """A rank may have no token left to send, and may get none."""
        rank, firsts, int8 = self.group.rank_in_group, self.firsts, experts.up.takes_int8
        by_rank = np.add.reduceat(counts, firsts[:-1], axis=1)
        sent, received = by_rank[rank].tolist(), by_rank[:, rank].tolist()
        if any(sent):
            rows, row_of_choice, _, scales = (
                ready.pop() if ready else self._sort(experts, tokens, ids)
            )
        else:
            rows = tokens.new_empty(tokens.shape, dtype=torch.int8 if int8 else None)
            scales = tokens.new_empty(0, dtype=torch.float32)
        # `payload` is rebound at each stage, so that the previous tensors are freed.
        payload = [rows, scales] if int8 else [rows]
        del rows
        payload = yield from self._swap(payload, sent, received)
        if any(received):
            payload = [_run_arrivals(experts, payload, counts[:, firsts[rank] : firsts[rank + 1]])]
        else:
            payload = [tokens[:0]]
        payload = yield from self._swap(payload, received, sent)
        if any(sent):
            results.append(sum_by_token(payload[0], row_of_choice, weights))

    def _swap(
        self, payload: list[Tensor], sent: list[int], received: list[int]
    ) -> Stages[list[Tensor]]:
        arrivals = [part.new_empty(sum(received), *part.shape[1:]) for part in payload]
        pending = [
            torch.distributed.all_to_all_single(
                arrival, part, received, sent, self.group.device_group, async_op=True
            )
            for arrival, part in zip(arrivals, payload, strict=True)
        ]
        yield
        for work in pending:
            assert work is not None
            work.wait()
        return arrivals


def _run_arrivals(experts: Experts, payload: list[Tensor], counts: np.ndarray) -> Tensor:
    """Rows arrive ordered by rank, then by expert, and return in that order. Clears `payload`."""
    ranks, local = counts.shape
    owners = np.tile(np.arange(local, dtype=np.int32), ranks).repeat(counts.ravel())
    ids = async_tensor_h2d(owners[:, None], device=payload[0].device)
    int8 = experts.up.takes_int8
    rows, places, totals, scales = sort_by_expert(
        payload[0], ids, local, [0, local], int8, payload[1] if int8 else None
    )
    payload.clear()
    rows = experts(rows, scales, totals, full=True)
    return sum_by_token(rows, places, None)
