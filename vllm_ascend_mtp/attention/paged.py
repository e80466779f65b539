"""Attention for a few queries per request over the paged KV cache, which DCP may have sharded."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch_npu
from vllm.config import VllmConfig
from vllm.distributed import get_dcp_group, get_pcp_group, get_tp_group
from vllm.distributed.parallel_state import GroupCoordinator

from vllm_ascend_mtp.attention.budget import Budget
from vllm_ascend_mtp.attention.fused import (
    CAUSAL,
    FULL_MASK,
    TREE,
    Keys,
    Partial,
    Queries,
    each,
    merge,
    needs_heads_first,
    pad_heads,
    reinterpreted,
)
from vllm_ascend_mtp.attention.plan import PagedMetadata
from vllm_ascend_mtp.config.limits import MLA_SIZES
from vllm_ascend_mtp.graphs import acl, torchair

# It is finite so that merging only empty parts, as happens for padding, does not give NaN.
_EMPTY_LSE = -1e30
_PER_TOKEN_AND_HEAD = 3


def attend_paged(
    queries: Queries, cache: Keys, own: Keys | None, metadata: PagedMetadata, scale: float
) -> torch.Tensor:
    """`[tokens, heads, D]` queries over `[blocks, block size, KV heads, D]` caches.

    The cache already holds the step's `own` keys.
    """
    queries = each(queries, metadata.to_rows)
    if metadata.sees_nothing is None:
        return over_cache(queries, cache, metadata, scale, with_lse=False).out.flatten(0, 1)
    over_shard = partial(over_cache, cache=cache, metadata=metadata, scale=scale, with_lse=True)
    parts = across_shards(queries, over_shard, metadata.sees_nothing)
    if metadata.needs_own_keys:
        assert own is not None
        parts.append(over_own(queries, each(own, metadata.to_rows), scale, **_causal(metadata)))
    return merge(parts).out.to(queries.query.dtype).flatten(0, 1)


def across_shards(
    queries: Queries, attend: Callable[[Queries], Partial], sees_nothing: torch.Tensor
) -> list[Partial]:
    """Gathers all query heads on every DCP rank, attends, and sends each head's results back.

    Queries are `[requests, width, heads, D]`. `sees_nothing` marks those with no visible key in
    this rank's shard.
    """
    dcp, head_group = get_dcp_group(), _head_group()
    out, lse = attend(queries if head_group is None else _gather_heads(queries, head_group))

    # One all-to-all carries the outputs, with the bytes of each log-sum-exp appended.
    sees_nothing, size = sees_nothing[:, :, None, None], out.shape[-1]
    lse = reinterpreted(lse.masked_fill(sees_nothing, _EMPTY_LSE), out.dtype)
    packed = torch.cat([out.masked_fill(sees_nothing, 0), lse], -1)
    outgoing = packed.unflatten(2, (-1, queries.query.shape[2])).movedim(2, 0).contiguous()
    if len(outgoing) < dcp.world_size:
        outgoing = outgoing.repeat(dcp.world_size // len(outgoing), 1, 1, 1, 1)
    incoming = dcp.device_communicator.all_to_all_single(outgoing)
    outs, lses = incoming[..., :size].float(), reinterpreted(incoming[..., size:], torch.float32)
    return list(map(Partial, outs, lses))


def warm_up_shards(config: VllmConfig, device: torch.device) -> None:
    """Runs the two DCP collectives at the largest size that absorbed prompts can reach."""
    model, tokens = config.model_config, Budget.of(config).absorbed_tokens
    shape = 1, tokens, model.get_num_attention_heads(config.parallel_config)

    def attend(gathered: Queries) -> Partial:
        return Partial(gathered.query, gathered.query[..., :1].float())

    if tokens:
        widths = MLA_SIZES["kv_lora_rank"], MLA_SIZES["qk_rope_head_dim"]
        parts = (torch.zeros(*shape, size, dtype=model.dtype, device=device) for size in widths)
        across_shards(Queries(*parts), attend, torch.zeros(1, 1, dtype=torch.bool, device=device))


def _head_group() -> GroupCoordinator | None:
    """The ranks of this DCP group that hold different heads. PCP ranks hold the same heads."""
    dcp, pcp = get_dcp_group(), get_pcp_group()
    if pcp.world_size == 1:
        return dcp
    return get_tp_group() if dcp.world_size > pcp.world_size else None


def _gather_heads(queries: Queries, group: GroupCoordinator) -> Queries:
    parts = [part for part in queries if part is not None]
    gathered = group.all_gather(torch.cat(parts, dim=-1), dim=2)
    widths = [part.shape[-1] for part in parts]
    return Queries(*(part.contiguous() for part in gathered.split(widths, dim=-1)))


def _masking(metadata: PagedMetadata) -> dict[str, Any]:
    if metadata.mask is None and metadata.sees_nothing is None:
        return _causal(metadata)
    return {"sparse_mode": FULL_MASK, "atten_mask": metadata.mask}


def _causal(metadata: PagedMetadata) -> dict[str, Any]:
    if metadata.width == 1:  # A lone query sees every key, and GQA has no causal mode for it.
        return {"sparse_mode": FULL_MASK}
    return {"sparse_mode": CAUSAL, "atten_mask": metadata.causal_mask}


def over_cache(
    queries: Queries, cache: Keys, metadata: PagedMetadata, scale: float, with_lse: bool
) -> Partial:
    """`[requests, width, heads, D]` queries over this rank's cache alone."""
    _, block_size, kv_heads, _ = cache.key.shape
    return _attend(
        _paged_operator(metadata),
        queries,
        each(cache, lambda part: part.flatten(2)),
        block_table=metadata.block_table,
        block_size=block_size,
        num_key_value_heads=kv_heads,
        softmax_scale=scale,
        return_softmax_lse=with_lse,
        **_masking(metadata),
    )


def over_int8_cache(
    queries: Queries, cache: Keys, cache_scale: torch.Tensor, metadata: PagedMetadata, scale: float
) -> torch.Tensor:
    """Int8 `[tokens, heads, D]` queries over latent and RoPE caches in the NZ layout."""
    heads, masking = queries.query.shape[1], _causal(metadata)
    queries = pad_heads(each(queries, metadata.to_rows))
    shape = queries.query.shape
    if metadata.mask is not None:
        window = metadata.window_mask
        assert window is not None
        queries = each(queries, lambda part: part.view(*window.shape[:2], -1, part.shape[-1]))
        masking = {"sparse_mode": TREE, "atten_mask": window}
    query, rope, scales = queries
    assert scales is not None
    out, _ = _paged_operator(metadata)(
        query=query,
        query_rope=rope,
        **cache._asdict(),
        num_query_heads=query.shape[2],
        num_key_value_heads=1,
        input_layout="BSND",
        block_table=metadata.block_table,
        block_size=cache.key.shape[3],
        softmax_scale=scale,
        return_softmax_lse=False,
        query_quant_mode=_PER_TOKEN_AND_HEAD,
        dequant_scale_query=scales.squeeze(-1),
        dequant_scale_key=cache_scale,
        dequant_scale_value=cache_scale,
        **masking,
    )
    return out.view(shape).flatten(0, 1)[:, :heads]


def _paged_operator(metadata: PagedMetadata) -> Callable[..., tuple[torch.Tensor, torch.Tensor]]:
    if isinstance(metadata.lengths, torch.Tensor):
        return partial(torchair.paged_attention, metadata.lengths)
    return partial(acl.paged_attention, metadata.lengths)


def over_own(queries: Queries, keys: Keys, scale: float, **masking: Any) -> Partial:
    """Each request's queries over `[requests, keys, KV heads, D]` keys of its own."""
    return _attend(
        torch_npu.npu_fused_infer_attention_score_v2,
        queries,
        keys,
        num_key_value_heads=keys.key.shape[2],
        softmax_scale=scale,
        return_softmax_lse=True,
        **masking,
    )


def _attend(
    operator: Callable[..., tuple[torch.Tensor, torch.Tensor]],
    queries: Queries,
    keys: Keys,
    **options: Any,
) -> Partial:
    heads = queries.query.shape[2]
    absorbed = queries.query_rope is not None
    if absorbed:
        queries = pad_heads(queries)
    # With this many heads the next projection needs them as the first axis. Asking the operator for
    # that layout saves a copy.
    heads_first = (
        absorbed and needs_heads_first(queries.query) and not options["return_softmax_lse"]
    )
    out, lse = operator(
        **queries._asdict(),
        **keys._asdict(),
        num_query_heads=queries.query.shape[2],
        input_layout="BSND_NBSD" if heads_first else "BSND",
        **options,
    )
    if heads_first:
        out = out.permute(1, 2, 0, 3)
    if options["return_softmax_lse"]:
        lse = lse.transpose(1, 2)[:, :, :heads]
    return Partial(out[:, :, :heads], lse)
