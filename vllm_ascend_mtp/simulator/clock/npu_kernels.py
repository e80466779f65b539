"""The kernels behind torch_npu's own operators, and behind collectives."""

from collections.abc import Callable, Iterator

import numpy as np
import torch

from vllm_ascend_mtp.simulator.clock import forms
from vllm_ascend_mtp.simulator.clock.aten_kernels import Piece, as_matrix, rows_of
from vllm_ascend_mtp.simulator.clock.call import Call, tensors_in
from vllm_ascend_mtp.simulator.clock.forms import Work
from vllm_ascend_mtp.simulator.operators.formats import is_nz

Rule = Callable[[Call, float], list[Piece]]
"""Maps a call and the bytes that it moves to its kernels."""

_LATENT_WIDTH = 512
# Nine tokens on 20,000 keys is the indexer's largest measurement with a known context.
_MEASURED_INDEXER_PAIRS = 4 * 9 * 20_000


def npu_kernels(call: Call) -> list[Piece]:
    operands = tensors_in(list(call.arguments.values()))
    rule = RULES.get(call.name.removeprefix("npu_")) or _row_wise("unknown")
    exchanges = call.ranks > 1
    if rule is _nothing or not (exchanges or operands[0].numel()):
        return []
    return [*_copies(call), *rule(call, sum(call.bytes.values()))]


def _copies(call: Call) -> Iterator[Piece]:
    """The copies that make strided inputs contiguous. Paged caches are read in place."""
    paged = call.arguments.get("block_table") is not None
    for name, value in call.arguments.items():
        if not (name.endswith("_cache") or (paged and name.startswith(("key", "value")))):
            for tensor in tensors_in(value):
                if not tensor.is_contiguous():
                    yield from as_matrix(tensor)


def _nothing(call: Call, size: float) -> list[Piece]:
    return []


def _row_wise(entry: str, argument: str | None = None) -> Rule:
    def rule(call: Call, size: float) -> list[Piece]:
        rows = tensors_in(call[argument] if argument else list(call.arguments.values()))[0]
        work = rows_of(rows, size)
        return [(entry, work._replace(rows=call.rows) if call.rows else work)]

    return rule


def _by_token(entry: str, argument: str) -> Rule:
    return lambda call, size: [(entry, Work(size, rows=len(call[argument])))]


def _routing(call: Call, size: float) -> list[Piece]:
    indices = [t for t in tensors_in(list(call.arguments.values())) if t.dtype == torch.int32]
    return [("routing", Work(size, rows=sum(tensor.numel() for tensor in indices)))]


def _quant_matmul(call: Call, size: float) -> list[Piece]:
    left, right = call["x1"], call["x2"]
    inner = left.shape[-1]
    work = forms.product(size, left.numel() / inner, inner, call.results[0].shape[-1], True, 1)
    return [("matmul_int8" if is_nz(right) else "matmul_int8_untiled", work)]


def _batch_matmul(call: Call, size: float) -> list[Piece]:
    groups, inner, columns = call["weight"].shape
    work = forms.product(size, call["input"].numel() / inner, inner, columns, False, groups)
    return [("matmul_bf16", work)]


def _grouped(call: Call, size: float) -> list[Piece]:
    (rows,), (weight,) = tensors_in(call["x"]), tensors_in(call["weight"])
    int8, inner = rows.dtype == torch.int8, rows.shape[-1]
    columns = weight[0].numel() // inner
    if weight.dtype == torch.int32:
        entry, columns = "grouped_int4" if is_nz(weight) else "grouped_int4_untiled", 8 * columns
    else:
        entry = "grouped_int8" if int8 else "grouped_bf16"
    return [(entry, forms.product(size, call.rows, inner, columns, int8, call.experts))]


def _attention(call: Call, size: float) -> list[Piece]:
    queries, keys = np.broadcast_arrays(*call.lengths)
    causal = bool(call["sparse_mode"])
    needed = float((queries * keys).sum() - causal * (queries * (queries - 1)).sum() / 2)
    lengths = zip(queries.tolist(), keys.tolist(), strict=True)
    scored = sum(forms.scored_pairs(each, seen, causal) for each, seen in lengths)
    latent = call["query_rope"] is not None and call["query"].shape[-1] >= _LATENT_WIDTH
    entry = "latent_attention" if latent else "attention"
    entry += "_int8" if call["query"].dtype == torch.int8 else ""
    return [(entry, Work(size, call.half_flops * scored / needed if needed > 0 else 0))]


def _mean_keys(call: Call, most: float) -> tuple[float, float]:
    """The query tokens, and how many keys each sees on average."""
    queries, keys = call.lengths
    tokens = max(float(queries.sum()), 1)
    seen = np.clip(keys - (queries - 1) / 2, 0, most)
    return tokens, float((queries * seen).sum()) / tokens


def _sparse_attention(call: Call, size: float) -> list[Piece]:
    tokens, keys = _mean_keys(call, call["sparse_indices"].shape[-1])
    entry = "sparse_attention" + ("_int8" if call["key"].dtype == torch.int8 else "")
    return [(entry, Work(size, max(call.half_flops, 0), tokens, keys))]


def _indexer(call: Call, size: float) -> list[Piece]:
    tokens, keys = _mean_keys(call, np.inf)
    entry = "indexer" if tokens * keys <= _MEASURED_INDEXER_PAIRS else "indexer_long"
    entry = "indexer_int8" if call["key"].dtype == torch.int8 else entry
    return [(entry, Work(size, max(call.half_flops, 0), tokens, keys))]


def _prolog(call: Call, size: float) -> list[Piece]:
    entry = "prolog_int8" if call["weight_uq_qr"].dtype == torch.int8 else "prolog"
    return [(entry, Work(size, call.half_flops))]


def _delta_rule_by_token(call: Call, size: float) -> list[Piece]:
    tokens, heads, _ = call["value"].shape
    work = Work(size, rows=tokens * heads, width=call["state"][0, 0].numel())
    return [("delta_rule_recurrent", work)]


def _delta_rule_by_chunk(call: Call, size: float) -> list[Piece]:
    work = Work(size, call.half_flops, rows=call.rows, width=call["value"].shape[1])
    return [("delta_rule_chunked", work)]


def _top_k_top_p(call: Call, size: float) -> list[Piece]:
    work = rows_of(call["logits"], 3 * call["logits"].nbytes)
    return [("sort", work), ("top_p_alone" if call["k"] is None else "top_k_top_p", work)]


def _exchange(entry: str) -> Rule:
    return lambda call, size: [(entry, Work(size, ranks=call.ranks, sent=call.sent))]


RULES: dict[str, Rule] = {
    "get_npu_format": _nothing,
    "_npu_fused_infer_attention_score_v2_get_max_workspace": _nothing,
    "format_cast": _row_wise("transpose"),
    "quant_matmul": _quant_matmul,
    "transpose_batchmatmul": _batch_matmul,
    "grouped_matmul": _grouped,
    "fused_infer_attention_score_v2": _attention,
    "sparse_flash_attention": _sparse_attention,
    "kv_quant_sparse_flash_attention": _sparse_attention,
    "lightning_indexer": _indexer,
    "quant_lightning_indexer": _indexer,
    "mla_prolog_v3": _prolog,
    "recurrent_gated_delta_rule": _delta_rule_by_token,
    "chunk_gated_delta_rule": _delta_rule_by_chunk,
    "attention_update": _row_wise("merge", "local_out"),
    "rms_norm": _row_wise("rms_norm"),
    "add_rms_norm": _row_wise("add_rms_norm"),
    "add_rms_norm_dynamic_quant": _row_wise("norm_quant"),
    "quantize": _row_wise("static_quant"),
    "dynamic_quant": _row_wise("dynamic_quant"),
    "swiglu": _row_wise("swiglu"),
    "dequant_swiglu_quant": _row_wise("swiglu_quant"),
    "interleave_rope": _row_wise("rope"),
    "rotary_mul": _row_wise("rope"),
    "apply_rotary_pos_emb": _row_wise("rope"),
    "kv_rmsnorm_rope_cache": _by_token("norm_rope_cache", "index"),
    "kv_rmsnorm_rope_cache_v2": _by_token("norm_rope_cache", "index"),
    "scatter_pa_kv_cache": _by_token("cache_write", "key"),
    "gather_pa_kv_cache": _by_token("cache_read", "key"),
    "moe_gating_top_k": _row_wise("gating"),
    "moe_init_routing_v2": _routing,
    "moe_finalize_routing": _routing,
    "moe_distribute_dispatch_v2": _exchange("dispatch"),
    "moe_distribute_combine_v2": _exchange("combine"),
    "top_k_top_p": _top_k_top_p,
}
"""The keys are the operators' names without `npu_`."""
