"""Prices a measured GLM-5 decode step, with constants fitted without any of its shapes."""

import re
from dataclasses import dataclass
from pathlib import Path

from benchmarks.fit import shapes
from benchmarks.fit.fitting import fit
from benchmarks.fit.rows import Row, records
from benchmarks.fit.shapes import Priced, matmul
from vllm_ascend_mtp.simulator.clock.forms import Work
from vllm_ascend_mtp.simulator.clock.table import table_from

_STEPS = 44
CUSTOM = ("DispatchFFNCombine", "mla_preprocess")
"""vllm-ascend's own, which are priced as the public operators that do the same."""

# The step has 9 tokens on 16 heads. Each of 32 ranks sends 3 tokens to 8 of 256 experts.
_ROUTED, _EXPERTS_HIT = 3 * 8, 8 * (1 - (1 - 8 / 256) ** (32 * 3))
_DISPATCH = "dispatch", Work(ranks=32, sent=_ROUTED * 6144)
_COMBINE = "combine", Work(ranks=32, sent=_ROUTED * 6144 * 2)
_UP = matmul("grouped_swiglu", _ROUTED, 6144, 4096, _EXPERTS_HIT)
_DOWN = matmul("grouped_int8", _ROUTED, 2048, 6144, _EXPERTS_HIT)
_PROLOG_BYTES = 6144 * 2624 + 2048 * 16 * 256 + 2 * 16 * 192 * 512
_BY_NAME: dict[str, list[Priced]] = {
    "DispatchFFNCombine": [_DISPATCH, _UP, _DOWN, _COMBINE],
    "mla_preprocess": [("prolog_int8", Work(_PROLOG_BYTES, 9 * _PROLOG_BYTES))],
    "MoeDistributeDispatchV2": [_DISPATCH],
    "MoeDistributeCombineV2": [_COMBINE],
    "GroupedMatmulSwigluQuant": [_UP],
    "GroupedMatmul": [_DOWN],
    "batch_matmul_transpose": [matmul("matmul_bf16", 16 * 9, 512, 256, 16)],
    "hcom_allReduce_": [("all_reduce_4", Work(ranks=4, sent=9 * 6144 * 2))],
    "hcom_allGather_": [("all_gather_4", Work(ranks=4, sent=4 * 3 * 6144 * 2))],
    "DSARandomUniform": [("random", Work(rows=3, width=154880))],
    "FloorDiv": [("ai_cpu", Work(width=3))],
}
# Kernels that the profile lists without shapes, or that are Triton's, as their nearest kin.
_ALIASES = {
    "MatMulCommon": ("MatMulV2", None),
    "_triton_rope_siso": ("InterleaveRope", None),
    "_triton_rope_siso_0": ("InterleaveRope", "9,1,128"),
    "_triton_rope_siso_1": ("InterleaveRope", "9,32,128"),
    "muls_add_kernel": ("Add", None),
    "muls_add_kernel_1": ("Add", "9,6144;9,6144"),
}


@dataclass
class Total:
    kernels: float = 0.0
    measured_ms: float = 0.0
    priced_ms: float = 0.0


def _pieces(kernel: str, text: str) -> tuple[str, list[Priced]]:
    name = re.sub(r"(Ai[cC]ore|WithImplMode|_0_mix_aic|(?<=transpose)_0)$", "", kernel)
    if name in _BY_NAME:
        return name, _BY_NAME[name]
    if (name, text) == ("Cast", "6"):
        return name, [("ai_cpu", Work(width=6))]
    kin, kin_shapes = _ALIASES.get(name, (name, None))
    dtypes = "bf16" if "Norm" in name or "Quant" in name else ""
    priced = shapes.describe(kin, kin_shapes or text, dtypes, "ctx 20k")
    return name, [priced or ("unknown", Work())]


def price_step(file: Path, rows: list[Row]) -> dict[str, Total]:
    """By kernel, for one step."""
    columns = ("kernel", "input_shapes", f"count_in_{_STEPS}_steps", "median_us")
    lines = [
        (*_pieces(line["kernel"], line["input_shapes"]), line) for line in records(file, *columns)
    ]
    own = {("A3", *piece) for _, pieces, _ in lines for piece in pieces}
    entries = table_from("A3", fit([row for row in rows if row.shape not in own])).entries
    totals: dict[str, Total] = {}
    for name, pieces, line in lines:
        # The profiler lists each collective twice.
        count = int(line[columns[2]]) / _STEPS / (2 if name.startswith("hcom") else 1)
        priced = sum(entries.get(n, entries["unknown"]).microseconds(work) for n, work in pieces)
        total = totals.setdefault(name, Total())
        total.kernels += count
        total.measured_ms += count * float(line["median_us"]) / 1e3
        total.priced_ms += count * priced / 1e3
    return totals
