"""What an operator benchmarks with, on one server: synthetic acceptance and the profiler."""

import json
import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import requests

from tests.harness.layouts import PCP2, TORCHAIR
from tests.harness.server import Server, mtp
from tests.harness.trial import CHUNKED, check_decoding_stays_in_graphs
from vllm_ascend_mtp.reference.language import prompt_ids

PROMPT = prompt_ids(9, seed=1)
RATES = [0.7, 0.45, 0.1]


def synthetic(**acceptance):
    return mtp(3, rejection_sample_method="synthetic", **acceptance)


@pytest.fixture(scope="module")
def traces(tmp_path_factory):
    return tmp_path_factory.mktemp("traces")


@pytest.fixture(scope="module")
def benchmarked(demo_model, traces):
    profiler = {"profiler": "torch", "torch_profiler_dir": str(traces), "ignore_frontend": True}
    flags = *synthetic(synthetic_acceptance_rates=RATES), "--profiler-config", json.dumps(profiler)
    with Server(demo_model, *flags, *CHUNKED) as running:
        yield running


def counters(server):
    """The rounds, and then the drafts accepted at each position."""
    text = requests.get(f"{server.url}/metrics", timeout=60).text
    accepted = re.findall(r"(?m)^vllm:spec_decode_num_accepted_tokens_per_pos_total\S+ (.+)", text)
    return np.array([server.metric("spec_decode_num_drafts_total"), *map(float, accepted)])


def check_rates(server, rates, tokens, seeds, **options):
    def generate(seed):
        return server.generate(PROMPT, tokens, seed=seed, **options)

    before = counters(server)
    with ThreadPoolExecutor(7) as pool:
        outputs = list(pool.map(generate, seeds))
    rounds, *accepted = counters(server) - before
    found, rates = np.array(accepted) / rounds, np.array(rates)
    print(f"{found} over {rounds} rounds")
    assert (abs(found - rates) <= 3 * np.sqrt(rates * (1 - rates) / rounds)).all()
    # A request's first token has no round, and its last round may be cut.
    assert 0 <= rounds + sum(accepted) - len(seeds) * (tokens - 1) <= 3 * len(seeds)
    return outputs


def test_greedy_drafts_stand_at_the_given_rates_and_are_the_text(benchmarked, judge):
    assert "The generated text is wrong by design" in benchmarked.log
    outputs = check_rates(benchmarked, RATES, 200, range(7))
    check_decoding_stays_in_graphs(benchmarked)
    # What the target would not have chosen must be a draft, and the rest must follow from it.
    from_drafts = []
    for output in outputs:
        drafts = judge.drafts(PROMPT, output, 3)
        for place, shortfall in enumerate(judge.replay(PROMPT, output).shortfalls):
            if shortfall > judge.margin:
                guesses = [drafts[place - depth][depth] for depth in range(min(3, place))]
                from_drafts.append(output[place] in guesses)
    print(f"{sum(from_drafts)} of {len(from_drafts)} wrong tokens are the judge's drafts")
    assert len(from_drafts) >= 20
    assert np.mean(from_drafts) >= 0.9  # bf16 and the judge may break a near tie differently.


def test_random_drafts_stand_at_the_given_rates(benchmarked):
    check_rates(benchmarked, RATES, 200, range(7, 14), temperature=1.5, top_k=2)
    check_decoding_stays_in_graphs(benchmarked)


def test_a_draft_that_is_ruled_out_does_not_stand(benchmarked):
    assert set(benchmarked.generate(PROMPT, 20, allowed_token_ids=[7, 8], seed=0)) <= {7, 8}
    options = {"structured_outputs": {"regex": "[0-9]{12}"}, "ignore_eos": False, "seed": 0}
    assert re.fullmatch("[0-9]{12}", benchmarked.choices(PROMPT, 20, **options)[0]["text"])


def profile(server, traces, name, **options):
    """The names of what the host and the device did for one request, and the ledger's counts."""
    (before,) = server.ask_every_rank("step_ledger")
    body = {"profile_prefix": name, **options}
    requests.post(f"{server.url}/start_profile", json=body, timeout=60).raise_for_status()
    server.generate(PROMPT, 30, seed=0)
    requests.post(f"{server.url}/stop_profile", timeout=60).raise_for_status()
    (after,) = server.ask_every_rank("step_ledger")
    (file,) = traces.glob(f"{name}*_ascend_pt/ASCEND_PROFILER_OUTPUT/trace_view.json")
    trace = json.loads(file.read_text())
    assert trace["otherData"]["simulated"]
    names = [event["name"] for event in trace["traceEvents"] if event["ph"] == "X"]
    return names, {key: after[key] - before[key] for key in after}


@pytest.mark.simulated
def test_a_profile_holds_every_step_or_as_many_as_were_asked_for(benchmarked, traces):
    names, ledger = profile(benchmarked, traces, "whole")
    assert names.count("replay") == names.count("graph start") == 2 * ledger["all_steps"] > 12
    assert names.count("launch") == ledger["all_launches"] - names.count("replay")
    assert "npu_fused_infer_attention_score_v2" in names
    names, _ = profile(benchmarked, traces, "part", delay_iterations=2, max_iterations=3)
    assert names.count("replay") == 2 * 3


@pytest.mark.ranks
def test_a_mean_length_holds_under_torchair_and_every_rank_agrees(demo_model):
    flags = *synthetic(synthetic_acceptance_length=2.44), *CHUNKED, *TORCHAIR, *PCP2
    with Server(demo_model, *flags) as server:
        check_rates(server, [1, 0.44, 0], 80, range(7))
        check_decoding_stays_in_graphs(server, ranks=2)
        server.rpc("watch_drafts")
        server.generate(PROMPT, 40, temperature=1)  # Each rank makes up the seed.
        first, second = server.ask_every_rank("watched_drafts")
        assert first == second
        assert set(np.diff([position for position, _ in first])) == {2, 3}
