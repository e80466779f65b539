"""What kind of model a config describes."""

from __future__ import annotations

from typing import TYPE_CHECKING

from vllm_ascend_mtp.config.limits import GQA_HEAD_SIZES

if TYPE_CHECKING:
    from vllm.config import ModelConfig, VllmConfig

MTP_ARCHITECTURES = (
    "DeepSeekMTPModel",
    "DeepseekV32MTPModel",
    "Glm4MoeMTPModel",
    "Glm4MoeLiteMTPModel",
    "Qwen3NextMTP",
    "Qwen3_5MTP",
    "Qwen3_5MoeMTP",
)
_RECURRENT_LAYERS = {"linear_attention", "conv", "hybrid", "hybrid_sliding"}


def is_sparse(model: ModelConfig) -> bool:
    return hasattr(model.hf_text_config, "index_topk")


def is_recurrent(model: ModelConfig) -> bool:
    """vLLM knows this only of the models that it has classes for."""
    kinds = set(getattr(model.hf_text_config, "layer_types", None) or ())
    return model.is_hybrid or model.is_attention_free or bool(kinds & _RECURRENT_LAYERS)


def gqa_head_size(size: int) -> int:
    """What the attention operator is given: narrower heads are padded."""
    return next((padded for padded in GQA_HEAD_SIZES if padded >= size), size)


def ranks_of_a_stage(config: VllmConfig) -> int:
    """Those that share a layer's experts. Without a pipeline, that is every rank."""
    parallel = config.parallel_config
    return parallel.world_size_across_dp // parallel.pipeline_parallel_size


def why_experts_stay(config: VllmConfig) -> str | None:
    """None where they can be balanced."""
    model = config.model_config
    if not (model.is_moe and hasattr(model.hf_text_config, "first_k_dense_replace")):
        return "It needs a DeepSeek or a GLM with experts"
    if not config.parallel_config.enable_expert_parallel or ranks_of_a_stage(config) == 1:
        return "It needs expert parallelism on two or more ranks"
    return None


def expert_slots(config: VllmConfig) -> int:
    """A layer's experts, and their redundant copies."""
    redundant = config.parallel_config.eplb_config.num_redundant_experts
    return config.model_config.get_num_experts() + redundant


def splits_tokens_for_experts(config: VllmConfig) -> bool:
    """Whether each TP rank routes its own share. vLLM's GLM-4 models never do."""
    model, parallel = config.model_config, config.parallel_config
    if model.hf_text_config.model_type.startswith("glm4_moe"):
        return False
    can = model.use_mla and parallel.enable_expert_parallel and parallel.tensor_parallel_size > 1
    asked = can and config.additional_config.get("enable_flashcomm1", False)
    return asked or parallel.use_sequence_parallel_moe
