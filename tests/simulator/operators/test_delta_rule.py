"""The two operators of the gated delta rule, against the recurrence in transformers."""

from itertools import accumulate, pairwise

import pytest
import torch
import torch.nn.functional as F
from transformers.models.qwen3_next.modeling_qwen3_next import torch_recurrent_gated_delta_rule

from tests.harness.memory import memory_baseline
from tests.simulator.operators.legal_calls import FP32, LEGAL
from tests.simulator.operators.support import (
    assert_refused,
    assert_rounds_to,
    int32,
    moved,
    operator,
    rand,
    run,
    strided,
    zeros,
)
from vllm_ascend_mtp import simulator

RECURRENT, CHUNKED = "npu_recurrent_gated_delta_rule", "npu_chunk_gated_delta_rule"
KEY_HEADS, HEADS, KEY_WIDTH, VALUE_WIDTH = 2, 4, 32, 16
STATE = HEADS, VALUE_WIDTH, KEY_WIDTH
BY_TOKEN = ("query", "key", "value", "g", "beta")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def tokens(lengths, steepest=0.2):
    count = sum(lengths)
    query, key = F.normalize(torch.randn(2, count, KEY_HEADS, KEY_WIDTH), dim=-1).bfloat16()
    return {
        "query": query,
        "key": key,
        "value": rand(count, HEADS, VALUE_WIDTH),
        "beta": torch.rand(count, HEADS).bfloat16(),
        "g": -steepest * torch.rand(count, HEADS) ** 4,
        "scale": KEY_WIDTH**-0.5,
        "actual_seq_lengths": int32(lengths),
    }


def exact(call, start, stop, state):
    """The outputs of these tokens, and the state after them, in fp32."""
    query, key, *others = (call[name][None, start:stop].float() for name in BY_TOKEN)
    query, key = (part.repeat_interleave(HEADS // KEY_HEADS, 2) for part in (query, key))
    out, after = torch_recurrent_gated_delta_rule(
        query, key, *others, initial_state=state[None].float().mT, output_final_state=True
    )
    return out[0], after[0].mT


def step(call, state, slots, accepted=None):
    counts = None if accepted is None else int32(accepted)
    call = call | {"state": state, "ssm_state_indices": int32(slots), "num_accepted_tokens": counts}
    call = moved(call, "npu")
    return operator(RECURRENT)(**call).cpu(), call["state"].cpu()


def relative_error(actual, expected):
    return (actual.float() - expected).norm() / expected.norm()


@pytest.mark.parametrize("accepted", [None, [3, 1, 5]])
def test_each_token_leaves_its_state_rounded_once_in_its_own_slot(accepted):
    call, before, slots = tokens([3, 1, 8]), rand(16, *STATE), torch.randperm(16).tolist()
    out, after = step(call, before, slots[:12], accepted)
    for (start, stop), count in zip(pairwise([0, 3, 4, 12]), accepted or [1] * 3, strict=True):
        for token in range(start, stop):
            outs, state = exact(call, start, token + 1, before[slots[start + count - 1]])
            assert_rounds_to(out[token], outs[-1])
            assert_rounds_to(after[slots[token]], state)
    assert torch.equal(after[slots[12:]], before[slots[12:]])


def test_a_slot_that_one_sequence_names_throughout_keeps_the_last_state():
    call, before = tokens([4]), rand(4, *STATE)
    assert_rounds_to(step(call, before, [2] * 4)[1][2], exact(call, 0, 4, before[2])[1])


def test_sequences_that_change_one_slot_spoil_it_and_whatever_started_from_it():
    out, after = step(tokens([2, 2, 2]), rand(6, *STATE), [0, 1, 2, 0, 3, 4])
    assert out.isnan().flatten(1).all(1).tolist() == [True, True, False, False, False, False]
    assert after.isnan().flatten(1).any(1).tolist() == [True, True, False, False, False, False]


def test_padding_that_changes_nothing_may_share_a_slot():
    call, before = tokens([2, 2]), rand(4, *STATE)
    call["beta"].zero_(), call["g"].zero_()
    out, after = step(call, before, [0] * 4)
    assert out.isfinite().all()
    assert torch.equal(after, before)


def test_a_replay_reads_the_lengths_slots_and_counts_of_the_moment():
    call, before = tokens([1, 3]), rand(6, *STATE)
    captured = call | {"state": before, "actual_seq_lengths": int32([2, 2])}
    captured |= {"ssm_state_indices": int32([0, 1, 2, 3]), "num_accepted_tokens": int32([1, 1])}
    captured = moved(captured, "npu")
    with torch.npu.graph(graph := torch.npu.NPUGraph()):
        out = operator(RECURRENT)(**captured)
    captured["actual_seq_lengths"].copy_(int32([1, 3]))
    captured["ssm_state_indices"].copy_(int32([5, 4, 1, 2]))
    captured["num_accepted_tokens"].copy_(int32([1, 2]))
    graph.replay()
    expected = step(call, before, [5, 4, 1, 2], [1, 2])
    torch.testing.assert_close((out.cpu(), captured["state"].cpu()), expected, rtol=0, atol=0)


@pytest.mark.parametrize("steepest", [0.01, 1, 100])
def test_chunks_follow_the_recurrence_however_steep_the_gates(steepest):
    lengths = [150, 1, 64, 65]
    call, before = tokens(lengths, steepest), rand(len(lengths), *STATE)
    out, after = run(CHUNKED, **call, initial_state=before)
    for i, (start, stop) in enumerate(pairwise([0, *accumulate(lengths)])):
        outs, state = exact(call, start, stop, before[i])
        assert relative_error(out[start:stop], outs) < 2**-7
        assert relative_error(after[i], state) < 2**-7


def test_a_prompt_cut_between_chunks_gives_the_same_bits():
    call, state = tokens([192]), rand(1, *STATE)
    whole = run(CHUNKED, **call, initial_state=state)
    for start, stop in ((0, 64), (64, 192)):
        piece = {name: call[name][start:stop] for name in BY_TOKEN}
        piece["actual_seq_lengths"] = int32([stop - start])
        out, state = run(CHUNKED, **call | piece, initial_state=state)
        assert torch.equal(out, whole[0][start:stop])
    assert torch.equal(state, whole[1])


def test_an_infinite_gate_spoils_its_own_sequence_and_head():
    call = tokens([5, 5])
    call["g"][2, 1] = -torch.inf
    _, after = run(CHUNKED, **call, initial_state=zeros(2, *STATE))
    assert after.isnan().flatten(2).any(2).nonzero().tolist() == [[0, 1]]


def test_chunks_take_a_workspace_for_the_length_of_the_call():
    simulator.install()
    call = {name: zeros(1, 32, 128) for name in ("query", "key", "value")}
    call |= {"beta": zeros(1, 32), "initial_state": zeros(1, 32, 128, 128), "scale": 1.0}
    call = moved(call | {"actual_seq_lengths": int32([1])}, "npu")
    held = memory_baseline()
    operator(CHUNKED)(**call)
    assert 313e6 < torch.npu.max_memory_allocated() - held < 316e6
    assert torch.npu.memory_allocated() == held


def heads(count, key_width=16, value_width=8):
    return {
        "query": zeros(3, 1, key_width),
        "key": zeros(3, 1, key_width),
        "value": zeros(3, count, value_width),
    }


SHARED_RULES = [
    ({"scale": None}, "scale must be given"),
    ({"beta": None}, "beta must be given"),
    ({"actual_seq_lengths": None}, "actual_seq_lengths must be given"),
    ({"query": zeros(3, 2, 16).half()}, "query must have dtype torch.bfloat16"),
    ({"beta": zeros(3, 4, dtype=FP32)}, "beta must have dtype torch.bfloat16"),
    ({"g": zeros(3, 4)}, "g must have dtype torch.float32"),
    ({"key": zeros(3, 4, 16)}, "key must have shape [3, 2, 16]"),
    ({"value": zeros(3, 3, 8)}, "2 key heads must divide the value heads"),
    ({"actual_seq_lengths": torch.tensor([2, 1])}, "must have dtype torch.int32"),
    ({"actual_seq_lengths": int32([3, 0])}, "actual_seq_lengths must be in 1.."),
    ({"actual_seq_lengths": int32([2, 3])}, "must add up to T = 3, got 5"),
    ({"actual_seq_lengths": int32([1, 1])}, "must add up to T = 3, got 2"),
    ({"key": zeros(3, 2, 16) + 2}, "key must be normalised"),
    ({"beta": zeros(3, 4) - 1}, "beta must be in 0..1"),
    ({"g": zeros(3, 4, dtype=FP32) + 0.5}, "must not be positive"),
]
RULES = {
    RECURRENT: [
        (heads(257), "value heads must be in 1..256"),
        (heads(4, key_width=513), "key head must be in 1..512"),
        ({"state": zeros(4, 4, 8, 16, dtype=FP32)}, "state must have dtype torch.bfloat16"),
        ({"state": zeros(4, 4, 16, 8)}, "state must have shape [*, 4, 8, 16]"),
        ({"state": strided(4, 512).view(4, 4, 8, 16)}, "state must be contiguous"),
        ({"state": zeros(2, 4, 8, 16)}, "at least T = 3 slots"),
        ({"ssm_state_indices": int32([0, 1])}, "ssm_state_indices must have shape [3]"),
        ({"ssm_state_indices": int32([0, 1, -1])}, "must be in 0..3, got -1"),
        ({"ssm_state_indices": int32([0, 4, 1])}, "must be in 0..3, got 4"),
        ({"num_accepted_tokens": int32([0, 1])}, "must be in 1..2, got 0"),
        ({"num_accepted_tokens": int32([2, 2])}, "must be in 1..1, got 2"),
        ({"actual_seq_lengths": int32([9, 1])}, "must be in 1..8, got 9"),
        ({"gk": zeros(3, 4, 16, dtype=FP32)}, "gk is not simulated"),
    ],
    CHUNKED: [
        (heads(65), "value heads must be in 1..64"),
        (heads(4, value_width=129), "value head must be in 1..128"),
        ({"initial_state": None}, "initial_state must be given"),
        ({"initial_state": zeros(2, 4, 8, 16, dtype=FP32)}, "must have dtype torch.bfloat16"),
        ({"initial_state": zeros(3, 4, 8, 16)}, "must have shape [2, 4, 8, 16]"),
    ],
}


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [(name, *rule) for name, rules in RULES.items() for rule in SHARED_RULES + rules],
)
def test_a_broken_rule_is_refused(name, change, message):
    assert_refused(name, LEGAL[name] | change, message)
