"""Measures steady decode steps, and all steps under arrivals, through the real engine."""

from __future__ import annotations

import argparse
import json
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict
from pathlib import Path

from tqdm import tqdm

from benchmarks import cases, plot, report
from benchmarks.measure import measure


def positive(text: str) -> int:
    if (number := int(text)) < 1:
        raise ValueError(text)
    return number


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "python -m benchmarks",
        description=__doc__,
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    add = parser.add_argument
    add("model")
    add("--modes", nargs="+", choices=cases.MODES, default=list(cases.MODES), help="engines")
    add("--drafts", nargs="+", type=positive, default=[1, 3, 5], help="values of K")
    add("--batches", nargs="+", type=positive, default=[1, 16, 128], help="requests")
    add("--contexts", nargs="+", type=positive, default=[128, 2048], help="prompt tokens")
    add("--steps", type=positive, default=48, help="timed steps for each figure")
    add("--shared-prompt", action="store_true", help="cut all prompts from one, to prefill less")
    add("--engine", type=json.loads, default={}, help="more arguments for vllm.LLM, as JSON")
    add("--out", type=Path, default=Path("build/bench"), help="where the plot and raw steps go")
    return parser.parse_args()


def main() -> None:
    given = parse()
    given.out.mkdir(parents=True, exist_ok=True)
    # With the scheduler in the benchmark's process, one call is one step.
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "WARNING")
    options = {"model": given.model} | given.engine
    engines = cases.engines(given.modes, given.drafts, given.batches, given.contexts)
    results = []
    for engine in tqdm(engines, unit="engine"):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            run = process.submit(measure, engine, options, given.steps, given.shared_prompt)
            results += run.result()
    (given.out / "steps.json").write_text(json.dumps([asdict(result) for result in results]))
    plot.save(results, given.out / "host-time.png")
    print(report.text(results))
    print(f"\nThe plot and every step's counts are in {given.out}.")


if __name__ == "__main__":
    main()
