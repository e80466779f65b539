"""What the plugin refuses at start-up. Each refusal gives its cause and its remedy."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

from safetensors import SafetensorError, safe_open

from vllm_ascend_mtp.config.limits import (
    BLOCK_SIZES,
    GQA_HEAD_SIZES,
    INDEXER_LIMITS,
    MAX_DRAFT_TOKENS,
    MLA_HEAD_SIZES,
    MLA_SIZES,
)
from vllm_ascend_mtp.config.model_traits import (
    MTP_ARCHITECTURES,
    expert_slots,
    is_recurrent,
    is_sparse,
    ranks_of_a_stage,
)

if TYPE_CHECKING:
    from vllm.config import ModelConfig, VllmConfig
    from vllm.v1.attention.selector import AttentionSelectorConfig


def refuse(cause: str, remedy: str) -> NoReturn:
    raise ValueError(f"vllm-ascend-mtp: {cause}. {remedy}.")


def check_quantization(method: str) -> None:
    if method == "ascend":
        return
    cause = f"the checkpoint is quantized as {method!r}, which is not supported"
    if "fp8" in method or "fp4" in method:
        cause += ": Ascend A2 and A3 have no FP8 or FP4 arithmetic"
    refuse(cause, "Convert it to bf16 or to ModelSlim's W8A8, or serve its bf16 original")


def check(config: VllmConfig) -> None:
    if config.model_config is None:
        return
    _check_features(config)
    _check_modes(config.model_config)
    _check_model(config.model_config)
    if config.load_config.load_format != "dummy":
        _tensor_names(config.model_config)
    _check_block_size(config)
    _check_speculation(config)
    _check_layout(config)


def check_attention_layer(layer: AttentionSelectorConfig) -> None:
    for in_use, feature in (
        (layer.use_mla, "its own kind of latent attention"),
        (layer.has_sliding_window, "sliding-window attention"),
        (layer.has_sink, "attention sinks"),
        (layer.attn_type != "decoder" or layer.use_non_causal, "attention that is not causal"),
    ):
        if in_use:
            refuse_model(feature)


def refuse_model(feature: str) -> NoReturn:
    refuse(f"this model has {feature}, which is not supported", "Serve a model without it")


def refuse_missing_mtp_layer() -> NoReturn:
    refuse(
        "the checkpoint has no MTP layer",
        "Serve one that keeps its MTP weights, or remove --speculative-config",
    )


def _check_features(config: VllmConfig) -> None:
    model, cache, parallel = config.model_config, config.cache_config, config.parallel_config
    images = model.multimodal_config
    for in_use, feature, flag in (
        (config.lora_config, "LoRA", "--enable-lora"),
        (cache.kv_offloading_size, "cache offloading", "--kv-offloading-size"),
        (config.offload_config.uva.cpu_offload_gb, "weight offloading", "--cpu-offload-gb"),
        (
            config.offload_config.prefetch.offload_group_size,
            "weight offloading",
            "--offload-group-size",
        ),
        (config.weight_transfer_config, "weight transfer", "--weight-transfer-config"),
        (config.ec_transfer_config, "transfer of encoded images", "--ec-transfer-config"),
        (images and images.mm_encoder_only, "an encoder-only server", "--mm-encoder-only"),
        (images and images.mm_encoder_attn_dtype, "FP8 attention", "--mm-encoder-attn-dtype"),
        (
            config.compilation_config.cudagraph_mm_encoder,
            "a graph of the vision tower",
            "cudagraph_mm_encoder from --compilation-config",
        ),
        (config.watermark_config, "watermarking", "--watermark-config"),
        (config.aux_output_config.enabled, "auxiliary output", "--aux-output-config"),
        (model.enable_prompt_embeds, "passing embeddings as the prompt", "--enable-prompt-embeds"),
        (model.enable_trace_replay, "trace replay", "--enable-trace-replay"),
        (model.return_sampling_mask, "returning sampling masks", "--return-sampling-mask"),
        (model.use_fp64_gumbel, "float64 sampling", "--use-fp64-gumbel"),
        # `compat/flags.py` refuses the next two earlier, unless the config bypassed `EngineArgs`.
        (parallel.enable_elastic_ep, "elastic expert parallelism", "--enable-elastic-ep"),
        (parallel.enable_fault_tolerance, "fault tolerance", "--enable-fault-tolerance"),
        (parallel.dcp_q_replicate, "replicating queries under DCP", "--dcp-q-replicate"),
        (
            parallel.enable_batch_sharded_sampling,
            "batch-sharded sampling",
            "--enable-batch-sharded-sampling",
        ),
        (
            parallel.expert_placement_strategy != "linear",
            "a non-linear expert placement",
            "--expert-placement-strategy",
        ),
        (
            parallel.all2all_backend != "allgather_reducescatter",
            "choosing an all-to-all backend",
            "--all2all-backend",
        ),
    ):
        if in_use:
            refuse(f"{feature} is not supported", f"Remove {flag}")


def _check_modes(model: ModelConfig) -> None:
    """The features that vLLM turns on by an environment variable."""
    from vllm import envs

    for name, applies, feature in (
        ("VLLM_BATCH_INVARIANT", True, "batch invariance"),
        ("VLLM_MLA_DISABLE", model.is_deepseek_mla, "running an MLA model without MLA"),
    ):
        if applies and getattr(envs, name):
            refuse(f"{feature} is not supported", f"Unset {name}")


def _check_model(model: ModelConfig) -> None:
    import torch

    # Only recurrent models get the block size that the wider heads need.
    widest = GQA_HEAD_SIZES[is_recurrent(model)]
    for in_use, feature in (
        (model.runner_type != "generate", "a pooling task"),
        (
            model.is_multimodal_model and model.architecture != "InternVLChatModel",
            "multimodal inputs in an architecture other than InternVL",
        ),
        (model.is_encoder_decoder, "an encoder"),
        (
            not model.use_mla and model.get_head_size() > widest,
            f"attention heads wider than {widest}",
        ),
    ):
        if in_use:
            refuse_model(feature)
    if model.is_moe and model.using_transformers_backend():
        refuse(
            "vLLM's Transformers backend has its own experts, which are not supported",
            "Remove --model-impl, and serve a model for which vLLM has a class",
        )
    if model.dtype not in (torch.bfloat16, torch.float16):
        refuse(f"the fused operators do not take {model.dtype}", "Pass --dtype bfloat16")
    if model.use_mla:
        if model.dtype != torch.bfloat16:
            refuse("MLA's prefill operator takes bf16 only", "Pass --dtype bfloat16")
        _check_latent_sizes(model)


def _check_latent_sizes(model: ModelConfig) -> None:
    text = model.hf_text_config
    limits = {name: ((size,), str(size)) for name, size in MLA_SIZES.items()}
    for name, (legal, rule) in (limits | (INDEXER_LIMITS if is_sparse(model) else {})).items():
        if (found := getattr(text, name, None)) not in legal:
            refuse(
                f"the MLA operators need {name} = {rule}, and this model has {found}",
                "Serve a model with DeepSeek's or GLM's sizes",
            )
    if (heads := (text.qk_nope_head_dim, text.v_head_dim)) not in MLA_HEAD_SIZES:
        refuse(
            f"the MLA operators need qk_nope_head_dim and v_head_dim to be one of "
            f"{MLA_HEAD_SIZES}, and this model has {heads}",
            "Serve a model with DeepSeek's or GLM's sizes",
        )


def _check_block_size(config: VllmConfig) -> None:
    size = config.cache_config.block_size
    if size not in BLOCK_SIZES and not is_recurrent(config.model_config):
        refuse(
            f"the attention operator needs a block size that is a multiple of 16, up to 1024, "
            f"not {size}",
            "Remove --block-size to get 128",
        )


def _check_speculation(config: VllmConfig) -> None:
    spec = config.speculative_config
    if spec is None:
        return
    if (method := spec.custom_method or spec.method) not in ("mtp", "medusa"):
        refuse(f"speculative method {method!r} is not supported", 'Use "method": "mtp" or "medusa"')
    if spec.num_speculative_tokens > MAX_DRAFT_TOKENS:
        refuse(
            f"num_speculative_tokens is {spec.num_speculative_tokens}, but the attention operator "
            f"takes at most {1 + MAX_DRAFT_TOKENS} query tokens per request",
            f"Use {MAX_DRAFT_TOKENS} or fewer",
        )
    if method == "mtp":
        _check_mtp_layer(spec.draft_model_config)
    dcp = config.parallel_config.decode_context_parallel_size
    for key, in_use in {
        "draft_sample_method": spec.draft_sample_method != "greedy",
        "rejection_sample_method": spec.rejection_sample_method not in ("standard", "synthetic"),
        "fly_window_size": spec.fly_window_size is not None,
        "enable_adaptive_verification": spec.enable_adaptive_verification,
        "draft_decode_context_parallel_size": (spec.draft_decode_context_parallel_size or dcp)
        != dcp,
        "draft_lm_head_quantization": spec.draft_lm_head_quantization,
        "use_local_argmax_reduction": spec.use_local_argmax_reduction,
        "prefill_context_kv_only": spec.prefill_context_kv_only,
        "parallel_drafting": spec.parallel_drafting,
        "kv_cache_dtype": spec.kv_cache_dtype not in (None, "auto"),
        "attention_backend": spec.attention_backend,
    }.items():
        if in_use:
            refuse(f"this value of {key} is not supported", "Remove it from --speculative-config")


def _check_mtp_layer(draft: ModelConfig) -> None:
    if not _has_mtp_layer(draft):
        refuse_missing_mtp_layer()
    if _mtp_layers(draft) > 1:
        refuse_model("several MTP layers")
    if draft.architecture not in MTP_ARCHITECTURES:
        refuse(
            f"the MTP layer is a {draft.architecture}, which is not supported",
            "Serve a DeepSeek, GLM, Qwen3-Next or Qwen3.5 model, or remove --speculative-config",
        )


def _has_mtp_layer(draft: ModelConfig) -> bool:
    """Conversions often drop the layer's weights and keep its entry in config.json."""
    if not _mtp_layers(draft):
        return False
    names = _tensor_names(draft)
    # Weights that are not on this disk yet are checked as they load.
    return not names or any(".eh_proj." in name or "mtp.fc." in name for name in names)


def _mtp_layers(draft: ModelConfig) -> int:
    text = draft.hf_text_config
    # Qwen3-Next's config.json does not mention its one layer.
    counted = getattr(text, "mtp_num_hidden_layers", draft.architecture == "Qwen3NextMTP")
    return getattr(text, "num_nextn_predict_layers", None) or counted


def _tensor_names(model: ModelConfig) -> list[str]:
    """List the checkpoint's tensors, and refuse a damaged file.

    vLLM would fail on that file minutes later, without naming it.
    """
    names = []
    for file in Path(model.model).glob("[!.]*.safetensors"):
        try:
            with safe_open(file, "np") as weights:
                names += weights.keys()
        except (OSError, SafetensorError) as error:
            refuse(f"{file} is cut short or damaged ({error})", "Fetch it again")
    return names


def _check_layout(config: VllmConfig) -> None:
    parallel = config.parallel_config
    interleave, block_size = parallel.cp_kv_cache_interleave_size, config.cache_config.block_size
    if parallel.decode_context_parallel_size > 1 and block_size % interleave:
        refuse(
            f"DCP's interleave must divide the block size, {block_size}, and {interleave} does not",
            f"Set --cp-kv-cache-interleave-size to 1 or {block_size}",
        )
    ranks = ranks_of_a_stage(config)
    if parallel.enable_expert_parallel and ranks > (experts := expert_slots(config)):
        refuse(
            f"expert parallelism needs at least one expert per rank, but there are {experts} "
            f"experts for {ranks} ranks",
            "Use fewer ranks, or --enable-eplb for redundant experts",
        )
