"""The least that a decode step must read: each pass's active weights and visible cache, once.

It comes from the model's parameters and the cache's layout, never from the operators that ran.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from vllm.config import VllmConfig
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.layers.vocab_parallel_embedding import (
    ParallelLMHead,
    VocabParallelEmbedding,
)
from vllm.v1.kv_cache_interface import KVCacheLayerConfig, MambaSpec

from vllm_ascend_mtp.attention.sparse import drafts_share_selection
from vllm_ascend_mtp.simulator.clock.traffic import share_of_experts_hit
from vllm_ascend_mtp.tools.preflight.report import Floor

_INDEXER = ".indexer."


@dataclass
class Weights:
    """One model's bytes on this rank, without the embedding, of which a pass reads a few rows."""

    dense: int = 0
    indexers: int = 0
    experts: int = 0
    chance: float = 0
    """The probability that a token chooses a given expert."""

    @classmethod
    def of(cls, model: Any) -> Weights:
        weights = cls()
        for name, module in model.named_modules():
            size = sum(parameter.nbytes for parameter in module.parameters(recurse=False))
            if isinstance(module, RoutedExperts):
                weights.experts += size
                weights.chance = module.top_k / module.global_num_experts
            elif _INDEXER in f"{name}.":
                weights.indexers += size
            elif isinstance(module, ParallelLMHead) or not isinstance(
                module, VocabParallelEmbedding
            ):
                weights.dense += size
        return weights

    def active(self, tokens: int, selects: bool) -> float:
        experts = self.experts * share_of_experts_hit(self.chance, tokens)
        return self.dense + self.indexers * selects + experts


def decode_floor(
    config: VllmConfig,
    weights: Sequence[Weights],
    caches: Mapping[str, KVCacheLayerConfig],
    requests: int,
    cached: int,
) -> Floor:
    """For `requests` of `cached` tokens on each DP rank."""
    parallel, drafts = config.parallel_config, config.num_speculative_tokens
    top_k = getattr(config.model_config.hf_text_config, "index_topk", None)
    weight_bytes = cache_bytes = 0.0
    # Pass 0 is the target's. The first draft pass goes over the same positions.
    for number in range(1 + drafts):
        is_draft, is_later = number > 0, number > 1
        selects = not (is_later and drafts_share_selection(config))
        tokens = requests * (1 if is_later else 1 + drafts) * parallel.data_parallel_size
        weight_bytes += weights[is_draft].active(tokens, selects)

        length = cached + 1 + drafts + max(number - 1, 0)
        for name, layer in caches.items():
            if isinstance(layer.spec, MambaSpec):
                cache_bytes += requests * layer.spec.page_size_bytes * (not is_draft)
            elif layer.is_draft == is_draft:
                seen = length * selects if _INDEXER in name else min(length, top_k or length)
                entries = requests * seen / parallel.decode_context_parallel_size
                cache_bytes += entries * layer.spec.page_size_bytes / layer.spec.block_size
    return Floor(round(weight_bytes), round(cache_bytes))
