"""The indexer, attention over its choice, and the forms that GLM's heads and DCP need."""

from functools import partial
from typing import Any

import torch
import torch_npu
from torch import Tensor

from vllm_ascend_mtp.attention.fused import FULL_MASK, Keys, Queries
from vllm_ascend_mtp.attention.paged import over_own
from vllm_ascend_mtp.attention.shard import Shard
from vllm_ascend_mtp.attention.sparse_context import in_order
from vllm_ascend_mtp.tools.doctor.case import Case, Inputs, Outputs, half
from vllm_ascend_mtp.tools.doctor.cases.formulas import (
    attend,
    joined,
    packed,
    reinterpreted,
    unpacked,
)

_WIDTH, _HEADS, _TOP_K, _BLOCK_SIZE, _SCALE = 4, 4, 32, 128, 0.1
_COPIES, _WINNERS = 2048, 1100
_ALL_HEADS = 128
# The second request has fewer keys than the top k.
_LENGTHS = 600, 9
_TOKENS, _BLOCKS = _WIDTH * len(_LENGTHS), 5 * len(_LENGTHS)


def _paging() -> Inputs:
    return {
        "table": torch.randperm(_BLOCKS, dtype=torch.int32).view(len(_LENGTHS), -1),
        "ends": torch.arange(_WIDTH, _TOKENS + 1, _WIDTH, dtype=torch.int32),
        "lengths": torch.tensor(_LENGTHS, dtype=torch.int32),
    }


def _seen(token: int) -> int:
    return _LENGTHS[token // _WIDTH] - _WIDTH + 1 + token % _WIDTH


def _indexer_inputs(_: int) -> Inputs:
    """The top k keys are twice as large as the rest, so rounding cannot change the selection."""
    paging, keys = _paging(), 1 + 0.1 * torch.rand(_BLOCKS, _BLOCK_SIZE, 1, 128)
    loud = torch.randperm(_seen(0))[:_TOP_K]
    keys[paging["table"][0, loud // _BLOCK_SIZE], loud % _BLOCK_SIZE] *= 2
    query, weights = torch.rand(_TOKENS, 32, 128), torch.rand(_TOKENS, 32)
    return paging | {
        "query": query.bfloat16(),
        "keys": keys.bfloat16(),
        "weights": weights.bfloat16(),
    }


def _index(int8: bool, query: Tensor, keys: Tensor, weights: Tensor, **paging: Tensor) -> Outputs:
    """How often each position is chosen, among as many entries as a query has keys."""
    options = {
        "actual_seq_lengths_query": paging["ends"],
        "actual_seq_lengths_key": paging["lengths"],
        "block_table": paging["table"],
        "layout_query": "TND",
        "layout_key": "PA_BSND",
        "sparse_count": _TOP_K,
    }
    if int8:  # All keys then have similar int8 values, and differ only in their scales.
        (query, query_scales), (keys, key_scales) = map(torch_npu.npu_dynamic_quant, (query, keys))
        factors = (part.half() for part in (weights, query_scales, key_scales))
        best = torch_npu.npu_quant_lightning_indexer(query, keys, *factors, 0, 0, **options)
    else:
        best = torch_npu.npu_lightning_indexer(query, keys, weights, **options)[0]
    steps = torch.arange(max(_LENGTHS), dtype=best.dtype, device=best.device)
    seen = (paging["lengths"][:, None] - _WIDTH + 1 + steps[:_WIDTH]).view(-1, 1, 1)
    return ((best.mT == steps) & (steps[:_TOP_K, None] < seen)).sum(dim=1)


def _expect_index(query: Tensor, keys: Tensor, weights: Tensor, table: Tensor, **_: Any) -> Outputs:
    chosen = torch.zeros(_TOKENS, max(_LENGTHS), dtype=torch.int64)
    for token, row in enumerate(chosen):
        visible = keys[table[token // _WIDTH]].flatten(0, 2)[: _seen(token)]
        scores = weights[token] @ (query[token] @ visible.T).relu()
        row[scores.topk(min(_TOP_K, len(scores))).indices] = 1
    return chosen


def _attention_inputs(_: int, heads: int = _HEADS) -> Inputs:
    chosen = torch.full((_TOKENS, 1, _TOP_K), -1, dtype=torch.int32)
    for token, (row,) in enumerate(chosen):
        row[: _seen(token)] = torch.randperm(_seen(token))[:_TOP_K]
    queries = {"query": half(_TOKENS, heads, 512), "query_rope": half(_TOKENS, heads, 64)}
    pages = _BLOCKS, _BLOCK_SIZE, 1
    return (
        _paging()
        | queries
        | {"latents": half(*pages, 512), "ropes": half(*pages, 64), "chosen": chosen}
    )


def _attend_sparsely(query: Tensor, latents: Tensor, chosen: Tensor, **more: Tensor) -> Outputs:
    return torch_npu.npu_sparse_flash_attention(
        query,
        latents,
        latents,
        chosen,
        _SCALE,
        block_table=more["table"],
        actual_seq_lengths_query=more["ends"],
        actual_seq_lengths_kv=more["lengths"],
        query_rope=more["query_rope"],
        key_rope=more["ropes"],
        layout_query="TND",
        layout_kv="PA_BSND",
        attention_mode=2,
    )[0]


def _expect_attention(query: Tensor, latents: Tensor, chosen: Tensor, **more: Tensor) -> Outputs:
    queries, entries, outs = joined(query, more["query_rope"]), joined(latents, more["ropes"]), []
    for token, (row,) in enumerate(chosen):
        keys = entries[more["table"][token // _WIDTH]].flatten(0, 1)[row[row >= 0]]
        seen = torch.tensor([len(keys)])
        outs.append(attend(queries[token, None], keys, keys[..., :512], seen, _SCALE)[0])
    return torch.cat(outs)


def _packed_inputs(trial: int, heads: int = _HEADS) -> Inputs:
    inputs = _attention_inputs(trial, heads)
    del inputs["latents"], inputs["ropes"]
    return inputs | {"rows": packed(_BLOCKS, _BLOCK_SIZE, 1)}


def _attend_to_packed(query: Tensor, rows: Tensor, chosen: Tensor, **more: Tensor) -> Outputs:
    return torch_npu.npu_kv_quant_sparse_flash_attention(
        joined(query, more["query_rope"]),
        rows,
        rows,
        chosen,
        _SCALE,
        key_quant_mode=2,
        value_quant_mode=2,
        block_table=more["table"],
        actual_seq_lengths_query=more["ends"],
        actual_seq_lengths_kv=more["lengths"],
        layout_query="TND",
        layout_kv="PA_BSND",
        attention_mode=2,
    )


def _expect_from_packed(rows: Tensor, **more: Tensor) -> Outputs:
    latents, ropes = unpacked(rows)
    return _expect_attention(latents=latents, ropes=ropes, **more)


def _pack(latents: Tensor, ropes: Tensor) -> Outputs:
    levels, scales = torch_npu.npu_dynamic_quant(latents.view(_TOKENS, -1, 128))
    tail = (reinterpreted(part, torch.int8).view(_TOKENS, -1) for part in (ropes, scales))
    return unpacked(torch.cat([levels.flatten(1), *tail], -1))


def _write(name: str, dtype: torch.dtype, *entry: int) -> Case:
    def inputs(_: int) -> Inputs:
        slots = torch.randperm(_BLOCKS * _BLOCK_SIZE)[:_TOKENS]
        return {
            "cache": torch.randint(-127, 128, (_BLOCKS, _BLOCK_SIZE, *entry), dtype=dtype),
            "places": torch.stack([slots // _BLOCK_SIZE, slots % _BLOCK_SIZE], dim=1),
            "keys": torch.randint(-127, 128, (_TOKENS, *entry), dtype=dtype),
        }

    return Case(
        f"sparse MLA, {name}",
        inputs,
        lambda cache, places, keys: torch_npu.npu_scatter_nd_update_(cache, places, keys),
        lambda cache, places, keys: cache.index_put_(places.unbind(1), keys),
    )


def _copies_inputs(_: int) -> Inputs:
    return {
        "query": half(1, 1, 8, 512),
        "query_rope": half(1, 1, 8, 64),
        "latents": half(1, _COPIES, 1, 512),
        "ropes": half(1, _COPIES, 1, 64),
        "hidden": torch.arange(_COPIES).view(1, 1, 1, -1) >= _WINNERS,
    }


def _attend_to_copies(query: Tensor, latents: Tensor, **more: Tensor) -> Outputs:
    queries, keys = Queries(query, more["query_rope"]), Keys(latents, latents, more["ropes"])
    return over_own(queries, keys, _SCALE, sparse_mode=FULL_MASK, atten_mask=more["hidden"])


def _expect_from_copies(query: Tensor, latents: Tensor, **more: Tensor) -> Outputs:
    queries, keys = joined(query, more["query_rope"]), joined(latents, more["ropes"])
    results = attend(queries[0], keys[0], latents[0], torch.tensor([_WINNERS]), _SCALE)
    return tuple(part[None] for part in results)


def _context_inputs(_: int) -> Inputs:
    """The caches of an indexer, of int8 rows and of an int8 indexer's scales."""
    forms = {"keys": (128, torch.bfloat16), "rows": (656, torch.int8), "scales": (1, torch.float16)}
    return {
        name: torch.randint(-127, 128, (_BLOCKS, _BLOCK_SIZE, 1, width), dtype=dtype)
        for name, (width, dtype) in forms.items()
    }


def _order_context(**caches: Tensor) -> Outputs:
    return tuple(in_order(part, Shard(2), torch.empty_like(part)) for part in caches.values())


def _expect_in_order(**caches: Tensor) -> Outputs:
    return tuple(torch.stack(part.chunk(2), dim=2).view_as(part) for part in caches.values())


CASES = [
    Case("sparse MLA, indexer", _indexer_inputs, partial(_index, False), _expect_index),
    Case("sparse MLA, int8 indexer", _indexer_inputs, partial(_index, True), _expect_index),
    Case("sparse MLA, attention", _attention_inputs, _attend_sparsely, _expect_attention),
    Case("sparse MLA, int8 attention", _packed_inputs, _attend_to_packed, _expect_from_packed),
    Case(
        "sparse MLA, attention of all heads",
        partial(_attention_inputs, heads=_ALL_HEADS),
        _attend_sparsely,
        _expect_attention,
        graphs=(),
    ),
    Case(
        "sparse MLA, int8 attention of all heads",
        partial(_packed_inputs, heads=_ALL_HEADS),
        _attend_to_packed,
        _expect_from_packed,
        graphs=(),
    ),
    Case(
        "sparse MLA, packing of int8 rows",
        lambda _: {"latents": half(_TOKENS, 512), "ropes": half(_TOKENS, 64)},
        _pack,
        lambda latents, ropes: (latents, ropes),
        rounds_to_int8=True,
    ),
    _write("indexer's cache write", torch.bfloat16, 1, 128),
    _write("write of int8 rows", torch.int8, 1, 656),
    _write("write of the indexer's scales", torch.float16, 1),
    Case("sparse MLA, masked copies, DCP", _copies_inputs, _attend_to_copies, _expect_from_copies),
    Case(
        "sparse MLA, gathered context, DCP", _context_inputs, _order_context, _expect_in_order, ()
    ),
]
