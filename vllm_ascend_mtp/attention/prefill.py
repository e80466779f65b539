"""Attention of long queries: causal over their own tokens, then over cached context by chunks."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import torch
import torch_npu
from vllm.distributed import get_dcp_group

from vllm_ascend_mtp.attention.fused import (
    CAUSAL,
    FULL_MASK,
    Keys,
    Partial,
    Queries,
    causal_mask,
    each,
    merge,
)
from vllm_ascend_mtp.attention.plan import ContextChunk, PrefillMetadata
from vllm_ascend_mtp.config.limits import ATTENTION_WORKSPACE_BYTES

_HEAD_SIZE_BESIDE_ROPE = 128

Entries = tuple[torch.Tensor, torch.Tensor]
"""The two things that a layer caches for each token: K and V, or latent and rope."""


def attend_prefill(
    queries: Queries,
    own: Entries,
    read: Callable[[ContextChunk], Entries],
    expand: Callable[[torch.Tensor, torch.Tensor], Keys],
    metadata: PrefillMetadata,
    scale: float,
) -> torch.Tensor:
    """`queries` and `own` cover the whole batch; `expand` turns cache entries into keys."""
    queries = each(queries, lambda part: part[metadata.tokens].contiguous())
    keys = expand(own[0][metadata.tokens], own[1][metadata.tokens])
    out, lse = _attend(queries, keys, metadata.query_ends, metadata.query_ends, scale, CAUSAL)
    if not metadata.context:
        return out
    out = out.float()

    def add(chunk: ContextChunk) -> None:
        """A function, so that one chunk's tensors are freed before the next one's are made."""
        entries = _from_all_shards(read(chunk), chunk)  # Another rank's queries may need it.
        if not chunk.query_ends:
            return
        picked = chunk.queries
        some = each(queries, partial(torch.index_select, dim=0, index=picked))
        part = _attend(some, expand(*entries), chunk.query_ends, chunk.key_ends, scale, FULL_MASK)
        merged = merge([Partial(out.index_select(0, picked), lse.index_select(0, picked)), part])
        out.index_copy_(0, picked, merged.out)
        lse.index_copy_(0, picked, merged.lse)

    for chunk in metadata.context:
        add(chunk)
    return out.to(queries.query.dtype)


def reserve_workspace(queries: torch.Tensor, context_tokens: int, key_width: int) -> None:
    """Let vLLM's memory profile, which runs no attention, see the most that a prefill holds.

    That is a chunk's keys before and after they are made contiguous, and four fp32 outputs:
    the running one, the two that are merged, and the result. The operator adds its workspace.
    """
    tokens, heads, width = queries.shape
    size = heads * (2 * context_tokens * key_width + 8 * tokens * width)
    queries.new_empty(size + ATTENTION_WORKSPACE_BYTES // queries.element_size())


def gather(cache: Entries, chunk: ContextChunk) -> Entries:
    first, second = (part.new_empty(chunk.size, *part.shape[2:]) for part in cache)
    torch_npu.npu_gather_pa_kv_cache(
        *cache, chunk.block_table, chunk.counts, first, second, seq_offset=chunk.offsets
    )
    return first, second


def _from_all_shards(entries: Entries, chunk: ContextChunk) -> Entries:
    first, second = entries
    if chunk.keep is None:
        return first, second
    # Context is attended to without a mask, so the shards' entries need no reordering.
    joined = get_dcp_group().all_gather(torch.cat([first, second], dim=-1), dim=0)
    kept = joined.index_select(0, chunk.keep)
    return kept[..., : first.shape[-1]], kept[..., first.shape[-1] :]


def _attend(
    queries: Queries,
    keys: Keys,
    query_ends: list[int],
    key_ends: list[int],
    scale: float,
    mode: int,
) -> Partial:
    rope, key_rope = queries.query_rope, keys.key_rope
    if rope is not None and key_rope is not None and keys.key.shape[-1] != _HEAD_SIZE_BESIDE_ROPE:
        # GLM's heads go whole: with their rope they are as wide as their values.
        queries = Queries(torch.cat([queries.query, rope], dim=-1))
        keys = Keys(torch.cat([keys.key, key_rope], dim=-1), keys.value)
    keys = each(keys, torch.Tensor.contiguous)
    return Partial(
        *torch_npu.npu_fused_infer_attention_score_v2(
            **queries._asdict(),
            **keys._asdict(),
            atten_mask=causal_mask(keys.key.device) if mode == CAUSAL else None,
            actual_seq_qlen=query_ends,
            actual_seq_kvlen=key_ends,
            num_query_heads=queries.query.shape[1],
            num_key_value_heads=keys.key.shape[1],
            softmax_scale=scale,
            input_layout="TND",
            sparse_mode=mode,
            return_softmax_lse=True,
        )
    )
