"""MTP in full graphs in each parallel layout, with real worker processes and collectives."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
import requests

from tests.demo_checkpoint import derived
from tests.harness.layouts import (
    BY_BLOCK,
    DCP2,
    DP2,
    EP,
    EXACT,
    FEW_GRAPHS,
    ON_FIRST_RANK,
    PCP2,
    TP2,
    check,
    serve,
)
from tests.harness.server import Server, simulating
from tests.harness.trial import (
    CHUNK,
    CHUNKED,
    check_decoding_stays_in_graphs,
    mixed_jobs,
    run_trial,
)
from tests.matrix.trial import judge_of
from tests.parallel.test_sharding import share_of_wrong_logprobs
from vllm_ascend_mtp.reference.language import prompt_ids

pytestmark = pytest.mark.ranks

LAYERS = 2
UNEVEN_DRAFTS = (
    "--no-async-scheduling",
    "--scheduler-cls",
    "tests.harness.scheduler.UnevenDraftsScheduler",
)


def check_prefix_caching(server, judge, drafts):
    jobs = [(prompt_ids(length, seed=length), 60) for length in (600, 650)]
    server.generate_all([(prompt, 1) for prompt, _ in jobs])
    hits = server.metric("prefix_cache_hits_total")
    run_trial(server, judge, drafts, jobs).check()
    assert server.metric("prefix_cache_hits_total") - hits >= 256 * len(jobs)


def check_scores(server, judge):
    """Under PCP the prompt's chunks are split, but for a last one that MLA absorbs."""
    assert share_of_wrong_logprobs(server, judge, 2 * CHUNK + 30, None) <= 0.02


def check_collectives_per_step(server, expected):
    if simulating():
        for ledger in server.ask_every_rank("step_ledger"):
            assert ledger["collectives"] == expected * ledger["decode_steps"]


def tp_collectives(drafts):
    """A pass sums its embedding, sums twice a layer, and gathers its logits."""
    return (2 + 2 * LAYERS) + drafts * (2 + 2)


def test_tp_and_a_killed_worker(demo_model, judge):
    with serve(demo_model, 3, *TP2) as server:
        check(server, judge, 3, ranks=2)
        assert (
            len(server.choices(prompt_ids(300, 1), 1, prompt_logprobs=1)[0]["prompt_logprobs"])
            == 300
        )
        check_collectives_per_step(server, tp_collectives(3))

        victim = server.ask_every_rank("pid")[1]
        assert victim in {process.pid for process in server.processes()}
        body = {"prompt": prompt_ids(20, 2), "max_tokens": 700, "ignore_eos": True, "stream": True}
        with requests.post(f"{server.url}/v1/completions", json=body, stream=True) as reply:
            events = (line for line in reply.iter_lines() if line)
            for _ in range(5):
                next(events)
            os.kill(victim, signal.SIGKILL)
            assert any(b'"error"' in event for event in events)
        assert server.wait_until_gone(timeout=60) == []


def test_dp_with_ep_and_an_idle_rank(demo_model, judge):
    # A buffer this small lets decode steps dispatch their tokens, and makes long chunks gather.
    options = {"env": {"HCCL_BUFFSIZE": "5"}, "fault": "gather_in_short_runs"}
    with serve(demo_model, 3, *DP2, *EP, **options) as server:
        server.generate(prompt_ids(200, 3), 20, headers={"X-data-parallel-rank": "1"})
        idle_cache = server.ask_every_rank("cache_checksum")[1]
        check(server, judge, 3, ranks=2, headers=ON_FIRST_RANK)
        assert server.ask_every_rank("cache_checksum")[1] == idle_cache
        assert any(idle_cache)
        busy, idle = server.ask_every_rank("step_ledger")
        assert (busy["decode_steps"], busy["collectives"]) == (
            idle["decode_steps"],
            idle["collectives"],
        )


def test_dp_without_ep_on_one_token_a_step(demo_model, judge):
    with Server(demo_model, *CHUNKED, *FEW_GRAPHS, *DP2) as server:
        samples = server.generate_all([(prompt, 30) for prompt, _ in mixed_jobs(1, ordinary=2)])
        assert judge.verdict(samples).within_margin >= 0.995
        check_decoding_stays_in_graphs(server, ranks=2)


def test_sequence_parallel_moe(demo_model, judge):
    with serve(demo_model, 3, *TP2, *DP2, *EP) as server:
        # Alone, these are steps of one token, of odd counts, and of fewer tokens than ranks.
        lone = [(prompt_ids(length, seed=length), 12) for length in (1, 3, 65)]
        assert judge.verdict(server.generate_all(lone, clients=1)).within_margin == 1
        check(server, judge, 3, ranks=4)


@pytest.mark.parametrize(
    ("drafts", "options"), [(3, ()), (1, BY_BLOCK), (5, (*BY_BLOCK, *EP))], ids=["K3", "K1", "K5"]
)
def test_dcp(demo_model, judge, drafts, options):
    with serve(demo_model, drafts, *TP2, *DCP2, *options) as server:
        server.generate(prompt_ids(700, 4), 1)
        held = server.ask_every_rank("cache_entries")
        assert 700 <= sum(held) <= 700 + 2 * (1 + drafts)
        assert all(abs(entries - 350) <= 128 for entries in held)

        check(server, judge, drafts, ranks=2)
        check_collectives_per_step(server, tp_collectives(drafts) + 2 * (LAYERS + drafts))
        check_prefix_caching(server, judge, drafts)


def test_dcp_with_exact_lengths(demo_model, judge):
    with serve(demo_model, 3, *TP2, *DCP2, *EXACT) as server:
        run_trial(server, judge, 3, mixed_jobs(3, ordinary=5)).check()
        assert [rank["eager_decode_steps"] for rank in server.ask_every_rank("step_ledger")] == [
            0,
            0,
        ]


def check_uneven_drafts(server, judge):
    """Rows with 0, 1 and K drafts share decode steps, and steps with prefills of any length."""

    def generate(drafts, max_tokens):
        prompt = prompt_ids(130 + drafts, seed=drafts)
        return prompt, server.generate(prompt, max_tokens, request_id=f"verify-{drafts}")

    server.rpc("watch_draft_counts")
    with ThreadPoolExecutor(3) as pool:
        verifying = [pool.submit(generate, *job) for job in [(0, 40), (1, 70), (3, 120)]]
        jobs = [(prompt_ids(length, length), 3) for length in (333, 1, 2, 17, 65, 3)]
        samples = server.generate_all(jobs, clients=1) + [job.result() for job in verifying]
    assert judge.verdict(samples).within_margin >= 0.995
    assert [0, 1, 3] in server.ask_every_rank("draft_counts_beside_prefills")[0]


def test_pcp(demo_model, judge):
    with serve(demo_model, 3, *PCP2, *UNEVEN_DRAFTS) as server:
        check(server, judge, 3, ranks=2)
        check_uneven_drafts(server, judge)
        check_decoding_stays_in_graphs(server, ranks=2)
        check_scores(server, judge)


def test_pcp_for_gqa():
    judge = judge_of("glm-4")
    with serve(derived("glm-4"), 3, *PCP2, *EP) as server:
        check(server, judge, 3, ranks=2)
        check_prefix_caching(server, judge, 3)
        check_scores(server, judge)


def test_pcp_with_dcp(demo_model, judge):
    with serve(demo_model, 3, *PCP2, *DCP2, *EP) as server:
        check(server, judge, 3, ranks=2)
        check_prefix_caching(server, judge, 3)


@pytest.mark.parametrize("options", [EP, ("--decode-context-parallel-size", 4)], ids=["EP", "DCP4"])
def test_pcp_with_tp(demo_model, judge, options):
    with serve(demo_model, 3, *PCP2, *TP2, *options) as server:
        check(server, judge, 3, ranks=4)
