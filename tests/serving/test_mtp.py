"""MTP through `vllm serve`, under concurrent load with chunked prefill."""

import json

import pytest

from tests.harness.server import FORKED_ENGINE, Server, mtp, simulating
from tests.harness.trial import (
    CHUNKED,
    MAX_LENGTH,
    check_decoding_stays_in_graphs,
    mixed_jobs,
    run_trial,
)
from vllm_ascend_mtp.reference.language import prompt_ids


def check_requests_may_end_at_the_last_positions(server, judge, drafts):
    jobs = [
        (prompt_ids(MAX_LENGTH - room - spare, seed=room + 50 * spare), room)
        for room, spare in [(1, 0), (2, 0), (3, 0), *((20 + n, n) for n in range(drafts + 2))]
    ]
    samples = server.generate_all(jobs)
    assert [len(output) for _, output in samples] == [room for _, room in jobs]
    assert judge.verdict(samples).within_margin >= 0.995


def test_three_drafts_are_right_and_replayed(server, judge):
    built = server.ask_every_rank("builds")
    run_trial(server, judge, drafts=3).check()
    check_decoding_stays_in_graphs(server)
    assert built[0]["captured"] > 0
    assert server.ask_every_rank("builds") == built


def test_the_drafts_are_the_reference_drafters_token_for_token(server, judge):
    prompt = prompt_ids(500, seed=31)
    server.rpc("watch_drafts")
    output = server.generate(prompt, 200)
    (verified,) = server.rpc("watched_drafts")
    expected = judge.drafts(prompt, output, 3)
    rounds = [(start + 1 - len(prompt), tuple(drafts)) for start, drafts in verified]
    rounds = [(generated, drafts) for generated, drafts in rounds if generated in expected]
    assert len(rounds) > 50
    assert sum(drafts != expected[generated] for generated, drafts in rounds) <= 1


def test_requests_may_end_at_the_last_positions(server, judge):
    check_requests_may_end_at_the_last_positions(server, judge, drafts=3)


def test_a_cached_prefix_serves_target_and_drafter(server, judge):
    jobs = [(prompt_ids(length, seed=900 + length), 90) for length in range(385, 650, 32)]
    server.generate_all([(prompt, 1) for prompt, _ in jobs])
    hits = server.metric("prefix_cache_hits_total")
    run_trial(server, judge, drafts=3, jobs=jobs).check()
    assert server.metric("prefix_cache_hits_total") - hits >= 256 * len(jobs)


def test_a_lone_request_takes_one_decode_step_a_round(server):
    def counts():
        return server.rpc("step_ledger")[0], server.metric("spec_decode_num_drafts_total")

    before, rounds_before = counts()
    server.generate(prompt_ids(140, seed=77), 100)
    after, rounds_after = counts()
    steps = after["decode_steps"] - before["decode_steps"]
    # Async scheduling may have begun one more step than the request needed.
    assert 0 <= steps - (rounds_after - rounds_before) <= 1
    # Two layers and three draft passes are rebound once, as the request stays within its headroom.
    assert after["graph_updates"] - before["graph_updates"] <= 2 + 3


def test_one_draft_survives_preemption_without_async_scheduling(demo_model, judge):
    flags = "--no-async-scheduling", "--block-size", 16, "--num-gpu-blocks-override", 64
    with Server(demo_model, *mtp(1, "deepseek_mtp"), *CHUNKED, *flags) as server:
        run_trial(server, judge, drafts=1).check()
        assert server.metric("num_preemptions_total") > 0
        check_requests_may_end_at_the_last_positions(server, judge, drafts=1)
        check_decoding_stays_in_graphs(server)


def test_five_drafts_survive_preemption_with_triton_unimportable(demo_model, judge, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import sys\nsys.modules['triton'] = None\n")
    flags = "--block-size", 32, "--num-gpu-blocks-override", 36
    cold = {"python_path": tmp_path, "env": FORKED_ENGINE if simulating() else {}}
    with Server(demo_model, *mtp(5), *CHUNKED, *flags, **cold) as server:
        assert server.ask_every_rank("can_import_triton") == [False]
        run_trial(server, judge, drafts=5).check()
        assert server.metric("num_preemptions_total") > 0
        check_requests_may_end_at_the_last_positions(server, judge, drafts=5)
        check_decoding_stays_in_graphs(server)


def test_fifteen_drafts_fit_whatever_the_capture_sizes(demo_model, judge):
    sizes = "--compilation-config", json.dumps({"cudagraph_capture_sizes": [5, 40]})
    with Server(demo_model, *mtp(15), *CHUNKED, *sizes) as server:
        run_trial(server, judge, drafts=15, jobs=mixed_jobs(15)[:20], clients=3).check()
        check_decoding_stays_in_graphs(server)


def test_exact_lengths_are_right_and_their_waits_are_counted(demo_model, judge):
    exact = "--additional-config", '{"lengths": "exact"}'
    with Server(demo_model, *mtp(3), *CHUNKED, *exact) as server:
        run_trial(server, judge, drafts=3).check()
        check_requests_may_end_at_the_last_positions(server, judge, drafts=3)
        (ledger,) = server.rpc("step_ledger")
        assert server.metric("ascend_length_reads_total") >= ledger["decode_steps"] - 1
    assert ledger["eager_decode_steps"] == 0
    if simulating():
        assert 0 < ledger["decode_steps"] <= ledger["host_waits"] < 2 * ledger["decode_steps"]


def test_eager_mode_is_right_and_its_steps_are_counted(demo_model, judge):
    with Server(demo_model, *mtp(2), *CHUNKED, "--enforce-eager") as server:
        run_trial(server, judge, drafts=2).check()
        (ledger,) = server.rpc("step_ledger")
        # Async scheduling's spare last step may not have been reported yet.
        assert 0 <= ledger["decode_steps"] - server.metric("ascend_eager_decode_steps_total") <= 1
    assert ledger["eager_decode_steps"] == ledger["decode_steps"] > 0
    assert ledger["graph_replays"] == 0
    assert not ledger["host_waits"]


def test_an_eager_drafter_runs_beside_a_replayed_target(demo_model, judge):
    with Server(demo_model, *mtp(3, enforce_eager=True), *CHUNKED) as server:
        run_trial(server, judge, drafts=3, jobs=mixed_jobs(3)[:8]).check()
        (ledger,) = server.rpc("step_ledger")
    assert (
        ledger["graph_replays"]
        == 2 * ledger["eager_decode_steps"]
        == 2 * ledger["decode_steps"]
        > 0
    )


def test_a_position_fault_in_the_drafter_leaves_the_text_right_and_is_caught(demo_model, judge):
    with Server(demo_model, *mtp(3), *CHUNKED, fault="draft_positions_stand_still") as server:
        trial = run_trial(server, judge, drafts=3)
    trial.check_tokens()
    with pytest.raises(AssertionError, match="acceptance is off"):
        trial.check()


def test_a_slot_fault_in_the_cache_is_caught(demo_model, judge):
    fault = "cache_slots_swap_with_their_neighbours"
    with Server(demo_model, *mtp(3), *CHUNKED, fault=fault) as server:
        trial = run_trial(server, judge, drafts=3)
    with pytest.raises(AssertionError, match="outside the margin"):
        trial.check()


@pytest.mark.simulated
def test_in_mid_prompt_the_drafter_only_fills_its_cache_and_nothing_is_sampled(server):
    server.rpc("watch_eager_passes")
    server.generate(prompt_ids(2 * 256, seed=72), 1)  # A lone prompt fills each step.
    first, last = server.rpc("watched_eager_passes")[0]
    # The target has two layers, of which one has experts.
    for name, count in {
        "npu_kv_rmsnorm_rope_cache_v2": 2 + 1,
        "npu_fused_infer_attention_score_v2": 2,
        "npu_moe_gating_top_k": 1,
    }.items():
        assert first["operators"][f"npu::{name}"] == count
    assert (first["has_logits"], last["has_logits"]) == (False, True)
    assert last["replays_before"] == first["replays_before"]
