"""Pages through `vllm serve`, against `transformers` decoding each branch alone."""

import json
import random
import shlex
import subprocess
import sys

import pytest
import requests

from tests.harness.program import run_module
from tests.harness.server import ROOT
from tests.harness.trial import check_decoding_stays_in_graphs
from tests.parser import grammar
from tests.parser.client import (
    FEW_SLOTS,
    TILING,
    body,
    check_pages,
    medusa,
    messages,
    page,
    parse,
    serve,
)
from tests.transfer.pair import check_no_block_is_held
from vllm_ascend_mtp.reference.parser import pages, tokens

VENDORS_FLAGS = """
    --served-model-name HPD-Parsing --max-model-len 16384 --limit-mm-per-prompt '{"image": 1}'
    --gpu-memory-utilization 0.9 --attention-backend FLASHINFER
    --attention-config '{"use_prefill_query_quantization":true}'
    --enable-chunked-prefill --enable-prefix-caching
"""


@pytest.fixture(scope="module")
def server(demo_parser):
    """The vendor's command, with fewer graphs. Eight of its 32 slots take roots."""
    sizes = json.dumps({"decode_cudagraph_capture_request_sizes": [1, 8]})
    flags = *shlex.split(VENDORS_FLAGS), *medusa(6, demo_parser / "P-MTP")
    flags += "--max-num-seqs", 8, "--compilation-config", sizes
    with serve(demo_parser, *flags, env={"VLLM_FORK_CHILD_RUNNING_OVERFLOW": "24"}) as running:
        yield running


def test_the_vendors_command_parses_pages_in_graphs(server, oracle):
    check_pages(server, oracle, [3, 32, 9], seed=0)
    for seed in range(3):
        check_pages(server, oracle, [5], seed=10 + seed)
    check_decoding_stays_in_graphs(server)
    # Only a page's own prompt is eager, though its image ends in its children's partial block.
    assert server.rpc("step_ledger")[0]["all_eager_steps"] <= 6
    assert server.metric("spec_decode_num_accepted_tokens_total") > 500
    assert 32 in {graph["requests"] for graph in server.rpc("captured_graphs")[0]}
    for flag in "--attention-backend", "--attention-config.use_prefill_query_quantization":
        assert server.log.count(f"Ignoring {flag} ") == 1


def test_the_drafts_are_the_reference_heads(server, oracle):
    image = page(4, seed=20)
    expected = oracle.parse(image, tokens.PLAIN_PROMPT)
    server.rpc("watch_drafts")
    assert parse(server, image, tokens.PLAIN_PROMPT)["choices"][0]["token_ids"] == expected.merged
    (verified,) = server.rpc("watched_drafts")
    root, compared = expected.root, 0
    for position, drafts in verified:
        if (index := position - len(root.start)) < len(root.generated):
            logits = oracle.draft(root, index, 6, forced=drafts)[1]
            assert (logits.amax(-1) - logits[range(6), drafts]).max() < 0.25
            compared += 1
    assert compared >= 10


def events(server, image, **options):
    request = body(image, stream=True, **options)
    with requests.post(f"{server.url}/v1/chat/completions", json=request, stream=True) as reply:
        for line in reply.iter_lines():
            if line.startswith(b"data: {"):
                yield json.loads(line.removeprefix(b"data: "))["choices"][0]


def test_the_finished_prefix_streams_in_order(server, oracle):
    image = page(20, seed=21)
    pieces = [event["delta"].get("content") or "" for event in events(server, image)]
    assert "".join(pieces) == oracle.parse(image).text
    assert sum("<CHILD>" in piece for piece in pieces) > 2


def test_a_branch_that_is_cut_makes_the_reason_length(server, oracle):
    image = pages.draw_page([pages.Block(letter="A"), pages.Block(letter="Z")])
    (choice,) = parse(server, image, max_tokens=20)["choices"]
    expected = oracle.parse(image, max_tokens=20)
    assert expected.root.generated[-1] == tokens.EOS
    assert (choice["token_ids"], choice["finish_reason"]) == (expected.merged, "length")


def test_each_of_several_choices_has_a_logprob_for_each_token(server, oracle):
    image = page(4, seed=22)
    options = {"n": 2, "temperature": 0.05, "seed": 1, "logprobs": True, "top_logprobs": 2}
    choices, expected = parse(server, image, **options)["choices"], oracle.parse(image)
    assert [choice["token_ids"] for choice in choices] == [expected.merged] * 2
    for choice in choices:
        scores = choice["logprobs"]["content"]
        assert [each["token"] for each in scores] == [
            oracle.tokenizer.decode(token) for token in expected.merged
        ]
        assert all(-0.5 < each["logprob"] == each["top_logprobs"][0]["logprob"] for each in scores)


def test_an_id_that_looks_like_a_childs_is_ordinary(server, oracle):
    image = page(3, seed=23)
    reply = parse(server, image, request_id="page_fork_1")
    assert reply["choices"][0]["token_ids"] == oracle.parse(image).merged


def test_a_grammar_that_forbids_nothing_changes_nothing(server, oracle):
    image, waits = page(6, seed=24), server.rpc("step_ledger")[0]["grammar_waits"]
    accepted = server.metric("spec_decode_num_accepted_tokens_total")
    either = {"regex": f"({grammar.LAYOUT})+|[A-Z][ A-Za-z]+[.!?]"}
    (choice,) = parse(server, image, structured_outputs=either)["choices"]
    assert choice["token_ids"] == oracle.parse(image).merged
    assert server.rpc("step_ledger")[0]["grammar_waits"] > waits
    accepted = server.metric("spec_decode_num_accepted_tokens_total") - accepted
    assert accepted > len(choice["token_ids"]) / 2


def test_each_branchs_own_text_obeys_the_grammar_from_its_start(server, oracle):
    """It allows the root three of five blocks, and each child two words."""
    image = pages.draw_page([pages.Block(letter=letter) for letter in "CKQVB"])
    pattern = f"({grammar.LAYOUT}){{3}}|[A-Z] [a-z]+ [A-Z] [a-z]+[.!?]"
    (choice,) = parse(server, image, structured_outputs={"regex": pattern})["choices"]
    assert choice["finish_reason"] == "stop"
    root, *children = branches = grammar.branches(oracle, image, choice["token_ids"])
    assert len(children) >= 3
    assert root.generated.count(tokens.BLOCK) == 3
    for branch in branches:
        grammar.check_branch(oracle, image, branch, pattern)


def test_a_child_that_its_grammar_rejects_fails_only_its_own_request(server, oracle):
    """The root can only fork. Its child's grammar and the allowed tokens have none in common."""
    options = {"structured_outputs": {"regex": "a+"}, "allowed_token_ids": [tokens.FORK]}
    image = page(2, seed=26)
    reply = server.post("/v1/chat/completions", **body(image, **options))
    assert reply.status_code == 500, reply.text
    check_no_block_is_held(server)
    assert parse(server, image)["choices"][0]["token_ids"] == oracle.parse(image).merged


def test_a_client_that_hangs_up_frees_its_family(server):
    stream = events(server, page(32, seed=25), ignore_eos=True, max_tokens=8000)
    next(event for event in stream if "<CHILD>" in (event["delta"].get("content") or ""))
    stream.close()
    check_no_block_is_held(server)
    assert server.metric("num_requests_running") == 0


def test_the_example_prints_the_blocks(server):
    command = [sys.executable, "examples/parse_page.py", "--url", server.url]
    printed = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, text=True, check=True)
    assert [line.split("\t") for line in printed.stdout.splitlines()] == [
        [block.type, pages.box(field).strip(), "".join(block.content)]
        for field, block in enumerate(pages.random_blocks(random.Random(0), 8))
    ]


def test_without_drafts_or_prefix_caching_in_too_few_slots_and_blocks(demo_parser, oracle):
    flags = "--no-enable-prefix-caching", "--num-gpu-blocks-override", 5, "--max-model-len", 512
    flags += "--mm-encoder-attn-backend", "FLASH_ATTN"  # Ignored. vLLM would stop at the tower.
    everyone = {"VLLM_FORK_PARENT_KV_CACHE_THRESHOLD": "1"}
    with serve(demo_parser, *FEW_SLOTS, *flags, env=everyone) as server:
        check_pages(server, oracle, [32, 6, 12], seed=30)
        assert server.metric("num_preemptions_total") > 0
        check_decoding_stays_in_graphs(server)
        check_no_block_is_held(server)


def test_llm_generate_with_the_head_in_the_main_file(demo_parser, oracle, tmp_path):
    """A page of 32 like blocks takes 8 times fewer steps than its text has tokens."""
    image = pages.draw_page([pages.Block()] * pages.FIELDS)
    (tmp_path / "chat.json").write_text(json.dumps(messages(image)))
    files = tmp_path / "chat.json", tmp_path / "out.json"
    run = run_module("tests.parser.offline", demo_parser, *files, env=TILING)
    assert run.returncode == 0, run.stderr[-6000:]
    found, expected = json.loads((tmp_path / "out.json").read_text()), oracle.parse(image).merged
    assert found["tokens"] == expected
    assert found["encoded_images"] == 1
    print(found["steps"], "steps for", len(expected), "tokens")
    assert 8 * found["steps"] <= len(expected)
