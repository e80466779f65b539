"""The benchmark's plot: host time by batch, a panel for each K."""

from __future__ import annotations

from itertools import cycle, product
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.cases import BASELINE_IS, GREEDY, MODES
from benchmarks.measure import Result


def save(results: list[Result], path: Path) -> None:
    results = [r for r in results if r.load.sampling == GREEDY and not r.load.arrivals]
    drafts = sorted({result.drafts for result in results})
    batches = sorted({result.load.batch for result in results})
    contexts = sorted({result.load.context for result in results})
    figure = Figure(figsize=(max(4 * len(drafts), 9), 4.5), layout="constrained")
    (panels,) = figure.subplots(1, len(drafts), sharey=True, squeeze=False)
    styles = zip(contexts, cycle(["-", "--", ":"]))
    for (k, panel), mode, (context, style) in product(
        zip(drafts, panels, strict=True), MODES, styles
    ):
        if line := [r for r in results if (r.drafts, r.mode, r.load.context) == (k, mode, context)]:
            points = [r.load.batch for r in line], [r.host_us for r in line]
            look = f"C{MODES.index(mode)}o{style}"
            panel.loglog(*points, look, label=f"{mode}, {context} tokens")
        panel.set(title=f"K = {k}", xlabel="requests")
        panel.set_xticks(batches, list(map(str, batches)))
    panels[0].set_ylabel("host time of a decode step, µs")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=3)
    device = "Simulated NPU: not hardware figures" if results[0].simulated else "Ascend NPU"
    figure.suptitle(f"{device}\nThe baseline is {BASELINE_IS}", fontsize=10)
    figure.savefig(path, dpi=110)
