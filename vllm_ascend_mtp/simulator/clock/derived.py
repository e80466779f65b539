"""Cost entries without measurements. Each is derived from a similar kernel, or is a guess."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from vllm_ascend_mtp.simulator.clock import forms
from vllm_ascend_mtp.simulator.clock.entry import PEAK_TFLOPS, ChipName, Entry, Unit

# The assumed relative errors of an entry that is derived from a similar one, and of a guess.
KIN_ERROR, GUESS_ERROR = 0.3, 0.5
A2_SLOWER = PEAK_TFLOPS["A3"] / PEAK_TFLOPS["A2"]
"""A 910B3 has 20 cube cores where the measured chips have 24."""
_UNTILED = 1.25
"""Large bf16 weights in the plain layout stream at about 1,100 GB/s, not 1,360."""

Entries = dict[str, Entry]


def derived_from(base: Entry, source: str, scale: float = 1.0, **constants: float) -> Entry:
    return replace(
        base,
        constants={**base.constants, **constants},
        source=source,
        error=max(base.error, KIN_ERROR),
        measured=False,
        scale=base.scale * scale,
    )


def _stated(form: Any, unit: Unit, source: str, **constants: float) -> Entry:
    return Entry(form, unit, constants, source, GUESS_ERROR, measured=False)


def kernels_for(chip: ChipName, fitted: Mapping[ChipName, Mapping[str, Entry]]) -> Entries:
    """The chip's fitted entries, with gaps filled from the other chip, plus the derived entries."""
    if chip == "A3":
        entries = {name: derived_from(base, "A2's entry") for name, base in fitted["A2"].items()}
        entries.update(fitted["A3"])
    else:
        entries = {
            n: derived_from(base, "A3's entry", A2_SLOWER) for n, base in fitted["A3"].items()
        }
        entries.update({name: _on_fewer_cores(entry) for name, entry in fitted["A2"].items()})
    return entries | _relatives(entries, chip) | _STATED


def _on_fewer_cores(entry: Entry) -> Entry:
    """A2 was measured on a 910B2. For a 910B3, compute is scaled down and bandwidth is kept."""
    constants = dict(entry.constants)
    for name in constants:
        if name == "tflops":
            constants[name] /= A2_SLOWER
        elif name.endswith("_ns"):
            constants[name] *= A2_SLOWER
    return replace(entry, constants=constants)


def _relatives(entries: Entries, chip: ChipName) -> Entries:
    def like(base: str, why: str, scale: float = 1.0, **constants: float) -> Entry:
        return derived_from(entries[base], f"{base}, {why}", scale, **constants)

    def in_int8(base: str) -> Entry:
        """Int8 halves only the matmul time, and not that of the softmax or the sort."""
        rate = entries[base].constants["tflops"]
        rate = 1 / (1 / rate - 0.5 / PEAK_TFLOPS["A3"])
        return like(base, "with the cube's own time halved", tflops=rate)

    fp32_rate = entries["matmul_bf16"].constants["tflops"] / 4
    # A2 was measured with untiled weights, so only A3 needs this correction.
    untiled = like("matmul_int8", "on plain weights", _UNTILED)
    return {
        "matmul_fp32": like("matmul_bf16", "at a quarter of its rate", tflops=fp32_rate),
        "matmul_int8_untiled": untiled if chip == "A3" else entries["matmul_int8"],
        "grouped_int4": like("grouped_swiglu", "which also has a vector stage"),
        "grouped_int4_untiled": like("grouped_swiglu", "on plain weights", _UNTILED),
        "attention_int8": in_int8("attention"),
        "latent_attention_int8": in_int8("latent_attention"),
        "sparse_attention_int8": like("sparse_attention", "as vllm-ascend #14329 saw no gain"),
        "indexer_long": like("indexer", "beyond the measured sizes"),
        "indexer_int8": in_int8("indexer"),
        "prolog_int8": like("prolog", "with its own bytes and operations"),
        "merge": like("add_rms_norm", "which also weighs and adds rows"),
        "cache_read": like("cache_write", "backwards"),
        "reduce_wide": like("softmax", "which makes more passes"),
        "cumsum": like("top_k_top_p", "which holds a softmax and a cumsum"),
        "top_p_alone": like("top_k_top_p", "as vllm-ascend #12232 timed it without k", 5),
        "ai_cpu_sort": like("ai_cpu", "at the pace of vllm-ascend #1057", element_ns=214),
        "ai_cpu_view_copy": like("ai_cpu", "at the 208 us of public notes", fixed=208),
    }


_STATED = {
    "routing": _stated(
        forms.by_row,
        "vector",
        "one permutation of 28 MB in 32 us, and a sort at twice top-k's pace",
        fixed=20,
        all_cores=0,
        row_ns=0.1,
        gbps=1000,
    ),
    "random": _stated(
        forms.by_element,
        "vector",
        "one draw of about 465,000 numbers in 45 us",
        fixed=10,
        element_ns=0.1,
    ),
    "delta_rule_recurrent": _stated(
        forms.waves,
        "vector",
        "a guess: the kernel's eight passes over a state, at 64 values a cycle and 1.8 GHz",
        fixed=10,
        rows_at_once=forms.VECTOR_CORES,
        element_ns=8 / 64 / 1.8,
        gbps=1000,
    ),
    "delta_rule_chunked": _stated(
        forms.chunk_scan,
        "mixed",
        "a guess: its bytes, its small products at a quarter of the peak, and 5 us a chunk",
        fixed=25,
        chunk_ns=5000,
        gbps=1000,
        tflops=PEAK_TFLOPS["A3"] / 4,
    ),
    "host_copy": _stated(
        forms.streaming, "dma", "a guess: under two thirds of PCIe 4.0 x16", fixed=10, gbps=20
    ),
    "unknown": _stated(
        forms.streaming, "vector", "a guess: the slowest vector kernels", fixed=25, gbps=300
    ),
}
