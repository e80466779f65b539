"""The validation table, and the module that holds the fitted constants."""

from collections import Counter, defaultdict

import numpy as np
from tabulate import tabulate

from benchmarks.fit.classes import class_of
from benchmarks.fit.fitting import Fitted, by_entry, error_of
from benchmarks.fit.rows import Tables
from benchmarks.fit.step import CUSTOM, Total
from vllm_ascend_mtp.simulator.clock.entry import ChipName
from vllm_ascend_mtp.simulator.clock.table import table_from

CLASS_TARGET, STEP_TARGET = 0.15, 0.10

_HEADER = '''"""The entries that were fitted to measured times. `make fit` writes this file."""

# ruff: noqa: E501
# fmt: off

from vllm_ascend_mtp.simulator.clock import forms
from vllm_ascend_mtp.simulator.clock.entry import ChipName, Entry

FITTED: dict[ChipName, dict[str, Entry]] = {
'''


def module(fitted: Fitted) -> str:
    lines = []
    for chip, entries in fitted.items():
        lines.append(f'    "{chip}": {{')
        for name, entry in entries.items():
            fields = entry.unit, entry.constants, entry.source, entry.error, entry.measured
            arguments = ", ".join(map(repr, fields)).replace("'", '"')
            lines.append(f'        "{name}": Entry(forms.{entry.form.__name__}, {arguments}),')
        lines.append("    },")
    return _HEADER + "\n".join(lines) + "\n}\n"


def _table(lines: list[list[object]], *headers: str) -> str:
    return tabulate(lines, headers, tablefmt="github", disable_numparse=True)


def _spread(errors: list[float]) -> list[str]:
    return [f"{value:.1%}" for value in np.percentile(errors, [50, 90])] if errors else ["", ""]


def classes(tables: Tables, errors: dict[tuple[ChipName, str], list[float]]) -> str:
    families: dict[tuple[str, str], list[float]] = defaultdict(list)
    counts = Counter[tuple[str, str]]()
    for (chip, entry), rows in by_entry(tables.fitted).items():
        family: tuple[str, str] = chip, class_of(chip, entry).family
        families[family] += errors[chip, entry]
        counts[family] += len(rows)
    lines: list[list[object]] = []
    for family, own in sorted(families.items()):
        verdict = (
            "too few rows" if not own else "met" if np.median(own) <= CLASS_TARGET else "MISSED"
        )
        lines.append([*family, counts[family], *_spread(own), verdict])
    return _table(lines, "Chip", "Class", "Rows", "Held-out median", "90th percentile", "15%")


def checks(tables: Tables, fitted: Fitted) -> str:
    lines: list[list[object]] = []
    # The rows on A2 are a 910B2's, which has the cores of an A3 die.
    entries = table_from("A3", fitted).entries
    for what, rows in tables.checks.items():
        ratio = np.median([entries[r.entry].microseconds(r.work) / r.microseconds for r in rows])
        errors = [error_of(entries[row.entry], row) for row in rows]
        lines.append([what, len(rows), *_spread(errors), f"{ratio:.2f}"])
    return _table(lines, "Never fitted", "Rows", "Median", "90th percentile", "Priced / measured")


def step(totals: dict[str, Total]) -> str:
    public = [total for name, total in totals.items() if name not in CUSTOM]
    parts = {"public kernels": public, **{name: [totals[name]] for name in CUSTOM}}
    lines: list[list[object]] = []
    for name, part in {**parts, "whole step": list(totals.values())}.items():
        measured, priced = sum(t.measured_ms for t in part), sum(t.priced_ms for t in part)
        error = priced / measured - 1
        verdict = "" if name in CUSTOM else "met" if abs(error) <= STEP_TARGET else "MISSED"
        kernels = round(sum(total.kernels for total in part))
        lines.append([name, kernels, f"{measured:.2f}", f"{priced:.2f}", f"{error:+.1%}", verdict])
    misses = sorted(totals.items(), key=lambda item: -abs(item[1].priced_ms - item[1].measured_ms))
    largest = ", ".join(f"{n} {t.priced_ms - t.measured_ms:+.2f}" for n, t in misses[:8])
    uncancelled = sum(abs(t.priced_ms - t.measured_ms) for t in public)
    return (
        _table(lines, "GLM-5 step", "Kernels", "Measured ms", "Priced ms", "Error", "10%")
        + f"\n\nThe public kernels' errors, without their signs, sum to {uncancelled:.2f} ms."
        + f"\nThe largest, in ms: {largest}."
    )


def left_out(tables: Tables) -> str:
    lines: list[list[object]] = [
        [reason, len(kernels), ", ".join(sorted(set(kernels)))]
        for reason, kernels in tables.left_out.items()
    ]
    return _table(lines, "Left out", "Rows", "Kernels")
