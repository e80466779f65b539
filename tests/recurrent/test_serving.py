"""Qwen3.5 and Qwen3-Next through `vllm serve`, on a late device and under the judge."""

import json
import re
import shutil

import pytest
from safetensors.torch import load_file, save_file

from tests.demo_checkpoint import derived
from tests.harness.layouts import DEEP, DP2, EP, ON_FIRST_RANK, TP2, serve
from tests.harness.server import LATE, Server, mtp
from tests.harness.trial import (
    CHUNKED,
    MAX_LENGTH,
    check_decoding_stays_in_graphs,
    mixed_jobs,
    run_trial,
)
from tests.management.calls import reload
from tests.matrix.trial import judge_of
from vllm_ascend_mtp.recurrent.layout import SCRATCH
from vllm_ascend_mtp.reference.language import prompt_ids

pytestmark = pytest.mark.slow

WINDOWS = "--worker-extension-cls", "tests.recurrent.windows.StateWindows"
BLOCK = 256
"""Two blocks to attention, and two states in each of its parts."""
ON_A_LATE_DEVICE = {LATE: "1"}


def blocks(count):
    return "--num-gpu-blocks-override", count


def around_a_blocks_end(seed):
    """Prompts and answers that reach it from every place in a row."""
    return [(prompt_ids(BLOCK + gap, seed + gap), 40) for gap in (*range(-14, -6), -1, 0, 1, 2)]


def check_every_token(*args, **options):
    """One wrong state may cost a single token, and this demo's tokens all have a clear lead."""
    trial = run_trial(*args, **options)
    assert trial.within_margin == 1
    trial.check_acceptance()


@pytest.fixture(scope="module")
def dense():
    sizes = "--block-size", BLOCK, *blocks(120)
    with serve(derived("qwen3.5"), 3, *WINDOWS, *sizes, env=ON_A_LATE_DEVICE) as running:
        (shape,) = running.ask_every_rank("cache_shape")
        assert shape == {"block": BLOCK, "state groups": 1}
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
    check_every_token(dense, judge, 3, around_a_blocks_end(seed=100))
    check_decoding_stays_in_graphs(dense)


def test_a_request_may_end_at_the_last_position(dense, judge):
    samples = dense.generate_all([(prompt_ids(MAX_LENGTH - n, n), n) for n in (1, 2, 5, 22)])
    assert judge.verdict(samples).within_margin == 1


@pytest.mark.parametrize("tail", [1, 2, 30])
def test_a_prompt_resumes_from_a_cached_state_and_leaves_it_whole(dense, judge, tail):
    prompt = prompt_ids(BLOCK + tail, seed=200 + tail)
    first, hits = dense.generate(prompt, 40), dense.metric("prefix_cache_hits_total")
    assert dense.generate_all([(prompt, 40)] * 3, clients=2) == [(prompt, first)] * 3
    assert dense.metric("prefix_cache_hits_total") - hits >= 3 * BLOCK
    assert judge.verdict([(prompt, first)]).within_margin == 1


def test_a_second_turn_resumes_from_a_state_that_decoding_left(dense, judge):
    turns = dense.generate_all(around_a_blocks_end(seed=300)[:8])
    hits = dense.metric("prefix_cache_hits_total")
    check_every_token(dense, judge, 3, [(prompt + answer[:20], 40) for prompt, answer in turns])
    assert dense.metric("prefix_cache_hits_total") - hits >= len(turns) * BLOCK


def test_a_prompts_logprobs_follow_the_state_across_chunks(dense, judge):
    prompt = prompt_ids(BLOCK + 40, seed=400)
    (choice,) = dense.choices(prompt, 1, prompt_logprobs=1)
    best = judge.logprobs(prompt)[:-1]
    for wanted, served in zip(best, choice["prompt_logprobs"][1:], strict=True):
        first = next(int(token) for token, entry in served.items() if entry["rank"] == 1)
        assert wanted[first] >= wanted.max() - judge.margin


def test_an_image_is_refused_as_the_tower_is_not_loaded(dense):
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,"}}
    reply = dense.post("/v1/chat/completions", messages=[{"role": "user", "content": [image]}])
    assert reply.status_code == 400, reply.text
    assert "multimodal" in reply.text


@pytest.mark.simulated
def test_padding_changes_nothing_but_the_scratch_slot(dense):
    dense.generate_all([(prompt_ids(30, seed), 9) for seed in range(7)])
    assert set(*dense.rpc("slots_that_padding_changes")) <= {SCRATCH}


@pytest.mark.parametrize("fault", ["none", "one token late", "left in the last block"])
def test_the_judge_fails_a_wrong_state_and_only_that(dense, judge, fault):
    jobs = around_a_blocks_end(seed=len(fault))[:7]
    dense.rpc("plant", fault)
    try:
        samples = dense.generate_all(jobs)
    finally:
        dense.rpc("mend")
        assert dense.post("/reset_prefix_cache").ok
    right = judge.verdict(samples).within_margin
    assert right == 1 if fault == "none" else right < 0.95


def behind_idle_layers(base, folder, count):
    """The same function, with copies of the first layer in front that add nothing."""
    model = shutil.copytree(base, folder / "model")
    weights, layer = {}, re.compile(r"(?<=^model\.layers\.)\d+")
    for name, value in load_file(model / "model.safetensors").items():
        weights[layer.sub(lambda found: str(int(found[0]) + count), name)] = value
        adds = "out_proj" in name or "down_proj" in name
        for index in range(count) if name.startswith("model.layers.0.") else ():
            weights[layer.sub(str(index), name)] = value * (not adds)
    save_file(weights, model / "model.safetensors")
    config = json.loads((model / "config.json").read_text())
    config["layer_types"] = ["linear_attention"] * (count + 2) + ["full_attention"]
    config["num_hidden_layers"] += count
    (model / "config.json").write_text(json.dumps(config))
    return model


def test_seven_drafts_of_qwen3_next_survive_preemption_in_two_groups_of_states(tmp_path):
    model = behind_idle_layers(derived("qwen3-next"), tmp_path, 3)
    whole_blocks = "--long-prefill-token-threshold", 256
    with serve(model, 7, *WINDOWS, *blocks(60), *whole_blocks, env=ON_A_LATE_DEVICE) as server:
        assert server.ask_every_rank("cache_shape") == [{"block": 128, "state groups": 2}]
        lengths = 110, 115, 120, 600, 250
        jobs = [(prompt_ids(length, length), 160) for length in lengths]
        check_every_token(server, judge_of("qwen3-next"), 7, jobs)
        assert server.metric("num_preemptions_total") > 0
        check_decoding_stays_in_graphs(server)


def test_a_state_crosses_into_the_next_block_when_the_host_is_several_steps_ahead(judge):
    sizes = "--block-size", BLOCK, *blocks(120)
    with serve(derived("qwen3.5"), 7, *sizes, *DEEP, env=ON_A_LATE_DEVICE) as server:
        jobs = [(prompt_ids(BLOCK - gap, gap), 60) for gap in range(10, 38, 2)]
        check_every_token(server, judge, 7, jobs)
        check_decoding_stays_in_graphs(server)


def test_a_reload_derives_the_recurrent_layers_weights_again():
    model = derived("qwen3.5-moe")
    with serve(model, 3, *blocks(120), "--load-format", "dummy") as server:
        assert (reply := reload(server, model)).ok, reply.text
        check_every_token(server, judge_of("qwen3.5-moe"), 3, mixed_jobs(3, ordinary=0)[:4])


def test_rows_may_change_their_width_in_w8a8_without_a_prefix_cache():
    schedule = mtp(3, num_speculative_tokens_per_batch_size=[[1, 2, 3], [3, 4, 1], [5, 7, 0]])
    flags = *schedule, *CHUNKED, "--no-enable-prefix-caching"
    with Server(derived("qwen3.5", "W8A8"), *flags, env=ON_A_LATE_DEVICE) as server:
        server.rpc("watch_drafts")
        samples = server.generate_all([(prompt_ids(3 * n, n), 25 * n) for n in range(1, 8)])
        assert {len(drafts) for _, drafts in server.rpc("watched_drafts")[0]} == {0, 1, 3}
    assert judge_of("qwen3.5", "W8A8").verdict(samples).within_margin == 1


@pytest.mark.ranks
def test_w8a8_experts_under_tp_dp_and_ep_beside_an_idle_rank():
    model = "qwen3.5-moe", "W8A8"
    with serve(derived(*model), 3, *TP2, *DP2, *EP, env=ON_A_LATE_DEVICE) as server:
        check_every_token(server, judge_of(*model), 3, mixed_jobs(3, ordinary=2))
        check_decoding_stays_in_graphs(server, ranks=4)
        jobs = mixed_jobs(3, seed=1, ordinary=0)[:5]
        check_every_token(server, judge_of(*model), 3, jobs, headers=ON_FIRST_RANK)
