"""Attention of long queries: causal over their own tokens, then over cached context by chunks."""

from __future__ import annotations

from collections.abc import Callable
from operator import itemgetter

import torch
import torch_npu
from vllm.distributed import get_dcp_group

from vllm_ascend_mtp.attention.budget import Budget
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
# Keys exist before and after they are made contiguous. Under PCP a rank has up to a quarter more.
_OWN_KEY_COPIES = 3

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
    """`own` are the step's entries, of all PCP ranks. `expand` turns entries into keys."""
    queries = _as_attention_takes(each(queries, itemgetter(slice(metadata.query_ends[-1]))))
    if (places := metadata.key_places) is not None:
        own = own[0].index_select(0, places), own[1].index_select(0, places)
    own = own[0][: metadata.key_ends[-1]], own[1][: metadata.key_ends[-1]]
    out, lse = _attend(queries, expand(*own), metadata, scale, CAUSAL)
    if not metadata.context:
        return out
    first, end = metadata.context[0].queries.start, metadata.context[-1].queries.stop
    total = Partial(out[first:end].float(), lse[first:end])

    def add(total: Partial, chunk: ContextChunk) -> Partial:
        """This is a function so that a chunk's tensors are freed before the next chunk's exist."""
        some = each(queries, itemgetter(chunk.queries))
        part = _attend(some, expand(*_from_all_shards(read(chunk), chunk)), chunk, scale, FULL_MASK)
        if len(part.out) == len(total.out):
            return merge([total, part])
        rows = slice(chunk.queries.start - first, chunk.queries.stop - first)
        before = Partial(total.out[rows], total.lse[rows])
        for kept, merged in zip(before, merge([before, part]), strict=True):
            kept.copy_(merged)
        return total

    for chunk in metadata.context:
        total = add(total, chunk)
    out[first:end].copy_(total.out)
    return out


def reserve_workspace(queries: torch.Tensor, value_width: int, budget: Budget) -> None:
    """Allocates a prefill's peak memory for vLLM's memory profile, which runs no attention.

    The peak is two copies of the queries, two results and the operator's workspace, plus the larger
    of the step's own keys or a chunk's keys with three fp32 results (two parts and their merge).
    """
    tokens, heads, width = queries.shape
    channel = tokens * heads * queries.element_size()
    own_keys = channel * _OWN_KEY_COPIES * (width + value_width)
    context = budget.size + channel * 6 * value_width
    size = channel * 2 * (width + value_width) + max(own_keys, context)
    queries.new_empty(size + ATTENTION_WORKSPACE_BYTES, dtype=torch.int8)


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


def _as_attention_takes(queries: Queries) -> Queries:
    """Appends GLM's RoPE part to its queries, which makes the heads as wide as the values."""
    query, rope, _ = queries
    if rope is not None and query.shape[-1] != _HEAD_SIZE_BESIDE_ROPE:
        return Queries(torch.cat([query, rope], dim=-1))
    return each(queries, torch.Tensor.contiguous)


def _attend(
    queries: Queries, keys: Keys, ends: PrefillMetadata | ContextChunk, scale: float, mode: int
) -> Partial:
    if keys.key_rope is not None and queries.query_rope is None:
        keys = Keys(torch.cat([keys.key, keys.key_rope], dim=-1), keys.value)
    keys = each(keys, torch.Tensor.contiguous)
    return Partial(
        *torch_npu.npu_fused_infer_attention_score_v2(
            **queries._asdict(),
            **keys._asdict(),
            atten_mask=causal_mask(keys.key.device) if mode == CAUSAL else None,
            actual_seq_qlen=ends.query_ends,
            actual_seq_kvlen=ends.key_ends,
            num_query_heads=queries.query.shape[1],
            num_key_value_heads=keys.key.shape[1],
            softmax_scale=scale,
            input_layout="TND",
            sparse_mode=mode,
            return_softmax_lse=True,
        )
    )
