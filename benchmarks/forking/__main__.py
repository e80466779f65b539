"""Estimates the steps and the time that forking and P-MTP save on a page of HPD-Parsing's."""

import argparse
import json
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict
from pathlib import Path

from benchmarks.forking import page, report
from benchmarks.forking.run import Setup, run
from vllm_ascend_mtp.tools.preflight.chips import CHIPS


def main(flags: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.forking",
        description=__doc__,
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    add = parser.add_argument
    add("--chip", choices=CHIPS, default="A3", help="one die of an A3, or an A2")
    add("--blocks", type=int, default=page.BLOCKS, help="on a page")
    add("--pages", type=int, nargs="+", default=[1, 16], help="how many arrive at once")
    add("--acceptance", type=float, default=page.ACCEPTED_LENGTH, help="tokens a step with P-MTP")
    add("--calibration", type=Path, help="correct the clock by `doctor --time`")
    add("--out", type=Path, default=Path("build/bench"), help="where the raw figures go")
    given = parser.parse_args(flags)
    if not 1 <= given.acceptance <= 1 + page.DRAFTS:
        parser.error(f"--acceptance must be from 1 to {1 + page.DRAFTS}.")
    if not 1 <= given.blocks <= 128 or min(given.pages) < 1:
        parser.error("--blocks must be from 1 to 128, and --pages 1 or more.")
    setup = Setup(given.chip, given.blocks, given.pages, given.acceptance, given.calibration)
    results = []
    for drafts in 0, page.DRAFTS:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            results += process.submit(run, setup, drafts).result()
    given.out.mkdir(parents=True, exist_ok=True)
    (given.out / "forking.json").write_text(json.dumps(list(map(asdict, results)), indent=2))
    print(report.text(setup, results))


if __name__ == "__main__":
    main()
