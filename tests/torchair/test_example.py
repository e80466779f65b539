"""examples/capture_graphs.py in both modes."""

import re
import shutil

import pytest
import torch
from transformers import AutoConfig, LlamaConfig, LlamaForCausalLM

from tests.harness.program import run_module


@pytest.fixture
def gqa_model(demo_model, tmp_path):
    """Random weights, large enough for attention to decide the output."""
    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=AutoConfig.from_pretrained(demo_model).vocab_size,
        hidden_size=256,
        intermediate_size=128,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        initializer_range=0.1,
    )
    LlamaForCausalLM(config).bfloat16().save_pretrained(tmp_path)
    for file in demo_model.glob("tokenizer*"):
        shutil.copy(file, tmp_path)
    return tmp_path


def run_example(model, *flags, cold=False):
    """The name, requests and tokens of each graph that it prints."""
    arguments, env = (model, "--sizes", 2, *flags), {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
    result = run_module("examples.capture_graphs", *arguments, env=env, cold=cold)
    print(result.stdout[-1500:])
    assert result.returncode == 0, result.stderr[-6000:]
    assert "Batch of 2: replay matches eager" in result.stdout
    return re.findall(r"^(\w+) +(\d+) +(\d+) +[\d.]+ +[\d.]+$", result.stdout, re.MULTILINE)


def test_acl_graphs_of_mla_with_mtp(demo_model):
    """The larger graphs also have rows for 256 prompt tokens."""
    names = "filtered_extras", "greedy_extras", "filtered", "random", "greedy"
    names = "target", *(f"sample_{name}_draft" for name in names)
    assert run_example(demo_model, "--mode", "acl", cold=True) == [
        (f"{name}_{rows}", str(rows), str(4 * rows)) for rows in (66, 2) for name in names
    ]


def test_torchair_graphs_of_gqa_without_mtp(gqa_model):
    names = "target", "sample_filtered_extras", "sample_random", "sample_greedy"
    graphs = run_example(gqa_model, "--mode", "torchair", "--drafts", "0")
    assert graphs == [(f"{name}_{rows}", rows, rows) for rows in ("258", "2") for name in names]
