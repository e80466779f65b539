"""`num_speculative_tokens_per_batch_size`: fewer drafts, in narrower rows, for larger batches."""

import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.harness.server import Server, mtp
from tests.harness.trial import (
    CHUNKED,
    check_decoding_stays_in_graphs,
    mixed_jobs,
    run_trial,
)
from vllm_ascend_mtp.reference.language import prompt_ids

SCHEDULE = mtp(3, num_speculative_tokens_per_batch_size=[[1, 2, 2], [3, 4, 3], [5, 7, 0]])


@pytest.fixture(scope="module")
def scheduled(demo_model):
    with Server(demo_model, *SCHEDULE, *CHUNKED) as running:
        yield running


def test_a_small_batch_verifies_its_own_number_of_drafts(scheduled, judge):
    scheduled.rpc("watch_drafts")
    run_trial(scheduled, judge, 2, mixed_jobs(2, ordinary=1), clients=2).check()
    assert {len(drafts) for _, drafts in scheduled.rpc("watched_drafts")[0]} == {2}


def test_drafts_are_right_again_after_steps_without_any(scheduled, judge):
    """Six short requests join a long one, and their positions all lie within its prompt."""
    prompt, others = prompt_ids(100, seed=31), [prompt_ids(9, seed) for seed in range(6)]
    scheduled.rpc("watch_drafts")
    with ThreadPoolExecutor(1) as pool:
        long = pool.submit(scheduled.generate, prompt, 600)
        outputs = [choice["token_ids"] for choice in scheduled.choices(others, 60)]
    (verified,) = scheduled.rpc("watched_drafts")
    samples = [(prompt, long.result()), *zip(others, outputs, strict=True)]
    assert judge.verdict(samples).within_margin >= 0.995
    check_decoding_stays_in_graphs(scheduled)

    without = [step for step, (_, drafts) in enumerate(verified) if not drafts]
    assert len(without) > 20
    expected = judge.drafts(prompt, long.result(), 2)
    # The step that makes drafts again has none to verify.
    agree = [
        tuple(drafts) == expected[start + 1 - len(prompt)]
        for start, drafts in verified[without[-1] + 2 :]
        if len(drafts) == 2 and start + 1 - len(prompt) in expected
    ][:40]
    print(f"{sum(agree)} of {len(agree)} rounds have the reference's drafts")
    assert len(agree) > 10
    assert len(agree) - sum(agree) <= 1


def test_the_number_may_change_under_any_kind_of_request(scheduled, judge):
    pattern = r"(Old (Anna|Ben) gave Clara (two|three) pears\.\n){4}"
    grammar = {"structured_outputs": {"regex": pattern}, "ignore_eos": False}
    with ThreadPoolExecutor(1) as pool:
        constrained = pool.submit(scheduled.choices, prompt_ids(9, seed=1), 300, **grammar)
        samples = scheduled.generate_all(mixed_jobs(3, ordinary=1), logprobs=1)
    assert re.fullmatch(pattern, constrained.result()[0]["text"])
    assert judge.verdict(samples).within_margin >= 0.995
    check_decoding_stays_in_graphs(scheduled)
    (graphs,) = scheduled.rpc("captured_graphs")
    narrow = {graph["name"]: graph["tokens"] for graph in graphs if "target_k" in graph["name"]}
    assert narrow == {"target_k2_1": 3, "target_k2_2": 6, "target_k0_7": 7}
