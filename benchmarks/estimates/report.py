"""The table and the plot of estimates."""

from pathlib import Path
from typing import Any, NamedTuple

from matplotlib.figure import Figure
from tabulate import tabulate

from benchmarks.cases import BASELINE_IS
from benchmarks.estimates.cases import Case

_CAVEAT = "ESTIMATES by the simulator's clock. Only the published figures come from hardware"


class Row(NamedTuple):
    case: Case
    ours: dict[str, Any]
    baseline: dict[str, Any] | None


def text(rows: list[Row]) -> str:
    lines = [
        {
            "Step": case.name,
            "Ours, ms": _with_error(ours),
            "Baseline, ms": baseline and _with_error(baseline),
            "Published, ms": case.published_ms and f"{case.published_ms:,g} ({case.source})",
            "Kernels": f"{ours['kernels']:,}",
            "Their sum, ms": f"{ours['kernel_ms']:,.1f}",
            "Unmeasured": f"{ours['unmeasured_share']:.0%}",
            "Tokens/s a card": f"{ours['tokens_per_second_per_card']:,.0f}",
        }
        for case, ours, baseline in rows
    ]
    table = tabulate(lines, "keys", tablefmt="github", missingval="-", disable_numparse=True)
    return f"{_CAVEAT}, and from other software. The baseline is {BASELINE_IS}.\n\n{table}"


def _with_error(estimate: dict[str, Any]) -> str:
    return f"{estimate['step_ms']:,.1f} ±{estimate['error']:.0%}"


def plot(rows: list[Row], path: Path) -> None:
    decodes = [row for row in rows if row.case.chunk is None]
    groups = [group for group in (decodes, [row for row in rows if row.case.chunk]) if group]
    figure = Figure(figsize=(11, 2 + 0.6 * len(rows)), layout="constrained")
    panels = figure.subplots(len(groups), height_ratios=list(map(len, groups)), squeeze=False)
    legend = {}
    for (panel,), group in zip(panels, groups, strict=True):
        for place, (case, ours, baseline) in enumerate(group):
            published = case.published_ms and {"step_ms": case.published_ms, "error": 0}
            bars = {
                "ours, estimated": ours,
                "baseline, estimated": baseline,
                "published": published,
            }
            for index, (label, bar) in enumerate(bars.items()):
                if bar:
                    ms, at = bar["step_ms"], place + (index - 1) / 4
                    look = {"xerr": ms * bar["error"] or None, "color": f"C{index}"}
                    legend[label] = panel.barh(at, ms, 0.25, **look)
        panel.set_yticks(range(len(group)), [row.case.name for row in group])
        panel.set(xlabel="ms a step", ylim=(len(group) - 0.5, -0.5))
    figure.legend(legend.values(), legend, loc="outside lower center", ncols=3)
    figure.suptitle(f"{_CAVEAT}\nThe baseline is {BASELINE_IS}", fontsize=10)
    figure.savefig(path, dpi=110)
