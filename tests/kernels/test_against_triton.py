"""Our kernels on the simulated device, without Triton, against vLLM's under its interpreter."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy import stats

from tests.kernels import sampling_cases
from vllm_ascend_mtp.compat.kernel_table import OVERRIDES

SIDES = ("npu", "triton")
EXACT = [case.__name__ for case in sampling_cases.CASES]
RANDOM = [case.__name__ for case in sampling_cases.RANDOM_CASES]
SIGNIFICANCE = 1e-3


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("kernels")
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    processes = [
        subprocess.Popen(
            [sys.executable, "-m", "tests.kernels.run_cases", side, folder / side],
            cwd=Path(__file__).parents[2],
            env=environment,
        )
        for side in SIDES
    ]
    try:
        assert [process.wait() for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
    return {side: torch.load(folder / side) for side in SIDES}


def result(runs, side, case):
    found = runs[side]["results"][case]
    if "error" in found:
        pytest.fail(f"on {side}: {found['error']}", pytrace=False)
    return found


def histogram(runs, side, case):
    tokens = torch.cat(result(runs, side, case)["outputs"])
    return np.bincount(tokens, minlength=len(sampling_cases.ODDS))


@pytest.mark.parametrize("case", EXACT)
def test_same_outputs(runs, case):
    ours, theirs = (result(runs, side, case)["outputs"] for side in SIDES)
    torch.testing.assert_close(ours, theirs)


@pytest.mark.parametrize("case", RANDOM)
def test_same_distribution(runs, case):
    counts = np.array([histogram(runs, side, case) for side in SIDES])
    possible = sampling_cases.ODDS > 0
    assert not counts[:, ~possible].any()
    ours, theirs = counts[:, possible]
    assert stats.chi2_contingency([ours, theirs]).pvalue > SIGNIFICANCE

    planted = ours // 3  # A sampler that gives two draws in three to the best token.
    planted[0] += ours.sum() - planted.sum()
    assert stats.chi2_contingency([planted, theirs]).pvalue < SIGNIFICANCE


@pytest.mark.simulated
@pytest.mark.parametrize("case", EXACT + RANDOM)
def test_no_host_wait(runs, case):
    assert result(runs, "npu", case)["host_waits"] == 0


def test_every_override_has_a_case(runs):
    assert runs["npu"]["reached"] == sorted(OVERRIDES)
