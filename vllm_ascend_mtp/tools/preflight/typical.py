"""A description for a model that has none yet, to size a deployment on dummy weights."""

from typing import Any

from vllm_ascend_mtp.quantization.description import Type

_ATTENTION = "q_proj", "k_proj", "v_proj", "q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "o_proj"
_RECURRENT = "in_proj_qkv", "in_proj_z"
_MLP = "gate_proj", "up_proj", "down_proj"

RECIPES = {"W8A8": (Type.W8A8, Type.W8A8_DYNAMIC), "W4A8": (Type.W8A8_DYNAMIC, Type.W4A8_DYNAMIC)}
"""The types of attention, and of the routed experts. The other MLPs are W8A8_DYNAMIC."""


def typical_description(config: dict[str, Any], recipe: str) -> dict[str, str]:
    """As in ModelSlim's recipes for DeepSeek: `kv_b_proj`, routers and the indexer stay float.

    Its recipes for Qwen3.5 scale every activation for each token, and leave the recurrent layers'
    `out_proj` float. Some names are of layers that the model lacks, which does no harm.
    """
    config = config.get("text_config", config)
    experts = range(config.get("n_routed_experts") or config.get("num_experts") or 0)
    attention, routed = RECIPES[recipe]
    if "linear_num_key_heads" in config:
        attention = Type.W8A8_DYNAMIC
    mlps = dict.fromkeys(("mlp", "mlp.shared_experts", "mlp.shared_expert"), Type.W8A8_DYNAMIC)
    mlps |= {f"mlp.experts.{expert}": routed for expert in experts}
    types = {f"self_attn.{name}": attention for name in _ATTENTION}
    types |= {f"{mlp}.{name}": type_ for mlp, type_ in mlps.items() for name in _MLP}
    types |= {f"linear_attn.{name}": attention for name in _RECURRENT}
    depth = config["num_hidden_layers"] + config.get("num_nextn_predict_layers", 0)
    return {
        f"model.layers.{index}.{name}.weight": type_
        for index in range(depth)
        for name, type_ in types.items()
    }
