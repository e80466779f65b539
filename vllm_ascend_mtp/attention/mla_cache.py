"""MLA's latent and rope caches.

The operators need two contiguous tensors where vLLM would lay out one. So each is a cache layer
of its own, and whatever vLLM does to a block it does to both.
"""

from __future__ import annotations

from typing import NoReturn

import torch
import torch_npu
from typing_extensions import override
from vllm.config import VllmConfig, get_current_vllm_config
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.kv_cache_interface import KVCacheLayerConfig, MLAAttentionSpec
from vllm.v1.kv_cache_layout import KVCacheLayout

from vllm_ascend_mtp.attention.backend import AscendBackend


class LatentBackend(AscendBackend):
    @staticmethod
    @override
    def get_impl_cls() -> NoReturn:
        raise NotImplementedError("An MLA cache layer only stores entries, and runs no attention.")

    @classmethod
    @override
    def supported_kv_cache_layouts(cls) -> tuple[KVCacheLayout, ...]:
        return (KVCacheLayout.LBHNC,)

    @classmethod
    @override
    def is_mla(cls) -> bool:
        return True


class CacheLayer(torch.nn.Module, AttentionLayerBase):
    scale = 1.0
    """The dequantization scale, for a cache that has a single one."""

    def __init__(self, name: str, width: int, dtype: torch.dtype | None = None) -> None:
        """`dtype` defaults to the model's."""
        super().__init__()
        self.dtype = dtype
        self.layer_name = name
        self.width = width
        self.kv_cache = torch.tensor([])
        get_current_vllm_config().compilation_config.static_forward_context[name] = self

    @override
    def bind_kv_cache(self, kv_cache: torch.Tensor) -> None:
        super().bind_kv_cache(kv_cache)
        # A view and not a transpose, because the prolog compares strides even on an axis of size 1.
        # It is made here, since torchair would copy the cache to write through a view that was
        # taken inside its graph.
        self.entries = kv_cache.view(len(kv_cache), -1, 1, self.width)
        if self.dtype == torch.int8:
            # Tracing compares the views of one storage by element offset, whatever their dtypes,
            # and would find false overlaps with the float caches. A weak reference has its own
            # storage.
            self.entries = torch_npu._C._weak_ref_tensor(self.entries)

    def at(self, slots: torch.Tensor) -> torch.Tensor:
        """Copies of the entries in these flat slots."""
        return self.entries.flatten(0, 1).index_select(0, slots.flatten()).unflatten(0, slots.shape)

    @override
    def get_attn_backend(self) -> type[LatentBackend]:
        return LatentBackend

    @override
    def get_kv_cache_config(self, vllm_config: VllmConfig) -> KVCacheLayerConfig:
        return FullAttentionManager.layer_config(
            MLAAttentionSpec(
                block_size=vllm_config.cache_config.block_size,
                num_kv_heads=1,
                max_tp_shards=1,
                head_size=self.width,
                dtype=self.dtype or vllm_config.model_config.dtype,
            )
        )
