"""Configs of every kind of model. The check reads no weights."""

import json

from transformers import PretrainedConfig

from benchmarks.models import DEEPSEEK_V3
from vllm_ascend_mtp.tools.demo.hybrid.model import CONFIG as HYBRID

SMALL = {
    key: value
    for key, value in DEEPSEEK_V3.items()
    if key not in ("quantization_config", "auto_map")
} | {
    "vocab_size": 512,
    "hidden_size": 256,
    "intermediate_size": 256,
    "moe_intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "q_lora_rank": 128,
    "n_routed_experts": 16,
    "num_experts_per_tok": 4,
    "n_group": 4,
    "topk_group": 2,
}
WIDE = SMALL | {"hidden_size": 1024, "q_lora_rank": 1536}
SPARSE = {"index_head_dim": 128, "index_n_heads": 32, "index_topk": 32}
GQA = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "dtype": "float16",
    "vocab_size": 512,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
}
TOWER = PretrainedConfig(image_size=448, patch_size=14, hidden_size=144, num_attention_heads=2)
MODELS = {
    "mla": SMALL,
    "wide": WIDE,
    "wide W8A8_DYNAMIC": WIDE,
    "wide W8A8": WIDE,
    "mla W4A8_DYNAMIC": SMALL,
    "heads of 256": SMALL | {"qk_nope_head_dim": 192, "v_head_dim": 256},
    "softmax": SMALL | {"scoring_func": "softmax", "topk_method": "greedy", "q_lora_rank": None},
    "sparse": WIDE | SPARSE,
    "sparse, interleaved": SMALL | SPARSE | {"indexer_rope_interleave": True},
    "sparse TP": SMALL | SPARSE,
    "sparse DCP": SMALL | SPARSE,
    "sparse int8 W8A8_DYNAMIC": WIDE | SPARSE,
    "sparse int8 DCP": SMALL | SPARSE,
    "wide int8 W8A8_DYNAMIC": WIDE,
    "mla int8": SMALL,
    "mla DCP": SMALL,
    "gqa": GQA,
    "gqa DCP": GQA,
    "gqa PCP": GQA,
    "vision": GQA,
    "hybrid": HYBRID | {"architectures": ["Qwen3_5ForCausalLM"]},
    "hybrid TP": HYBRID | {"architectures": ["Qwen3_5ForCausalLM"]},
}
ATTENTION = "q_a_proj", "kv_a_proj_with_mqa", "q_b_proj", "kv_b_proj", "o_proj"


def description(kind):
    """As ModelSlim's recipes have it: only attention is ever static, and only experts int4."""
    types = {f"self_attn.{name}": kind.replace("W4", "W8") for name in ATTENTION}
    for name in ("gate_proj", "up_proj", "down_proj"):
        types[f"mlp.{name}"] = types[f"mlp.shared_experts.{name}"] = "W8A8_DYNAMIC"
        types[f"mlp.experts.0.{name}"] = kind if "W4" in kind else "W8A8_DYNAMIC"
    return {f"model.layers.1.{name}.weight": value for name, value in types.items()}


def write_model(folder, name):
    (folder / "config.json").write_text(json.dumps(MODELS[name]))
    if (kind := name.split()[-1]).startswith("W"):
        (folder / "quant_model_description.json").write_text(json.dumps(description(kind)))
    return str(folder)
