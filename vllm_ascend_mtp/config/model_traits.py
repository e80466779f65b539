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
    """Also reads `layer_types`, since vLLM's flags cover only models that it has classes for."""
    kinds = set(getattr(model.hf_text_config, "layer_types", None) or ())
    return model.is_hybrid or model.is_attention_free or bool(kinds & _RECURRENT_LAYERS)


def gqa_head_size(size: int) -> int:
    """The head size that the attention operator sees. Narrower heads are padded up to it."""
    return next((padded for padded in GQA_HEAD_SIZES if padded >= size), size)


def ranks_of_a_stage(config: VllmConfig) -> int:
    """The number of ranks in one pipeline stage, which share each layer's experts."""
    parallel = config.parallel_config
    return parallel.world_size_across_dp // parallel.pipeline_parallel_size


def steps_in_flight(config: VllmConfig) -> int:
    """How many steps of one request the scheduler may send before it has the first one's output."""
    scheduler = config.scheduler_config
    return scheduler.async_scheduling_depth if scheduler.async_scheduling else 1


def why_experts_stay(config: VllmConfig) -> str | None:
    """The reason why the experts cannot be balanced, or None if they can."""
    model = config.model_config
    if not (model.is_moe and hasattr(model.hf_text_config, "first_k_dense_replace")):
        return "It needs a DeepSeek or GLM model with experts"
    if not config.parallel_config.enable_expert_parallel or ranks_of_a_stage(config) == 1:
        return "It needs expert parallelism on two or more ranks"
    return None


def expert_slots(config: VllmConfig) -> int:
    """The number of physical experts in a layer, including the redundant copies."""
    redundant = config.parallel_config.eplb_config.num_redundant_experts
    return config.model_config.get_num_experts() + redundant


def splits_tokens_for_experts(config: VllmConfig) -> bool:
    """Whether the MoE layers are sequence-parallel. vLLM's GLM-4 models never are."""
    model, parallel = config.model_config, config.parallel_config
    if model.hf_text_config.model_type.startswith("glm4_moe"):
        return False
    can = model.use_mla and parallel.enable_expert_parallel and parallel.tensor_parallel_size > 1
    asked = can and config.additional_config.get("enable_flashcomm1", False)
    return asked or parallel.use_sequence_parallel_moe
