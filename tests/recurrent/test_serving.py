"""Qwen3.5 and Qwen3-Next through `vllm serve`, on a late device and under the judge."""

import pytest

from tests.demo_checkpoint import derived
from tests.harness.layouts import DP2, EP, ON_FIRST_RANK, TP2, serve
from tests.harness.server import LATE, Server, mtp
from tests.harness.trial import (
    CHUNKED,
    MAX_LENGTH,
    check_decoding_stays_in_graphs,
    mixed_jobs,
    run_trial,
)
from tests.matrix.trial import judge_of
from vllm_ascend_mtp.recurrent.layout import SCRATCH
from vllm_ascend_mtp.reference.language import prompt_ids

pytestmark = pytest.mark.slow

WINDOWS = "--worker-extension-cls", "tests.recurrent.windows.StateWindows"
ON_A_LATE_DEVICE = {LATE: "1"}


def blocks(count):
    return "--num-gpu-blocks-override", count


def around_a_blocks_end(block, seed):
    """Prompts and answers that reach it from every place in a row."""
    return [(prompt_ids(block + gap, seed + gap), 40) for gap in (*range(-14, -6), -1, 0, 1, 2)]


def check_every_token(*args, **options):
    """One wrong state may cost a single token, and this demo's tokens all have a clear lead."""
    trial = run_trial(*args, **options)
    assert trial.within_margin == 1
    trial.check_acceptance()


@pytest.fixture(scope="module")
def dense():
    with serve(derived("qwen3.5"), 3, *WINDOWS, *blocks(160), env=ON_A_LATE_DEVICE) as running:
        (running.block,) = running.rpc("block_size")
        yield running


@pytest.fixture(scope="module")
def judge():
    return judge_of("qwen3.5")


def test_text_and_drafts_are_right_in_two_replays(dense, judge):
    check_every_token(dense, judge, 3, mixed_jobs(3, ordinary=5))
    check_decoding_stays_in_graphs(dense)
    rounds = dense.metric("spec_decode_num_drafts_total")
    reaching = [rounds, *dense.metrics("spec_decode_num_accepted_tokens_per_pos_total"), 0]
    assert len(set(reaching)) == 5, "some count of accepted drafts never occurred"


def test_a_state_crosses_into_the_next_block_from_any_place(dense, judge):
    check_every_token(dense, judge, 3, around_a_blocks_end(dense.block, seed=100))
    check_decoding_stays_in_graphs(dense)


def test_a_request_may_end_at_the_last_position(dense, judge):
    samples = dense.generate_all([(prompt_ids(MAX_LENGTH - n, n), n) for n in (1, 2, 5, 22)])
    assert judge.verdict(samples).within_margin == 1


@pytest.mark.parametrize("tail", [1, 2, 30])
def test_a_prompt_resumes_from_a_cached_state_and_leaves_it_whole(dense, judge, tail):
    prompt = prompt_ids(dense.block + tail, seed=200 + tail)
    first, hits = dense.generate(prompt, 40), dense.metric("prefix_cache_hits_total")
    assert dense.generate_all([(prompt, 40)] * 3, clients=2) == [(prompt, first)] * 3
    assert dense.metric("prefix_cache_hits_total") - hits == 3 * dense.block
    assert judge.verdict([(prompt, first)]).within_margin == 1


def test_a_second_turn_resumes_from_a_state_that_decoding_left(dense, judge):
    turns = dense.generate_all(around_a_blocks_end(dense.block, seed=300)[:8])
    hits = dense.metric("prefix_cache_hits_total")
    check_every_token(dense, judge, 3, [(prompt + answer[:20], 40) for prompt, answer in turns])
    assert dense.metric("prefix_cache_hits_total") - hits == len(turns) * dense.block


@pytest.mark.simulated
def test_padding_changes_nothing_but_the_scratch_slot(dense):
    dense.generate_all([(prompt_ids(30, seed), 9) for seed in range(7)])
    assert set(*dense.rpc("slots_that_padding_changes")) <= {SCRATCH}


@pytest.mark.parametrize("fault", ["one token late", "left in the last block"])
def test_the_judge_fails_a_wrong_state(dense, judge, fault):
    jobs = around_a_blocks_end(dense.block, seed=len(fault))[:7]
    dense.rpc("plant", fault)
    try:
        samples = dense.generate_all(jobs)
    finally:
        dense.rpc("mend")
        assert dense.post("/reset_prefix_cache").ok
    assert judge.verdict(samples).within_margin < 0.95


def test_seven_drafts_of_qwen3_next_survive_preemption():
    with serve(derived("qwen3-next"), 7, *blocks(40), env=ON_A_LATE_DEVICE) as server:
        jobs = [(prompt_ids(length, length), 150) for length in range(120, 260, 20)]
        check_every_token(server, judge_of("qwen3-next"), 7, jobs)
        assert server.metric("num_preemptions_total") > 0
        check_decoding_stays_in_graphs(server)


def test_rows_may_change_their_width_without_a_prefix_cache(judge):
    schedule = mtp(3, num_speculative_tokens_per_batch_size=[[1, 2, 3], [3, 4, 1], [5, 7, 0]])
    flags = *schedule, *CHUNKED, "--no-enable-prefix-caching"
    with Server(derived("qwen3.5"), *flags, env=ON_A_LATE_DEVICE) as server:
        server.rpc("watch_drafts")
        samples = server.generate_all([(prompt_ids(3 * n, n), 25 * n) for n in range(1, 8)])
        assert {len(drafts) for _, drafts in server.rpc("watched_drafts")[0]} == {0, 1, 3}
    assert judge.verdict(samples).within_margin == 1


@pytest.mark.ranks
def test_w8a8_experts_under_tp_dp_and_ep_beside_an_idle_rank():
    model = "qwen3.5-moe", "W8A8"
    with serve(derived(*model), 3, *TP2, *DP2, *EP, env=ON_A_LATE_DEVICE) as server:
        check_every_token(server, judge_of(*model), 3, mixed_jobs(3, ordinary=2))
        check_decoding_stays_in_graphs(server, ranks=4)
        jobs = mixed_jobs(3, seed=1, ordinary=0)[:5]
        check_every_token(server, judge_of(*model), 3, jobs, headers=ON_FIRST_RANK)
