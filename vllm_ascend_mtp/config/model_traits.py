"""What kind of model a config describes."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from vllm.config import ModelConfig

MTP_ARCHITECTURES = (
    "DeepSeekMTPModel",
    "DeepseekV32MTPModel",
    "Glm4MoeMTPModel",
    "Glm4MoeLiteMTPModel",
)
_RECURRENT_LAYERS = {"linear_attention", "conv", "hybrid", "hybrid_sliding"}


def is_sparse(model: ModelConfig) -> bool:
    return hasattr(model.hf_text_config, "index_topk")


def is_recurrent(model: ModelConfig) -> bool:
    """vLLM knows this only of the models that it has classes for."""
    kinds = set(getattr(model.hf_text_config, "layer_types", None) or ())
    return model.is_hybrid or model.is_attention_free or bool(kinds & _RECURRENT_LAYERS)
