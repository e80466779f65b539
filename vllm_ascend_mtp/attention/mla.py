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

from vllm_ascend_mtp.attention.builder import context_workspace
from vllm_ascend_mtp.attention.fused import Keys, Queries, each, join, project_heads
from vllm_ascend_mtp.attention.indexer import Rows
from vllm_ascend_mtp.attention.latents import latents_for
from vllm_ascend_mtp.attention.plan import AttentionPlan, PagedMetadata, SparseMetadata
from vllm_ascend_mtp.attention.prefill import attend_prefill, reserve_workspace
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
        self._context_workspace = context_workspace(config)
        self._may_fuse = Settings.of(config).enable_mlapo
        self.prolog: Prolog | None = None
        self._sparse = None
        if mla_modules.is_sparse:
            self._sparse = SparseAttention(config, mla_modules, prefix)
        self.skip_topk = skip_topk  # It takes the selection of a layer before it.

    def process_weights_after_loading(self) -> None:
        """Split the up-projection into keys and values, and leave its layer empty."""
        up = self.parts.kv_b_proj
        by_head = float_weight(up).unflatten(0, (self.num_heads, -1))
        keys, values = by_head[:, : self.nope_width], by_head[:, self.nope_width :]
        # Where they are equally wide, one batched product gives both, each of them contiguous.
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
        """Whether the loaded layer would quantize its input by rows, and so can use `quantized`."""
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
        elif self.prolog is not None and plan.reads_only_the_cache and llama_4_scaling is None:
            out = self._attend_fused(self.prolog, hidden_states, quantized, positions, plan)
        else:
            out = self._attend(hidden_states, quantized, positions, llama_4_scaling, plan)
        return out.flatten(1) if skip_o_proj else self.parts.o_proj(out.flatten(1))[0]

    def _profile(self, hidden_states: torch.Tensor, quantized: Quantized | None) -> torch.Tensor:
        query = self._project(hidden_states, quantized)[0]
        if self._sparse is None:
            reserve_workspace(query, self._context_workspace, query.shape[-1] + self.value_width)
        else:
            self._sparse.reserve_workspace(query)
        return query.new_zeros(len(query), self.num_heads, self.value_width)

    def _project(
        self, hidden_states: torch.Tensor, quantized: Quantized | None
    ) -> tuple[torch.Tensor, torch.Tensor, Rows]:
        """Queries by head, what the cache will be made of, and the latent behind the queries."""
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

    def _attend_fused(
        self,
        prolog: Prolog,
        hidden_states: torch.Tensor,
        quantized: Quantized | None,
        positions: torch.Tensor,
        plan: AttentionPlan,
    ) -> torch.Tensor:
        metadata = plan.sparse or plan.paged
        assert metadata is not None
        real = slice(0, metadata.num_tokens)
        cos_sin = [part[real] for part in self._rotation(positions, plan)]

        def project() -> tuple[Queries, Rows]:
            given = quantized and (quantized[0][real], quantized[1][real])
            rows, slots = prolog.query_down.prepare(hidden_states[real], given), plan.slot_mapping
            return prolog(rows, self.key_up, cos_sin, slots[real], self.cache, self._selects(plan))

        queries = self._selecting(project, hidden_states[real], positions, cos_sin, plan)
        return join([self._attend_absorbed(queries, None, metadata)], len(hidden_states))

    def _attend(
        self,
        hidden_states: torch.Tensor,
        quantized: Quantized | None,
        positions: torch.Tensor,
        query_scaling: torch.Tensor | None,
        plan: AttentionPlan,
    ) -> torch.Tensor:
        query, compressed, query_latent = self._project(hidden_states, quantized)
        if query_scaling is not None:
            query = (query * query_scaling).to(query.dtype)
        tokens = len(query)
        cos, sin = self._rotation(positions, plan)
        mine = slice(0, tokens)
        if plan.split:
            # Every rank caches the whole prompt, or its DCP shard of it, before any attends.
            pcp = get_pcp_group()
            compressed = pcp.all_gather(compressed, dim=0)
            mine = slice(pcp.rank_in_group * tokens, (pcp.rank_in_group + 1) * tokens)
        written, norm = slice(0, len(plan.slot_mapping)), self.parts.kv_a_layernorm
        latent, rope = self.cache.write(compressed[written], norm, cos[written], sin[written], plan)
        own, cos, sin = (latent[mine], rope[mine]), cos[mine], sin[mine]
        query_rope = torch_npu.npu_interleave_rope(
            query[:, :, None, self.nope_width :].contiguous(), cos, sin
        )
        queries = Queries(query[..., : self.nope_width].contiguous(), query_rope.squeeze(2))
        self._selecting(lambda: (queries, query_latent), hidden_states, positions, [cos, sin], plan)

        outputs = []
        if (metadata := plan.sparse or plan.paged) is not None:
            some = each(queries, lambda part: part[: metadata.num_tokens])
            absorbed = some._replace(query=project_heads(some.query, self.key_up))
            outputs.append(self._attend_absorbed(absorbed, Keys(own[0], own[0], own[1]), metadata))
        if plan.prefill is not None:
            outputs.append(
                attend_prefill(
                    queries, own, self.cache.context, self._expand, plan.prefill, self.scale
                )
            )
        if self._sparse is not None and (packed := plan.sparse_prefill) is not None:
            ups = self.key_up, self.value_up
            outputs.append(
                self._sparse.attend_packed(queries, *ups, self.cache, packed, self.scale)
            )
        return join(outputs, tokens)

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
        """The queries that `project` gives. A layer that selects its entries does so meanwhile."""
        if self._sparse is None or not self._selects(plan):
            return project()[0]
        return self._sparse.select_beside(project, hidden_states, positions, cos_sin, plan)

    def _rotation(self, positions: torch.Tensor, plan: AttentionPlan) -> list[torch.Tensor]:
        rope = self.parts.rotary_emb

        def look_up() -> list[torch.Tensor]:
            every = get_pcp_group().all_gather(positions, dim=0) if plan.split else positions
            halves = rope.cos_sin_cache.index_select(0, every)[:, None, None].chunk(2, dim=-1)
            return [torch.cat([half, half], dim=-1) for half in halves]

        return plan.once(rope, look_up)

    def _attend_absorbed(
        self, queries: Queries, own: Keys | None, metadata: PagedMetadata | SparseMetadata
    ) -> torch.Tensor:
        if isinstance(metadata, PagedMetadata):
            out = self.cache.attend(queries, own, metadata, self.scale)
        else:
            assert self._sparse is not None
            out = self._sparse.attend(queries, self.cache, metadata, self.scale)
        return project_heads(out, self.value_up)

    def _expand(self, latent: torch.Tensor, rope: torch.Tensor) -> Keys:
        products = (latent.squeeze(1)[None] @ weights.mT for weights in self._expansions)
        keys, values = (
            part.unflatten(1, (self.num_heads, -1)) for batch in products for part in batch
        )
        return Keys(keys, values, rope.expand(-1, self.num_heads, -1))
