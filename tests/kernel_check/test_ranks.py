"""All ranks reach one verdict, whichever of them is at fault."""

import json
import re

import pytest
import requests

from tests.demo_checkpoint import derived
from tests.harness.layouts import DP2, EP, serve
from tests.harness.preloaded import Preloaded
from tests.harness.server import ENVIRONMENT, ROOT
from tests.harness.trial import run_trial
from tests.kernel_check.models import write_model
from tests.matrix.trial import judge_of
from vllm_ascend_mtp.reference.language import prompt_ids

pytestmark = [pytest.mark.simulated, pytest.mark.ranks, pytest.mark.slow]


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    arguments, logs = (write_model(folder, "wide"), folder / "store"), [folder / "0", folder / "1"]
    on_a3 = ENVIRONMENT | {"VLLM_ASCEND_MTP_SIM_CHIP": "Ascend910_9392"}
    ranks = [
        Preloaded("tests.kernel_check.two_ranks", [*arguments, rank], on_a3, ROOT, log, log)
        for rank, log in enumerate(logs)
    ]
    try:
        ranks[1].wait(300)
    finally:
        for rank in ranks:
            rank.kill()
            rank.wait()
    texts = [log.read_text() for log in logs]
    assert ranks[1].returncode == 0, texts[1]
    assert "masked_attention, dispatch, shared_in_combine. Not in use: none" in texts[0]
    return [dict(map(json.loads, re.findall("OUTCOME (.*)", text))) for text in texts]


@pytest.mark.parametrize(
    ("fault", "forms"),
    [
        ("none", []),
        ("wrong dispatch", ["dispatch"]),
        ("wrong combine", ["dispatch"]),
        ("no shared expert", ["shared_in_combine"]),
        ("refused dispatch", ["dispatch"]),
        ("refused combine", ["dispatch"]),
        ("refused norm", ["norm"]),
    ],
)
def test_both_ranks_withdraw_the_same_forms(outcomes, fault, forms):
    assert outcomes[0][fault] == outcomes[1][fault]
    assert list(outcomes[0][fault]) == forms


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("refused gating", "The choice of experts failed .* on rank 1, call aclnn"),
        (
            "stale rows",
            "The routing of tokens to experts failed .* on rank 0, the result has a relative",
        ),
    ],
)
def test_both_ranks_stop_with_the_same_cause(outcomes, fault, cause):
    assert outcomes[0][fault] == outcomes[1][fault]
    assert re.search(cause, outcomes[0][fault])


def test_a_rank_that_alone_refuses_to_dispatch_stops_without_the_other(outcomes):
    assert "other ranks are stuck in it: on rank 1, call aclnn" in outcomes[1]["lone refusal"]


def test_a_server_with_several_faulty_operators_says_so_and_passes_the_judge():
    model = "deepseek-v3-wide", "W8A8"
    worker = "--worker-extension-cls", "tests.kernel_check.faulty_device.Extension"
    with serve(derived(*model), 3, *DP2, *EP, *worker) as server:
        for subject in ("Masked attention", "RMS norm", "The experts' SwiGLU", "Expert dispatch"):
            assert f"{subject} failed its start-up test, so all ranks switch" in server.log
        lines = re.findall(r"Fused forms in use: (.*)\. Not in use: (.*)\.", server.log)
        plain = "norm", "nz_weights", "prolog", "masked_attention", "swiglu_to_int8", "dispatch"
        not_in_use = ", ".join(f"{form} (withdrawn)" for form in plain)
        assert lines == [("norm_to_int8, swiglu", not_in_use)] * 2
        jobs = [(prompt_ids(length, seed=length), 150) for length in (3, 31, 66, 300)]
        run_trial(server, judge_of(*model), 3, jobs).check()
        text = requests.get(f"{server.url}/metrics", timeout=60).text
        assert set(re.findall(r'ascend_plain_form{.*form="(\w+)".*} 1', text)) == set(plain)
        assert server.metric("ascend_eager_decode_steps_total") == 0
