"""Checks and adjusts the config of a model with recurrent (linear attention) layers."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, NamedTuple

import torch
from vllm.logger import init_logger
from vllm.utils.math_utils import round_up

from vllm_ascend_mtp.config.limits import (
    DELTA_RULE_LIMITS,
    MAX_RECURRENT_TOKENS,
    WIDE_HEAD_BLOCK_SIZE,
)
from vllm_ascend_mtp.config.model_traits import gqa_head_size, is_recurrent
from vllm_ascend_mtp.config.refusals import refuse, refuse_model
from vllm_ascend_mtp.config.settings import Settings

if TYPE_CHECKING:
    from vllm.config import VllmConfig

logger = init_logger("vllm.ascend_mtp")

_MODEL_TYPES = "qwen3_next", "qwen3_5_text", "qwen3_5_moe_text"


class StateShapes(NamedTuple):
    """The shapes of one request's bf16 state, in one recurrent layer on one TP rank."""

    matrices: tuple[int, int, int]
    """The delta rule's state: `[value heads, value size, key size]`."""
    window: tuple[int, int]
    """The short convolution's last inputs: `[kernel size - 1, channels]`."""

    @classmethod
    def of(cls, config: VllmConfig) -> StateShapes:
        text = config.model_config.hf_text_config
        ranks = config.parallel_config.tensor_parallel_size
        keys, values = text.linear_num_key_heads // ranks, text.linear_num_value_heads // ranks
        key_size, value_size = text.linear_key_head_dim, text.linear_value_head_dim
        channels = 2 * keys * key_size + values * value_size
        return cls((values, value_size, key_size), (text.linear_conv_kernel_dim - 1, channels))


def attention_block_size(config: VllmConfig) -> int:
    """The attention operator's block size. A hybrid model's large blocks are split for it."""
    recurrent = is_recurrent(config.model_config)
    return WIDE_HEAD_BLOCK_SIZE if recurrent else config.cache_config.block_size


def configure_recurrent(config: VllmConfig) -> None:
    if (model := config.model_config) is None or not is_recurrent(model):
        return
    _check_model(config)
    _check_features(config)
    _keep_states_in_bf16(config)
    _size_blocks(config)
    draft = config.speculative_config and config.speculative_config.draft_model_config
    for each in filter(None, (model, draft)):
        # For text, the three axes of a vision model's rope all hold the same position.
        rope = getattr(each.hf_text_config, "rope_parameters", {})
        rope.pop("mrope_section", None)
        rope.pop("mrope_interleaved", None)


def _check_model(config: VllmConfig) -> None:
    model, ranks = config.model_config, config.parallel_config.tensor_parallel_size
    text = model.hf_text_config
    if text.model_type not in _MODEL_TYPES:
        refuse_model("recurrent layers other than those of Qwen3-Next and Qwen3.5")
    if set(text.layer_types) != {"linear_attention", "full_attention"}:
        refuse_model("recurrent layers without any attention layer, or the reverse")
    if getattr(text, "linear_allow_neg_eigval", False):
        refuse_model("a delta rule whose beta may exceed 1")
    if text.hidden_act != "silu" or getattr(text, "output_gate_type", "silu") == "sigmoid":
        refuse_model("recurrent layers with an activation other than SiLU")
    if model.dtype != torch.bfloat16:
        refuse("the delta-rule operators take bf16 only", "Pass --dtype bfloat16")
    if text.linear_num_key_heads % ranks:
        refuse(
            f"the recurrent layers' {text.linear_num_key_heads} key heads cannot be divided "
            f"among {ranks} TP ranks",
            "Use a --tensor-parallel-size that divides them",
        )
    sizes = StateShapes.of(config).matrices
    for (what, most), size in zip(DELTA_RULE_LIMITS.items(), sizes, strict=True):
        if size > most:
            refuse_model(
                f"recurrent layers with {size} {what}, above the operator's limit of {most}"
            )


def _check_features(config: VllmConfig) -> None:
    parallel, cache, settings = config.parallel_config, config.cache_config, Settings.of(config)
    in_order = "a recurrent state must see all of a request's tokens in order"
    for in_use, flag, cause in (
        (parallel.prefill_context_parallel_size > 1, "--prefill-context-parallel-size", in_order),
        (parallel.decode_context_parallel_size > 1, "--decode-context-parallel-size", in_order),
        (
            config.kv_transfer_config,
            "--kv-transfer-config",
            "neither KV transfer nor the cache pool carries recurrent states",
        ),
        (
            parallel.pipeline_parallel_size > 1,
            "--pipeline-parallel-size",
            "only a prefill server can use it, and recurrent states cannot be transferred",
        ),
        (
            settings.torchair_graph_config.enabled,
            "torchair_graph_config",
            "torchair would copy the whole cache in every layer",
        ),
        (
            settings.finegrained_tp_config.by_part,
            "finegrained_tp_config",
            "only DeepSeek's and GLM's layers can be sharded across DP ranks",
        ),
        (cache.use_replayssm, "--use-replayssm", "its kernels are for other devices"),
        (cache.prefix_match_unit, "--prefix-match-unit", "states are cached only at a block's end"),
        (
            cache.enable_mamba_shared_prefix_checkpoint,
            "--enable-mamba-shared-prefix-checkpoint",
            "states are cached only at a block's end",
        ),
        (
            config.scheduler_config.disable_hybrid_kv_cache_manager,
            "--disable-hybrid-kv-cache-manager",
            "recurrent states and the KV cache need different kinds of block",
        ),
    ):
        if in_use:
            refuse(f"{flag} cannot be used with recurrent layers: {cause}", f"Remove {flag}")
    description = getattr(config.quant_config, "description", None)
    if config.speculative_config and description and description.is_rotated:
        refuse(
            "the checkpoint's hidden states are rotated, and Qwen's MTP layer cannot undo that",
            "Quantize it without a rotation, or remove --speculative-config",
        )
    if config.num_speculative_tokens >= MAX_RECURRENT_TOKENS:
        refuse(
            f"num_speculative_tokens is {config.num_speculative_tokens}, but the recurrent "
            f"operator takes at most {MAX_RECURRENT_TOKENS} tokens per request",
            f"Use {MAX_RECURRENT_TOKENS - 1} or fewer",
        )


def _keep_states_in_bf16(config: VllmConfig) -> None:
    cache = config.cache_config
    trained_in = getattr(config.model_config.hf_text_config, "mamba_ssm_dtype", None)
    for flag, dtype, allowed in (
        ("--mamba-cache-dtype", cache.mamba_cache_dtype, ()),
        # Unless this flag was given, vLLM has filled it in from the checkpoint's config.
        ("--mamba-ssm-cache-dtype", cache.mamba_ssm_cache_dtype, (trained_in,)),
    ):
        if dtype not in ("auto", "bfloat16", *allowed):
            refuse(f"the delta-rule operators cannot keep a state in {dtype}", f"Remove {flag}")
    if cache.mamba_ssm_cache_dtype not in ("auto", "bfloat16"):
        logger.warning_once(
            "The recurrent states are kept in bf16, not in %s: the operators take no other type. "
            "docs/recurrent-operators.md says what that loses.",
            cache.mamba_ssm_cache_dtype,
        )
        cache.mamba_ssm_cache_dtype = "bfloat16"


def _size_blocks(config: VllmConfig) -> None:
    """Round the block size up, so that a layer's keys in one block are a whole number of states."""
    model, cache = config.model_config, config.cache_config
    state = math.prod(StateShapes.of(config).matrices)
    key = model.get_num_kv_heads(config.parallel_config) * gqa_head_size(model.get_head_size())
    unit = math.lcm(state // math.gcd(state, key), WIDE_HEAD_BLOCK_SIZE)
    if cache.enable_prefix_caching:
        asked = max(cache.block_size, cache.mamba_block_size or 0)
        cache.block_size = cache.mamba_block_size = round_up(asked, unit)
    else:
        cache.block_size = round_up(cache.block_size, unit)
    logger.info_once(
        "Blocks hold %d tokens. Recurrent states fit them exactly at any multiple of %d.",
        cache.block_size,
        unit,
    )
