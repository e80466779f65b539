"""The demo model: its geometry, and a trainable target joined to its drafter."""

import copy
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import DeepseekV3Config

from vllm_ascend_mtp.reference import vocabulary
from vllm_ascend_mtp.reference.drafter import Drafter
from vllm_ascend_mtp.reference.layers import DecoderLayer, Entries, linear, norm

# Spelt as in DeepSeek's own config.json. Ascend's MLA operators fix the four attention widths.
CONFIG: dict[str, Any] = {
    "architectures": ["DeepseekV3ForCausalLM"],
    "model_type": "deepseek_v3",
    "torch_dtype": "bfloat16",
    "vocab_size": vocabulary.SIZE,
    "bos_token_id": vocabulary.BOS,
    "eos_token_id": vocabulary.EOS,
    "tie_word_embeddings": False,
    "hidden_size": 256,
    "hidden_act": "silu",
    "rms_norm_eps": 1e-6,
    "num_hidden_layers": 2,
    "num_nextn_predict_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "attention_bias": False,
    "q_lora_rank": 128,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "max_position_embeddings": 4096,
    "rope_theta": 10000,
    "rope_scaling": {
        "type": "yarn",
        "factor": 8.0,
        "original_max_position_embeddings": 512,
        "beta_fast": 32.0,
        "beta_slow": 1.0,
        "mscale": 1.0,
        "mscale_all_dim": 1.0,
    },
    "intermediate_size": 256,
    "first_k_dense_replace": 1,
    "moe_layer_freq": 1,
    "moe_intermediate_size": 128,
    "n_routed_experts": 16,
    "n_shared_experts": 1,
    "num_experts_per_tok": 4,
    "n_group": 4,
    "topk_group": 2,
    "topk_method": "noaux_tc",
    "scoring_func": "sigmoid",
    "norm_topk_prob": True,
    "routed_scaling_factor": 2.5,
}


class DemoModel(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        config = DeepseekV3Config.from_dict(copy.deepcopy(CONFIG))
        self.embed_tokens = nn.Embedding(config.vocab_size, config.hidden_size)
        self.target_layers = [DecoderLayer(config, i) for i in range(config.num_hidden_layers)]
        self.drafter = Drafter(config)
        self.layers = nn.ModuleList([*self.target_layers, self.drafter])
        self.norm = norm(config)
        self.lm_head = linear(config.hidden_size, config.vocab_size)
        # vLLM gives the drafter the target's two tables, whatever the checkpoint holds.
        self.drafter.embed_tokens = self.embed_tokens
        self.drafter.shared_head["head"] = self.lm_head

    def forward(self, tokens: Tensor) -> Tensor:
        """The target's final, normed states."""
        hidden, positions = self.embed_tokens(tokens), torch.arange(tokens.shape[1])
        for layer in self.target_layers:
            attend = partial(_attend_causally, layer.entries(hidden, positions))
            hidden = layer.transform(hidden, positions, attend)
        return self.norm(hidden)

    def checkpoint_tensors(self) -> dict[str, Tensor]:
        """bf16 copies under DeepSeek's names. As there, the routing bias stays in fp32."""
        return {
            name if name.startswith("lm_head.") else f"model.{name}": tensor.to(
                torch.float32 if name.endswith("e_score_correction_bias") else torch.bfloat16,
                copy=True,
            )
            for name, tensor in self.state_dict().items()
            if not name.startswith("drafter.")
        }


def _attend_causally(entries: Entries, queries: Tensor) -> Tensor:
    # The CPU's fused kernel wants values as wide as keys.
    width = entries.values.shape[-1]
    values = functional.pad(entries.values, (0, queries.shape[-1] - width))
    return functional.scaled_dot_product_attention(
        queries, entries.keys, values, is_causal=True, scale=1.0
    )[..., :width]
