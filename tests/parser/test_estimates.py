"""The benchmark of forking runs at the real size, and counts every step. No time is asserted."""

import json
import sys
from dataclasses import asdict
from pathlib import Path

import pytest

from benchmarks.forking import page, report
from benchmarks.forking.run import Result, Setup, run
from tests.harness.program import run_module

pytestmark = [pytest.mark.slow, pytest.mark.simulated]

SETUP = Setup("A3", blocks=2, pages=[1], accepted_length=5, calibration=None)


def test_the_steps_of_a_short_page_follow_from_its_script(tmp_path):
    finished = run_module("tests.parser.test_estimates", tmp_path / "results.json")
    assert finished.returncode == 0, finished.stderr[-6000:]
    found = json.loads((tmp_path / "results.json").read_text())
    plain, forked = (Result(**each) for each in found)
    assert (plain.output_tokens, forked.output_tokens) == (2 * 20 + 6 + 10 + 1, 2 * 20 + 7 + 11 + 1)
    # The prefill, 56 more tokens at five a step, and the step that was scheduled ahead.
    assert plain.steps == 1 + 12 + 1
    # The last fork comes from step 9 while step 10 is in flight. Its child then takes three.
    assert forked.steps == 10 + 3 + 1
    assert plain.eager_steps == forked.eager_steps == 1
    assert plain.prompt_tokens > 19 * 256

    plain.drafts = 0  # The table needs a sequential row.
    text = report.text(SETUP, [plain, forked])
    assert "ESTIMATES" in text
    assert "3.06 times" in text


if __name__ == "__main__":
    Path(sys.argv[1]).write_text(json.dumps(list(map(asdict, run(SETUP, page.DRAFTS)))))
