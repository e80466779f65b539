"""A public GQA model whose heads, of 64, are narrower than the operator's."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.harness.server import Server
from tests.harness.trial import check_decoding_stays_in_graphs
from vllm_ascend_mtp.reference.judge import Judge

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTIONS = [
    "What is the capital of France?",
    "Count from one to twenty in words.",
    "The key is under the blue pot. " + "It rained all day. " * 30 + "Where is the key?",
]


@pytest.mark.slow
def test_smollm2_chats_through_graphs():
    limits = "--max-model-len", 512, "--max-num-seqs", 3, "--max-num-batched-tokens", 64

    def ask(question):
        messages = [{"role": "user", "content": question}]
        # bf16 alone puts a rare token outside the margin, so the share needs hundreds of tokens.
        options = {"temperature": 0, "max_tokens": 200, "ignore_eos": True}
        options |= {"return_token_ids": True}
        return server.post("/v1/chat/completions", messages=messages, **options).json()

    with Server(MODEL, *limits) as server, ThreadPoolExecutor(3) as pool:
        replies = list(pool.map(ask, QUESTIONS))
        check_decoding_stays_in_graphs(server)

    assert "Paris" in replies[0]["choices"][0]["message"]["content"]
    samples = [(reply["prompt_token_ids"], reply["choices"][0]["token_ids"]) for reply in replies]
    verdict = Judge(MODEL).verdict(samples)
    print(verdict)
    assert verdict.within_margin >= 0.995
