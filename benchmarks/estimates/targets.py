"""What a decode step should cost at most, and how the estimates stand against that."""

from typing import Any, NamedTuple

from tabulate import tabulate

from benchmarks.estimates.cases import GLM, GREEDY, R1, TEMPERATURE, TOP_P, V32, Case


class Target(NamedTuple):
    measure: str
    case: Case
    figure: str
    over: Case | float | None
    """What the figure is divided by: the same figure of another step, or a number."""
    at_most: float


TARGETS = [
    Target("R1's step, over the published one", R1, "step_ms", R1.published_ms, 0.9),
    Target("V3.2's step, over the published one", V32, "step_ms", V32.published_ms, 0.9),
    Target("GLM-5's kernels", GLM, "kernels", None, 2700),
    Target("The sum of their times, over the published", GLM, "kernel_ms", GLM.published_ms, 0.85),
    Target("V3.1's step with top-p, over greedy", TOP_P, "step_ms", GREEDY, 1.03),
    Target("V3.1's step with temperature alone, over greedy", TEMPERATURE, "step_ms", GREEDY, 1.01),
]


def text(estimates: dict[str, dict[str, Any]]) -> str:
    """Of the targets whose steps are among `estimates`, which go by their names."""
    lines = []
    for measure, case, figure, over, at_most in TARGETS:
        if any(each.name not in estimates for each in (case, over) if isinstance(each, Case)):
            continue
        divisor = estimates[over.name][figure] if isinstance(over, Case) else over
        ours = estimates[case.name][figure] / (divisor or 1)
        verdict = "met" if ours <= at_most else "missed"
        lines.append(
            (measure, f"{ours:,.3f}" if divisor else f"{ours:,.0f}", f"{at_most:,}", verdict)
        )
    headers = "Estimated", "Ours", "Target, at most", ""
    return tabulate(lines, headers, tablefmt="github", disable_numparse=True) if lines else ""
