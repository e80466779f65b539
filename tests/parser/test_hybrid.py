"""Forks on a model with recurrent layers, against `transformers` decoding each branch alone."""

import re

import pytest

from tests.demo_checkpoint import derived
from tests.harness.layouts import FEW_GRAPHS
from tests.harness.server import Server, mtp
from tests.harness.trial import check_decoding_stays_in_graphs
from tests.transfer.pair import check_no_block_is_held
from vllm_ascend_mtp.reference.hybrid.language import page_ids
from vllm_ascend_mtp.reference.hybrid.oracle import TextOracle

pytestmark = pytest.mark.slow

MAX_TOKENS = 128
# Lines and a seed. The first root crosses position 512, between its first fork and its second.
PAGES = (45, 1), (45, 3), (3, 5)


def serve(*flags):
    small = "--max-model-len", 1024, "--max-num-seqs", 6, *FEW_GRAPHS
    everyone = {"VLLM_FORK_PARENT_KV_CACHE_THRESHOLD": "1"}
    return Server(derived("qwen3.5-parser"), *small, *flags, env=everyone)


@pytest.fixture(scope="module")
def parses():
    oracle = TextOracle(derived("qwen3.5-parser"))
    return [oracle.parse(page_ids(*page), MAX_TOKENS) for page in PAGES]


@pytest.fixture(scope="module")
def server():
    with serve(*mtp(3), "--enable-prefix-caching", "--num-gpu-blocks-override", 44) as running:
        yield running


def generate(server, prompts, **options):
    choices = server.choices(prompts, MAX_TOKENS, ignore_eos=False, **options)
    return [choice["token_ids"] for choice in choices]


def test_children_resume_from_the_roots_states_and_say_what_fresh_requests_say(server, parses):
    parse, block = parses[0], int(re.search(r"Blocks hold (\d+) tokens", server.log)[1])
    assert generate(server, [parse.root.start]) == [parse.merged]
    # The MTP layer's entry before a fork has read the fork token, so it is computed again too.
    resumed = [(len(child.start) - 2) // block * block for child in parse.children]
    assert 0 < min(resumed) < len(parse.root.start) < max(resumed)
    assert server.metric("prefix_cache_hits_total") == sum(resumed)
    assert server.metric("spec_decode_num_accepted_tokens_total") > len(parse.merged) / 3
    check_decoding_stays_in_graphs(server)

    for number in 0, 1, -1:  # A salt keeps each from finding anything in the prefix cache.
        child = parse.children[number]
        assert generate(server, [child.start], cache_salt=str(number)) == [child.generated]
    assert server.metric("prefix_cache_hits_total") == sum(resumed)


def test_families_that_are_preempted_give_the_same_text(server, parses):
    before = server.metric("num_preemptions_total")
    merged = generate(server, [parse.root.start for parse in parses], cache_salt="together")
    assert merged == [parse.merged for parse in parses]
    assert server.metric("num_preemptions_total") > before
    check_no_block_is_held(server)


def test_without_prefix_caching_children_compute_their_whole_prefix(parses):
    with serve(*mtp(2), "--no-enable-prefix-caching", "--no-async-scheduling") as server:
        assert "will compute its whole prefix again" in server.log
        assert generate(server, [parses[2].root.start]) == [parses[2].merged]
        check_no_block_is_held(server)
