"""Attention of a few queries a request over the paged cache, which DCP may have sharded."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
import torch_npu
from vllm.distributed import get_dcp_group, get_pcp_group, get_tp_group
from vllm.distributed.parallel_state import GroupCoordinator

from vllm_ascend_mtp.attention.fused import (
    CAUSAL,
    FULL_MASK,
    Keys,
    Partial,
    Queries,
    each,
    merge,
)
from vllm_ascend_mtp.attention.plan import PagedRows
from vllm_ascend_mtp.graphs import acl, torchair

# Not -inf: a merge of nothing but empty parts, as for padding, is then still defined.
_EMPTY_LSE = -1e30


def attend_paged(
    queries: Queries, cache: Keys, own: Keys, rows: PagedRows, scale: float
) -> torch.Tensor:
    """`[tokens, heads, D]` queries over `[blocks, block size, KV heads, D]` caches.

    The cache already holds the step's `own` keys.
    """
    queries = each(queries, rows.to_rows)
    if rows.blind is not None:
        out = _attend_shards(queries, cache, own, rows, scale)
    else:
        out = over_cache(queries, cache, rows, scale, with_lse=False).out
    return rows.to_tokens(out)


def _attend_shards(
    queries: Queries, cache: Keys, own: Keys, rows: PagedRows, scale: float
) -> torch.Tensor:
    """Two collectives: all heads go to every shard, and each head's partial results come home."""
    assert rows.blind is not None
    dcp, head_group = get_dcp_group(), _head_group()
    all_heads = queries if head_group is None else _gather_heads(queries, head_group)
    out, lse = over_cache(all_heads, cache, rows, scale, with_lse=True)

    blind = rows.blind[:, :, None, None]
    packed = torch.cat([out.float().masked_fill(blind, 0), lse.masked_fill(blind, _EMPTY_LSE)], -1)
    by_owner = packed.unflatten(2, (-1, queries.query.shape[2])).movedim(2, 0)
    outgoing = by_owner.repeat(dcp.world_size // len(by_owner), 1, 1, 1, 1)
    incoming = dcp.device_communicator.all_to_all_single(outgoing)
    parts = [Partial(part[..., :-1], part[..., -1:]) for part in incoming]
    if rows.mask is None:
        parts.append(_over_own(queries, own, rows, scale))
    return merge(parts).out.to(queries.query.dtype)


def _head_group() -> GroupCoordinator | None:
    """The ranks of this DCP group that differ in their heads. PCP's ranks hold the same ones."""
    dcp, pcp = get_dcp_group(), get_pcp_group()
    if pcp.world_size == 1:
        return dcp
    return get_tp_group() if dcp.world_size > pcp.world_size else None


def _gather_heads(queries: Queries, group: GroupCoordinator) -> Queries:
    parts = [part for part in queries if part is not None]
    gathered = group.all_gather(torch.cat(parts, dim=-1), dim=2)
    widths = [part.shape[-1] for part in parts]
    return Queries(*(part.contiguous() for part in gathered.split(widths, dim=-1)))


def _masking(rows: PagedRows) -> dict[str, Any]:
    if rows.mask is None and rows.blind is None:
        return _causal(rows)
    return {"sparse_mode": FULL_MASK, "atten_mask": rows.mask}


def _causal(rows: PagedRows) -> dict[str, Any]:
    if rows.width == 1:  # A lone query sees every key, and GQA has no causal mode for it.
        return {"sparse_mode": FULL_MASK}
    return {"sparse_mode": CAUSAL, "atten_mask": rows.causal_mask}


def over_cache(
    queries: Queries, cache: Keys, rows: PagedRows, scale: float, with_lse: bool
) -> Partial:
    """`[requests, width, heads, D]` queries over this rank's cache alone."""
    if isinstance(rows.lengths, torch.Tensor):
        operator = partial(torchair.paged_attention, rows.lengths)
    else:
        operator = partial(acl.paged_attention, rows.lengths)
    _, block_size, kv_heads, _ = cache.key.shape
    return _attend(
        operator,
        queries,
        each(cache, lambda part: part.flatten(2)),
        block_table=rows.block_table,
        block_size=block_size,
        num_key_value_heads=kv_heads,
        softmax_scale=scale,
        return_softmax_lse=with_lse,
        **_masking(rows),
    )


def _over_own(queries: Queries, own: Keys, rows: PagedRows, scale: float) -> Partial:
    return _attend(
        torch_npu.npu_fused_infer_attention_score_v2,
        queries,
        each(own, rows.to_rows),
        num_key_value_heads=own.key.shape[1],
        softmax_scale=scale,
        return_softmax_lse=True,
        **_causal(rows),
    )


def _attend(
    operator: Callable[..., tuple[torch.Tensor, torch.Tensor]],
    queries: Queries,
    keys: Keys,
    **options: Any,
) -> Partial:
    heads = padded = queries.query.shape[2]
    if queries.query_rope is not None:  # Absorbed MLA takes only a power of two.
        padded = 1 << (heads - 1).bit_length()
    if padded > heads:
        queries = each(queries, lambda part: F.pad(part, (0, 0, 0, padded - heads)))
    out, lse = operator(
        **queries._asdict(),
        **keys._asdict(),
        num_query_heads=padded,
        input_layout="BSND",
        **options,
    )
    if options["return_softmax_lse"]:
        lse = lse.transpose(1, 2)[:, :, :heads]
    return Partial(out[:, :, :heads], lse)
