"""Shards the embedding and the LM head along the vocabulary."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from typing_extensions import override
from vllm.model_executor.layers.vocab_parallel_embedding import (
    ParallelLMHead,
    VocabParallelEmbedding,
)

from vllm_ascend_mtp.compat.process_groups import as_tp_group
from vllm_ascend_mtp.layers.vocabulary import (
    AscendEmbedding,
    AscendLogitsProcessor,
    candidates,
    winners,
)
from vllm_ascend_mtp.sharding.group import groups, padded, sum_of_shards, swap

Head = Callable[[Tensor], Tensor]


class ShardedEmbedding(AscendEmbedding):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs, parallel_group=groups["embedding"])

    @override
    def forward(self, input_: Tensor) -> Tensor:
        return sum_of_shards(self.parallel_group, self._for_every_rank, input_)

    def _for_every_rank(self, ids: Tensor) -> Tensor:
        return self.own_vectors(self.parallel_group.all_gather(ids, dim=0))


class ShardedHead(ParallelLMHead):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        with as_tp_group(groups["lmhead"]):
            super().__init__(*args, **kwargs)
        self.parallel_group = groups["lmhead"]


class ShardedLogitsProcessor(AscendLogitsProcessor):
    """All ranks of the group must pass the same number of rows."""

    @override
    def _get_logits(
        self,
        hidden_states: Tensor,
        lm_head: VocabParallelEmbedding,
        embedding_bias: Tensor | None,
        skip_gather: bool = False,
    ) -> Tensor:
        group = lm_head.parallel_group
        logits = self._apply_head(lm_head, group.all_gather(hidden_states, dim=0), embedding_bias)
        return swap(group, logits).transpose(0, 1).flatten(1)[:, : self.org_vocab_size]

    @override
    def get_top_tokens(
        self,
        lm_head: VocabParallelEmbedding,
        hidden_states: Tensor,
        embedding_bias: Tensor | None = None,
    ) -> Tensor:
        group = lm_head.parallel_group
        logits = self.own_logits(lm_head, group.all_gather(hidden_states, dim=0), embedding_bias)
        return winners(swap(group, candidates(logits, lm_head)))


@contextmanager
def head_on_demand(head: Head, states: Tensor) -> Iterator[Head]:
    """Yields an LM head that each rank may call any number of times, with any number of rows.

    The hosts agree on each call's size. On exit, a rank joins the other ranks' remaining calls with
    zeros of the same dtype and width as `states`.
    """
    if "lmhead" not in groups:
        yield head
        return
    yield partial(_call_together, head)
    while count := _most_rows(0):
        head(states.new_zeros(count, states.shape[1]))


def _call_together(head: Head, states: Tensor) -> Tensor:
    return head(padded(states, _most_rows(len(states))))[: len(states)]


def _most_rows(own: int) -> int:
    counts = torch.tensor([own], dtype=torch.int32)
    dist.all_reduce(counts, dist.ReduceOp.MAX, groups["lmhead"].cpu_group)
    return int(counts)
