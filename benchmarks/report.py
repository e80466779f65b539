"""The benchmark's table."""

from __future__ import annotations

from tabulate import tabulate

from benchmarks.cases import BASELINE, BASELINE_IS, EXACT, EXACT_IS, GREEDY
from benchmarks.measure import Result

_SIMULATED = (
    "SIMULATED NPU. Counts are exact. Host time is the worker's CPU time on this machine, less the "
    "simulator's own: read it as a ratio. No figure here is a hardware one."
)


def text(results: list[Result]) -> str:
    baselines = {(r.drafts, r.load): r for r in results if r.mode == BASELINE}
    ordered = sorted(results, key=lambda r: (r.drafts, r.load.batch, r.load.context))
    arrivals = [r for r in ordered if r.load.arrivals]
    greedy = [r for r in ordered if r.load.sampling == GREEDY and not r.load.arrivals]
    others = sorted(
        (r for r in ordered if r.load.sampling != GREEDY), key=lambda r: r.load.sampling
    )

    def table(some: list[Result], named: bool) -> str:
        rows = [
            ({"sampling": r.load.sampling} if named else {})
            | _row(r, baselines.get((r.drafts, r.load)))
            for r in some
        ]
        return tabulate(rows, "keys", tablefmt="github", floatfmt=".2f", missingval="-")

    masks = {(r.mode, r.drafts): r.mask_bytes for r in results if r.mask_bytes}
    return "\n\n".join(
        [
            *([_SIMULATED] if results[0].simulated else []),
            f"The baseline is {BASELINE_IS}. The mode `{EXACT}` is {EXACT_IS}.",
            "Means over every step, while requests arrive and leave:",
            table(arrivals, named=False),
            "Means for a steady decode step:",
            table(greedy, named=False),
            table(others, named=True),
            *(f"Mask buffer, {mode} at K = {k}: {size} bytes" for (mode, k), size in masks.items()),
        ]
    )


def _row(result: Result, baseline: Result | None) -> dict[str, object]:
    def against_baseline(count: str) -> float | None:
        ours, theirs = result.mean(count), baseline and baseline.mean(count)
        return ours / theirs if ours and theirs else None

    load = result.load
    row: dict[str, object] = {
        "K": result.drafts,
        "batch": load.batch,
        "context": load.context,
        "mode": result.mode,
        "host us": round(result.host_us),
        "/ baseline": against_baseline("host_ns"),
        "launches": result.mean("all_launches"),
        "at most": result.most("all_launches"),
        "waits": result.mean("all_host_waits"),
        "eager": result.mean("all_eager_steps"),
    }
    if load.arrivals:
        row["with a prefill"] = 1 - (result.mean("decode_steps") or 0)
    else:
        row |= {
            "replays": result.mean("graph_replays"),
            "task updates": result.mean("graph_updates"),
            "records": result.mean("event_records"),
            "cache reads / baseline": against_baseline("attention_cache_bytes"),
        }
    if result.simulated:
        return row
    rate = result.tokens / result.seconds
    return row | {"ms / token": 1000 * (result.mean("requests") or 0) / rate, "tokens / s": rate}
