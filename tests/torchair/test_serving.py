"""MTP through `vllm serve` with torchair's graphs, judged like the ACL graphs."""

import json

import pytest

from tests.harness.layouts import DCP2, DP2, EP, ON_FIRST_RANK, PCP2, TP2
from tests.harness.server import Server, mtp
from tests.harness.trial import (
    CHUNKED,
    MAX_LENGTH,
    check_decoding_stays_in_graphs,
    mixed_jobs,
    run_trial,
)
from vllm_ascend_mtp.reference.language import prompt_ids

GRAPHS_A_SIZE = 4
SIZES = 2
"""The largest batch, and that with room for prompts."""


def serve(model, drafts, *flags, cache=None, sizes=(7,)):
    """Tracing is slow, so by default only the largest sizes get graphs."""
    settings = {"enabled": True, "graph_batch_sizes": sizes, "use_cached_graph": cache is not None}
    return Server(
        model,
        *mtp(drafts),
        *CHUNKED,
        *("--additional-config", json.dumps({"torchair_graph_config": settings})),
        *("--worker-extension-cls", "tests.torchair.windows.Windows"),
        *flags,
        env={"TORCHAIR_CACHE_HOME": str(cache)},
    )


def check(server, judge, drafts, ranks=1, traced=SIZES * GRAPHS_A_SIZE, **options):
    run_trial(server, judge, drafts, mixed_jobs(drafts, ordinary=5), **options).check()
    check_decoding_stays_in_graphs(server, ranks)
    assert server.ask_every_rank("traced_graphs") == [traced] * ranks


def finish_at_the_last_position(server, judge, requests):
    """The model's length leaves no room for drafts, so each decode step has one token a request."""
    prompt = prompt_ids(MAX_LENGTH - 2, seed=5)
    outputs = [choice["token_ids"] for choice in server.choices([prompt] * requests, 2)]
    assert judge.verdict([(prompt, output) for output in outputs]).within_margin == 1


def test_three_drafts_from_a_cold_a_warm_and_a_damaged_cache(demo_model, judge, tmp_path):
    def draw():
        options = {"temperature": 2, "top_k": 50, "top_p": 0.999, "min_p": 1e-4, "seed": 3}
        options |= {"presence_penalty": 0.5, "logit_bias": {7: 1}, "logprobs": 1}
        return server.generate(prompt_ids(1, seed=1), 40, **options)

    with serve(demo_model, 3, cache=tmp_path) as server:
        server.rpc("watch_batches")
        check(server, judge, 3)
        assert [4] * 7 in server.ask_every_rank("query_lengths")[0]
        drawn = draw()
        server.rpc("bypass_graphs", True)
        assert draw() == drawn != server.generate(prompt_ids(1, seed=1), 40)
        assert server.rpc("step_ledger")[0]["eager_decode_steps"] > 0

    with serve(demo_model, 3, cache=tmp_path) as server:
        check(server, judge, 3, traced=0)
        assert draw() == drawn

    (target,) = tmp_path.glob("*/target_7")
    file = max(target.rglob("*"), key=lambda path: path.is_file() * path.stat().st_size)
    damaged = bytearray(file.read_bytes())
    damaged[len(damaged) // 2] ^= 1
    file.write_bytes(damaged)
    with serve(demo_model, 3, cache=tmp_path) as server:
        assert f"{target} is damaged" in server.log
        assert server.ask_every_rank("traced_graphs") == [1]
        assert draw() == drawn


def test_one_draft_in_batches_of_one_token_requests(demo_model, judge):
    # So that several prompts end in the same step.
    unchunked = "--max-num-batched-tokens", 2048, "--long-prefill-token-threshold", 0
    with serve(demo_model, 1, *unchunked, sizes=[1]) as server:
        server.rpc("watch_batches")
        finish_at_the_last_position(server, judge, requests=1)
        finish_at_the_last_position(server, judge, requests=7)
        batches = server.ask_every_rank("query_lengths")[0]
        assert [1] in batches  # And no room for a padding request.
        assert any(max(batch) == 1 < sum(batch) for batch in batches)
        check(server, judge, 1, traced=(1 + SIZES) * GRAPHS_A_SIZE)


@pytest.mark.parametrize("layout", [(*TP2, *DCP2), PCP2], ids=["TP2-DCP2", "PCP2"])
@pytest.mark.ranks
def test_context_parallel_layouts(demo_model, judge, layout):
    with serve(demo_model, 3, *layout) as server:
        check(server, judge, 3, ranks=2)
        finish_at_the_last_position(server, judge, requests=1)


@pytest.mark.ranks
def test_dp_with_ep_and_an_idle_rank(demo_model, judge):
    with serve(demo_model, 3, *DP2, *EP) as server:
        server.generate(prompt_ids(200, 3), 20, headers={"X-data-parallel-rank": "1"})
        idle_cache = server.ask_every_rank("cache_checksum")[1]
        check(server, judge, 3, ranks=2, headers=ON_FIRST_RANK)
        assert any(idle_cache)
        assert server.ask_every_rank("cache_checksum")[1] == idle_cache


@pytest.mark.ranks
def test_sequence_parallel_moe_with_dcp(demo_model, judge):
    with serve(demo_model, 1, *TP2, *DCP2, *DP2, *EP) as server:
        samples = server.generate_all([(prompt_ids(length, length), 50) for length in (1, 3, 130)])
        assert judge.verdict(samples).within_margin >= 0.995
        check_decoding_stays_in_graphs(server, ranks=4)
