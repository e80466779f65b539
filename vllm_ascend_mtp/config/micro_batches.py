"""Takes `--enable-dbo` over from vLLM, whose own micro-batches need threads and CUDA's exchange."""

from __future__ import annotations

from typing import TYPE_CHECKING

from vllm_ascend_mtp.config.refusals import refuse
from vllm_ascend_mtp.config.settings import Settings

if TYPE_CHECKING:
    from vllm.config import VllmConfig

_MODEL_TYPES = "deepseek_v2", "deepseek_v3", "deepseek_v32", "glm_moe_dsa"


def configure_micro_batches(config: VllmConfig) -> None:
    from vllm.config import CUDAGraphMode

    parallel, model = config.parallel_config, config.model_config
    if parallel.use_ubatching:
        if parallel.num_ubatches != 2:
            refuse("a step is cut into two micro-batches, and no more", "Remove --ubatch-size")
        threshold = {"micro_batch_tokens": parallel.dbo_decode_token_threshold}
        config.additional_config = threshold | config.additional_config
        parallel.enable_dbo, parallel.ubatch_size = False, 0
    settings = Settings.of(config)
    if model is None or not settings.micro_batch_tokens:
        return
    text, mode = model.hf_text_config, config.compilation_config.cudagraph_mode
    known = text.model_type in _MODEL_TYPES and model.use_mla
    plain = getattr(text, "moe_layer_freq", 1) == 1 and not hasattr(text, "llama_4_scaling")
    for unfit, need in (
        (not (known and plain), "a DeepSeek or a GLM-5"),
        (parallel.prefill_context_parallel_size > 1, "a server without PCP"),
        (
            parallel.decode_context_parallel_size > 1,
            "a server without DCP, whose collectives could deadlock with the experts'",
        ),
        (
            parallel.data_parallel_size == 1 or not parallel.enable_expert_parallel,
            "data and expert parallelism, whose exchange it hides",
        ),
        (
            settings.torchair_graph_config.enabled
            or model.enforce_eager
            or mode == CUDAGraphMode.NONE,
            "ACL graphs, which can hold two streams",
        ),
        (parallel.dbo_schedule == "all-reduce-overlap", "the default --dbo-schedule"),
        (
            parallel.dbo_prefill_token_threshold != type(parallel).dbo_prefill_token_threshold,
            "no --dbo-prefill-token-threshold, since only decode steps are cut",
        ),
    ):
        if unfit:
            refuse(f"micro-batching needs {need}", "Change that, or remove --enable-dbo")


def micro_batched_sizes(config: VllmConfig, sizes: list[int]) -> set[int]:
    """Of the graphs' row counts, those at which a step without prompts runs in halves."""
    tokens, width = Settings.of(config).micro_batch_tokens, 1 + config.num_speculative_tokens
    most = config.scheduler_config.max_num_seqs
    return {size for size in sizes if 0 < tokens <= size * width and 2 <= size <= most}
