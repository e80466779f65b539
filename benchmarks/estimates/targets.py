"""What a step should cost at most, and how the estimates stand against that."""

from typing import Any, NamedTuple

from tabulate import tabulate

from benchmarks.estimates import cases
from benchmarks.estimates.cases import GLM, GREEDY, R1, TEMPERATURE, TOP_P, V32, Case


class Target(NamedTuple):
    measure: str
    case: Case
    figure: str
    over: Case | str | float | None
    """What it is divided by: the same figure of another step, another of this one, or a number."""
    at_most: float


TARGETS = [
    Target("R1's step, over the published one", R1, "step_ms", R1.published_ms, 0.9),
    Target("V3.2's step, over the published one", V32, "step_ms", V32.published_ms, 0.9),
    Target("GLM-5's kernels", GLM, "kernels", None, 2700),
    Target("The sum of their times, over the published", GLM, "kernel_ms", GLM.published_ms, 0.85),
    Target("V3.1's step with top-p, over greedy", TOP_P, "step_ms", GREEDY, 1.03),
    Target("V3.1's step with temperature alone, over greedy", TEMPERATURE, "step_ms", GREEDY, 1.01),
    Target("R1's prefill, in ms", cases.R1_PREFILL, "step_ms", None, 3128),
    Target("The same in micro-batches", cases.R1_HALVES, "step_ms", None, 2512),
    Target("V3.2's prefill, in ms", cases.V32_PREFILL, "step_ms", None, 3000),
    Target("Launches of 256 tokens after 39,743", cases.ON_A_DECODE_SERVER, "launches", None, 3000),
    Target(
        "That step, over its attention", cases.ON_A_DECODE_SERVER, "step_ms", "attention_ms", 1.3
    ),
    Target(
        "Merging over attention, for 1,024 tokens after 134,000",
        cases.AFTER_A_LONG_CONTEXT,
        "merging_ms",
        "attention_ms",
        0.1,
    ),
    Target(
        "A 128K prompt's time with PCP 4, over without",
        cases.WITH_PCP,
        "first_token_ms",
        cases.WITHOUT_PCP,
        0.35,
    ),
]


def text(estimates: dict[str, dict[str, Any]]) -> str:
    """Of the targets whose steps are among `estimates`, which go by their names."""
    lines = []
    for measure, case, figure, over, at_most in TARGETS:
        if any(each.name not in estimates for each in (case, over) if isinstance(each, Case)):
            continue
        divisor = estimates[over.name][figure] if isinstance(over, Case) else over
        if isinstance(divisor, str):
            divisor = estimates[case.name][divisor]
        ours = estimates[case.name][figure] / (divisor or 1)
        verdict = "met" if ours <= at_most else "missed"
        lines.append(
            (measure, f"{ours:,.3f}" if divisor else f"{ours:,.0f}", f"{at_most:,}", verdict)
        )
    headers = "Estimated", "Ours", "Target, at most", ""
    return tabulate(lines, headers, tablefmt="github", disable_numparse=True) if lines else ""
