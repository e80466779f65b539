"""Multi-head latent attention: absorbed for short queries, expanded for long ones."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch_npu
from typing_extensions import override
from vllm.config import get_current_vllm_config
from vllm.distributed import get_pcp_group
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.mla import MLAModules, MultiHeadLatentAttentionWrapper

from vllm_ascend_mtp.attention.budget import Budget
from vllm_ascend_mtp.attention.fused import Keys, Queries, project_heads
from vllm_ascend_mtp.attention.indexer import Rows
from vllm_ascend_mtp.attention.latents import latents_for
from vllm_ascend_mtp.attention.plan import AttentionPlan, CacheFilled
from vllm_ascend_mtp.attention.prefill import Entries, attend_prefill, reserve_workspace
from vllm_ascend_mtp.attention.prolog import Prolog, Quantized, fits_prolog
from vllm_ascend_mtp.attention.sparse import SparseAttention
from vllm_ascend_mtp.config.refusals import refuse_model
from vllm_ascend_mtp.config.settings import Settings
from vllm_ascend_mtp.quantization.linear import DynamicLinear, float_weight, multiply_int8


class AscendLatentAttention(MultiHeadLatentAttentionWrapper):
    def __init__(
        self,
        hidden_size: int,
        num_heads: int,
        scale: float,
        qk_nope_head_dim: int,
        qk_rope_head_dim: int,
        v_head_dim: int,
        q_lora_rank: int | None,
        kv_lora_rank: int,
        mla_modules: MLAModules,
        cache_config: object = None,
        quant_config: object = None,
        prefix: str = "",
        skip_topk: bool = False,
        **_: Any,
    ) -> None:
        # The parent's constructor would build vLLM's own attention layer and its single cache.
        torch.nn.Module.__init__(self)
        rope = mla_modules.rotary_emb
        if rope is None or rope.is_neox_style or mla_modules.g_proj is not None:
            refuse_model("latent attention with a gate or without interleaved rope")
        self.parts = mla_modules  # The model owns these modules, and loads their weights.
        self.num_heads = num_heads
        self.scale = scale
        self.nope_width = qk_nope_head_dim
        self.value_width = v_head_dim
        self.q_lora_rank = q_lora_rank
        config = get_current_vllm_config()
        self.cache = latents_for(config, prefix)
        self._budget = Budget.of(config)
        self._may_fuse = Settings.of(config).enable_mlapo
        self.prolog: Prolog | None = None
        self._sparse = None
        if mla_modules.is_sparse:
            self._sparse = SparseAttention(config, mla_modules, prefix)
        self.skip_topk = skip_topk  # If true, it reuses an earlier layer's top-k selection.

    def process_weights_after_loading(self) -> None:
        """Split the up-projection into keys and values, and leave its layer empty."""
        up = self.parts.kv_b_proj
        by_head = float_weight(up).unflatten(0, (self.num_heads, -1))
        keys, values = by_head[:, : self.nope_width], by_head[:, self.nope_width :]
        # If keys and values are equally wide, one batched matmul gives both, each contiguous.
        batches = [[keys, values]] if keys.shape == values.shape else [[keys], [values]]
        self._expansions = [torch.stack(batch).flatten(1, 2) for batch in batches]
        self.key_up = self._expansions[0][0].view(keys.shape)
        self.value_up = values.transpose(1, 2).contiguous()
        up.weight.data = up.weight.new_empty(0)
        if self._may_fuse and fits_prolog(self.parts, self.num_heads, self.cache):
            self.prolog = Prolog(self.parts)
        if self._sparse is not None:
            self._sparse.process_weights_after_loading()

    @property
    def takes_int8(self) -> bool:
        """Whether the loaded layer quantizes its input per token, and so can use `quantized`."""
        if self.prolog is not None:
            return self.prolog.query_down.scale is not None
        down = self.parts.fused_qkv_a_proj
        return down is not None and type(down.quant_method) is DynamicLinear

    @property
    def needs_float(self) -> bool:
        """Whether it reads the values of `hidden_states` even when it is given `quantized`."""
        return not self.takes_int8 or self.parts.indexer is not None

    @override
    def forward(
        self,
        positions: torch.Tensor,
        hidden_states: torch.Tensor,
        llama_4_scaling: torch.Tensor | None = None,
        skip_o_proj: bool = False,
        *,
        quantized: Quantized | None = None,
    ) -> torch.Tensor:
        plans = get_forward_context().attn_metadata
        plan = plans and plans[self.cache.latents.layer_name]
        if plan is None:
            out = self._profile(hidden_states, quantized)
        elif plan.only_fills:
            self._fill(positions, hidden_states, plan)
            raise CacheFilled
        else:
            if plan.packed and self.prolog is not None and self.takes_int8:
                quantized = quantized or torch_npu.npu_dynamic_quant(hidden_states)
            inputs = hidden_states, quantized, positions, llama_4_scaling
            out = plan.attend_by_parts(self._begin, *inputs)
        return out.flatten(1) if skip_o_proj else self.parts.o_proj(out.flatten(1))[0]

    def _fill(
        self, positions: torch.Tensor, hidden_states: torch.Tensor, plan: AttentionPlan
    ) -> None:
        parts = self.parts
        if self.prolog is not None:
            compressed = self.prolog.entry_down(*self.prolog.entry_down.prepare(hidden_states))
        elif self.q_lora_rank is None:
            compressed = parts.kv_a_proj_with_mqa(hidden_states)[0]
        else:
            both = parts.fused_qkv_a_proj(hidden_states)[0]
            compressed = both[:, self.q_lora_rank :].contiguous()
        for tokens, part in plan.parts:
            _, cos_sin = self._write(part.pad(compressed[tokens]), positions[tokens], part)
            if self._sparse is not None and not self.skip_topk:
                self._sparse.remember(hidden_states[tokens], cos_sin, part)

    def _profile(self, hidden_states: torch.Tensor, quantized: Quantized | None) -> torch.Tensor:
        query = self._project(hidden_states, quantized)[0]
        if self._sparse is None:
            reserve_workspace(query, self.value_width, self._budget)
        else:
            self._sparse.reserve_workspace(query)
        return query.new_zeros(len(query), self.num_heads, self.value_width)

    def _project(
        self, hidden_states: torch.Tensor, quantized: Quantized | None
    ) -> tuple[torch.Tensor, torch.Tensor, Rows]:
        """Returns the queries by head, the compressed KV and the query latent."""
        parts, down = self.parts, self.parts.fused_qkv_a_proj
        if self.prolog is not None:
            rows = self.prolog.query_down.prepare(hidden_states, quantized)
            query, compressed, latent = self.prolog.project(rows)
        elif self.q_lora_rank is None:
            latent, query = Rows(hidden_states), parts.q_proj(hidden_states)[0]
            compressed = parts.kv_a_proj_with_mqa(hidden_states)[0]
        else:
            if quantized is not None and self.takes_int8:
                both = multiply_int8(down, *quantized, down.bias)
            else:
                both = down(hidden_states)[0]
            latent = Rows(parts.q_a_layernorm(both[:, : self.q_lora_rank]))
            query, compressed = parts.q_b_proj(latent.values)[0], both[:, self.q_lora_rank :]
        return query.unflatten(1, (self.num_heads, -1)), compressed.contiguous(), latent

    def _begin(
        self,
        plan: AttentionPlan,
        hidden_states: torch.Tensor,
        quantized: Quantized | None,
        positions: torch.Tensor,
        query_scaling: torch.Tensor | None,
    ) -> Callable[[], torch.Tensor]:
        if plan.padding is not None:
            if quantized is not None and self.takes_int8:
                quantized = plan.pad(quantized[0]), plan.pad(quantized[1])
            else:
                hidden_states = plan.pad(hidden_states)
            query_scaling = None if query_scaling is None else plan.pad(query_scaling)
        if self.prolog is not None and plan.reads_only_the_cache and query_scaling is None:
            queries = self._fuse(self.prolog, hidden_states, quantized, positions, plan)
            return lambda: self._attend_absorbed(queries, None, plan)
        query, compressed, latent = self._project(hidden_states, quantized)
        if query_scaling is not None:
            query = (query * query_scaling).to(query.dtype)
        own, cos_sin = self._write(compressed, positions, plan)
        query_rope = torch_npu.npu_interleave_rope(
            query[:, :, None, self.nope_width :].contiguous(), *cos_sin
        )
        queries = Queries(query[..., : self.nope_width], query_rope.squeeze(2))
        if (prefill := plan.prefill) is not None:
            read = self.cache.context
            return lambda: attend_prefill(queries, own, read, self._expand, prefill, self.scale)
        if (sparse := self._sparse) is None or (packed := plan.sparse_prefill) is None:
            queries = queries._replace(query=project_heads(queries.query, self.key_up))
            self._selecting(lambda: (queries, latent), hidden_states, positions, cos_sin, plan)
            return lambda: self._attend_absorbed(queries, own, plan)
        if not self.skip_topk:
            sparse.remember(hidden_states, cos_sin, plan)

        def select_and_attend() -> torch.Tensor:
            if not self.skip_topk:
                sparse.select_packed(latent, hidden_states, positions, cos_sin, plan)
            ups = self.key_up, self.value_up
            return sparse.attend_packed(queries, *ups, self.cache, packed, self.scale)

        return select_and_attend

    def _fuse(
        self,
        prolog: Prolog,
        hidden_states: torch.Tensor,
        quantized: Quantized | None,
        positions: torch.Tensor,
        plan: AttentionPlan,
    ) -> Queries:
        cos_sin = self._rotation(positions, plan)

        def project() -> tuple[Queries, Rows]:
            rows, slots = prolog.query_down.prepare(hidden_states, quantized), plan.slot_mapping
            return prolog(rows, self.key_up, cos_sin, slots, self.cache, self._selects(plan))

        return self._selecting(project, hidden_states, positions, cos_sin, plan)

    def _write(
        self, compressed: torch.Tensor, positions: torch.Tensor, plan: AttentionPlan
    ) -> tuple[Entries, list[torch.Tensor]]:
        """Writes the cache.

        Returns the entries (under PCP, of all ranks) and this rank's angles.
        """
        cos_sin = own = self._rotation(positions, plan)
        if plan.split:  # Every rank caches the whole prompt, or its DCP shard of it.
            pcp = get_pcp_group()
            compressed = pcp.all_gather(compressed, dim=0)
            own = [part.chunk(pcp.world_size)[pcp.rank_in_group] for part in cos_sin]
        compressed, cos, sin = map(plan.to_keep, (compressed, *cos_sin))
        return self.cache.write(compressed, self.parts.kv_a_layernorm, cos, sin, plan), own

    def _selects(self, plan: AttentionPlan) -> bool:
        return plan.sparse is not None and not (self.skip_topk or plan.sparse.keeps_selection)

    def _selecting(
        self,
        project: Callable[[], tuple[Queries, Rows]],
        hidden_states: torch.Tensor,
        positions: torch.Tensor,
        cos_sin: list[torch.Tensor],
        plan: AttentionPlan,
    ) -> Queries:
        """Returns the queries from `project`. A layer with an indexer runs that alongside."""
        if self._sparse is None or not self._selects(plan):
            return project()[0]
        return self._sparse.select_beside(project, hidden_states, positions, cos_sin, plan)

    def _rotation(self, positions: torch.Tensor, plan: AttentionPlan) -> list[torch.Tensor]:
        rope = self.parts.rotary_emb

        def look_up() -> list[torch.Tensor]:
            own = plan.pad(positions)
            every = get_pcp_group().all_gather(own, dim=0) if plan.split else own
            halves = rope.cos_sin_cache.index_select(0, every)[:, None, None].chunk(2, dim=-1)
            return [torch.cat([half, half], dim=-1) for half in halves]

        return plan.once(rope, look_up)

    def _attend_absorbed(
        self, queries: Queries, own: Entries | None, plan: AttentionPlan
    ) -> torch.Tensor:
        if self._sparse is not None:
            assert plan.sparse is not None
            out = self._sparse.attend(queries, self.cache, plan.sparse, self.scale)
            return project_heads(out, self.value_up)
        assert plan.paged is not None
        keys = own and Keys(own[0], *own)
        out = project_heads(self.cache.attend(queries, keys, plan.paged, self.scale), self.value_up)
        return out if plan.padding is None else out.index_select(0, plan.padding.places)

    def _expand(self, latent: torch.Tensor, rope: torch.Tensor) -> Keys:
        products = (latent.squeeze(1)[None] @ weights.mT for weights in self._expansions)
        keys, values = (
            part.unflatten(1, (self.num_heads, -1)) for batch in products for part in batch
        )
        return Keys(keys, values, rope.expand(-1, self.num_heads, -1))
