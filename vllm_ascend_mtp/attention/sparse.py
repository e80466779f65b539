"""Absorbed attention over the entries that an indexer selects, in prefill and decode alike."""

from __future__ import annotations

import torch
import torch_npu
from vllm.config import VllmConfig
from vllm.distributed import get_pcp_group
from vllm.model_executor.layers.mla import MLAModules
from vllm.model_executor.models.utils import extract_layer_index

from vllm_ascend_mtp.attention import sparse_shards
from vllm_ascend_mtp.attention.builder import cache_shard
from vllm_ascend_mtp.attention.fused import Keys, Queries, pad_heads
from vllm_ascend_mtp.attention.indexer import NO_ENTRY, Indexer, IndexQueries
from vllm_ascend_mtp.attention.plan import AttentionPlan, SparseMetadata
from vllm_ascend_mtp.config.limits import ATTENTION_WORKSPACE_BYTES, MLA_SIZES

_ABSORBED = 2


def drafts_share_selection(config: VllmConfig) -> bool:
    """Whether later draft passes attend to the entries that the first selected."""
    spec = config.speculative_config
    draft = spec and spec.draft_model_config.hf_config
    return hasattr(draft, "index_topk") and getattr(draft, "index_share_for_mtp_iteration", False)


class SparseAttention:
    def __init__(self, config: VllmConfig, parts: MLAModules, prefix: str) -> None:
        model = config.model_config.hf_text_config
        drafts = extract_layer_index(prefix) >= model.num_hidden_layers
        self.outlives_its_pass = drafts and drafts_share_selection(config)
        self._top_k = model.index_topk
        self._shard = cache_shard(config)
        if parts.indexer is not None:  # Other layers take the selection of one before them.
            self._indexer = Indexer(parts.indexer, parts.indexer_rotary_emb)

    def select(
        self,
        hidden_states: torch.Tensor,
        query_latent: torch.Tensor,
        positions: torch.Tensor,
        cos_sin: list[torch.Tensor],
        plan: AttentionPlan,
    ) -> torch.Tensor:
        indexer, metadata = self._indexer, plan.sparse
        assert metadata is not None
        queries, keys = indexer.project(hidden_states, query_latent, cos_sin)
        indexer.remember(
            get_pcp_group().all_gather(keys, dim=0) if plan.split else keys, plan.slot_mapping
        )
        queries = IndexQueries(*(part[: metadata.num_tokens] for part in queries))
        positions = positions[: metadata.num_tokens]
        if self._shard.size > 1:
            return sparse_shards.select(
                indexer, queries, self._shard.count(positions + 1), metadata
            )
        best = indexer.best(queries, metadata.block_table, metadata.query_ends, metadata.lengths)
        if self.outlives_its_pass:  # A later pass could see what this one's causal mode hides.
            ranks = torch.arange(self._top_k, device=best.device)
            return best.masked_fill(ranks > positions[:, None, None], NO_ENTRY)
        return best

    def attend(
        self, queries: Queries, cache: Keys, metadata: SparseMetadata, scale: float
    ) -> torch.Tensor:
        assert metadata.selection is not None
        if self._shard.size > 1:
            return sparse_shards.attend(queries, cache, metadata.selection, scale)
        padded = pad_heads(queries)
        out = torch_npu.npu_sparse_flash_attention(
            padded.query,
            cache.key,
            cache.value,
            metadata.selection,
            scale,
            block_table=metadata.block_table,
            actual_seq_lengths_query=metadata.query_ends,
            actual_seq_lengths_kv=metadata.lengths,
            query_rope=padded.query_rope,
            key_rope=cache.key_rope,
            layout_query="TND",
            layout_kv="PA_BSND",
            attention_mode=_ABSORBED,
        )[0]
        return out[:, : queries.query.shape[1]]

    def reserve_workspace(self, queries: torch.Tensor) -> None:
        """For vLLM's memory profile, which runs no attention.

        A pass holds absorbed queries, their results and a transposed copy, and up to two selections
        beside the indexer's queries. Under DCP there are two runs' copies of their entries too.
        """
        tokens, heads, _ = queries.shape
        entry = sum(MLA_SIZES.values())
        size = tokens * (3 * heads * entry + 4 * self._top_k + 3 * 64 * 128)
        if self._shard.size > 1:
            size += 2 * min(tokens, sparse_shards.TOKENS_AT_A_TIME) * self._top_k * entry
        queries.new_empty(size + ATTENTION_WORKSPACE_BYTES // queries.element_size())
