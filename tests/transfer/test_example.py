"""One P and one D behind the example's router."""

import json
import socket
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from urllib.parse import urlsplit

import pytest
import requests

from tests.harness.server import mtp
from tests.harness.trial import MAX_LENGTH, check_decoding_stays_in_graphs, run_trial
from tests.transfer.pair import (
    BLOCK,
    BLOCK_BYTES,
    RECOMPUTE,
    STALLED,
    Example,
    ask,
    check_caches_are_equal,
    check_hand_overs,
    check_no_block_is_held,
    check_text,
    eventually,
    prefill,
)
from vllm_ascend_mtp.reference.language import prompt_ids

pytestmark = pytest.mark.ranks


@pytest.fixture(scope="module")
def example(demo_model):
    """K = 1 on P and K = 3 on D."""
    decode = *mtp(3), "--per-request-spec-decode-metrics", "detailed"
    with Example(demo_model, (*mtp(1), "--enforce-eager"), decode) as running:
        yield running
        assert running.stop() == 0
        assert running.wait_until_gone() == []


def sent(example, what="bytes_transferred"):
    check_no_block_is_held(example.prefill)
    return example.prefill.metric(f"mooncake_{what}_sum")


def test_adjacent_blocks_move_together(example):
    before = sent(example, "num_descriptors")
    example.generate(prompt_ids(5 * BLOCK, seed=5), 2)
    # Six caches of five blocks each, from pools that no other request has yet shuffled.
    assert sent(example, "num_descriptors") - before == 6


def test_arrivals_among_running_requests_are_right_and_stay_in_graphs(example, judge):
    example.decode.ask_every_rank("batches_with_new_requests")
    check_hand_overs(example, judge, seed=10, ordinary=24)
    (batches,) = example.decode.ask_every_rank("batches_with_new_requests")
    assert any(new < size for new, size in batches)


def test_every_layers_cache_arrives(example):
    check_caches_are_equal(example)


def test_batches_of_arrivals_only(example, judge):
    prompts = [prompt_ids(length, seed=20 + length) for length in (*range(1, 12), 127, 128, 256)]
    example.decode.ask_every_rank("batches_with_new_requests")
    # One request's prompts reach D together, and none stays for a second step.
    outputs = [choice["token_ids"] for choice in example.choices(prompts, 1)]
    assert judge.verdict(zip(prompts, outputs, strict=True)).within_margin == 1
    (batches,) = example.decode.ask_every_rank("batches_with_new_requests")
    assert all(new == size for new, size in batches)
    assert len(batches) < len(prompts)
    check_decoding_stays_in_graphs(example.decode)


def test_an_arrival_is_one_decode_step_and_no_round_of_drafts(example):
    def counts():
        (ledger,) = example.decode.rpc("step_ledger")
        names = "spec_decode_num_drafts_total", "spec_decode_num_draft_tokens_total"
        return [ledger["decode_steps"], *map(example.metric, names)]

    for length in (1, BLOCK, MAX_LENGTH - 1):
        steps, *drafts = counts()
        example.generate(prompt_ids(length, seed=30), 1)
        assert counts() == [steps + 1, *drafts]
    reply = example.post(
        "/v1/completions", prompt=prompt_ids(9, seed=31), max_tokens=2, ignore_eos=True
    )
    assert reply.json()["metrics"]["speculative_decoding"]["per_step_drafted"] == [3]


def test_only_the_blocks_that_d_lacks_move(example, judge):
    prompts = [prompt_ids(3 * BLOCK + extra, seed=40 + extra) for extra in (1, 60, 128, 200)]
    example.generate_all([(prompt[: 2 * BLOCK + 10], 1) for prompt in prompts])
    before = sent(example)
    run_trial(example, judge, drafts=3, jobs=[(prompt, 100) for prompt in prompts]).check()
    assert sent(example) - before == (2 + 2 + 2 + 3) * BLOCK_BYTES


def test_sampling_draws_what_d_would_draw_alone(example):
    options = {"temperature": 1.3, "top_p": 0.95, "n": 3, "seed": 7}
    same, distinct = 0, 0
    for length in (1, 40, BLOCK, 300):
        prompt = prompt_ids(length, seed=50 + length)
        routed, alone = (
            [choice["token_ids"] for choice in server.choices(prompt, 8, **options)]
            for server in (example, example.decode)
        )
        same += sum(a == b for a, b in zip(routed, alone, strict=True))
        distinct += len(set(map(tuple, routed)))
    assert distinct > 4
    assert same >= 10  # Of 12: rounding may part a draw.
    check_decoding_stays_in_graphs(example.decode)
    check_no_block_is_held(example.prefill)


def test_a_prompt_whose_first_token_stops_it_is_still_handed_over(example):
    prompt = prompt_ids(150, seed=60)
    (first,) = example.generate(prompt, 1)
    (choice,) = example.choices(prompt, 9, stop_token_ids=[first], min_tokens=4)
    assert len(choice["token_ids"]) >= 4


def test_chat_and_streams_pass_through(example):
    body = {"messages": [{"role": "user", "content": "a b c"}], "temperature": 0}
    body |= {"max_completion_tokens": 12, "ignore_eos": True, "logprobs": True}
    whole = example.post("/v1/chat/completions", {"X-Request-Id": "mine"}, **body).json()
    assert whole["id"] == "chatcmpl-mine"
    assert len(whole["choices"][0]["logprobs"]["content"]) == 12

    usage = {"include_usage": True}
    reply = example.post("/v1/chat/completions", stream=True, stream_options=usage, **body)
    assert reply.headers["content-type"].startswith("text/event-stream")
    *events, last, done = (line.removeprefix("data: ") for line in reply.text.split("\n\n")[:-1])
    pieces = [json.loads(event)["choices"][0]["delta"].get("content") or "" for event in events]
    assert "".join(pieces) == whole["choices"][0]["message"]["content"]
    assert (json.loads(last)["usage"]["completion_tokens"], done) == (12, "[DONE]")
    assert requests.get(f"{example.url}/v1/models", timeout=60).json()["data"]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ({"temperature": -1}, "temperature"),
        ({"max_tokens": 2, "min_tokens": 5, "n": 2}, "min_tokens"),
    ],
    ids=["from P", "from D"],
)
def test_errors_pass_through_and_leave_no_block_held(example, body, message):
    reply = example.post("/v1/completions", prompt=prompt_ids(20, seed=70), **body)
    assert reply.status_code == 400
    assert message in reply.json()["error"]["message"]
    check_no_block_is_held(example.prefill)


def test_d_logs_each_prompt_that_it_computes(example):
    before = example.log.count(RECOMPUTE)
    example.decode.generate(prompt_ids(30, seed=80), 2)
    (choice,) = example.choices(prompt_ids(30, seed=81), 2, prompt_logprobs=0)
    assert len(choice["prompt_logprobs"]) == 30
    assert example.log.count(RECOMPUTE) == before + 2
    check_no_block_is_held(example.prefill)


def test_the_requests_of_vllm_ascends_proxy_are_served(example, judge):
    prompt, before = prompt_ids(200, seed=90), sent(example)
    blank = dict.fromkeys(("remote_engine_id", "remote_block_ids", "remote_host", "remote_port"))
    params = prefill(example.prefill, prompt, **blank)
    output = example.decode.generate(prompt, 40, kv_transfer_params=params)
    assert judge.verdict([(prompt, output)]).within_margin == 1
    assert sent(example) - before == 2 * BLOCK_BYTES


def test_the_requests_of_vllms_proxy_are_served_though_d_hears_first(example, judge):
    answer = prefill(example.prefill, [5])
    example.decode.generate([5], 1, kv_transfer_params=answer)
    address = answer["remote_bootstrap_addr"]
    engine_id = requests.get(f"{address}/query", timeout=60).json()["0"]["engine_id"]

    prompt, before, transfer_id = prompt_ids(200, seed=91), sent(example), uuid.uuid4().hex
    params = {"do_remote_prefill": True, "do_remote_decode": False, "transfer_id": transfer_id}
    params |= {"remote_bootstrap_addr": address, "remote_engine_id": engine_id}
    with ThreadPoolExecutor() as pool:
        output = pool.submit(example.decode.generate, prompt, 40, kv_transfer_params=params)
        eventually(lambda: example.metric("kv_cache_usage_perc") > 0)
        prefill(example.prefill, prompt, transfer_id=transfer_id)
    assert judge.verdict([(prompt, output.result())]).within_margin == 1
    assert sent(example) - before == 2 * BLOCK_BYTES


@pytest.mark.parametrize(
    ("side", "params", "message"),
    [
        ("prefill", {"do_remote_prefill": True}, "do_remote_prefill was sent to a kv_producer"),
        ("prefill", {"do_remote_decode": True, "transfer_id": [1]}, "must be a string"),
        ("decode", {"do_remote_decode": True}, "do_remote_decode was sent to a kv_consumer"),
        (
            "decode",
            {"do_remote_prefill": True, "remote_engine_id": "0", "remote_block_ids": [1]},
            "lacks transfer_id, remote_bootstrap_addr",
        ),
    ],
)
def test_wrong_transfer_params_are_refused_by_name(example, side, params, message):
    server = getattr(example, side)
    reply = server.post("/v1/completions", prompt=[5, 6], max_tokens=1, kv_transfer_params=params)
    assert reply.status_code == 400
    assert message in reply.json()["error"]["message"]


def test_a_hand_over_serves_its_own_prompt_once(example):
    def refusal(prompt, params):
        reply = example.decode.post("/v1/completions", prompt=prompt, kv_transfer_params=params)
        assert reply.status_code == 503
        return reply.json()["error"]["message"]

    prompt = prompt_ids(50, seed=95)
    params = prefill(example.prefill, prompt)
    assert "another prompt" in refusal(prompt_ids(50, seed=96), params)
    assert "does not hold this prompt" in refusal(prompt, params)
    assert "does not hold this prompt" in refusal(prompt, params | {"transfer_id": "unknown"})
    assert "no engine gone" in refusal(prompt, params | {"remote_engine_id": "gone"})
    check_no_block_is_held(example.prefill, example.decode)


def test_the_cache_is_registered_from_the_start_of_a_device_page(example):
    for server in example.prefill, example.decode:
        (((start, length), (cache, size)),) = server.ask_every_rank("registered_regions")[0]
        assert start % 2**21 == 0 <= cache - start < 2**21
        assert start + length == cache + size


def test_the_workers_listen_on_loopback_only(example):
    for server, sockets in (example.prefill, 4), (example.decode, 2):
        (listeners,) = server.ask_every_rank("listeners")
        assert len(listeners) >= sockets
        assert set(listeners.values()) <= {"lo", "127.0.0.1"}


@contextmanager
def client(front, **body):
    """A request on a connection that closes when the block ends."""
    address, payload = urlsplit(front.url), json.dumps({"ignore_eos": True} | body)
    head = "POST /v1/completions HTTP/1.1\r\nHost: router\r\nContent-Type: application/json\r\n"
    with socket.create_connection((address.hostname, address.port)) as connection:
        connection.sendall(f"{head}Content-Length: {len(payload)}\r\n\r\n{payload}".encode())
        yield


def test_d_decodes_through_a_stalled_pull_whose_client_hangs_up(example, judge):
    running, stalls = prompt_ids(100, seed=400), example.log.count(STALLED)
    example.prefill.rpc("stall_writes")
    with client(example, prompt=prompt_ids(300, seed=401), max_tokens=400):
        eventually(lambda: example.log.count(STALLED) > stalls)
        check_text(judge, running, ask(example.decode, running))
    eventually(lambda: example.metric("num_requests_waiting") == 0)
    # P may still write, so D must not yet give the blocks to another request.
    assert example.metric("kv_cache_usage_perc") > 0
    example.prefill.rpc("resume_writes")
    check_no_block_is_held(example.prefill, example.decode)
    check_decoding_stays_in_graphs(example.decode)


def test_a_client_may_hang_up_during_the_prefill_or_the_stream(example):
    for side, stream in (example.prefill, False), (example.decode, True):
        before = example.metric("generation_tokens_total")
        prompts = [prompt_ids(350, seed=410 + 20 * stream + each) for each in range(12)]
        with client(example, prompt=prompts, max_tokens=400, stream=stream):
            eventually(lambda side=side: side.metric("num_requests_running") > 0)
        check_no_block_is_held(example.prefill, example.decode)
        assert example.metric("generation_tokens_total") - before < 7 * 400
