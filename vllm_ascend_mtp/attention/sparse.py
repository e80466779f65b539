"""Absorbed attention over the entries that an indexer selects, in prefill and decode alike."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from operator import itemgetter

import torch
import torch_npu
from vllm.config import VllmConfig
from vllm.distributed import get_pcp_group
from vllm.model_executor.layers.mla import MLAModules
from vllm.model_executor.models.utils import extract_layer_index

from vllm_ascend_mtp.attention import sparse_context, sparse_shards
from vllm_ascend_mtp.attention.builder import cache_shard
from vllm_ascend_mtp.attention.fused import Queries, each, join, pad_heads
from vllm_ascend_mtp.attention.indexer import (
    NO_ENTRY,
    Angles,
    Indexer,
    IndexQueries,
    Int8Indexer,
    Projections,
    Read,
    Rows,
    in_place,
)
from vllm_ascend_mtp.attention.latents import Latents
from vllm_ascend_mtp.attention.plan import AttentionPlan, SparseMetadata, SparsePrefill
from vllm_ascend_mtp.attention.sparse_prefill import SparsePlanner
from vllm_ascend_mtp.attention.token_split import attend_by_heads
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
        self._shares_selection_with_drafts = drafts and drafts_share_selection(config)
        self._top_k = model.index_topk
        self._shard = cache_shard(config)
        self._planner = SparsePlanner(config, self._shard)
        self._projections = None
        if (stock := parts.indexer) is not None:  # Other layers take an earlier one's selection.
            kind = Int8Indexer if is_int8_indexer(config, prefix) else Indexer
            self._indexer = kind(stock.k_cache.prefix, stock.head_dim, stock.topk_tokens)
            self._projections = Projections(stock, parts.indexer_rotary_emb)
            del stock.indexer_op, stock.k_cache

    def process_weights_after_loading(self) -> None:
        if self._projections is not None:
            self._projections.process_weights_after_loading()

    def remember(
        self, hidden_states: torch.Tensor, cos_sin: list[torch.Tensor], plan: AttentionPlan
    ) -> None:
        """Writes the indexer's key cache, if the layer has an indexer."""
        if (projections := self._projections) is None:
            return
        angles = plan.once("key angles", lambda: Angles.of(cos_sin[0], cos_sin[1], heads=1))
        self._remember(projections.keys(hidden_states, angles), plan)

    def select_beside(
        self,
        project: Callable[[], tuple[Queries, Rows]],
        hidden_states: torch.Tensor,
        positions: torch.Tensor,
        cos_sin: list[torch.Tensor],
        plan: AttentionPlan,
    ) -> Queries:
        """Stores the rows' selection in the plan. The keys are computed alongside the projections.

        `project` gives the layer's queries, which are returned, and the query latent.
        """
        projections, metadata = self._projections, plan.sparse
        assert projections is not None
        assert metadata is not None
        # Both streams read these, so they are computed before the streams fork.
        plan.places(self._indexer.cache.entries.shape[1])
        angles = plan.once("angles", lambda: projections.angles(*cos_sin))

        def remember() -> torch.Tensor:
            self._remember(projections.keys(hidden_states, angles), plan)
            return self._weights(hidden_states)

        def ask() -> tuple[Queries, torch.Tensor]:
            queries, latent = project()
            return queries, projections.queries(latent, angles)

        weights, projected = side_by_side(remember, ask)
        queries, asked = projected
        best = self._select(IndexQueries(asked, weights), positions, metadata)
        if self._shares_selection_with_drafts and metadata.owners is None:
            # Otherwise a later draft pass could see entries that causal mode hides from this one.
            ranks = torch.arange(self._top_k, device=best.device)
            best = best.masked_fill(ranks > positions[:, None, None], NO_ENTRY)
        metadata.selection, metadata.to_copy = best, None
        return queries

    def select_packed(
        self,
        latent: Rows,
        hidden_states: torch.Tensor,
        positions: torch.Tensor,
        cos_sin: list[torch.Tensor],
        plan: AttentionPlan,
    ) -> None:
        """Selects for this rank's share of the tokens. Every TP rank already has the inputs."""
        projections, prefill = self._projections, plan.sparse_prefill
        assert projections is not None
        assert prefill is not None
        angles = plan.once("own angles", lambda: projections.angles(*map(prefill.own, cos_sin)))
        asked = projections.queries(latent.some(prefill.own), angles)
        weights = self._weights(prefill.own(hidden_states))
        selections = []
        for tokens, run in _runs(prefill):
            queries, run.to_copy = IndexQueries(asked[tokens], weights[tokens]), None
            selections.append(self._select(queries, positions[prefill.tokens], run))
        prefill.selection = join(selections, len(asked))

    def attend(
        self, queries: Queries, cache: Latents, metadata: SparseMetadata, scale: float
    ) -> torch.Tensor:
        assert metadata.selection is not None
        if metadata.owners is not None:
            return sparse_shards.attend(queries, cache, metadata, scale)
        query, rope, _ = pad_heads(queries)
        read, (latents, _, key_rope) = self._reader(metadata), cache.keys
        latents = read(latents)
        assert rope is not None
        given = latents, latents, metadata.selection, scale
        options = {
            "block_table": metadata.block_table,
            "actual_seq_lengths_query": metadata.query_ends,
            "actual_seq_lengths_kv": metadata.lengths,
            "layout_query": "TND",
            "layout_kv": "PA_BSND",
            "attention_mode": _ABSORBED,
        }
        if key_rope is None:  # The RoPE keys are packed into the int8 rows.
            out = torch_npu.npu_kv_quant_sparse_flash_attention(
                torch.cat([query, rope], dim=-1), *given, _PER_TILE, _PER_TILE, **options
            )
        else:
            out = torch_npu.npu_sparse_flash_attention(
                query, *given, query_rope=rope, key_rope=read(key_rope), **options
            )[0]
        return out[:, : queries.query.shape[1]]

    def attend_packed(
        self,
        queries: Queries,
        key_up: torch.Tensor,
        value_up: torch.Tensor,
        cache: Latents,
        prefill: SparsePrefill,
        scale: float,
    ) -> torch.Tensor:
        """Takes queries that are not yet absorbed, and gives the heads' values."""

        def attend(own: Queries) -> torch.Tensor:
            assert prefill.selection is not None
            outputs = []
            for tokens, run in _runs(prefill):
                run.selection = prefill.selection[tokens]
                outputs.append(self.attend(each(own, itemgetter(tokens)), cache, run, scale))
            return join(outputs, len(own.query))

        queries = each(queries, itemgetter(prefill.tokens))
        form = attend_by_heads if prefill.split is None else prefill.split.attend
        return form(attend, queries, key_up, value_up)

    def reserve_workspace(self, queries: torch.Tensor) -> None:
        """Allocates the peak memory for vLLM's memory profile, which runs no attention.

        A pass holds the absorbed queries, their results and two copies, up to two selections, and
        the indexer's queries and angles. DCP adds either three copies of a run's entries, or the
        gathered context and two copies of a message.
        """
        planner, (tokens, heads, _) = self._planner, queries.shape
        entry, dealt = sum(MLA_SIZES.values()), tokens + planner.most_repeated
        size = dealt * 4 * heads * entry + tokens * 4096
        size += dealt * (4 * self._top_k + 3 * 64 * 128) // planner.shares
        if self._shard.size > 1:
            copied = 3 * min(tokens, sparse_shards.TOKENS_AT_A_TIME) * self._top_k
            size += entry * max(copied, planner.most_gathered + 2 * planner.most_sent)
        queries.new_empty(size + ATTENTION_WORKSPACE_BYTES // queries.element_size())

    def _remember(self, keys: torch.Tensor, plan: AttentionPlan) -> None:
        if plan.split:
            keys = get_pcp_group().all_gather(keys, dim=0)
        self._indexer.remember(
            plan.to_keep(keys), plan.places(self._indexer.cache.entries.shape[1])
        )

    def _weights(self, hidden_states: torch.Tensor) -> torch.Tensor:
        assert self._projections is not None
        dtype = self._indexer.weights_dtype or hidden_states.dtype
        return self._projections.weights(hidden_states).to(dtype)

    def _select(
        self, queries: IndexQueries, positions: torch.Tensor, metadata: SparseMetadata
    ) -> torch.Tensor:
        if metadata.owners is not None:
            lengths = self._shard.count(positions + 1)
            return sparse_shards.select(self._indexer, queries, lengths, metadata)
        paging = metadata.block_table, metadata.query_ends, metadata.lengths
        return self._indexer.best(queries, *paging, self._reader(metadata))

    def _reader(self, metadata: SparseMetadata) -> Read:
        if metadata.gathered is None:
            return in_place
        return functools.partial(sparse_context.gather, blocks=metadata.gathered, shard=self._shard)


def _runs(prefill: SparsePrefill) -> Iterator[tuple[slice, SparseMetadata]]:
    first = 0
    for run in prefill.runs:
        yield slice(first, first + run.num_tokens), run
        first += run.num_tokens
