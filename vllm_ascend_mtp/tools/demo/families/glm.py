"""Latent attention with GLM's rope and head sizes."""

import math

import torch
from torch import Tensor

from vllm_ascend_mtp.reference.layers import Rope
from vllm_ascend_mtp.tools.demo.checkpoint import Checkpoint
from vllm_ascend_mtp.tools.demo.initial_weights import (
    AIMING_PAIRS,
    CONSTANT,
    HEAD_DISTANCES,
    _fit_scores,
)

_NOPE_WIDTH, _VALUE_WIDTH = 192, 256


def use_plain_rope(model: Checkpoint) -> None:
    """Without YaRN the frequencies differ, so each head is aimed at its distance anew."""
    config = model.config
    heads, nope, rope = (
        config[name] for name in ("num_attention_heads", "qk_nope_head_dim", "qk_rope_head_dim")
    )
    lost_gain = Rope(model.parsed_config(), rope).softmax_gain
    del config["rope_scaling"]
    config["rope_theta"] = 1_000_000
    frequencies = Rope(model.parsed_config(), rope).frequencies
    pairs = [*range(AIMING_PAIRS), len(frequencies) - 1]
    aims = {d: _fit_scores(frequencies[pairs], d) for d in set().union(*HEAD_DISTANCES)}

    for prefix, distances in zip(model.attention_prefixes(), HEAD_DISTANCES, strict=True):
        to_queries = model.tensors[f"{prefix}q_b_proj.weight"].mul_(lost_gain)
        to_pairs = to_queries.unflatten(0, (heads, -1))[:, nope:, 0].unflatten(1, (-1, 2))
        key = model.tensors[f"{prefix}kv_a_proj_with_mqa.weight"][-rope::2, 0] * CONSTANT
        for head, distance in enumerate(distances):
            query = aims[distance] / key[pairs, None] * math.sqrt(nope + rope)
            to_pairs[head, pairs] = query / CONSTANT


def widen_heads(model: Checkpoint) -> None:
    """Each head is rotated at random into the larger space, so that every channel matters."""
    config, tensors = model.config, model.tensors
    heads, nope, rope, value = (
        config[name]
        for name in ("num_attention_heads", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim")
    )
    for prefix in model.attention_prefixes():
        into_keys, into_values = _isometry(nope, _NOPE_WIDTH), _isometry(value, _VALUE_WIDTH)
        names = [f"{prefix}{part}_proj.weight" for part in ("q_b", "kv_b", "o")]
        to_nope, to_rope = tensors[names[0]].unflatten(0, (heads, -1)).tensor_split([nope], dim=1)
        to_keys, to_values = tensors[names[1]].unflatten(0, (heads, -1)).tensor_split([nope], dim=1)
        to_queries = torch.cat([into_keys @ to_nope, to_rope], dim=1).flatten(0, 1)
        tensors[names[0]] = to_queries * math.sqrt((_NOPE_WIDTH + rope) / (nope + rope))
        tensors[names[1]] = torch.cat([into_keys @ to_keys, into_values @ to_values], 1).flatten(
            0, 1
        )
        tensors[names[2]] = (tensors[names[2]].unflatten(1, (heads, -1)) @ into_values.T).flatten(1)
    config |= {
        "architectures": ["Glm4MoeLiteForCausalLM"],
        "model_type": "glm4_moe_lite",
        "qk_nope_head_dim": _NOPE_WIDTH,
        "v_head_dim": _VALUE_WIDTH,
    }


def _isometry(inputs: int, outputs: int) -> Tensor:
    return torch.linalg.qr(torch.randn(outputs, inputs)).Q
