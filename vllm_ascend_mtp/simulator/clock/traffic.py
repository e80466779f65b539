"""What each operator moves through device memory, and how much it multiplies.

An operator reads each argument once and writes each result once, unless a rule here knows that it
touches less. Routers have no output on shapes alone, so the experts' load is taken to be uniform.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from vllm_ascend_mtp.simulator.clock.call import RESULTS, Call, describe, tensors_in
from vllm_ascend_mtp.simulator.operators.delta_rule_chunked import CHUNK

# By operator, the argument of which it reads or writes only some rows.
_GATHERS = {"embedding": "weight", "gather": "self", "index": "self", "index_select": "self"}
_SCATTERS = {
    "_index_put_impl_": "values",
    "index_add_": "source",
    "index_copy_": "source",
    "index_put_": "values",
    "npu_scatter_nd_update_": "updates",
    "scatter_": "index",
    "scatter_add_": "index",
}
# By operator, an argument with a row for each cache entry that it writes or reads.
_CACHE_ROWS = {
    "npu_gather_pa_kv_cache": "key",
    "npu_kv_rmsnorm_rope_cache": "index",
    "npu_kv_rmsnorm_rope_cache_v2": "index",
    "npu_mla_prolog_v3": "token_x",
    "npu_scatter_pa_kv_cache": "key",
}
_PRODUCTS = {
    "addmm": "mat1",
    "baddbmm": "batch1",
    "bmm": "self",
    "mm": "self",
    "npu_quant_matmul": "x1",
    "npu_transpose_batchmatmul": "input",
}
# The arguments of operators between routing and its inverse.
_BY_ROUTED_ROW = (
    *("x", "per_token_scale", "activation_scale", "x_scale"),
    *("expand_x", "expand_scales", "assist_info_for_combine", "expanded_permuted_rows"),
)
_BY_EXPERT = ("weight", "scale", "weight_scale", "bias")


def share_of_experts_hit(chance: float, tokens: float) -> float:
    return 1 - (1 - chance) ** tokens


@dataclass
class Collective:
    kind: str
    ranks: int
    calls: int
    input_bytes: int


class Meter:
    """Adds up the work of operator calls. Under PCP, `copies` ranks route the same tokens.

    This rank's experts get `skew` times the mean number of rows.
    """

    def __init__(self, copies: int = 1, skew: float = 1.0) -> None:
        self.operators: Counter[str] = Counter()
        self.bytes: dict[str, float] = {}
        self.half_flops = 0.0
        """An int8 operation counts as half of one."""
        self.collectives: dict[str, Collective] = {}
        self._copies, self._skew = copies, skew
        # The shares of rows that hold a token and of experts in use, in the latest routing.
        self._rows_filled = self._experts_hit = 1.0

    def measure(self, operator: str, overload: str, values: list[Any], results: list[Any]) -> Call:
        call = describe(operator, overload, values, results)
        if (rule := self._rule(call)) is not None:
            rule(call)
        self.operators[call.name] += 1
        self.bytes[call.name] = self.bytes.get(call.name, 0) + sum(call.bytes.values())
        self.half_flops += call.half_flops
        return call

    def _rule(self, call: Call) -> Callable[[Call], None] | None:
        if any(call.arguments.get(name) is not None for name in ("group_list", "group_index")):
            return self._by_expert
        for table, rule in (
            (_GATHERS, _gather),
            (_SCATTERS, _scatter),
            (_CACHE_ROWS, self._cache_rows),
            (_PRODUCTS, self._product),
        ):
            if call.name in table:
                return rule
        return getattr(self, f"_on_{call.name.removeprefix('npu_')}", None)

    def _product(self, call: Call) -> None:
        left = call[_PRODUCTS[call.name]]
        _multiply(call, left.numel() * (call.results or [call["out"]])[0].shape[-1], left.dtype)

    def _cache_rows(self, call: Call) -> None:
        rows = len(call[_CACHE_ROWS[call.name]])
        call.touch_entries(tuple(name for name in call.bytes if name.endswith("_cache")), rows)
        for name in call.bytes:
            if name.startswith("weight_"):
                _multiply(call, rows * call[name].numel(), call[name].dtype)

    def _on_fused_infer_attention_score_v2(self, call: Call) -> None:
        query, layout = call["query"], call["input_layout"].partition("_")[0]
        paged, lengths = call["block_table"] is not None, call["actual_seq_kvlen"]
        if "T" in layout:
            queries = np.diff(call["actual_seq_qlen"], prepend=0)
            keys = np.asarray(lengths) if paged else np.diff(lengths, prepend=0)
        else:
            queries = np.full(len(query), query.shape[layout.index("S")])
            keys = np.asarray(call["key"].shape[layout.index("S")] if lengths is None else lengths)
        call.lengths = queries, keys
        pairs = float((queries * keys).sum())
        if call["sparse_mode"]:
            pairs -= float((queries * (queries - 1)).sum()) / 2
        if paged:
            call.touch_entries(("key", "value", "key_rope"), float(keys.sum()))
            call.bytes["block_table"] = 4 * float(keys.sum()) / call["block_size"]
        call.bytes["atten_mask"] = min(call.bytes.get("atten_mask", 0), pairs)
        call.bytes.pop("workspace", None)
        out = (call.results or call["out"])[0]
        _attend(call, pairs / queries.sum(), query, call["query_rope"], out)

    def _on_lightning_indexer(self, call: Call) -> None:
        queries, keys = _device_lengths(call, "actual_seq_lengths_key")
        call.touch_entries(("key", "key_dequant_scale"), float(keys.sum()))
        call.bytes["block_table"] = 4 * float(keys.sum()) / call["key"].shape[1]
        _attend(call, (queries * (keys - (queries - 1) / 2)).sum() / queries.sum(), call["query"])

    def _on_sparse_flash_attention(self, call: Call) -> None:
        """Each query token gathers its own selection."""
        queries, keys = _device_lengths(call, "actual_seq_lengths_kv")
        seen = np.minimum(keys - (queries - 1) / 2, call["sparse_indices"].shape[-1])
        pairs = float((queries * seen).sum())
        call.touch_entries(("key", "value", "key_rope"), pairs)
        rope = call.arguments.get("query_rope")
        _attend(call, pairs / queries.sum(), call["query"], rope, call.results[0])

    _on_quant_lightning_indexer = _on_lightning_indexer
    _on_kv_quant_sparse_flash_attention = _on_sparse_flash_attention

    def _on_recurrent_gated_delta_rule(self, call: Call) -> None:
        """A sequence reads one slot of the pool, and each token writes one."""
        slots = len(call["actual_seq_lengths"]) + len(call["value"])
        call.bytes["state"] = slots * call["state"][0].nbytes

    def _on_chunk_gated_delta_rule(self, call: Call) -> None:
        """The kernel's stages pass their results, and each chunk's state, through memory."""
        _, heads, value_width, key_width = call["initial_state"].shape
        lengths = call["actual_seq_lengths"].numpy().astype(np.int64)
        chunks = max(float(np.ceil(lengths / CHUNK).sum()), len(call["value"]) / CHUNK)
        rows, state = chunks * heads * CHUNK, value_width * key_width
        call.bytes["stages"] = 2 * 2 * rows * (6 * key_width + 3 * value_width + 4 * CHUNK)
        call.bytes["initial_state"] += 2 * 4 * chunks * heads * state
        products = CHUNK * (3 * key_width + 2 * value_width) + 3 * state
        _multiply(call, rows * products, torch.bfloat16)
        call.rows = chunks

    def _on_moe_init_routing_v2(self, call: Call) -> None:
        tokens, choices = call["expert_idx"].shape
        first, end = call["active_expert_range"] or (0, call["expert_num"])
        self._route(call, tokens, choices / call["expert_num"], end - first)
        call.scale(("x",), min(self._rows_filled * len(call.results[0]) / tokens, 1))

    def _on_moe_distribute_dispatch_v2(self, call: Call) -> None:
        (tokens, choices), ranks = call["expert_ids"].shape, call["ep_world_size"]
        experts = call["moe_expert_num"]
        self._route(call, tokens * ranks, choices / experts, experts // ranks)
        sent = tokens * choices * call.results[0][0].nbytes
        self._send(call, "dispatch", ranks, sent * self._skew)

    def _on_moe_distribute_combine_v2(self, call: Call) -> None:
        call.scale(_BY_ROUTED_ROW, self._rows_filled)
        self._send(call, "combine", call["ep_world_size"], call.bytes["expand_x"])

    def _on_moe_finalize_routing(self, call: Call) -> None:
        call.scale(_BY_ROUTED_ROW, self._rows_filled)

    def _route(self, call: Call, tokens: int, chance: float, local_experts: int) -> None:
        even = tokens * chance * local_experts / len(call.results[0])
        self._rows_filled = min(even * self._skew, max(even, 1))
        busier = self._rows_filled / even
        self._experts_hit = share_of_experts_hit(chance, busier * tokens / self._copies)
        call.scale((RESULTS,), self._rows_filled)

    def _by_expert(self, call: Call) -> None:
        call.scale((*_BY_ROUTED_ROW, RESULTS), self._rows_filled)
        call.scale(_BY_EXPERT, self._experts_hit)
        (rows,) = tensors_in(call["x"] if "x" in call.arguments else call["input"])
        call.rows = self._rows_filled * len(rows)
        if "weight" in call.arguments:
            (experts,) = tensors_in(call["weight"])
            call.experts = self._experts_hit * len(experts)
            _multiply(call, call.rows * experts[0].numel(), rows.dtype)

    def _on_collective(self, call: Call) -> None:
        call.name = call["call"].split()[0].removesuffix("_into_tensor")
        call.name = call.name.removesuffix("_tensor").removesuffix("_single")
        ranks = max(len(call["targets"]), len(call["sources"]))
        self._send(call, call.name, ranks, call.bytes.get("sent", 0))  # A receiver sends nothing.

    def _send(self, call: Call, kind: str, ranks: int, size: float) -> None:
        call.ranks, call.sent = ranks, size
        total = self.collectives.setdefault(f"{kind} {ranks}", Collective(kind, ranks, 0, 0))
        total.calls += 1
        total.input_bytes += round(size)


def _multiply(call: Call, products: float, dtype: torch.dtype) -> None:
    call.half_flops += products * (1 if dtype == torch.int8 else 2)


def _attend(call: Call, keys_per_query: float, *rows: Tensor | None) -> None:
    width = sum(part.numel() for part in rows if part is not None)
    _multiply(call, float(keys_per_query) * width, torch.bfloat16)


def _gather(call: Call) -> None:
    read = call.bytes[RESULTS] or call.bytes.get("out", 0)
    call.bytes[_GATHERS[call.name]] = min(call.bytes[_GATHERS[call.name]], read)


def _scatter(call: Call) -> None:
    target = next(iter(call.arguments))
    call.bytes[target] = call[_SCATTERS[call.name]].numel() * call[target].element_size()


def _device_lengths(call: Call, keys: str) -> tuple[np.ndarray, np.ndarray]:
    ends = call["actual_seq_lengths_query"].numpy().astype(np.int64)
    call.lengths = np.diff(ends, prepend=0), call[keys].numpy().astype(np.int64)
    return call.lengths
