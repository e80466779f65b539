"""A description for a model that has none yet, to size a deployment on dummy weights."""

from typing import Any

from vllm_ascend_mtp.quantization.description import Type

_ATTENTION = "q_proj", "k_proj", "v_proj", "q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "o_proj"
_MLP = "gate_proj", "up_proj", "down_proj"


def typical_description(config: dict[str, Any], kind: str = "W8A8") -> dict[str, str]:
    """As in ModelSlim's recipes for DeepSeek: `kv_b_proj`, routers and the indexer stay float.

    Attention has the type `kind` and MLPs are dynamic. W4A8_DYNAMIC is for the target's routed
    experts alone. Some names are of layers that the model lacks, which does no harm.
    """
    depth, dynamic = config["num_hidden_layers"], Type.W8A8_DYNAMIC
    experts = range(config.get("n_routed_experts") or config.get("num_experts") or 0)
    four_bits = Type(kind) is Type.W4A8_DYNAMIC
    description = {}
    for index in range(depth + config.get("num_nextn_predict_layers", 0)):
        routed = kind if four_bits and index < depth else dynamic
        places: dict[str, Any] = {"self_attn": (_ATTENTION, dynamic if four_bits else kind)}
        places |= dict.fromkeys(("mlp", "mlp.shared_experts"), (_MLP, dynamic))
        places |= {f"mlp.experts.{expert}": (_MLP, routed) for expert in experts}
        for place, (names, type_) in places.items():
            description |= {f"model.layers.{index}.{place}.{n}.weight": str(type_) for n in names}
    return description
