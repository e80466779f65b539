"""A sparse model's packed tokens, split across TP and over a cache that DCP has sharded."""

import numpy as np
import pytest

from tests.demo_checkpoint import derived
from tests.harness.layouts import BY_BLOCK, DCP2, INT8_INDEXER, INT8_LATENT, PCP2, TP2, serve
from tests.harness.trial import check_decoding_stays_in_graphs, mixed_jobs, run_trial
from tests.matrix.trial import judge_of
from vllm_ascend_mtp.attention import sparse_context
from vllm_ascend_mtp.attention.shard import Shard
from vllm_ascend_mtp.attention.token_split import Deal
from vllm_ascend_mtp.reference.language import prompt_ids

WINDOWS = "--worker-extension-cls", "tests.parallel.sparse_windows.SparseWindows"
WHOLE_PROMPTS = "--max-num-batched-tokens", 768, "--long-prefill-token-threshold", 0
INT8_CACHES = *INT8_LATENT, *INT8_INDEXER


@pytest.mark.parametrize("ranks", [2, 3, 16])
@pytest.mark.parametrize("lengths", [[1], [5, 1, 33], [4096], [31, 32, 33, 1000]])
def test_a_deal_gives_every_token_to_a_rank_and_each_rank_as_many(lengths, ranks):
    lengths = np.array(lengths)
    deal = Deal.of(lengths, ranks)
    assert deal.tokens.ravel()[deal.places].tolist() == list(range(lengths.sum()))
    assert deal.tokens.size < lengths.sum() + 2 * ranks * len(lengths)
    assert deal.offsets.min() >= 0
    assert (deal.offsets + deal.counts <= lengths.repeat(2)).all()


def test_a_deal_evens_out_the_positions():
    assert len(set(Deal.of(np.array([4096, 64]), 16).tokens.sum(axis=1))) == 1


def test_a_group_fits_its_room_and_holds_a_common_prefix_once():
    table = np.array([[7, 3, 9], [7, 3, 4], [8, 2, 0], [5, 0, 0]])
    groups = list(sparse_context.groups(table, np.array([3, 3, 2, 1]), room=4))
    assert [(rows, blocks.tolist()) for rows, blocks in groups] == [
        (slice(0, 2), [3, 4, 7, 9]),
        (slice(2, 4), [2, 5, 8]),
    ]


@pytest.mark.parametrize(
    ("interleave", "pages"), [(1, [4, 5, 0, 1, 6, 7]), (128, [2, 5, 0, 3, 6, 7])]
)
def test_the_table_finds_the_pages_of_every_message(monkeypatch, interleave, pages):
    monkeypatch.setattr(sparse_context, "POSITIONS_AT_A_TIME", 3 * 2 * 128)
    table, blocks = np.array([[7, 3, 9]]), np.array([3, 4, 7, 9])
    found = sparse_context.table_of_copy(table, blocks, 128, Shard(2, interleave=interleave))
    assert found.tolist() == [pages]


def forms_on_every_rank(server):
    return set.intersection(*map(set, server.ask_every_rank("sparse_forms")))


@pytest.mark.slow
@pytest.mark.ranks
def test_each_form_under_tp_and_dcp_with_int8_caches():
    def forms_of(*prompts):
        samples.extend(server.generate_all([(prompt, 40) for prompt in prompts]))
        return forms_on_every_rank(server)

    family, samples, long = "deepseek-v3.2", [], prompt_ids(600, seed=1)
    flags = *TP2, *DCP2, *BY_BLOCK, *WHOLE_PROMPTS, *INT8_CACHES, *WINDOWS
    with serve(derived(family), 3, *flags) as server:
        server.rpc("pack_every_prompt")
        forms_on_every_rank(server)
        assert forms_of(long) == {"weights gathered", "context gathered", "several messages"}
        assert forms_of(long[:530]) == {"by heads", "selections copied"}
        assert forms_of(long[:400]) == {"latents traded", "context gathered"}
        assert judge_of(family).verdict(samples).within_margin >= 0.995
        jobs = [(prompt_ids(length, seed=length), 90) for length in (2, 30, 45, 70, 140, 270, 420)]
        run_trial(server, judge_of(family), 3, jobs).check()
        assert "several groups" in forms_on_every_rank(server)


@pytest.mark.slow
@pytest.mark.ranks
def test_pcp_with_dcp_over_all_ranks_and_shared_selections():
    family, dcp = "glm-5.2", ("--decode-context-parallel-size", 4)
    with serve(derived(family), 3, *PCP2, *TP2, *dcp, *WINDOWS) as server:
        server.rpc("pack_every_prompt")
        forms_on_every_rank(server)
        samples = server.generate_all([(prompt_ids(2, seed=2), 8)])
        assert judge_of(family).verdict(samples).within_margin == 1
        assert "fewer tokens than pieces" in forms_on_every_rank(server)
        run_trial(server, judge_of(family), 3, mixed_jobs(3, ordinary=1)).check()
        assert forms_on_every_rank(server) >= {"latents traded", "context gathered"}
        check_decoding_stays_in_graphs(server, ranks=4)
