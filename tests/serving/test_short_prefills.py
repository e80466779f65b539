"""Short prompts ride in the decode graphs, and leave what the eager pass would."""

import json
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.harness.layouts import FEW_GRAPHS
from tests.harness.server import Server, mtp, simulating
from tests.harness.trial import run_trial
from vllm_ascend_mtp.config.settings import Settings
from vllm_ascend_mtp.reference.language import prompt_ids

BLOCK = 128


@pytest.fixture(scope="module")
def chat_server(demo_model):
    limit = json.dumps({"graph_prefill_tokens": Settings.graph_prefill_tokens})
    flags = "--max-num-seqs", 16, "--max-model-len", 768, "--additional-config", limit
    with Server(demo_model, *mtp(3), *FEW_GRAPHS, *flags) as server:
        yield server


def spent(server, work):
    (before,) = server.rpc("step_ledger")
    result = work()
    (after,) = server.rpc("step_ledger")
    return result, {key: count - before[key] for key, count in after.items() if count is not None}


def test_chat_turns_beside_a_full_batch_never_leave_the_graphs(chat_server, judge):
    server, rng = chat_server, random.Random(0)
    story = prompt_ids(700, seed=5)
    lengths = [200]
    while lengths[-1] < 620:
        # The last block of the turn before is computed again, and up to 200 tokens with it.
        lengths.append((lengths[-1] - 1) // BLOCK * BLOCK + rng.randint(BLOCK + 2, 200))
    turns = [(story[:length], 12) for length in lengths]
    others = [(prompt_ids(4, seed), 170) for seed in range(14)]

    def converse():
        with ThreadPoolExecutor(1) as pool:
            background = pool.submit(server.generate_all, others, len(others))
            samples = server.generate_all(turns, clients=1)
            assert not background.done()
            return samples + background.result()

    hits = server.metric("prefix_cache_hits_total")
    samples, ledger = spent(server, converse)
    print(lengths, ledger)
    assert judge.verdict(samples).within_margin >= 0.995
    assert server.metric("prefix_cache_hits_total") - hits >= BLOCK * (len(turns) - 1)
    assert ledger["all_steps"] - ledger["decode_steps"] >= len(turns)
    assert ledger["all_eager_steps"] == server.metric("ascend_all_eager_steps_total") == 0
    if simulating():
        assert ledger["all_host_waits"] == 0
        assert ledger["all_launches"] <= 30 * ledger["all_steps"]


def test_drafts_are_right_after_prompts_that_rode_in_the_graphs(chat_server, judge):
    jobs = [(prompt_ids(length, seed=length), 60) for length in (2, 5, 6, 127, 129, 200, 257)]
    trial, ledger = spent(chat_server, lambda: run_trial(chat_server, judge, 3, jobs, clients=1))
    trial.check()
    assert ledger["all_eager_steps"] == 0


def test_a_prompt_that_no_graph_holds_is_counted_as_eager(chat_server):
    _, ledger = spent(chat_server, lambda: chat_server.generate(prompt_ids(400, seed=77), 10))
    assert (ledger["all_eager_steps"], ledger["eager_decode_steps"]) == (1, 0)
    assert ledger["all_steps"] == ledger["decode_steps"] + 1
    if simulating():
        assert ledger["all_launches"] > ledger["launches"] + 50


@pytest.mark.parametrize("length", [2, 131, 200])
def test_rows_leave_every_cache_as_the_eager_pass_does(chat_server, length):
    def entries(packed):
        chat_server.rpc("watch_prompt", packed)
        options = {"cache_salt": f"{length} {packed}"}
        _, ledger = spent(
            chat_server, lambda: chat_server.generate(prompt_ids(length, seed=3), 1, **options)
        )
        assert ledger["all_eager_steps"] == bool(packed)
        (layers,) = chat_server.rpc("watched_prompt")
        return {name: torch.tensor(values) for name, values in layers.items()}

    in_rows, eager = entries(""), entries("packed")
    assert len(eager) == 6  # The latent and the rope of two layers and of the drafter.
    for name, expected in eager.items():
        assert len(expected) == length
        errors = (in_rows[name] - expected).norm(dim=-1) / expected.norm(dim=-1)
        # Rounding may tip a token's choice of experts. A fault shows in each row, or at an end.
        assert (errors > 0.02).sum() <= length // 100, name
        assert errors[:2].max() < 0.02 > errors[-2:].max(), name


def test_a_seed_draws_the_same_token_in_an_eager_step_and_in_a_replayed_one(chat_server):
    """The prompt is no story's, so that many tokens could follow it."""

    def draws(**options):
        prompt, common = [5, 6, 7], {"temperature": 2.0, "top_p": 0.999, **options}
        return spent(
            chat_server,
            lambda: [chat_server.generate(prompt, 1, seed=seed, **common)[0] for seed in range(20)],
        )

    (replayed, in_graphs), (eager, outside) = draws(), draws(prompt_logprobs=0)
    assert (in_graphs["all_eager_steps"], outside["all_eager_steps"]) == (0, 20)
    assert replayed == eager
    assert len(set(eager)) > 5
