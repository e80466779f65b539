"""Sparse attention under DCP.

With a paged cache, the indexer returns no scores and the sparse operator returns no log-sum-exp, so
neither result can be merged across shards. Instead, each rank copies out its best candidates and
scores them again, and the ranks agree on the global top k. Dense attention over each rank's part of
that selection gives the partial results. All shapes are static, and the host reads no length.
"""

from __future__ import annotations

from functools import partial

import torch
from vllm.distributed import get_dcp_group

from vllm_ascend_mtp.attention.fused import FULL_MASK, Keys, Queries, each, join, merge
from vllm_ascend_mtp.attention.indexer import NO_ENTRY, Indexer, IndexQueries
from vllm_ascend_mtp.attention.latents import Latents
from vllm_ascend_mtp.attention.paged import across_shards, over_own
from vllm_ascend_mtp.attention.plan import SparseMetadata

# Each token copies out top-k entries: 2.4 MB at DeepSeek's sizes.
TOKENS_AT_A_TIME = 128
# Masked entries are read from here, as they must be finite. No request has this slot, and padding
# is written to slot 0.
_EMPTY_SLOT = 1


def select(
    indexer: Indexer, queries: IndexQueries, lengths: torch.Tensor, metadata: SparseMetadata
) -> torch.Tensor:
    """This rank's flat cache slots, with `NO_ENTRY` anywhere among them.

    `lengths` say how many of the rank's entries each token sees.
    """
    assert metadata.owners is not None
    runs = [
        _select(
            indexer,
            IndexQueries(queries.query[run], queries.weights[run]),
            metadata.block_table.index_select(0, metadata.owners[run]),
            lengths[run].int(),
        )
        for run in _runs(metadata.num_tokens)
    ]
    return join(runs, metadata.num_tokens)[:, None]


def attend(
    queries: Queries, cache: Latents, metadata: SparseMetadata, scale: float
) -> torch.Tensor:
    assert metadata.selection is not None
    runs = _runs(len(metadata.selection))
    if metadata.to_copy is None:
        metadata.to_copy = [_to_copy(metadata.selection[run]) for run in runs]
    outputs = [
        _attend(queries, cache, run, scale, *to_copy)
        for run, to_copy in zip(runs, metadata.to_copy, strict=True)
    ]
    return join(outputs, len(metadata.selection))


def _to_copy(selection: torch.Tensor) -> tuple[torch.Tensor, ...]:
    hidden = selection == NO_ENTRY
    return selection[:, 0].clamp(min=_EMPTY_SLOT), hidden, (~hidden).sum(dim=-1) == 0


def _attend(
    queries: Queries,
    cache: Latents,
    run: slice,
    scale: float,
    slots: torch.Tensor,
    hidden: torch.Tensor,
    sees_nothing: torch.Tensor,
) -> torch.Tensor:
    latents, ropes = cache.at(slots)
    over_copies = partial(
        over_own,
        keys=Keys(latents, latents, ropes),
        scale=scale,
        sparse_mode=FULL_MASK,
        atten_mask=hidden[:, None],
    )
    some = each(queries, lambda part: part[run, None])
    parts = across_shards(some, over_copies, sees_nothing)
    return merge(parts).out[:, 0].to(latents.dtype)


def _select(
    indexer: Indexer, queries: IndexQueries, table: torch.Tensor, lengths: torch.Tensor
) -> torch.Tensor:
    """Treats each token as a separate request, because causal mode is wrong on a shard."""
    ends = torch.arange(1, len(table) + 1, dtype=torch.int32, device=table.device)
    found = indexer.best(queries, table, ends, lengths.clamp(min=1))[:, 0]
    absent = (found < 0) | (found >= lengths[:, None])
    found, block_size = found.masked_fill(absent, 0), indexer.cache.entries.shape[1]
    # All int32: masking an int64 tensor would go to the AI CPU.
    slots = table.gather(1, (found // block_size).long()) * block_size + found % block_size

    scores = indexer.scores(queries, slots)
    dcp = get_dcp_group()
    all_scores = dcp.all_gather(scores.masked_fill(absent, -torch.inf), dim=1)
    winners = all_scores.topk(indexer.top_k).indices
    won = torch.zeros_like(all_scores).scatter(1, winners, 1.0).chunk(dcp.world_size, dim=1)
    return slots.masked_fill(absent | (won[dcp.rank_in_group] == 0), NO_ENTRY)


def _runs(tokens: int) -> list[slice]:
    return [slice(start, start + TOKENS_AT_A_TIME) for start in range(0, tokens, TOKENS_AT_A_TIME)]
