"""Absorbed attention over the entries that an indexer selects, in prefill and decode alike."""

from __future__ import annotations

from collections.abc import Callable

import torch
import torch_npu
from vllm.config import VllmConfig
from vllm.distributed import get_pcp_group
from vllm.model_executor.layers.mla import MLAModules
from vllm.model_executor.models.utils import extract_layer_index

from vllm_ascend_mtp.attention import sparse_shards
from vllm_ascend_mtp.attention.builder import cache_shard
from vllm_ascend_mtp.attention.fused import Queries, pad_heads
from vllm_ascend_mtp.attention.indexer import (
    NO_ENTRY,
    Angles,
    Indexer,
    IndexQueries,
    Int8Indexer,
    Projections,
    Rows,
)
from vllm_ascend_mtp.attention.latents import Latents
from vllm_ascend_mtp.attention.plan import AttentionPlan, SparseMetadata
from vllm_ascend_mtp.config.caches import is_int8_indexer
from vllm_ascend_mtp.config.limits import ATTENTION_WORKSPACE_BYTES, MLA_SIZES
from vllm_ascend_mtp.graphs.streams import side_by_side

_ABSORBED = 2
_PER_TILE = 2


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
        self._projections = None
        if (stock := parts.indexer) is not None:  # Other layers take an earlier one's selection.
            kind = Int8Indexer if is_int8_indexer(config, prefix) else Indexer
            self._indexer = kind(stock.k_cache.prefix, stock.head_dim, stock.topk_tokens)
            self._projections = Projections(stock, parts.indexer_rotary_emb)
            del stock.indexer_op, stock.k_cache

    def process_weights_after_loading(self) -> None:
        if self._projections is not None:
            self._projections.process_weights_after_loading()

    def select_beside(
        self,
        project: Callable[[], tuple[Queries, Rows]],
        hidden_states: torch.Tensor,
        positions: torch.Tensor,
        cos_sin: list[torch.Tensor],
        plan: AttentionPlan,
    ) -> Queries:
        """Puts a selection in the plan. The keys need not wait for the layer's own projections.

        `project` gives the layer's queries, which are returned, and the latent behind them.
        """
        indexer, projections, metadata = self._indexer, self._projections, plan.sparse
        assert projections is not None
        assert metadata is not None
        places, tokens = plan.places(indexer.cache.entries.shape[1]), len(hidden_states)
        angles: Angles = plan.once(("angles", tokens), lambda: projections.angles(*cos_sin))

        def remember() -> torch.Tensor:
            keys = projections.keys(hidden_states, angles)
            if plan.split:
                keys = get_pcp_group().all_gather(keys, dim=0)
            indexer.remember(keys[: len(places)], places[: len(keys)])
            return projections.weights(hidden_states).to(indexer.weights_dtype or keys.dtype)

        def ask() -> tuple[Queries, torch.Tensor]:
            queries, latent = project()
            return queries, projections.queries(latent, angles)

        weights, asked = side_by_side(remember, ask)
        real = slice(0, metadata.num_tokens)
        index_queries = IndexQueries(asked[1][real], weights[real])
        metadata.selection = self._select(index_queries, positions[real], metadata)
        metadata.to_copy = None
        return asked[0]

    def _select(
        self, queries: IndexQueries, positions: torch.Tensor, metadata: SparseMetadata
    ) -> torch.Tensor:
        indexer = self._indexer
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
        self, queries: Queries, cache: Latents, metadata: SparseMetadata, scale: float
    ) -> torch.Tensor:
        assert metadata.selection is not None
        if self._shard.size > 1:
            return sparse_shards.attend(queries, cache, metadata, scale)
        (query, rope, _), (key, value, key_rope) = pad_heads(queries), cache.keys
        assert rope is not None
        given = key, value, metadata.selection, scale
        options = {
            "block_table": metadata.block_table,
            "actual_seq_lengths_query": metadata.query_ends,
            "actual_seq_lengths_kv": metadata.lengths,
            "layout_query": "TND",
            "layout_kv": "PA_BSND",
            "attention_mode": _ABSORBED,
        }
        if key_rope is None:  # It lies in the int8 rows.
            out = torch_npu.npu_kv_quant_sparse_flash_attention(
                torch.cat([query, rope], dim=-1), *given, _PER_TILE, _PER_TILE, **options
            )
        else:
            out = torch_npu.npu_sparse_flash_attention(
                query, *given, query_rope=rope, key_rope=key_rope, **options
            )[0]
        return out[:, : queries.query.shape[1]]

    def reserve_workspace(self, queries: torch.Tensor) -> None:
        """For vLLM's memory profile, which runs no attention.

        A pass holds absorbed queries, their results and two copies, and up to two selections
        beside the indexer's queries and angles. DCP adds three copies of a run's entries.
        """
        tokens, heads, _ = queries.shape
        entry = sum(MLA_SIZES.values())
        size = tokens * (4 * heads * entry + 4 * self._top_k + 3 * 64 * 128 + 4096)
        if self._shard.size > 1:
            size += 3 * min(tokens, sparse_shards.TOKENS_AT_A_TIME) * self._top_k * entry
        queries.new_empty(size + ATTENTION_WORKSPACE_BYTES // queries.element_size())
