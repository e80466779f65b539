"""Robust least squares on the logarithm of time, and its error on rows that it did not see."""

import inspect
import statistics
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace

import numpy as np
from scipy.optimize import least_squares

from benchmarks.fit.classes import BEST_TFLOPS, class_of
from benchmarks.fit.rows import Row
from vllm_ascend_mtp.simulator.clock.derived import KIN_ERROR
from vllm_ascend_mtp.simulator.clock.entry import ChipName, Entry

Fitted = dict[ChipName, dict[str, Entry]]

_FOLDS = 10
_FEWEST_SHAPES = 3
"""With fewer, an entry's error is assumed."""
_OUTLIER = 0.1
# A constant that the rows do not settle stays at its start, which no table has informed.
_PULL = 1e-3
_STARTS = {"gbps": 500, "large_gbps": 100, "tflops": 150, "serial": 0.5, "elements": 30_000}
_START = 5.0


def fit_entry(rows: list[Row]) -> Entry:
    kind = class_of(rows[0].chip, rows[0].entry)
    names = list(inspect.signature(kind.form).parameters)[1:]
    free = [name for name in names if name not in kind.held]
    most = {"gbps": kind.most_gbps, "tflops": BEST_TFLOPS, "serial": 1.0}
    start = np.log([_STARTS.get(name, 0.5 if "_ns" in name else _START) for name in free])
    source = ", ".join(sorted({row.source for row in rows}))

    def entry(values: Iterable[float]) -> Entry:
        constants = kind.held | dict(zip(free, values, strict=True))
        ordered = {name: constants[name] for name in names}
        return Entry(kind.form, kind.unit, ordered, source, KIN_ERROR, measured=True)

    def residuals(logs: np.ndarray) -> np.ndarray:
        trial = entry(np.exp(logs).tolist())
        ratios = [trial.microseconds(row.work) / row.microseconds for row in rows]
        return np.concatenate([np.log(ratios), _PULL * (logs - start)])

    bounds = np.log([[1e-3] * len(free), [most.get(name, 1e7) for name in free]])
    # The forms have corners, so one start can end in a hollow.
    tries = (
        least_squares(residuals, at, bounds=bounds, loss="soft_l1", f_scale=_OUTLIER)
        for at in (start, np.minimum(start + 1, bounds[1] - 0.01))
    )
    best = min(tries, key=lambda result: result.cost)
    return entry(float(f"{value:.3g}") for value in np.exp(best.x))


def error_of(entry: Entry, row: Row) -> float:
    return abs(entry.microseconds(row.work) / row.microseconds - 1)


def held_out_errors(rows: list[Row]) -> list[float]:
    """Each row's error under a fit that saw no row of its shape. A lone shape has none."""
    shapes = sorted({row.shape for row in rows})
    folds = {shape: index % _FOLDS for index, shape in enumerate(shapes)}
    errors = []
    for fold in sorted(set(folds.values())):
        if seen := [row for row in rows if folds[row.shape] != fold]:
            entry = fit_entry(seen)
            errors += [error_of(entry, row) for row in rows if folds[row.shape] == fold]
    return errors


def by_entry(rows: list[Row]) -> dict[tuple[ChipName, str], list[Row]]:
    groups = defaultdict(list)
    for row in rows:
        groups[row.chip, row.entry].append(row)
    return dict(sorted(groups.items()))


def fit(rows: list[Row], errors: dict[tuple[ChipName, str], list[float]] | None = None) -> Fitted:
    fitted: Fitted = {"A2": {}, "A3": {}}
    for (chip, name), group in by_entry(rows).items():
        entry = fit_entry(group)
        if errors and len({row.shape for row in group}) >= _FEWEST_SHAPES:
            entry = replace(entry, error=round(statistics.median(errors[chip, name]), 3))
        fitted[chip][name] = entry
    return fitted
