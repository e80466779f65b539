"""An MLA layer's cached latents and ropes: as floats, or in one of the two int8 forms."""

from __future__ import annotations

from typing import Any

import torch
import torch_npu
from torch import Tensor
from vllm.config import VllmConfig
from vllm.model_executor.models.utils import extract_layer_index

from vllm_ascend_mtp.attention.fused import Keys, Queries, reinterpreted
from vllm_ascend_mtp.attention.mla_cache import CacheLayer
from vllm_ascend_mtp.attention.paged import attend_paged, over_int8_cache
from vllm_ascend_mtp.attention.plan import AttentionPlan, ContextChunk, PagedMetadata
from vllm_ascend_mtp.attention.prefill import Entries, gather
from vllm_ascend_mtp.config.caches import has_int8_latents, is_scaled_latent
from vllm_ascend_mtp.config.limits import MLA_SIZES
from vllm_ascend_mtp.config.model_traits import is_sparse

_LATENT, _ROPE = MLA_SIZES["kv_lora_rank"], MLA_SIZES["qk_rope_head_dim"]
_TILE = 128
_PACKED_BYTES = _LATENT, 2 * _ROPE, 4 * _LATENT // _TILE
_STRIP_BYTES = 32
_PER_TENSOR, _PER_TILE = 1, 3
_LEAST_SCALE = 1e-20


class Latents(torch.nn.Module):
    """Two caches in the model's dtype."""

    int8_matrices = 0
    """The lowest `weight_quant_mode` with which the prolog can write this cache format."""

    def __init__(self, prefix: str, dtype: torch.dtype | None = None) -> None:
        super().__init__()
        self.latents = CacheLayer(f"{prefix}.attn", _LATENT, dtype)
        self.ropes = CacheLayer(f"{prefix}.rope_cache", _ROPE)

    @property
    def keys(self) -> Keys:
        return Keys(self.latents.entries, self.latents.entries, self.ropes.entries)

    def for_prolog(self) -> tuple[Entries, dict[str, Any]]:
        return (self.latents.entries, self.ropes.entries), {}

    def write(
        self, compressed: Tensor, norm: Any, cos: Tensor, sin: Tensor, plan: AttentionPlan
    ) -> Entries:
        """Writes the cache, and returns the new entries as floats."""
        rope, latent = torch_npu.npu_kv_rmsnorm_rope_cache_v2(
            compressed[:, None, None],
            norm.weight,
            cos,
            sin,
            plan.slot_mapping,
            self.ropes.entries,
            self.latents.entries,
            epsilon=norm.variance_epsilon,
            is_output_kv=True,
            **self._writing(),
        )
        return latent.squeeze(1), rope.squeeze(1)

    def attend(
        self, queries: Queries, own: Keys | None, metadata: PagedMetadata, scale: float
    ) -> Tensor:
        return attend_paged(queries, self.keys, own, metadata, scale)

    def context(self, chunk: ContextChunk) -> Entries:
        return gather((self.latents.entries, self.ropes.entries), chunk)

    def at(self, slots: Tensor) -> Entries:
        return self.latents.at(slots), self.ropes.at(slots)

    def _writing(self) -> dict[str, Any]:
        return {"cache_mode": "PA"}


class PackedLatents(Latents):
    """A sparse layer's int8 cache.

    Each row holds the int8 latent, the float RoPE key, and one scale for every 128 latent values.
    """

    int8_matrices = 1

    def __init__(self, prefix: str, dtype: torch.dtype) -> None:
        torch.nn.Module.__init__(self)
        self.latents = CacheLayer(f"{prefix}.attn", sum(_PACKED_BYTES), torch.int8)
        self._no_ropes = torch.empty(0, dtype=dtype)
        self._no_clipping = torch.ones(1, dtype=torch.float32)

    @property
    def keys(self) -> Keys:
        return Keys(self.latents.entries, self.latents.entries)

    def for_prolog(self) -> tuple[Entries, dict[str, Any]]:
        return (self.latents.entries, self._no_ropes), {
            "kv_cache_quant_mode": _PER_TILE,
            "ckvkr_repo_mode": 1,
            "quant_scale_repo_mode": 1,
            "k_nope_clip_alpha": self._no_clipping,
        }

    def write(
        self, compressed: Tensor, norm: Any, cos: Tensor, sin: Tensor, plan: AttentionPlan
    ) -> Entries:
        latent, rope = (part.contiguous() for part in compressed.split([_LATENT, _ROPE], dim=1))
        latent = norm(latent)
        rope = torch_npu.npu_interleave_rope(rope[:, None, None], cos, sin).flatten(1)
        levels, scales = torch_npu.npu_dynamic_quant(latent.view(len(latent), -1, _TILE))
        tail = [reinterpreted(part, torch.int8) for part in (rope, scales)]
        rows = torch.cat([levels.flatten(1), *tail], dim=1)
        cache = self.latents.entries
        torch_npu.npu_scatter_nd_update_(cache, plan.places(cache.shape[1]), rows[:, None])
        return latent[:, None], rope[:, None]

    def at(self, slots: Tensor) -> Entries:
        levels, rope, scales = self.latents.at(slots).split(list(_PACKED_BYTES), dim=-1)
        dtype = self._no_ropes.dtype
        scales = reinterpreted(scales, torch.float32).to(dtype)
        latent = levels.to(dtype).unflatten(-1, (-1, _TILE)) * scales[..., None]
        return latent.flatten(-2), reinterpreted(rope, dtype)


class ScaledLatents(Latents):
    """A dense layer's int8 cache: latents with one scale from the checkpoint, and float RoPE keys.

    Attention takes both only in the NZ layout, where a block is stored in strips: the first 32
    bytes of every token, then the next 32, and so on.
    """

    int8_matrices = 2

    def __init__(self, prefix: str) -> None:
        super().__init__(prefix, torch.int8)
        self.stored_as = f"{prefix}.fa_k"
        self._scale, self._reciprocal, self._reciprocals = (
            torch.empty(size, dtype=torch.float32) for size in (1, 1, _LATENT)
        )
        self.load_scale(1.0)

    def load_scale(self, scale: float) -> None:
        self.latents.scale = scale
        self._scale.fill_(scale)
        self._reciprocal.fill_(1 / scale)
        self._reciprocals.fill_(1 / scale)

    @property
    def keys(self) -> Keys:
        latents = _in_strips(self.latents.entries)
        return Keys(latents, latents, _in_strips(self.ropes.entries))

    def for_prolog(self) -> tuple[Entries, dict[str, Any]]:
        return (self.latents.entries, self.ropes.entries), {
            "kv_cache_quant_mode": _PER_TENSOR,
            "query_quant_mode": 1,
            "quant_scale_ckv": self._reciprocal,
            "cache_mode": "PA_NZ",
        }

    def attend(
        self, queries: Queries, own: Keys | None, metadata: PagedMetadata, scale: float
    ) -> Tensor:
        query, rope, scales = queries
        assert rope is not None
        # The operator also scales the RoPE product, so the RoPE query is divided by those scales.
        if scales is None:
            query, scales = torch_npu.npu_dynamic_quant(query)
            scales = scales[..., None].clamp(min=_LEAST_SCALE)
            rope = (rope * (self._reciprocal / scales)).to(rope.dtype)
        queries = Queries(query, rope, scales)
        return over_int8_cache(queries, self.keys, self._scale, metadata, scale)

    def context(self, chunk: ContextChunk) -> Entries:
        def read(cache: Tensor) -> Tensor:
            assert chunk.blocks is not None
            assert chunk.entries is not None
            blocks = _in_strips(cache.index_select(0, chunk.blocks))[:, 0].transpose(1, 2)
            return blocks.reshape(-1, *cache.shape[2:]).index_select(0, chunk.entries)

        ropes = read(self.ropes.entries)
        return read(self.latents.entries).to(ropes.dtype) * self.latents.scale, ropes

    def _writing(self) -> dict[str, Any]:
        return {"cache_mode": "PA_NZ", "c_kv_scale": self._reciprocals}


def latents_for(config: VllmConfig, prefix: str) -> Latents:
    """A dense MTP layer keeps a float cache, because its later draft passes need a full mask."""
    model = config.model_config
    if not has_int8_latents(config):
        return Latents(prefix)
    if is_sparse(model):
        return PackedLatents(prefix, model.dtype)
    drafts = extract_layer_index(prefix) >= model.hf_text_config.num_hidden_layers
    is_scaled = is_scaled_latent(config, prefix) and not drafts
    return ScaledLatents(prefix) if is_scaled else Latents(prefix)


def _in_strips(cache: Tensor) -> Tensor:
    blocks, block_size = cache.shape[:2]
    return cache.view(blocks, 1, -1, block_size, _STRIP_BYTES // cache.element_size())
