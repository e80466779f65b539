import shutil

import pytest
import torch
from transformers import LlamaConfig, LlamaForCausalLM


@pytest.fixture(scope="session")
def gqa_model(demo_model, tmp_path_factory):
    """A random Llama with four KV heads, in float16, that reads the demo model's tokens."""
    folder = tmp_path_factory.mktemp("gqa")
    torch.manual_seed(0)
    sizes = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 4, "vocab_size": 384}
    LlamaForCausalLM(LlamaConfig(**sizes, initializer_range=0.1)).half().save_pretrained(folder)
    for file in demo_model.glob("tokenizer*"):
        shutil.copy(file, folder)
    return folder
