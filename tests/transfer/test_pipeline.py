"""A prefill server in two stages. The demo model has a layer for each, and the last one drafts."""

import re

import pytest
import requests

from tests.demo_checkpoint import deeper, derived
from tests.harness.judge import RememberingJudge
from tests.harness.layouts import DP2, EP, ON_FIRST_RANK, TP2
from tests.harness.server import LATE, mtp
from tests.harness.trial import mixed_jobs, run_trial
from tests.matrix.trial import judge_of
from tests.transfer.pair import (
    RECOMPUTE,
    STALLED,
    Routed,
    Side,
    ask,
    check_caches_are_equal,
    check_error,
    check_hand_overs,
    check_no_block_is_held,
    check_text,
    edge_jobs,
    eventually,
    prefill,
    together,
)
from vllm_ascend_mtp.reference.language import prompt_ids

pytestmark = pytest.mark.ranks

PP2 = "--pipeline-parallel-size", 2


def test_glm_with_a_selection_that_crosses_stages_in_w8a8_with_tp_and_ep():
    model, judge = derived("glm-5.2", "W8A8"), judge_of("glm-5.2", "W8A8")
    stages = Side(model, "producer", *mtp(3), *PP2, *TP2, *EP, env={LATE: "1"})
    decode = Side(model, "consumer", *mtp(3))
    with together(stages, decode), Routed(stages, decode) as front:
        jobs = edge_jobs(700, ordinary=10)
        assert sum(tokens for _, tokens in jobs) >= 1000
        run_trial(front, judge, drafts=3, jobs=jobs).check()
        # Three layers' latents and ropes, and the indexers of the first layer and the MTP layer.
        check_caches_are_equal(front, layers=8, seed=701)
        assert RECOMPUTE not in decode.log

        # Only the last stage knows of these.
        prompt = prompt_ids(150, seed=702)
        (choice,) = stages.choices(prompt, 8, prompt_logprobs=0)
        assert len(choice["prompt_logprobs"]) == len(prompt)
        assert judge.verdict([(prompt, choice["token_ids"])]).within_margin == 1
        (choice,) = stages.choices(prompt, 8, structured_outputs={"regex": "[a-f]{40}"})
        assert re.fullmatch("[a-f]{8,}", choice["text"])
        check_no_block_is_held(stages, decode)
        assert [stages.stop(), decode.stop()] == [0, 0]


def test_glm_4_in_stages_that_each_have_experts(tmp_path):
    model = deeper(derived("glm-4"), tmp_path)
    jobs = [(prompt_ids(length, length), 30) for length in (1, 2, 65, 130, 300, 500)]
    with Side(model, "producer", *mtp(3), *PP2, env={"VLLM_PP_LAYER_PARTITION": "2,1"}) as stages:
        run_trial(stages, RememberingJudge(model), 3, jobs).check()


@pytest.fixture(scope="module")
def front(demo_model):
    lease = {"kv_lease_duration": 12}
    stages = Side(demo_model, "producer", *mtp(3), *PP2, *DP2, *EP, extra=lease)
    decode = Side(demo_model, "consumer", *mtp(3), extra=lease)
    with together(stages, decode), Routed(stages, decode, prefill_dp_size=2) as running:
        yield running


def test_d_gets_every_layer_once_from_stages_with_dp(front, judge):
    check_hand_overs(front, judge, seed=710, ordinary=4)
    assert all(front.prefill.ask_every_rank("batches_with_new_requests"))
    check_caches_are_equal(front, seed=711)


def test_the_stages_decode_by_themselves_beside_an_idle_rank(front, judge):
    """The last stage's tokens and drafts then travel back to the first."""
    jobs = mixed_jobs(3, seed=720, ordinary=0)[:6]
    run_trial(front.prefill, judge, drafts=3, jobs=jobs, headers=ON_FIRST_RANK).check()


def test_a_grammar_gets_only_its_first_token_under_dp(front):
    grammar = {"structured_outputs": {"regex": "[A-Za-z ]+"}}
    check_error(ask(front.prefill, prompt_ids(20, 730), **grammar), 400, "through the router")
    assert ask(front, prompt_ids(20, 730), **grammar).ok


def test_every_way_out_of_a_hand_over_frees_the_blocks(front, judge):
    """The scheduler frees a prompt's blocks only when every rank of every stage has let go."""
    stages, decode = front.prefill, front.decode
    prompts = [prompt_ids(300, seed=740 + each) for each in range(6)]

    def check_freed(expired=0):
        check_no_block_is_held(stages, decode)
        assert stages.metric("mooncake_num_kv_expired_reqs_total") == expired

    params = prefill(stages, prompts[0])
    check_error(ask(decode, prompts[1], kv_transfer_params=params), 503, "another prompt")
    check_freed()

    params = prefill(stages, prompts[2])
    assert ask(decode, prompts[2], kv_transfer_params=params, min_tokens=99).status_code == 400
    check_freed()

    for params in {"do_remote_decode": True, "transfer_id": "mine"}, {"release": "mine"}:
        stages.generate(prompts[3], 1, headers=ON_FIRST_RANK, kv_transfer_params=params)
    check_freed()

    # The client hangs up while both stages write.
    stages.rpc("stall_writes")
    body = {"prompt": prompts[4], "stream": True, "kv_transfer_params": prefill(stages, prompts[4])}
    with requests.post(f"{decode.url}/v1/completions", json=body, stream=True, timeout=60):
        eventually(lambda: stages.log.count(STALLED) == 2)
    stages.rpc("resume_writes")
    check_freed()

    params = prefill(stages, prompts[5])
    check_no_block_is_held(stages)
    check_error(ask(decode, prompts[5], kv_transfer_params=params), 503, "held for too long")
    check_text(judge, prompts[4], ask(front, prompts[4]))
    check_freed(expired=2)  # Once for each stage.
