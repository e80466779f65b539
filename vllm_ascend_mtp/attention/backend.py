"""How our attention layers describe their caches to vLLM."""

from __future__ import annotations

from typing import Any

from vllm.v1.attention.backend import AttentionBackend, AttentionMetadataBuilder, MultipleOf

from vllm_ascend_mtp.attention.builder import PlanBuilder


class AscendBackend(AttentionBackend):
    @staticmethod
    def get_name() -> str:
        return "CUSTOM"  # vLLM's name for any backend from outside its tree.

    @staticmethod
    def get_builder_cls() -> type[AttentionMetadataBuilder[Any]]:
        return PlanBuilder

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: object = None) -> list[MultipleOf]:
        return [MultipleOf(16)]

    @classmethod
    def supports_pcp(cls) -> bool:
        return True

    @classmethod
    def supports_dcp(cls) -> bool:
        return True
