"""What each operator moves through device memory, and how much it multiplies.

An operator reads each argument once and writes each result once, unless a rule here knows that it
touches less. On shapes alone no router chooses, so tokens are taken to choose experts uniformly.
"""

from __future__ import annotations

import functools
import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from vllm_ascend_mtp.tools.preflight.report import Collective

_RESULTS = "results"
_OVERWRITES = ("copy_", "fill_", "zero_")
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
class _Call:
    name: str
    arguments: dict[str, Any]
    results: list[Tensor]
    bytes: dict[str, float]
    """By argument, and for the results together."""

    def __getitem__(self, name: str) -> Any:
        return self.arguments[name]

    def scale(self, names: tuple[str, ...], share: float) -> None:
        for name in self.bytes.keys() & names:
            self.bytes[name] *= share

    def touch_entries(self, names: tuple[str, ...], entries: float) -> None:
        """Of `[blocks, block size, ...]` caches."""
        for name in self.bytes.keys() & names:
            self.bytes[name] = entries * self[name][0, 0].nbytes


class Meter:
    """An observer of the simulated device. Under PCP, `copies` ranks route the same tokens."""

    def __init__(self, copies: int = 1) -> None:
        self.operators: Counter[str] = Counter()
        self.bytes: dict[str, float] = {}
        self.half_flops = 0.0
        """An int8 operation counts as half of one."""
        self.collectives: dict[str, Collective] = {}
        self._copies = copies
        # Of the latest routing: the shares of its rows that are filled, and of its experts in use.
        self._rows_filled = self._experts_hit = 1.0

    def __call__(self, operator: str, overload: str, values: list[Any], results: list[Any]) -> None:
        call = _describe(operator, overload, values, results)
        if (rule := self._rule(call)) is not None:
            rule(call)
        self.operators[call.name] += 1
        self.bytes[call.name] = self.bytes.get(call.name, 0) + sum(call.bytes.values())

    def _rule(self, call: _Call) -> Callable[[_Call], None] | None:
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

    def _multiply(self, products: float, dtype: torch.dtype) -> None:
        self.half_flops += products * (1 if dtype == torch.int8 else 2)

    def _product(self, call: _Call) -> None:
        left = call[_PRODUCTS[call.name]]
        self._multiply(left.numel() * (call.results or [call["out"]])[0].shape[-1], left.dtype)

    def _cache_rows(self, call: _Call) -> None:
        rows = len(call[_CACHE_ROWS[call.name]])
        call.touch_entries(tuple(name for name in call.bytes if name.endswith("_cache")), rows)
        for name in call.bytes:
            if name.startswith("weight_"):
                self._multiply(rows * call[name].numel(), call[name].dtype)

    def _on_fused_infer_attention_score_v2(self, call: _Call) -> None:
        query, layout = call["query"], call["input_layout"].partition("_")[0]
        paged, lengths = call["block_table"] is not None, call["actual_seq_kvlen"]
        if "T" in layout:
            queries = np.diff(call["actual_seq_qlen"], prepend=0)
            keys = np.asarray(lengths) if paged else np.diff(lengths, prepend=0)
        else:
            queries = np.full(len(query), query.shape[layout.index("S")])
            keys = np.asarray(call["key"].shape[layout.index("S")] if lengths is None else lengths)
        pairs = float((queries * keys).sum())
        if call["sparse_mode"]:
            pairs -= float((queries * (queries - 1)).sum()) / 2
        if paged:
            call.touch_entries(("key", "value", "key_rope"), float(keys.sum()))
            call.bytes["block_table"] = 4 * float(keys.sum()) / call["block_size"]
        call.bytes["atten_mask"] = min(call.bytes.get("atten_mask", 0), pairs)
        call.bytes.pop("workspace", None)
        out = (call.results or call["out"])[0]
        self._attend(pairs / queries.sum(), query, call["query_rope"], out)

    def _on_lightning_indexer(self, call: _Call) -> None:
        queries, keys = _device_lengths(call, "actual_seq_lengths_key")
        call.touch_entries(("key",), float(keys.sum()))
        call.bytes["block_table"] = 4 * float(keys.sum()) / call["key"].shape[1]
        self._attend((queries * (keys - (queries - 1) / 2)).sum() / queries.sum(), call["query"])

    def _on_sparse_flash_attention(self, call: _Call) -> None:
        """Each query token gathers its own selection."""
        queries, keys = _device_lengths(call, "actual_seq_lengths_kv")
        seen = np.minimum(keys - (queries - 1) / 2, call["sparse_indices"].shape[-1])
        pairs = float((queries * seen).sum())
        call.touch_entries(("key", "value", "key_rope"), pairs)
        self._attend(pairs / queries.sum(), call["query"], call["query_rope"], call.results[0])

    def _attend(self, keys_per_query: float, *rows: Tensor | None) -> None:
        width = sum(part.numel() for part in rows if part is not None)
        self._multiply(float(keys_per_query) * width, torch.bfloat16)

    def _on_moe_init_routing_v2(self, call: _Call) -> None:
        tokens, choices = call["expert_idx"].shape
        first, end = call["active_expert_range"] or (0, call["expert_num"])
        self._route(call, tokens, choices / call["expert_num"], end - first)
        call.scale(("x",), min(self._rows_filled * choices, 1))

    def _on_moe_distribute_dispatch_v2(self, call: _Call) -> None:
        (tokens, choices), ranks = call["expert_ids"].shape, call["ep_world_size"]
        experts = call["moe_expert_num"]
        self._route(call, tokens * ranks, choices / experts, experts // ranks)
        self._send("dispatch", ranks, tokens * choices * call.results[0][0].nbytes)

    def _on_moe_distribute_combine_v2(self, call: _Call) -> None:
        call.scale(_BY_ROUTED_ROW, self._rows_filled)
        self._send("combine", call["ep_world_size"], call.bytes["expand_x"])

    def _on_moe_finalize_routing(self, call: _Call) -> None:
        call.scale(_BY_ROUTED_ROW, self._rows_filled)

    def _route(self, call: _Call, tokens: int, chance: float, local_experts: int) -> None:
        self._rows_filled = tokens * chance * local_experts / len(call.results[0])
        self._experts_hit = share_of_experts_hit(chance, tokens / self._copies)
        call.scale((_RESULTS,), self._rows_filled)

    def _by_expert(self, call: _Call) -> None:
        call.scale((*_BY_ROUTED_ROW, _RESULTS), self._rows_filled)
        call.scale(_BY_EXPERT, self._experts_hit)
        if "weight" in call.arguments:
            (rows,), (experts,) = _tensors(call["x"]), _tensors(call["weight"])
            self._multiply(self._rows_filled * len(rows) * experts[0].numel(), rows.dtype)

    def _on_collective(self, call: _Call) -> None:
        call.name = call["call"].split()[0].removesuffix("_into_tensor")
        call.name = call.name.removesuffix("_tensor").removesuffix("_single")
        self._send(call.name, max(len(call["targets"]), len(call["sources"])), call.bytes["sent"])

    def _send(self, kind: str, ranks: int, size: float) -> None:
        total = self.collectives.setdefault(f"{kind} {ranks}", Collective(kind, ranks, 0, 0))
        total.calls += 1
        total.input_bytes += round(size)


def _gather(call: _Call) -> None:
    read = call.bytes[_RESULTS] or call.bytes.get("out", 0)
    call.bytes[_GATHERS[call.name]] = min(call.bytes[_GATHERS[call.name]], read)


def _scatter(call: _Call) -> None:
    target = next(iter(call.arguments))
    call.bytes[target] = call[_SCATTERS[call.name]].numel() * call[target].element_size()


def _device_lengths(call: _Call, keys: str) -> tuple[np.ndarray, np.ndarray]:
    ends = call["actual_seq_lengths_query"].numpy().astype(np.int64)
    return np.diff(ends, prepend=0), call[keys].numpy().astype(np.int64)


def _describe(operator: str, overload: str, values: list[Any], results: list[Any]) -> _Call:
    name, formals = _signature(operator, overload)
    arguments = dict(zip(formals, values, strict=True))
    sizes: dict[str, float] = {}
    addresses: set[int] = set()
    for formal, value in arguments.items():
        if tensors := {tensor.data_ptr(): tensor for tensor in _tensors(value)}:
            addresses.update(tensors)
            sizes[formal] = formals[formal] * sum(map(_footprint, tensors.values()))
    if "value" in sizes and "key" in sizes and _values_are_keys(arguments):
        del sizes["value"]
    fresh = [tensor for tensor in _tensors(results) if tensor.data_ptr() not in addresses]
    sizes[_RESULTS] = sum(tensor.nbytes for tensor in fresh)
    return _Call(name, arguments, fresh, sizes)


def _values_are_keys(arguments: dict[str, Any]) -> bool:
    return arguments["key"].data_ptr() == arguments["value"].data_ptr()


@functools.cache
def _signature(operator: str, overload: str) -> tuple[str, dict[str, int]]:
    """The operator's short name, and how often it goes over each argument."""
    name = operator.partition("::")[2]
    passes = {}
    for formal in torch._C._get_schema(operator, overload).arguments:
        updated = formal.name == "self" and name.endswith("_") and name not in _OVERWRITES
        passes[formal.name] = 2 if updated else 1
    return name, passes


def _tensors(value: Any) -> list[Tensor]:
    if isinstance(value, Tensor):
        return [value]
    if isinstance(value, list) and value and not isinstance(value[0], int):
        return [tensor for item in value for tensor in _tensors(item)]
    return []


def _footprint(tensor: Tensor) -> int:
    """A broadcast axis costs nothing."""
    if 0 not in (strides := tensor.stride()):
        return tensor.nbytes
    sizes = (
        size if stride else min(size, 1) for size, stride in zip(tensor.shape, strides, strict=True)
    )
    return math.prod(sizes) * tensor.element_size()
