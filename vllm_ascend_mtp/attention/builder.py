"""Plans dense attention for packed prompt tokens, whose lengths the host knows."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import torch
from vllm.config import VllmConfig
from vllm.distributed import get_dcp_group
from vllm.utils.torch_utils import async_tensor_h2d

from vllm_ascend_mtp.attention import context
from vllm_ascend_mtp.attention.budget import ABSORBED_WIDTH, Budget
from vllm_ascend_mtp.attention.fused import causal_mask
from vllm_ascend_mtp.attention.plan import AttentionPlan, ContextChunk, Padding, PagedMetadata
from vllm_ascend_mtp.attention.shard import NO_SLOT, Shard
from vllm_ascend_mtp.attention.visibility import Visibility
from vllm_ascend_mtp.config.caches import has_int8_latents
from vllm_ascend_mtp.graphs.acl import HostLengths


def cache_shard(config: VllmConfig) -> Shard:
    group = get_dcp_group()
    interleave = config.parallel_config.cp_kv_cache_interleave_size
    return Shard(group.world_size, group.rank_in_group, interleave)


class Spans(NamedTuple):
    starts: np.ndarray
    query_lens: np.ndarray
    gathered: np.ndarray
    """How many cached positions to read. Those from `starts` on are read only for other ranks."""
    block_table: np.ndarray


def plan_absorbed(
    slots: np.ndarray, spans: Spans, visibility: Visibility, device: torch.device
) -> AttentionPlan:
    """Lays the spans out as rows of `ABSORBED_WIDTH` queries, with exact lengths.

    Padding goes in front, so that no row reads past its span. Under DCP it goes at the end, because
    a row then attends to its own keys separately, and they must start at its first query.
    """
    shard, counts = visibility.shard, spans.query_lens
    rows = -(-counts // ABSORBED_WIDTH)
    padded = rows * ABSORBED_WIDTH
    lead = (padded - counts) * (shard.size == 1)
    offsets = context.ranges(-lead, padded)
    starts = spans.starts.repeat(rows) + offsets[::ABSORBED_WIDTH]
    lengths, sees_nothing = starts + ABSORBED_WIDTH, None
    if shard.size > 1:
        lengths = shard.count(starts)
        sees_nothing = async_tensor_h2d(lengths == 0, device=device)[:, None]
    table = async_tensor_h2d(spans.block_table.repeat(rows, axis=0), device=device)
    host_lengths = HostLengths(lengths.tolist())
    paged = PagedMetadata(
        ABSORBED_WIDTH, table, host_lengths, None, sees_nothing, causal_mask(device)
    )
    places = context.ranges(np.cumsum(padded) - padded + lead, counts)
    padded_slots = np.full(len(offsets), NO_SLOT)
    padded_slots[places] = slots
    plan = AttentionPlan(async_tensor_h2d(padded_slots, device=device), paged)
    if len(offsets) > len(places):
        firsts = np.cumsum(counts) - counts
        sources = firsts.repeat(padded) + offsets.clip(0, counts.repeat(padded) - 1)
        plan.padding = Padding(*(async_tensor_h2d(at, device=device) for at in (sources, places)))
    return plan


def plan_context(
    prompts: Spans, visibility: Visibility, config: VllmConfig, device: torch.device
) -> list[ContextChunk]:
    """Plans the attention of each prompt's queries to the tokens cached before its start."""
    chunks = context.plan_chunks(
        prompts.starts,
        prompts.query_lens,
        visibility.shard,
        visibility.block_size,
        Budget.of(config).context_tokens,
    )
    return [_upload(chunk, prompts.block_table, device, config) for chunk in chunks]


def _upload(
    chunk: context.Chunk, block_table: np.ndarray, device: torch.device, config: VllmConfig
) -> ContextChunk:
    def upload(values: np.ndarray, dtype: torch.dtype = torch.int64) -> torch.Tensor:
        return async_tensor_h2d(values, device=device, dtype=dtype)

    by_blocks = {}
    if has_int8_latents(config):
        size = config.cache_config.block_size
        counts = -(-chunk.counts // size)
        places = chunk.requests.repeat(counts), context.ranges(chunk.offsets // size, counts)
        entries = context.ranges((np.cumsum(counts) - counts) * size, chunk.counts)
        by_blocks = {"blocks": upload(block_table[places]), "entries": upload(entries)}
    return ContextChunk(
        block_table=upload(block_table[chunk.requests], torch.int32),
        offsets=upload(chunk.offsets, torch.int32),
        counts=upload(chunk.counts, torch.int32),
        size=int(chunk.counts.sum()),
        keep=None if chunk.keep is None else upload(chunk.keep),
        queries=chunk.queries,
        query_ends=chunk.query_ends,
        key_ends=chunk.key_ends,
        **by_blocks,
    )
