"""Servers share prefixes through a real Mooncake master."""

import json
import os
import shutil
import signal

import pytest
from safetensors.torch import load_file, save_file

from tests.demo_checkpoint import derived
from tests.harness.layouts import DP2, INT8_INDEXER, TP2
from tests.harness.server import Server, free_port, mtp
from tests.harness.trial import check_decoding_stays_in_graphs, run_trial
from tests.matrix.trial import judge_of
from tests.pool.master import Master, beside, pool_entry
from tests.transfer.pair import (
    BLOCK,
    RECOMPUTE,
    SMALL,
    WINDOWS,
    Routed,
    ask,
    check_error,
    check_no_block_is_held,
    check_text,
    eventually,
    together,
)
from vllm_ascend_mtp.reference.language import prompt_ids

pytestmark = [pytest.mark.slow, pytest.mark.ranks]

BAD = 383  # No story uses this token.
SPARSE = "deepseek-v3.2"


def member(model, master, settings, *flags):
    transfer = "--kv-transfer-config", json.dumps(settings)
    return Server(model, *mtp(3), *SMALL, *WINDOWS, *transfer, *flags, env=master.environment)


def side(role):
    return {"kv_connector": "MooncakeConnectorV1", "kv_role": f"kv_{role}", "kv_port": free_port()}


def hits(server):
    return server.metric("external_prefix_cache_hits_total")


def check_hit(writer, reader, judge, prompt, tokens):
    """A block that is being saved counts as held."""
    check_no_block_is_held(writer)
    before = hits(reader)
    check_text(judge, prompt, ask(reader, prompt))
    assert hits(reader) - before == tokens


@pytest.fixture(scope="module")
def master(tmp_path_factory):
    with Master(tmp_path_factory.mktemp("pool")) as started:
        yield started


@pytest.fixture(scope="module")
def pair(master, tmp_path_factory):
    """Of a sparse model, in which one token gives NaN. The first has two ranks."""
    model = shutil.copytree(derived(SPARSE), tmp_path_factory.mktemp("nan") / "model")
    for file in model.glob("*.safetensors"):
        if "model.embed_tokens.weight" in (weights := load_file(file)):
            weights["model.embed_tokens.weight"][BAD] = float("nan")
            save_file(weights, file, {"format": "pt"})
    first = member(model, master, pool_entry(), *INT8_INDEXER, *TP2, "--enforce-eager")
    with together(first, member(model, master, pool_entry(), *INT8_INDEXER)) as servers:
        for server in servers:
            server.rpc("watch_new_requests")
        yield servers


@pytest.fixture(scope="module")
def sparse_judge():
    return judge_of(SPARSE, None)


def test_a_second_server_gets_every_cache_of_the_first_ones_prefix(pair, sparse_judge):
    for seed, (writer, reader) in enumerate([pair, pair[::-1]]):
        prompt = prompt_ids(3 * BLOCK + 20, seed)
        writer.generate(prompt, 2)
        check_hit(writer, reader, sparse_judge, prompt, 3 * BLOCK)
        saved = writer.ask_every_rank("newest_prompt")[0]
        prefix = {key for key in saved if int(key.split()[-1]) < 3 * BLOCK}
        # A latent, a rope, and an indexer's int8 keys and scales, in two layers and the MTP layer.
        assert len(prefix) == 12 * 3 * BLOCK
        for loaded in reader.ask_every_rank("newest_prompt"):
            assert not {key.split()[0] for key in prefix if loaded[key] != saved[key]}
    assert all("pool        joined" in server.log for server in pair)
    assert set(pair[1].rpc("listeners")[0].values()) <= {"lo", "127.0.0.1"}


def test_hits_keep_the_drafts_right_and_decoding_in_graphs(pair, sparse_judge):
    first, second = pair
    lengths = BLOCK - 1, BLOCK, BLOCK + 1, 2 * BLOCK, 2 * BLOCK + 1, 3 * BLOCK + 70
    jobs = [(prompt_ids(length, length), 60) for length in lengths]
    first.generate_all([(prompt, 1) for prompt, _ in jobs])
    check_no_block_is_held(first)
    before = hits(second)
    run_trial(second, sparse_judge, 3, jobs).check()
    assert hits(second) - before == sum((length - 1) // BLOCK * BLOCK for length in lengths)
    check_decoding_stays_in_graphs(second)


def test_a_block_that_nan_has_spoiled_is_not_saved(pair, sparse_judge):
    first, second = pair
    story = prompt_ids(BLOCK + 30, seed=8)
    # One chunk holds the first block, whose tokens are healthy, and the token that spoils it.
    check_error(ask(second, [*story[:-9], BAD, *story[-9:]]), 500, "holds NaN")
    check_hit(second, first, sparse_judge, story, 0)


def test_a_pool_that_is_down_costs_hits_and_no_request(master, pair, sparse_judge):
    first, second = pair
    prompt = prompt_ids(2 * BLOCK + 9, seed=20)
    first.generate(prompt, 1)
    check_no_block_is_held(first)
    master.stop()
    try:
        check_hit(first, second, sparse_judge, prompt, 0)
        check_no_block_is_held(second)
    finally:
        master.start()
    seeds = iter(range(100, 1000))

    def shares_again():
        prompt, before = prompt_ids(BLOCK + 9, next(seeds)), hits(first)
        second.generate(prompt, 1)
        check_no_block_is_held(second)
        check_text(sparse_judge, prompt, ask(first, prompt, max_tokens=4))
        return hits(first) > before

    eventually(shares_again)


def test_blocks_that_died_with_their_server_are_computed(pair, sparse_judge):
    """The master lists them until that server's lease ends."""
    first, second = pair
    prompts = [prompt_ids(5 * BLOCK + 9, seed) for seed in (30, 31)]
    first.generate_all([(prompt, 1) for prompt in prompts])
    check_no_block_is_held(first)
    os.killpg(first.process.pid, signal.SIGKILL)
    for prompt in prompts:
        check_text(sparse_judge, prompt, ask(second, prompt))
    assert "Failed to get" in second.log
    check_no_block_is_held(second)


def test_a_prefill_server_takes_what_a_decode_server_has_saved(tmp_path):
    """With GQA, whose keys and values lie apart."""
    model, prompt = derived("glm-4"), prompt_ids(BLOCK + 90, seed=3)
    with Master(tmp_path) as master:
        prefill = member(model, master, beside(side("producer")), "--enforce-eager")
        decode = member(model, master, beside(side("consumer"), consumer_is_to_put=True), *DP2)
        with together(prefill, decode), Routed(prefill, decode) as front:
            turn = prompt + front.generate(prompt, 60)
            check_no_block_is_held(prefill, decode)
            # The prefill server still has the first block, and only the pool has the second.
            run_trial(front, judge_of("glm-4"), 3, [(turn, 60)]).check()
            assert hits(prefill) == BLOCK
            check_no_block_is_held(prefill, decode)
            assert RECOMPUTE not in decode.log


def test_a_server_starts_without_a_master(demo_model, judge, tmp_path):
    absent, prompt = Master(tmp_path), prompt_ids(BLOCK + 9, seed=4)
    with member(demo_model, absent, pool_entry(), "--enforce-eager") as server:
        check_hit(server, server, judge, prompt, 0)
        assert f"without its pool: its master at 127.0.0.1:{absent.port} does not" in server.log
