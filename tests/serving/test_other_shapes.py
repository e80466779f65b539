"""Shapes that the demo model lacks, on random weights, against `transformers`' logprobs."""

import random

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from tests.harness.layouts import DCP2, EP, EXACT, FEW_GRAPHS, PCP2, TP2
from tests.harness.server import Server, simulating
from tests.harness.trial import CHUNKED
from vllm_ascend_mtp.reference.judge import Judge

COMMON = {
    "vocab_size": 384,
    "hidden_size": 128,
    "intermediate_size": 128,
    "moe_intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_experts_per_tok": 3,
    "max_position_embeddings": 1024,
    "initializer_range": 0.08,
}
# Softmax routing, and five experts that two ranks cannot share evenly.
GQA = {
    "model_type": "qwen3_moe",
    "num_attention_heads": 4,
    "num_key_value_heads": 1,
    "head_dim": 48,
    "num_experts": 5,
    "norm_topk_prob": True,
}
# No query compression, and a head count that is no power of two.
MLA = {
    "model_type": "deepseek_v2",
    "num_attention_heads": 6,
    "num_key_value_heads": 6,
    "hidden_size": 192,
    "q_lora_rank": None,
    "n_routed_experts": 6,
    "n_shared_experts": 1,
    "n_group": 1,
    "topk_group": 1,
    "first_k_dense_replace": 1,
    "initializer_range": 0.05,
}
# Wide enough for A3's dispatch and combine, which take other arguments than A2's.
WIDE_MLA = MLA | {"hidden_size": 1152, "initializer_range": 0.02}
A3 = {"VLLM_ASCEND_MTP_SIM_CHIP": "Ascend910_9392"}


@pytest.mark.parametrize(
    ("shape", "flags", "env"),
    [
        pytest.param(GQA, (*TP2, *DCP2, *EP), {}, marks=pytest.mark.ranks),
        (GQA, EXACT, {}),
        (MLA, (), {}),
        pytest.param(WIDE_MLA, (*PCP2, *EP), A3, marks=pytest.mark.ranks),
    ],
    ids=["GQA under DCP", "GQA with exact lengths", "MLA", "dispatch on A3"],
)
def test_logprobs_match(shape, flags, env, demo_model, tmp_path):
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**COMMON | shape))
    model.bfloat16().save_pretrained(tmp_path)
    AutoTokenizer.from_pretrained(demo_model).save_pretrained(tmp_path)
    judge, rng = Judge(tmp_path), random.Random(0)

    def error(context, choice):
        output = choice["token_ids"]
        expected = judge.logprobs(context + output)[len(context) - 1 : -1]
        found = torch.tensor(choice["logprobs"]["token_logprobs"])
        return (found - expected[range(len(output)), output]).abs().median()

    with Server(tmp_path, *CHUNKED, *FEW_GRAPHS, *flags, env=env) as server:
        if env is A3 and simulating():
            assert set(server.rpc("chip")) == set(A3.values())
            assert "shared_in_combine. Not in use" in server.log
        for length in (1, 120, 300):
            prompt = [rng.randrange(384) for _ in range(length)]
            (choice,) = server.choices(prompt, 20, logprobs=0, temperature=1, seed=0)
            assert error(prompt, choice) < 0.03
    # The bound is tight enough to notice a lost block of context.
    assert error(prompt[128:], choice) > 0.06
