"""The hybrid demo in each published form. All of them compute the same function."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import Qwen3_5VisionConfig, Qwen3_5VisionModel

from vllm_ascend_mtp.reference.hybrid import tokens
from vllm_ascend_mtp.reference.hybrid.drafter import PREFIX
from vllm_ascend_mtp.reference.hybrid.experts import stacked
from vllm_ascend_mtp.tools.demo.checkpoint import Checkpoint
from vllm_ascend_mtp.tools.demo.hybrid.experts import MOE_CONFIG, split_into_experts
from vllm_ascend_mtp.tools.demo.hybrid.model import CONFIG

Tensors = dict[str, Tensor]

_LANGUAGE_MODEL, _TOWER = "model.language_model.", "model.visual."
_VISION: dict[str, Any] = {
    "depth": 1,
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_heads": 2,
    "out_hidden_size": CONFIG["hidden_size"],
    "num_position_embeddings": 16,
    "in_channels": 3,
    "patch_size": 16,
    "temporal_patch_size": 2,
    "spatial_merge_size": 2,
    "deepstack_visual_indexes": [],
}
WITH_TOWER: dict[str, Any] = {
    "architectures": ["Qwen3_5ForConditionalGeneration"],
    "model_type": "qwen3_5",
    "tie_word_embeddings": False,
    "image_token_id": tokens.IMAGE,
    "video_token_id": tokens.VIDEO,
    "vision_start_token_id": tokens.VISION_START,
    "vision_end_token_id": tokens.VISION_END,
    "text_config": CONFIG,
    "vision_config": {"model_type": "qwen3_5", **_VISION},
}
_PROCESSOR = {
    "processor_class": "Qwen3VLProcessor",
    "size": {"shortest_edge": 32 * 32, "longest_edge": 256 * 256},
    "patch_size": _VISION["patch_size"],
    "temporal_patch_size": _VISION["temporal_patch_size"],
    "merge_size": _VISION["spatial_merge_size"],
    "image_mean": [0.5] * 3,
    "image_std": [0.5] * 3,
}
_PROCESSOR_FILES = {
    "preprocessor_config.json": {"image_processor_type": "Qwen2VLImageProcessorFast"},
    "video_preprocessor_config.json": {"video_processor_type": "Qwen3VLVideoProcessor"},
}


def text_tensors(model: Checkpoint) -> Tensors:
    """Those of the `qwen3.5` demo without its vision tower, named as in a text-only model."""
    return {
        name.replace(_LANGUAGE_MODEL, "model."): tensor
        for name, tensor in model.tensors.items()
        if not name.startswith(_TOWER)
    }


def write_family(tensors: Tensors, family: str, directory: Path) -> None:
    """`tensors` are the dense model's, named as in a text-only model."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = _FORMS[family](dict(tensors))
    model.tokenizer = tokens.build_tokenizer(CONFIG["max_position_embeddings"])
    model.write(directory)
    if "vision_config" in model.config:
        for name, kind in _PROCESSOR_FILES.items():
            (directory / name).write_text(json.dumps(_PROCESSOR | kind, indent=2) + "\n")


def _with_tower(tensors: Tensors) -> Checkpoint:
    """The tower is random. It is there because published checkpoints have one to be skipped."""
    named = {
        _LANGUAGE_MODEL + name.removeprefix("model.") if name.startswith("model.") else name: tensor
        for name, tensor in tensors.items()
    }
    tower = Qwen3_5VisionModel(Qwen3_5VisionConfig(**_VISION))
    return Checkpoint(WITH_TOWER, named | tower.state_dict(prefix=_TOWER))


def _parser(tensors: Tensors) -> Checkpoint:
    forking = {"fork_token_id": tokens.FORK, "child_token_id": tokens.CHILD}
    return Checkpoint({"architectures": ["Qwen3_5ForCausalLM"], **CONFIG, **forking}, tensors)


def _with_experts(tensors: Tensors) -> Checkpoint:
    """The target's experts are stacked, and the drafter's are stored one by one."""
    split_into_experts(tensors)
    drafter = {name: tensors.pop(name) for name in list(tensors) if name.startswith(PREFIX)}
    config = {"architectures": ["Qwen3_5MoeForCausalLM"], **CONFIG, **MOE_CONFIG}
    del config["intermediate_size"]
    return Checkpoint(config | {"model_type": "qwen3_5_moe_text"}, stacked(tensors) | drafter)


def _as_qwen3_next(tensors: Tensors) -> Checkpoint:
    split_into_experts(tensors)
    heads = CONFIG["linear_num_key_heads"]
    keys = heads * CONFIG["linear_key_head_dim"]
    for prefix in [name.removesuffix("A_log") for name in tensors if name.endswith("A_log")]:
        qkv, z, b, a = (tensors.pop(f"{prefix}in_proj_{p}.weight") for p in ("qkv", "z", "b", "a"))
        # Each key head's rows of every part lie together.
        for name, parts in ("qkvz", [*qkv.tensor_split([keys, 2 * keys]), z]), ("ba", [b, a]):
            by_head = torch.cat([part.unflatten(0, (heads, -1)) for part in parts], dim=1)
            tensors[f"{prefix}in_proj_{name}.weight"] = by_head.flatten(0, 1)

    later = "mtp_", "mamba_", "attn_output_gate", "rope_parameters", "layer_types"
    config = {key: value for key, value in CONFIG.items() if not key.startswith(later)}
    config |= {
        key: CONFIG["rope_parameters"][key] for key in ("rope_theta", "partial_rotary_factor")
    }
    config |= {"architectures": ["Qwen3NextForCausalLM"], "model_type": "qwen3_next"}
    config |= {"decoder_sparse_step": 1, "mlp_only_layers": [], "norm_topk_prob": True}
    return Checkpoint(config | MOE_CONFIG, tensors)


_FORMS: dict[str, Callable[[Tensors], Checkpoint]] = {
    "qwen3.5": _with_tower,
    "qwen3.5-moe": _with_experts,
    "qwen3.5-parser": _parser,
    "qwen3-next": _as_qwen3_next,
}
