"""Adds long runs of prompt tokens, whose lengths the host knows, to the plan of a step's rows."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from vllm.config import VllmConfig
from vllm.distributed import get_dcp_group
from vllm.utils.torch_utils import async_tensor_h2d

from vllm_ascend_mtp.attention import context
from vllm_ascend_mtp.attention.plan import AttentionPlan, ContextChunk, PrefillMetadata
from vllm_ascend_mtp.attention.shard import Shard
from vllm_ascend_mtp.attention.sparse_prefill import SparsePlanner
from vllm_ascend_mtp.attention.visibility import Visibility
from vllm_ascend_mtp.config.caches import has_int8_latents


def cache_shard(config: VllmConfig) -> Shard:
    group = get_dcp_group()
    interleave = config.parallel_config.cp_kv_cache_interleave_size
    return Shard(group.world_size, group.rank_in_group, interleave)


def context_workspace(config: VllmConfig) -> int:
    """How many tokens of cached context a prefill expands at a time, whatever its length."""
    unit = config.cache_config.block_size * config.parallel_config.decode_context_parallel_size
    return -(-config.scheduler_config.max_num_batched_tokens // unit) * unit


class Spans(NamedTuple):
    starts: np.ndarray
    query_lens: np.ndarray
    gathered: np.ndarray
    """How many cached positions to read. Those from `starts` on are for other ranks' sake."""
    block_table: np.ndarray


def add_spans(
    plan: AttentionPlan, spans: Spans, visibility: Visibility, config: VllmConfig
) -> None:
    device, query_ends = plan.slot_mapping.device, np.cumsum(spans.query_lens)
    if plan.sparse is not None:
        planner = SparsePlanner(config, visibility.shard)
        plan.sparse_prefill = planner.plan(plan.sparse.num_tokens, spans, device)
        return
    assert plan.paged is not None
    chunks = context.plan_chunks(
        spans.starts,
        replace(visibility.shard, rank=0).count(spans.gathered),
        spans.query_lens,
        visibility.shard,
        visibility.block_size,
        context_workspace(config),
    )
    first = plan.paged.num_tokens
    plan.prefill = PrefillMetadata(
        slice(first, first + int(query_ends[-1])),
        query_ends.tolist(),
        [_upload(chunk, spans.block_table, device, config) for chunk in chunks],
    )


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
        queries=upload(chunk.queries),
        query_ends=chunk.query_ends,
        key_ends=chunk.key_ends,
        **by_blocks,
    )
