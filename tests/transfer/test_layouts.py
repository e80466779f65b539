"""P and D in different parallel layouts and graph modes."""

import pytest

from tests.harness.layouts import DCP2, DP2, EP, PCP2, TORCHAIR, TP2
from tests.harness.server import mtp
from tests.harness.trial import check_decoding_stays_in_graphs
from tests.transfer.pair import (
    BLOCK,
    BLOCK_BYTES,
    Routed,
    Side,
    check_caches_are_equal,
    check_hand_overs,
    check_no_block_is_held,
    together,
)
from vllm_ascend_mtp.reference.judge import Judge
from vllm_ascend_mtp.reference.language import prompt_ids

pytestmark = pytest.mark.ranks


def test_pcp_on_p_and_tp_with_dcp_on_d(demo_model, judge):
    prefill = Side(demo_model, "producer", *mtp(1), *PCP2)
    decode = Side(demo_model, "consumer", *mtp(3), *TP2, *DCP2)
    with together(prefill, decode), Routed(prefill, decode) as front:
        check_hand_overs(front, judge, seed=100, ranks=2)
        check_caches_are_equal(front, seed=101)

        prompt = prompt_ids(5 * BLOCK, seed=102)
        front.generate(prompt[: 3 * BLOCK + 9], 1)
        check_no_block_is_held(prefill)
        before = prefill.metric("mooncake_bytes_transferred_sum")
        check_caches_are_equal(front, prompt=prompt)
        check_no_block_is_held(prefill)
        # D finds a prefix in whole rounds of its two ranks.
        assert prefill.metric("mooncake_bytes_transferred_sum") - before == 3 * BLOCK_BYTES
        assert [prefill.stop(), decode.stop()] == [0, 0]


def test_tp_with_dcp_on_p_and_dp_on_d(demo_model, judge):
    prefill = Side(demo_model, "producer", *mtp(3), *TP2, *DCP2)
    decode = Side(demo_model, "consumer", *mtp(3), *DP2, *EP)
    with together(prefill, decode), Routed(prefill, decode) as front:
        check_hand_overs(front, judge, seed=200, ranks=2)
        # Each rank took arrivals, and neither ledger has an eager step.
        assert all(decode.ask_every_rank("batches_with_new_requests"))
        check_caches_are_equal(front, seed=201)


def test_dp_on_p_and_torchair_with_dcp_on_d(demo_model, judge):
    prefill = Side(demo_model, "producer", *mtp(1), *DP2, *EP)
    decode = Side(demo_model, "consumer", *mtp(3), *TORCHAIR, *TP2, *DCP2)
    with together(prefill, decode), Routed(prefill, decode, prefill_dp_size=2) as front:
        check_hand_overs(front, judge, seed=250, ranks=2)
        assert all(prefill.ask_every_rank("batches_with_new_requests"))
        check_caches_are_equal(front, seed=251)
        assert "torchair graphs" in decode.log


def test_gqa_heads_are_gathered_from_two_ranks(gqa_model):
    jobs = [(prompt_ids(length, seed=300), 30) for length in (1, BLOCK, BLOCK + 1, 600)]
    prefill, decode = Side(gqa_model, "producer", *TP2), Side(gqa_model, "consumer")
    with together(prefill, decode), Routed(prefill, decode) as front:
        assert Judge(gqa_model).verdict(front.generate_all(jobs)).within_margin >= 0.995
        check_caches_are_equal(front, layers=2, heads=4, seed=301)
        check_decoding_stays_in_graphs(decode)
        check_no_block_is_held(prefill, decode)
