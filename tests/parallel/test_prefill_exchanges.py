"""The exchanges for which the host counts rows, through the engine and under the judge."""

import re

import pytest

from tests.demo_checkpoint import derived
from tests.harness.layouts import DP2, EP, ON_FIRST_RANK, PCP2, TP2, check, serve
from tests.harness.server import LATE
from tests.harness.trial import mixed_jobs, run_trial
from tests.matrix.trial import judge_of
from vllm_ascend_mtp.reference.language import prompt_ids

pytestmark = pytest.mark.ranks

WINDOWS = "--worker-extension-cls", "tests.parallel.exchange_windows.ExchangeWindows"
CASES = {"several rounds", "a round too full", "an expert with no row", "a counted gather"}


@pytest.mark.parametrize(
    ("recipe", "layout"), [("W8A8", TP2), ("W4A8_DYNAMIC", PCP2)], ids=["W8A8-SP", "W4A8-PCP"]
)
def test_gather_and_all_to_all_in_one_server(recipe, layout):
    model = "deepseek-v3", recipe
    # With this buffer nothing is dispatched. On a late device a missing wait gives wrong rows.
    env, judge = {"HCCL_BUFFSIZE": "1", LATE: "1"}, judge_of(*model)
    with serve(derived(*model), 3, *DP2, *layout, *EP, *WINDOWS, env=env) as server:
        in_use = re.search(r"Fused forms in use: (.*?)\.", server.log)[1]
        assert {"lean_gather", "all_to_all"} <= set(in_use.split(", ")), in_use
        server.ask_every_rank("exchanges")
        check(server, judge, 3, ranks=4, counts_rows=True)

        # The second DP rank is idle. The first prompts have fewer tokens than there are ranks.
        jobs = [(prompt_ids(length, seed=length), 12) for length in (1, 3, 65)]
        jobs.append((prompt_ids(5, seed=0)[-1:] * 250, 1))  # Its tokens all choose alike.
        lone = server.generate_all(jobs, clients=1, headers=ON_FIRST_RANK)
        assert judge.verdict(lone).within_margin == 1
        run_trial(server, judge, 3, mixed_jobs(3, ordinary=0), headers=ON_FIRST_RANK).check()
        assert set().union(*server.ask_every_rank("exchanges")) == CASES
