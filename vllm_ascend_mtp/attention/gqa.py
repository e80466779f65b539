"""Grouped-query attention."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
import torch_npu
from typing_extensions import override
from vllm.config import get_current_vllm_config
from vllm.distributed import get_pcp_group
from vllm.v1.attention.backend import AttentionImpl
from vllm.v1.kv_cache_interface import AttentionSpec
from vllm.v1.kv_cache_layout import KVCacheLayout

from vllm_ascend_mtp.attention.backend import AscendBackend
from vllm_ascend_mtp.attention.budget import Budget
from vllm_ascend_mtp.attention.fused import Keys, Queries
from vllm_ascend_mtp.attention.paged import attend_paged
from vllm_ascend_mtp.attention.plan import AttentionPlan, CacheFilled
from vllm_ascend_mtp.attention.prefill import Entries, attend_prefill, gather, reserve_workspace
from vllm_ascend_mtp.config.model_traits import gqa_head_size
from vllm_ascend_mtp.config.refusals import refuse_model


class GqaBackend(AscendBackend):
    @staticmethod
    @override
    def get_impl_cls() -> type[GqaAttention]:
        return GqaAttention

    @classmethod
    @override
    def supported_kv_cache_layouts(cls) -> tuple[KVCacheLayout, ...]:
        """Orders by layer, then K or V, then block, because K and V must each be contiguous."""
        return (KVCacheLayout.LHBNC,)

    @classmethod
    @override
    def customize_spec(cls, spec: AttentionSpec) -> AttentionSpec:
        """Keys in one part and values in the other, with heads padded to the operator's size."""
        row_bytes = spec.num_kv_heads * gqa_head_size(spec.head_size) * spec.dtype.itemsize
        return replace(spec, num_head_slots=2, state_content_bytes=row_bytes)


class GqaAttention(AttentionImpl[AttentionPlan]):
    can_return_lse_for_decode = True
    supports_mtp_with_cp_non_trivial_interleave_size = True

    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int | None = None,
        alibi_slopes: list[float] | None = None,
        sliding_window: int | None = None,
        kv_cache_dtype: str = "auto",
        logits_soft_cap: float | None = None,
        attn_type: str = "decoder",
        kv_sharing_target_layer_name: str | None = None,
        **extras: Any,
    ) -> None:
        for feature, setting in {
            "ALiBi": alibi_slopes,
            "capped attention scores": logits_soft_cap,
            "layers that share a cache": kv_sharing_target_layer_name,
            **extras,
        }.items():
            if setting is not None:
                refuse_model(feature)
        self.num_heads = num_heads
        self.num_kv_heads = num_kv_heads or num_heads
        self.head_size = head_size
        self.scale = scale
        self.kv_cache_dtype = kv_cache_dtype
        self._budget = Budget.of(get_current_vllm_config())

    @override
    def forward(
        self,
        layer: torch.nn.Module,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        kv_cache: torch.Tensor,
        attn_metadata: AttentionPlan | None,
        output: torch.Tensor,
        output_scale: torch.Tensor | None = None,
        output_block_scale: torch.Tensor | None = None,
    ) -> torch.Tensor:
        query, key, value = (_pad_heads(part) for part in (query, key, value))
        if (plan := attn_metadata) is None:
            reserve_workspace(query, query.shape[-1], self._budget)
            return output.zero_()
        if plan.only_fills:
            for tokens, part in plan.parts:
                self._write(kv_cache, part, key[tokens], value[tokens])
            raise CacheFilled
        out = plan.attend_by_parts(partial(self._begin, kv_cache), query, key, value)
        return output.copy_(out[..., : output.shape[-1]])

    def _begin(
        self,
        kv_cache: torch.Tensor,
        plan: AttentionPlan,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
    ) -> Callable[[], torch.Tensor]:
        own, queries = self._write(kv_cache, plan, key, value), Queries(query)
        if plan.prefill is not None:
            read = partial(gather, self._cache)
            return partial(attend_prefill, queries, own, read, Keys, plan.prefill, self.scale)
        assert plan.paged is not None
        cache = Keys(*self._cache)
        return partial(attend_paged, queries, cache, Keys(*own), plan.paged, self.scale)

    def _write(
        self, kv_cache: torch.Tensor, plan: AttentionPlan, key: torch.Tensor, value: torch.Tensor
    ) -> Entries:
        """Writes the KV cache and returns the new entries.

        Under PCP these are those of all ranks.
        """
        # torchair would copy the cache to write through a view that was taken inside its graph.
        if not torch.compiler.is_compiling():
            keys, values = kv_cache.unflatten(-1, (self.num_kv_heads, -1)).unbind(1)
            self._cache = keys, values
        keys, values = self._cache
        if plan.split:
            key, value = (get_pcp_group().all_gather(part, dim=0) for part in (key, value))
        # The operator refuses more tokens than the cache has slots, even if it would skip them.
        written, most = len(plan.slot_mapping), keys.shape[0] * keys.shape[1]
        for start in range(0, written, most):
            run = slice(start, min(start + most, written))
            torch_npu.npu_scatter_pa_kv_cache(
                key[run], value[run], keys, values, plan.slot_mapping[run], cache_mode="Norm"
            )
        return key, value


def _pad_heads(tensor: torch.Tensor) -> torch.Tensor:
    """Pads the head size with zeros. No score changes, since the scale is passed separately."""
    missing = gqa_head_size(tensor.shape[-1]) - tensor.shape[-1]
    return F.pad(tensor, (0, missing)) if missing else tensor.contiguous()
