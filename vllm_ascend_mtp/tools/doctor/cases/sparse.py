"""The indexer, attention over its choice, and the forms that GLM's heads and DCP need."""

from collections.abc import Mapping
from typing import Any

import torch
import torch_npu
from torch import Tensor

from vllm_ascend_mtp.attention.fused import CAUSAL, FULL_MASK, Keys, Queries, causal_mask
from vllm_ascend_mtp.attention.paged import over_own
from vllm_ascend_mtp.tools.doctor.case import Case, Inputs, Outputs, half
from vllm_ascend_mtp.tools.doctor.cases.formulas import attend, joined

_WIDTH, _HEADS, _TOP_K, _BLOCK_SIZE, _SCALE = 4, 4, 32, 128, 0.1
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
    """A top k of each request's keys is twice the size of the rest, so no rounding parts them."""
    paging, keys = _paging(), 1 + 0.1 * torch.rand(_BLOCKS, _BLOCK_SIZE, 1, 128)
    loud = torch.randperm(_seen(0))[:_TOP_K]
    keys[paging["table"][0, loud // _BLOCK_SIZE], loud % _BLOCK_SIZE] *= 2
    query, weights = torch.rand(_TOKENS, 32, 128), torch.rand(_TOKENS, 32)
    return paging | {
        "query": query.bfloat16(),
        "keys": keys.bfloat16(),
        "weights": weights.bfloat16(),
    }


def _index(query: Tensor, keys: Tensor, weights: Tensor, **paging: Tensor) -> Outputs:
    """How often each position is chosen, among as many entries as a query has keys."""
    best = torch_npu.npu_lightning_indexer(
        query,
        keys,
        weights,
        actual_seq_lengths_query=paging["ends"],
        actual_seq_lengths_key=paging["lengths"],
        block_table=paging["table"],
        layout_query="TND",
        layout_key="PA_BSND",
        sparse_count=_TOP_K,
    )[0]
    steps = torch.arange(max(_LENGTHS), device=best.device)
    seen = (paging["lengths"][:, None] - _WIDTH + 1 + steps[:_WIDTH]).view(-1, 1, 1)
    return ((best.mT == steps) & (steps[:_TOP_K, None] < seen)).sum(dim=1)


def _expect_index(query: Tensor, keys: Tensor, weights: Tensor, table: Tensor, **_: Any) -> Outputs:
    chosen = torch.zeros(_TOKENS, max(_LENGTHS), dtype=torch.int64)
    for token, row in enumerate(chosen):
        visible = keys[table[token // _WIDTH]].flatten(0, 2)[: _seen(token)]
        scores = weights[token] @ (query[token] @ visible.T).relu()
        row[scores.topk(min(_TOP_K, len(scores))).indices] = 1
    return chosen


def _attention_inputs(_: int) -> Inputs:
    chosen = torch.full((_TOKENS, 1, _TOP_K), -1, dtype=torch.int32)
    for token, (row,) in enumerate(chosen):
        row[: _seen(token)] = torch.randperm(_seen(token))[:_TOP_K]
    queries = {"query": half(_TOKENS, _HEADS, 512), "query_rope": half(_TOKENS, _HEADS, 64)}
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


def _write_inputs(_: int) -> Inputs:
    slots = torch.randperm(_BLOCKS * _BLOCK_SIZE)[:_TOKENS]
    return {
        "cache": half(_BLOCKS, _BLOCK_SIZE, 1, 128),
        "places": torch.stack([slots // _BLOCK_SIZE, slots % _BLOCK_SIZE], dim=1),
        "keys": half(_TOKENS, 1, 128),
    }


def _unpaged(name: str, shapes: Mapping[str, tuple[int, ...]], seen: Tensor, mode: int) -> Case:
    """One request, whose queries see `seen` keys."""

    def inputs(_: int) -> Inputs:
        tensors = {part: half(1, *shape) for part, shape in shapes.items()}
        if mode == CAUSAL:
            return tensors | {"mask": causal_mask(torch.device("cpu"))}
        hidden = torch.arange(shapes["key"][0]) >= seen[None, None, :, None]
        return tensors | ({"mask": hidden} if hidden.any() else {})

    def run(query: Tensor, key: Tensor, **more: Any) -> Outputs:
        keys = Keys(key, more.get("value", key), more.get("key_rope"))
        masking = {"sparse_mode": mode, "atten_mask": more.get("mask")}
        return over_own(Queries(query, more.get("query_rope")), keys, _SCALE, **masking)

    def reference(query: Tensor, key: Tensor, **more: Any) -> Outputs:
        parts = joined(query, more.get("query_rope")), joined(key, more.get("key_rope"))
        results = attend(parts[0][0], parts[1][0], more.get("value", key)[0], seen, _SCALE)
        return tuple(part[None] for part in results)

    if "key_rope" in shapes:
        return Case(name, inputs, run, reference)
    return Case(name, inputs, run, reference, graphs=())


_WIDE = dict.fromkeys(("query", "key", "value"), (150, _HEADS, 256))
_COPIES = {
    "query": (1, 8, 512),
    "query_rope": (1, 8, 64),
    "key": (2048, 1, 512),
    "key_rope": (2048, 1, 64),
}

CASES = [
    Case("sparse MLA, indexer", _indexer_inputs, _index, _expect_index),
    Case("sparse MLA, attention", _attention_inputs, _attend_sparsely, _expect_attention),
    Case(
        "sparse MLA, indexer's cache write",
        _write_inputs,
        lambda cache, places, keys: torch_npu.npu_scatter_nd_update_(cache, places, keys),
        lambda cache, places, keys: cache.index_put_(places.unbind(1), keys),
    ),
    _unpaged("sparse MLA, masked copies, DCP", _COPIES, torch.tensor([1100]), FULL_MASK),
    _unpaged("prefill with heads of 256, own tokens", _WIDE, torch.arange(1, 151), CAUSAL),
    _unpaged("prefill with heads of 256, context", _WIDE, torch.full((150,), 150), FULL_MASK),
]
