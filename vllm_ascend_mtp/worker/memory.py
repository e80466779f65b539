"""Sizes the KV cache from the memory that vLLM's profile leaves free."""

from __future__ import annotations

from typing import NamedTuple

import torch_npu
from vllm.config import VllmConfig
from vllm.logger import init_logger
from vllm.utils.math_utils import cdiv
from vllm.v1.kv_cache_interface import KVCacheLayerConfig

from vllm_ascend_mtp.attention.backend import most_blocks
from vllm_ascend_mtp.config.model_traits import is_recurrent
from vllm_ascend_mtp.config.refusals import refuse
from vllm_ascend_mtp.config.settings import Settings
from vllm_ascend_mtp.graphs.cache import round_for_cached_graphs
from vllm_ascend_mtp.recurrent.layout import HybridCacheBuilder, Layout
from vllm_ascend_mtp.worker.runner import AscendRunner

logger = init_logger("vllm.ascend_mtp")


class Blocks(NamedTuple):
    tokens: int
    size: int
    """In bytes, over all layers."""
    most: int
    """The most blocks that attention can address."""
    for_states: int = 0
    """The most blocks that one request holds for its recurrent layers."""

    @classmethod
    def of(cls, config: VllmConfig, layers: dict[str, KVCacheLayerConfig]) -> Blocks:
        specs, for_states = [layer.spec for layer in layers.values()], 0
        size = sum(spec.page_size_bytes for spec in specs)
        if is_recurrent(config.model_config):
            groups = HybridCacheBuilder().get_kv_cache_groups(config, layers)
            specs, size = groups[0].distinct_specs, Layout(config, groups, 1).block_bytes
            for_states = sum(group.max_allocated_blocks_per_request(config) for group in groups[1:])
        shards = config.parallel_config.decode_context_parallel_size
        tokens = config.cache_config.block_size * shards
        return cls(tokens, size, most_blocks(specs), for_states)


def subtract_graph_memory(runner: AscendRunner, blocks: Blocks, available: int, beyond: int) -> int:
    """Subtracts the graphs' memory from `available`.

    If a request of the maximum length would then not fit, the graphs may use up to `beyond` bytes
    outside the budget, as vllm-ascend's do.
    """
    left, model = available - _graph_pool_bytes(runner), runner.model_config
    if Settings.of(runner.vllm_config).torchair_graph_config.use_cached_graph:
        left = round_for_cached_graphs(left)
    # vLLM gives its first block to no request.
    needed = (1 + cdiv(model.max_model_len, blocks.tokens) + blocks.for_states) * blocks.size
    if model.original_max_model_len != -1 and left < needed <= min(available, left + beyond):
        logger.warning(
            "The graphs take %d MiB beyond --gpu-memory-utilization, so that the cache holds "
            "one request of --max-model-len.",
            cdiv(needed - left, 1 << 20),
        )
        return needed
    return left


def cap_to_addressable(config: VllmConfig, blocks: Blocks, available: int) -> int:
    """A model of few layers has memory for more entries than the operators can address."""
    if (asked := config.cache_config.num_gpu_blocks_override) and asked > blocks.most:
        refuse(
            f"attention can address {blocks.most} cache blocks of this model, not {asked}",
            f"Lower --num-gpu-blocks-override to {blocks.most}, or remove it",
        )
    if available > blocks.most * blocks.size and not asked:
        logger.info(
            "The cache is capped at %d blocks, all that attention can address.", blocks.most
        )
    return min(available, blocks.most * blocks.size)


def _graph_pool_bytes(runner: AscendRunner) -> int:
    """The graphs keep a pool of their own, as large as their largest step, and a mask."""
    torch_npu.npu.reset_peak_memory_stats()
    before = torch_npu.npu.memory_allocated()
    visibility = runner.make_visibility()
    runner.pipeline.run_padding(runner.pipeline.sizes[-1])
    del visibility
    return torch_npu.npu.max_memory_allocated() - before
