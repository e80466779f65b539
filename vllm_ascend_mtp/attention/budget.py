"""How much memory the attention of packed tokens may use, and which form a prompt takes."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from vllm.config import VllmConfig
from vllm.utils.math_utils import round_up

from vllm_ascend_mtp.config.limits import MAX_DRAFT_TOKENS, MLA_SIZES
from vllm_ascend_mtp.config.model_traits import gqa_head_size, is_sparse
from vllm_ascend_mtp.config.settings import Settings

ABSORBED_WIDTH = 1 + MAX_DRAFT_TOKENS
"""The largest number of queries in one row of absorbed attention."""
# Merging a chunk costs as much as attending to 500 more keys, so longer ones gain little.
_LONGEST_CHUNK = 32768
_PADDED_PROMPTS = 8
EXCHANGE_IN_KEYS = 4096
"""For each DCP rank, an absorbed query's collectives cost about as much as this many keys.

The figure comes from the simulator's clock.
"""
# A context entry is copied when it is read, concatenated, gathered from the shards, selected and
# made contiguous.
_ENTRY_COPIES = 5
# Queries and results, before and after padding. DCP also packs, exchanges and casts them.
_QUERY_COPIES, _SHARDED_QUERY_COPIES = 4, 8


class Budget(NamedTuple):
    size: int
    """The workspace in bytes. A context chunk and the absorbed prompts use it in turn."""
    context_tokens: int
    """The largest number of cached tokens in one context chunk."""
    absorbed_tokens: int = 0
    """The largest number of absorbed prompt tokens in one step, including their padding."""
    longest_absorbed: int = 0
    shards: int = 1

    @classmethod
    def of(cls, config: VllmConfig) -> Budget:
        model, parallel, settings = config.model_config, config.parallel_config, Settings.of(config)
        shards, step = parallel.decode_context_parallel_size, config.scheduler_config
        size, absorbed, longest = settings.prefill_workspace_mib << 20, 0, 0
        if model.use_mla and not is_sparse(model) and (longest := settings.absorbed_prefill_tokens):
            if parallel.prefill_context_parallel_size > 1 and shards == 1:
                longest //= 2  # Each rank would repeat the work that the other form splits.
            room = step.max_num_batched_tokens + _PADDED_PROMPTS * ABSORBED_WIDTH
            room = min(room, step.max_num_seqs * round_up(longest, ABSORBED_WIDTH))
            absorbed = min(size // _query_bytes(config), room)
            if step.max_num_batched_tokens <= longest:  # Long contexts are then seldom expanded.
                size = absorbed * _query_bytes(config)
        unit = config.cache_config.block_size * shards
        tokens = min(
            size // _key_bytes(config), _LONGEST_CHUNK, round_up(model.max_model_len, unit)
        )
        tokens = max(tokens // unit, 1) * unit
        size = max(tokens * _key_bytes(config), absorbed * _query_bytes(config) if absorbed else 0)
        return cls(size, tokens, absorbed, longest, shards)

    def absorbs(self, counts: np.ndarray, contexts: np.ndarray) -> np.ndarray:
        """Which prompts use absorbed attention. Those with the longest contexts get room first."""
        padded = round_up(counts, ABSORBED_WIDTH)
        keys = contexts + EXCHANGE_IN_KEYS * self.shards * (self.shards > 1)
        is_cheaper = counts * keys <= self.longest_absorbed * contexts
        chosen = is_cheaper & (counts > 0) & (contexts >= padded)
        order = np.argsort(-contexts, kind="stable")
        chosen[order] &= np.cumsum((padded * chosen)[order]) <= self.absorbed_tokens
        return chosen


def attending_heads(config: VllmConfig) -> int:
    """Under DCP a rank attends with the heads of its whole group."""
    parallel = config.parallel_config
    holders = parallel.decode_context_parallel_size // parallel.prefill_context_parallel_size
    return config.model_config.get_num_attention_heads(parallel) * max(holders, 1)


def _key_bytes(config: VllmConfig) -> int:
    model, parallel = config.model_config, config.parallel_config
    if not model.use_mla:
        entry = 2 * gqa_head_size(model.get_head_size()) * model.get_num_kv_heads(parallel)
        return _ENTRY_COPIES * entry * model.dtype.itemsize
    text = model.hf_text_config
    key = text.qk_nope_head_dim + text.qk_rope_head_dim
    # Keys that are as wide as their values are copied once more, to be joined with their rope.
    head = key * (1 + (key == text.v_head_dim)) + text.v_head_dim
    expanded = model.get_num_attention_heads(parallel) * head
    return (_ENTRY_COPIES * sum(MLA_SIZES.values()) + expanded) * model.dtype.itemsize


def _query_bytes(config: VllmConfig) -> int:
    is_sharded = config.parallel_config.decode_context_parallel_size > 1
    head = (_SHARDED_QUERY_COPIES if is_sharded else _QUERY_COPIES) * sum(MLA_SIZES.values())
    return attending_heads(config) * head * config.model_config.dtype.itemsize
