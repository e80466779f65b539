"""The storyteller forks on a decode server that hands requests back, beside a cache pool."""

import json

import pytest

from tests.harness.server import Server, free_port, mtp
from tests.matrix.forks import CHILD, FORK, branches
from tests.pool.master import Master, beside
from tests.transfer.crowd import crowd
from tests.transfer.pair import (
    BLOCK,
    RECOMPUTE,
    SMALL,
    WINDOWS,
    Routed,
    ask,
    check_error,
    check_no_block_is_held,
    prefill,
    together,
)
from vllm_ascend_mtp.reference.language import prompt_ids

pytestmark = pytest.mark.ranks

BLOCKS = 14


@pytest.fixture(scope="module")
def front(demo_model, tmp_path_factory):
    markers = json.dumps({"fork_token_id": FORK, "child_token_id": CHILD})
    settings = {"recompute_scheduler_enable": True, "forking": {"root_cache_threshold": 1}}
    settings["graph_prefill_tokens"] = 0  # The default on a decode server, but not the tests'.
    common = *SMALL, *WINDOWS, "--hf-overrides", markers
    common += "--additional-config", json.dumps(settings)

    def side(role, *flags, **pool):
        own = {"kv_connector": "MooncakeConnectorV1", "kv_role": role, "kv_port": free_port()}
        transfer = "--kv-transfer-config", json.dumps(beside(own, **pool))
        return Server(demo_model, *common, *transfer, *flags, env=master.environment)

    with Master(tmp_path_factory.mktemp("pool")) as master:
        few_blocks, pool = ("--num-gpu-blocks-override", BLOCKS), {"consumer_is_to_load": True}
        servers = (
            side("kv_producer", *mtp(1), "--enforce-eager"),
            side("kv_consumer", *mtp(3), *few_blocks, consumer_is_to_put=True, **pool),
        )
        with together(*servers), Routed(*servers) as running:
            yield running


def about_to_fork(judge, shortest, count):
    """Prompts of at least this length, and a few tokens more, whose next token is a fork."""
    found = []
    for seed in range(shortest, shortest + 200):
        story = prompt_ids(shortest + 16, seed)
        best = judge.logprobs(story)[shortest - 1 :].topk(2)
        clear = best.values[:, 0] - best.values[:, 1] > 2 * judge.margin
        if places := (clear & (best.indices[:, 0] == FORK)).nonzero().flatten().tolist():
            found.append(story[: shortest + places[0]])
        if len(found) == count:
            return found
    raise AssertionError("too few stories fork")


def check_families(front, judge, prompts, outputs, max_tokens):
    families = [branches(judge, *pair, max_tokens) for pair in zip(prompts, outputs, strict=True)]
    assert all(len(family) > 1 for family in families)
    assert judge.verdict([each for family in families for each in family]).within_margin >= 0.995
    check_no_block_is_held(front.prefill, front.decode)


def test_children_that_start_at_once_late_in_a_block_stay_in_the_graphs(front, judge):
    """Each root forks at its first token. The graphs have seven rows, and a child needs two."""
    prompts = about_to_fork(judge, 100, count=4)
    replies, _ = crowd(front, lambda job: ask(front, job, max_tokens=8), prompts, 4, preempts=False)
    outputs = [reply.json()["choices"][0]["token_ids"] for reply in replies]
    assert [output[0] for output in outputs] == [CHILD] * 4
    check_families(front, judge, prompts, outputs, 8)
    (ledger,) = front.decode.rpc("step_ledger")
    assert ledger["all_steps"] > ledger["decode_steps"] > 0
    assert ledger["all_eager_steps"] == 0
    assert front.metric("external_prefix_cache_hits_total") == sum(map(len, prompts))
    assert RECOMPUTE not in front.decode.log


def test_children_share_pulled_blocks_and_the_root_still_saves_to_the_pool(front, judge):
    (prompt,) = about_to_fork(judge, 2 * BLOCK - 30, count=1)
    before = front.metric("external_prefix_cache_hits_total")
    merged = front.generate(prompt, 40)
    check_families(front, judge, [prompt], [merged], 40)
    assert front.metric("external_prefix_cache_hits_total") - before == len(prompt)
    # The prefill server has the first block. Only the pool has the second, which the root filled.
    (_, root), *_ = branches(judge, prompt, merged, 40)
    before = front.prefill.metric("external_prefix_cache_hits_total")
    front.prefill.generate(prompt + root, 1)
    assert front.prefill.metric("external_prefix_cache_hits_total") - before == BLOCK


def test_the_prefill_server_does_not_fork(front, judge):
    (prompt,) = about_to_fork(judge, 20, count=1)
    output = front.prefill.generate(prompt, 5)
    assert (output[0], len(output)) == (FORK, 5)


def test_a_family_that_is_preempted_stays_on_the_decode_server(front, judge):
    """The six roots arrive with 12 of the 13 blocks, and each comes to need a third."""
    prompts = about_to_fork(judge, 2 * BLOCK - 22, count=6)
    replies, handed_back = crowd(front, lambda job: ask(front, job, max_tokens=30), prompts)
    assert not handed_back
    outputs = [reply.json()["choices"][0]["token_ids"] for reply in replies]
    check_families(front, judge, prompts, outputs, 30)


def test_a_root_that_was_handed_back_forks_when_it_returns(front, judge):
    (story,) = about_to_fork(judge, 40, count=1)
    prompt, said = story[:-1], story[-1:]

    def resumed(output):
        params = prefill(front.prefill, prompt + output)
        params["resume"] = {"version": 1, "output": output}
        return ask(front.decode, prompt, max_tokens=13, kv_transfer_params=params)

    merged = resumed(said).json()["choices"][0]["token_ids"]
    assert merged[:2] == [*said, CHILD]
    assert merged[1:3] == front.generate(story, 12)[:2]
    check_error(resumed([*said, FORK]), 400, "cannot have the fork token")
    check_no_block_is_held(front.prefill, front.decode)
