"""How our attention layers describe their caches to vLLM."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any, NoReturn

from typing_extensions import override
from vllm.v1.attention.backend import (
    AttentionBackend,
    AttentionCGSupport,
    AttentionMetadataBuilder,
    MultipleOf,
)
from vllm.v1.kv_cache_interface import AttentionSpec

from vllm_ascend_mtp.config.limits import MAX_CACHE_ELEMENTS


class _NoBuilder(AttentionMetadataBuilder[None]):
    _cudagraph_support = AttentionCGSupport.UNIFORM_BATCH

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)

    @override
    def build(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError("The plugin builds its own attention metadata in each step.")


class AscendBackend(AttentionBackend):
    @staticmethod
    @override
    def get_name() -> str:
        return "CUSTOM"  # vLLM's name for any backend from outside its tree.

    @staticmethod
    @override
    def get_builder_cls() -> type[AttentionMetadataBuilder[Any]]:
        return _NoBuilder

    @staticmethod
    @override
    def get_supported_kernel_block_sizes(kv_cache_spec: object = None) -> list[MultipleOf]:
        return [MultipleOf(16)]

    @classmethod
    @override
    def supports_pcp(cls) -> bool:
        return True

    @classmethod
    @override
    def supports_dcp(cls) -> bool:
        return True


def most_blocks(specs: Collection[AttentionSpec]) -> int:
    """The largest number of blocks at which the operators can still address every cache."""
    widest = max(s.block_size * s.state_content_size_bytes // s.dtype.itemsize for s in specs)
    return MAX_CACHE_ELEMENTS // widest
