"""Estimates steps at real sizes with preflight, beside a baseline and the published figures."""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from tqdm import tqdm

from benchmarks.estimates import growth, report, targets
from benchmarks.estimates.cases import CASES, Case
from benchmarks.forking import __main__ as forking

_FORKING = "HPD-Parsing, forked"
"""The name by which --only chooses the estimates for a whole page."""


def estimate(case: Case, baseline: bool, more_flags: list[str]) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(case.config))
        command = [sys.executable, "-m", "vllm_ascend_mtp.cli", "preflight", folder, "--json"]
        run = subprocess.run(
            [*command, *case.flags(baseline), *more_flags], capture_output=True, text=True
        )
    if run.returncode:
        problems = json.loads(run.stdout)["problems"] if run.stdout else ""
        sys.exit(f"{run.stderr}\nPreflight failed on {case.name}. {problems}")
    return figures(case, json.loads(run.stdout))


def figures(case: Case, found: dict[str, Any]) -> dict[str, Any]:
    """The step's estimate in a report of preflight's, and what else the tables show."""
    step, memory = found["steps"][-1 if case.chunk else 0], found["memory"]
    by_operator = step["estimate"]["ms_by_operator"]
    held = memory["weight_bytes"] + memory["cache_bytes"]
    return step["estimate"] | {
        "launches": step["counts"]["launches"],
        "working_gib": (step["peak_memory_bytes"] - held) / 2**30,
        "attention_ms": by_operator.get("npu_fused_infer_attention_score_v2", 0),
        "merging_ms": by_operator.get("npu_attention_update", 0),
    }


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.estimates", description=__doc__)
    add = parser.add_argument
    add(
        "--only", metavar="TEXT", default="", help="estimate only the steps with TEXT in their name"
    )
    add("--calibration", metavar="FILE", help="correct the clock by `doctor --time`")
    add("--out", type=Path, default=Path("build/bench"), help="where the plot and raw figures go")
    given = parser.parse_args()
    cases = [case for case in CASES if given.only in case.name]
    with_forking = given.only in _FORKING
    if not (cases or with_forking):
        parser.error(f"No step has {given.only!r} in its name.")
    given.out.mkdir(parents=True, exist_ok=True)
    flags = ["--calibration", given.calibration] if given.calibration else []
    if cases:
        report_steps(cases, flags, given.out)
    if with_forking:
        print()
        forking.main([*flags, "--out", str(given.out)])


def report_steps(cases: list[Case], flags: list[str], out: Path) -> None:
    rows = []
    for case in tqdm(cases, unit="step"):
        baseline = estimate(case, True, flags) if case.with_baseline else None
        rows.append(report.Row(case, estimate(case, False, flags), baseline))
        raw = {row.case.name: {"ours": row.ours, "baseline": row.baseline} for row in rows}
        (out / "estimates.json").write_text(json.dumps(raw, indent=2))
    report.plot(rows, out / "estimates.png")
    print(report.text(rows))
    estimates = {row.case.name: row.ours for row in rows}
    print(f"\n{targets.text(estimates)}\n\n{growth.text(estimates)}")
    print(f"\nThe plot and each operator's time are in {out}.")


if __name__ == "__main__":
    main()
