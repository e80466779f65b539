"""The entries that have rows: each one's form, and the constants that its rows cannot settle."""

from collections.abc import Callable
from dataclasses import dataclass, field

from vllm_ascend_mtp.simulator.clock import forms
from vllm_ascend_mtp.simulator.clock.entry import MEMORY_GBPS, Unit

BEST_TFLOPS = 0.85 * 376
"""No large product was seen to pass this share of the peak."""


@dataclass(frozen=True)
class Class:
    family: str
    """The line of the validation table that counts its rows."""
    form: Callable[..., float]
    unit: Unit
    held: dict[str, float] = field(default_factory=dict)
    most_gbps: float = 10_000
    """Activations come from the L2 cache, but weights and the cache of keys do not."""


def _vector(family: str, form: Callable[..., float], **held: float) -> Class:
    return Class(family, form, "vector", held)


def _cube(family: str, form: Callable[..., float], unit: Unit = "mixed", **held: float) -> Class:
    return Class(family, form, unit, held, MEMORY_GBPS)


_ROWS, _ELEMENTS, _MOVES = "norms and other row kernels", "element-wise", "indexing and layout"
_GROUPED, _SAMPLING = "grouped matmul", "sampling"
_STREAM = MEMORY_GBPS
# An int8 matmul's fixed cost. The grouped rows are all too large to show their own.
_GROUPED_FIXED = 15
_SCATTER_ROW_NS = 26

_ON_BOTH = {
    "matmul_bf16": _cube("bf16 matmul", forms.matmul, "cube"),
    "matmul_int8": _cube("int8 matmul", forms.roofline),
    "grouped_bf16": _cube(_GROUPED, forms.roofline, "cube", serial=1),
    "grouped_int8": _cube(_GROUPED, forms.roofline, fixed=_GROUPED_FIXED),
    "grouped_swiglu": _cube(_GROUPED, forms.roofline, fixed=_GROUPED_FIXED, serial=1),
    "latent_attention": _cube("attention", forms.roofline),
    # TileRT's least time for this operator, and the 171 us for 134 MB of vllm-ascend #11266.
    "attention": _cube("attention", forms.roofline, fixed=32, gbps=965, serial=0),
    # Up to 64 heads the cube never holds it up, so its rate is taken from dense attention.
    "sparse_attention": _cube("sparse attention", forms.sparse_attention, tflops=200),
    # The rate is the most that 256 tokens in 257 us can mean, on the source's longest context.
    "indexer": _cube("indexer", forms.indexer, gbps=1000, tflops=185),
    "prolog": Class("MLA prolog", forms.roofline, "mixed"),
    "rms_norm": _vector(_ROWS, forms.by_row),
    "add_rms_norm": _vector(_ROWS, forms.by_row, row_ns=0),
    # At add_rms_norm's pace, since the rows stop at 27 tokens.
    "norm_quant": _vector(_ROWS, forms.by_row, row_ns=0, gbps=900),
    "layer_norm": _vector(_ROWS, forms.by_row, row_ns=0, gbps=900),
    "dynamic_quant": _vector(_ROWS, forms.by_row),
    "static_quant": _vector(_ROWS, forms.by_row),
    "swiglu": _vector(_ROWS, forms.by_row, row_ns=0),
    "swiglu_quant": _vector(_ROWS, forms.streaming),
    "gating": _vector(_ROWS, forms.by_row, gbps=_STREAM),
    "rope": _vector(_ROWS, forms.streaming),
    "norm_rope_cache": _vector(_ROWS, forms.by_row, gbps=_STREAM),
    "cache_write": _vector(_ROWS, forms.by_row, all_cores=0, gbps=_STREAM),
    "copy": _vector(_ELEMENTS, forms.ramp),
    "arithmetic": _vector(_ELEMENTS, forms.ramp),
    "compare": _vector(_ELEMENTS, forms.ramp),
    "mask_rows": _vector(_ELEMENTS, forms.streaming),
    "reduce": _vector(_ELEMENTS, forms.streaming, gbps=_STREAM),
    "concat": _vector(_MOVES, forms.ramp),
    "slice": _vector(_MOVES, forms.streaming),
    "transpose": _vector(_MOVES, forms.streaming),
    "pad": _vector(_MOVES, forms.streaming, gbps=_STREAM),
    "memset": _vector(_MOVES, forms.streaming, gbps=_STREAM),
    "index": _vector(_MOVES, forms.streaming),
    "index_fill": _vector(_MOVES, forms.streaming, gbps=_STREAM),
    "index_put": _vector(_MOVES, forms.by_row, all_cores=0, row_ns=_SCATTER_ROW_NS, gbps=_STREAM),
    "gather_rows": _vector(_MOVES, forms.streaming),
    "scatter_rows": _vector(_MOVES, forms.by_row, all_cores=0, gbps=_STREAM),
    # A3's rows are tiny, so the pace is that of A2's slowest.
    "gather_elements": _vector(_MOVES, forms.by_element, element_ns=0.66),
    "scatter_elements": _vector(_MOVES, forms.by_element, element_ns=0.62),
    "softmax": _vector(_SAMPLING, forms.waves, fixed=3, rows_at_once=48),
    # No more rows were measured, and a host's timing of 32 fits a second wave.
    "sort": _vector(_SAMPLING, forms.waves, fixed=10, rows_at_once=16, gbps=_STREAM),
    "top_k_top_p": _vector(_SAMPLING, forms.waves, fixed=10, rows_at_once=48),
    "argmax": _vector(_SAMPLING, forms.rows_in_eights, row_ns=0),
    "top_k": _vector(_SAMPLING, forms.by_element),
    # At the pace of the slowest of A2's int64 kernels, a scatter.
    "ai_cpu": Class("AI CPU", forms.by_element, "ai_cpu", {"element_ns": 12.5}),
    "dispatch": Class("dispatch and combine", forms.exchange, "link"),
    "combine": Class("dispatch and combine", forms.exchange, "link"),
}
_ON_A2 = {
    "rms_norm": _vector(_ROWS, forms.streaming),
    "dynamic_quant": _vector(_ROWS, forms.streaming),
    "softmax": _vector(_SAMPLING, forms.waves, rows_at_once=48),
    "argmax": _vector(_SAMPLING, forms.rows_in_eights),
    # One row each, so the fixed cost is about A3's.
    **{
        name: Class("dispatch and combine", forms.exchange, "link", {"fixed": 30, "doubling": 10})
        for name in ("dispatch", "combine")
    },
}
_MIB = 1 << 20


def _small_bytes(kind: str, ranks: int) -> float:
    """Where the sweep's times jump, by eye."""
    if kind == "all_reduce":
        return (8 if ranks in (8, 16) else 2 if ranks == 2 else 4) * _MIB
    if kind == "all_gather":
        return ranks * _MIB / (32 if ranks == 32 else 2)
    if kind == "reduce_scatter":
        return ranks * _MIB / (8 if ranks == 32 else 1)
    return 16 * _MIB


def class_of(chip: str, entry: str) -> Class:
    kind, _, ranks = entry.rpartition("_")
    if not ranks.isdigit():
        return _ON_A2[entry] if chip == "A2" and entry in _ON_A2 else _ON_BOTH[entry]
    held = {"small_bytes": _small_bytes(kind, int(ranks)), "waiting": 0}
    if kind == "all_to_all":
        held["large_fixed"] = 0
    return Class(kind.replace("_", "-"), forms.collective, "link", held)
