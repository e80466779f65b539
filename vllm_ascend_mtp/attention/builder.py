"""The plan for a step that holds a prefill, from vLLM's description of the batch."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
import torch
from vllm.config import VllmConfig
from vllm.distributed import get_dcp_group
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.attention.backend import (
    AttentionCGSupport,
    AttentionMetadataBuilder,
    CommonAttentionMetadata,
)
from vllm.v1.kv_cache_interface import AttentionSpec

from vllm_ascend_mtp.attention import context
from vllm_ascend_mtp.attention.plan import (
    AttentionPlan,
    ContextChunk,
    PagedRows,
    PrefillRows,
    SparseRows,
)
from vllm_ascend_mtp.attention.shard import Shard
from vllm_ascend_mtp.attention.visibility import Visibility
from vllm_ascend_mtp.graphs.acl import HostLengths


def cache_shard(config: VllmConfig) -> Shard:
    group = get_dcp_group()
    interleave = config.parallel_config.cp_kv_cache_interleave_size
    return Shard(group.world_size, group.rank_in_group, interleave)


def context_workspace(config: VllmConfig) -> int:
    """How many tokens of cached context a prefill expands at a time, whatever its length."""
    unit = config.cache_config.block_size * config.parallel_config.decode_context_parallel_size
    return -(-config.scheduler_config.max_num_batched_tokens // unit) * unit


class PlanBuilder(AttentionMetadataBuilder[AttentionPlan]):
    """Short requests read the paged cache, be they prompts or drafts. Long ones are prompts."""

    _cudagraph_support = AttentionCGSupport.UNIFORM_BATCH
    visibility: Visibility
    """The runner's, which owns the one mask buffer."""

    def __init__(
        self,
        kv_cache_spec: AttentionSpec,
        layer_names: list[str],
        vllm_config: VllmConfig,
        device: torch.device,
    ) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        self._max_width = 1 + vllm_config.num_speculative_tokens
        self._uses_pcp = vllm_config.parallel_config.prefill_context_parallel_size > 1

    def build(
        self,
        common_prefix_len: int,
        common_attn_metadata: CommonAttentionMetadata,
        fast_build: bool = False,
    ) -> AttentionPlan:
        batch = common_attn_metadata
        ends = batch.query_start_loc_cpu.numpy().astype(np.int64)
        counts = np.diff(ends)
        # The drafter's later passes carry no request indices, and run whole on every PCP rank.
        split = self._uses_pcp and batch.req_idx is not None
        if self.visibility.sparse:
            return AttentionPlan(
                batch.slot_mapping, sparse=self._sparse(batch, counts), split=split
            )
        starts = batch.seq_lens_cpu_upper_bound.numpy() - counts
        halved = np.zeros(len(counts), dtype=bool)
        if split:
            same_request = np.diff(batch.req_idx) == 0
            halved = np.append(same_request, False) | np.append(False, same_request)
        is_long = (counts > self._max_width) | halved
        short = int(np.count_nonzero(~is_long))
        if is_long[:short].any():
            raise RuntimeError("vLLM no longer puts a batch's short requests first.")

        plan = AttentionPlan(batch.slot_mapping, split=split)
        if short:
            plan.paged = self._paged(batch, starts[:short], counts[:short], ends[:short])
        if short < len(counts):
            reach = replace(self.visibility.shard, rank=0).count(starts)
            if (whole := batch.dcp_local_seq_lens_cpu_upper_bound) is not None:
                # PCP ranks have different contexts, yet must all gather the same entries.
                reach = np.where(halved, whole.numpy(), reach)
            chunks = context.plan_chunks(
                starts[short:],
                reach[short:],
                counts[short:],
                self.visibility.shard,
                self.visibility.block_size,
                context_workspace(self.vllm_config),
            )
            plan.prefill = PrefillRows(
                slice(int(ends[short]), int(ends[-1])),
                np.cumsum(counts[short:]).tolist(),
                [self._upload(chunk, batch.block_table_tensor[short:]) for chunk in chunks],
            )
        return plan

    def _paged(
        self,
        batch: CommonAttentionMetadata,
        starts: np.ndarray,
        counts: np.ndarray,
        first_tokens: np.ndarray,
    ) -> PagedRows:
        requests, width = len(counts), int(counts.max())
        true_starts = (batch.seq_lens - batch.query_start_loc.diff())[:requests]
        if self.visibility.exact:
            starts = true_starts.cpu().numpy()
        rows = self.visibility.rows(
            true_starts[:, None] + torch.arange(width, device=self.device),
            batch.block_table_tensor[:requests],
            HostLengths(self.visibility.lengths(starts, width)),
        )
        if (counts < width).any():
            columns, last = np.arange(width), counts[:, None] - 1
            rows.pad = self._index((first_tokens[:, None] + np.minimum(columns, last)).ravel())
            rows.unpad = self._index(np.flatnonzero(columns <= last))
        return rows

    def _sparse(self, batch: CommonAttentionMetadata, counts: np.ndarray) -> SparseRows:
        owners = None
        if self.visibility.shard.size > 1:
            owners = self._index(np.repeat(np.arange(len(counts)), counts))
        return SparseRows(
            int(counts.sum()),
            batch.block_table_tensor[: len(counts)].contiguous(),
            batch.query_start_loc[1 : len(counts) + 1],
            batch.seq_lens[: len(counts)],
            owners,
        )

    def _upload(self, chunk: context.Chunk, block_table: torch.Tensor) -> ContextChunk:
        return ContextChunk(
            block_table=block_table.index_select(0, self._index(chunk.requests)),
            offsets=self._index(chunk.offsets, torch.int32),
            counts=self._index(chunk.counts, torch.int32),
            size=int(chunk.counts.sum()),
            keep=None if chunk.keep is None else self._index(chunk.keep),
            queries=self._index(chunk.queries),
            query_ends=chunk.query_ends,
            key_ends=chunk.key_ends,
        )

    def _index(self, values: np.ndarray, dtype: torch.dtype = torch.int64) -> torch.Tensor:
        return async_tensor_h2d(values, device=self.device, dtype=dtype)
