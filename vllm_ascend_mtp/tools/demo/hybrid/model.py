"""The hybrid demo's geometry, and `transformers`' Qwen3.5 joined to a drafter."""

import copy
from typing import Any

from torch import Tensor, nn
from transformers import Qwen3_5ForCausalLM, Qwen3_5TextConfig

from vllm_ascend_mtp.reference import vocabulary
from vllm_ascend_mtp.reference.hybrid.drafter import PREFIX, HybridDrafter

# Spelt as in Qwen3.5's own text_config. The widths of all heads are the published ones.
CONFIG: dict[str, Any] = {
    "model_type": "qwen3_5_text",
    "dtype": "bfloat16",
    "vocab_size": vocabulary.SIZE,
    "bos_token_id": vocabulary.BOS,
    "eos_token_id": vocabulary.EOS,
    "tie_word_embeddings": False,
    "hidden_size": 256,
    "hidden_act": "silu",
    "intermediate_size": 512,
    "rms_norm_eps": 1e-6,
    "num_hidden_layers": 3,
    "full_attention_interval": 3,
    "layer_types": ["linear_attention", "linear_attention", "full_attention"],
    "mtp_num_hidden_layers": 1,
    "mtp_use_dedicated_embeddings": False,
    "linear_conv_kernel_dim": 4,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "mamba_ssm_dtype": "float32",
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "attention_bias": False,
    "attn_output_gate": True,
    "max_position_embeddings": 4096,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 10_000_000,
        "partial_rotary_factor": 0.25,
        "mrope_interleaved": True,
        "mrope_section": [11, 11, 10],
    },
}


class HybridModel(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.target: Any = Qwen3_5ForCausalLM(Qwen3_5TextConfig.from_dict(copy.deepcopy(CONFIG)))
        self.drafter: Any = HybridDrafter(self.target)
        self.float().eval().requires_grad_(False)

    def checkpoint_tensors(self) -> dict[str, Tensor]:
        """Under the names of a text-only Qwen3.5."""
        return {**self.target.state_dict(), **self.drafter.state_dict(prefix=PREFIX)}
