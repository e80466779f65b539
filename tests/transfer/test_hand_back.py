"""A D with too few blocks hands its preempted requests back, and the router submits them again."""

import json

import pytest
from transformers import AutoTokenizer

from tests.harness.server import mtp
from tests.harness.trial import check_decoding_stays_in_graphs
from tests.transfer.crowd import CROWD, crowd
from tests.transfer.pair import (
    RECOMPUTE,
    Routed,
    Side,
    ask,
    check_error,
    check_no_block_is_held,
    check_text,
    prefill,
    together,
)
from vllm_ascend_mtp.reference.language import prompt_ids

pytestmark = pytest.mark.ranks

# Each request arrives with one block and comes to need two, and D has seven.
PROMPT, OUTPUT = 100, 50
GREEDY = {"max_tokens": OUTPUT, "temperature": 0, "ignore_eos": True, "return_token_ids": True}


@pytest.fixture(scope="module")
def front(demo_model):
    """P's --max-model-len is too short for a request that is handed back with two blocks."""
    setting = "--additional-config", json.dumps({"recompute_scheduler_enable": True})
    servers = (
        Side(demo_model, "producer", *mtp(1), *setting, "--max-model-len", 240),
        Side(demo_model, "consumer", *mtp(3), *setting, "--num-gpu-blocks-override", 8),
    )
    with together(*servers), Routed(*servers) as running:
        yield running


def prompts(seed, length=PROMPT, count=CROWD):
    return [prompt_ids(length, seed + each) for each in range(count)]


def check_choices(judge, asked, choices, length=OUTPUT):
    assert [choice["finish_reason"] for choice in choices] == ["length"] * len(asked)
    outputs = [choice["token_ids"] for choice in choices]
    assert list(map(len, outputs)) == [length] * len(asked)
    assert judge.verdict(zip(asked, outputs, strict=True)).within_margin >= 0.995


def test_p_computes_what_d_preempts_and_d_stays_in_graphs(front, judge):
    asked, computed = prompts(700), front.decode.log.count(RECOMPUTE)
    replies, handed_back = crowd(front, lambda prompt: ask(front, prompt, **GREEDY), asked)
    assert handed_back
    check_choices(judge, asked, [reply.json()["choices"][0] for reply in replies])
    assert {reply.json()["usage"]["total_tokens"] for reply in replies} == {PROMPT + OUTPUT}
    assert front.decode.log.count(RECOMPUTE) == computed
    check_decoding_stays_in_graphs(front.decode)


@pytest.mark.parametrize("route", ["/v1/completions", "/v1/chat/completions"])
def test_a_stream_goes_on_where_it_was(front, judge, demo_model, route):
    tokenizer, is_chat = AutoTokenizer.from_pretrained(demo_model), "chat" in route

    def stream(prompt):
        messages = [{"role": "user", "content": tokenizer.decode(prompt, skip_special_tokens=True)}]
        body = {"messages": messages} if is_chat else {"prompt": prompt}
        # A stop string that never comes makes D hold back the end of the text.
        options = {"stream_options": {"include_usage": True}, "stop": "never said"}
        return front.post(route, stream=True, **body, **options, **GREEDY)

    replies, handed_back = crowd(front, stream, prompts(710 + 10 * is_chat))
    assert handed_back
    samples = []
    for reply in replies:
        *events, done = (each.removeprefix("data: ") for each in reply.text.split("\n\n")[:-1])
        *events, last = map(json.loads, events)
        choices = [event["choices"][0] for event in events]
        (prompt,) = filter(None, (each.get("prompt_token_ids") for each in events + choices))
        output = [token for choice in choices for token in choice.get("token_ids") or ()]
        texts = (each["delta"].get("content") if is_chat else each["text"] for each in choices)
        assert "".join(filter(None, texts)) == tokenizer.decode(output, skip_special_tokens=True)
        assert list(filter(None, (each.get("finish_reason") for each in choices))) == ["length"]
        assert sum("role" in each.get("delta", ()) for each in choices) == is_chat
        assert {event["id"] for event in events} == {last["id"]}
        assert (len(output), last["usage"]["completion_tokens"], done) == (OUTPUT, OUTPUT, "[DONE]")
        samples.append((prompt, output))
    assert judge.verdict(samples).within_margin >= 0.995


def test_d_computes_what_has_grown_too_long_for_p(front, judge):
    asked, computed = prompts(730, length=230, count=3), front.decode.log.count(RECOMPUTE)
    replies, handed_back = crowd(front, lambda prompt: ask(front, prompt, **GREEDY), asked, 3)
    assert handed_back
    check_choices(judge, asked, [reply.json()["choices"][0] for reply in replies])
    assert front.decode.log.count(RECOMPUTE) > computed


def test_d_keeps_what_could_not_be_resumed(front, judge):
    asked = prompts(740, count=5)
    jobs = [(asked[:2], {}), (asked[2], {"logprobs": 1}), (asked[3], {"logprobs": 0})]
    jobs.append((asked[4], {"n": 2, "temperature": 1, "top_k": 1}))
    replies, handed_back = crowd(front, lambda job: ask(front, job[0], **GREEDY | job[1]), jobs)
    assert not handed_back
    choices = [choice for reply in replies for choice in reply.json()["choices"]]
    check_choices(judge, [*asked, asked[4]], choices)


def test_a_router_that_resubmits_text_is_told_as_vllm_ascends_proxy_expects(front):
    def in_turn(prompt):
        params = prefill(front.prefill, prompt)
        return ask(front.decode, prompt, kv_transfer_params=params, **GREEDY)

    replies, handed_back = crowd(front, in_turn, prompts(750))
    choices = [reply.json()["choices"][0] for reply in replies]
    cut = [choice for choice in choices if len(choice["token_ids"]) < OUTPUT]
    assert [choice["stop_reason"] for choice in cut] == ["recomputed"] * handed_back != []


@pytest.mark.parametrize(
    ("resume", "options", "message"),
    [
        ({"version": 2, "output": [5]}, {}, "of version 1"),
        ({"version": 1, "output": [10**6]}, {}, "token ids"),
        ({"version": 1, "output": [5] * 30}, {}, "no token to generate"),
        ({"version": 1, "output": [5]}, {"logprobs": 1}, "logprobs"),
    ],
)
def test_a_wrong_resume_is_refused_by_name(front, judge, resume, options, message):
    prompt = prompt_ids(20, seed=760)
    params = prefill(front.prefill, prompt) | {"resume": resume}
    check_error(ask(front.decode, prompt, kv_transfer_params=params, **options), 400, message)
    check_no_block_is_held(front.prefill, front.decode)
    check_text(judge, prompt, ask(front, prompt))
