"""Translates `--enable-dbo` into the plugin's own micro-batching.

vLLM's implementation needs threads and CUDA's all-to-all kernels.
"""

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
    if model is None:
        return
    has_acl_graphs = not (
        Settings.of(config).torchair_graph_config.enabled
        or model.enforce_eager
        or config.compilation_config.cudagraph_mode == CUDAGraphMode.NONE
    )
    if parallel.use_ubatching:
        if parallel.num_ubatches != 2:
            refuse("only two micro-batches per step are supported", "Remove --ubatch-size")
        thresholds = {"micro_batch_prefill_tokens": parallel.dbo_prefill_token_threshold}
        decode = parallel.dbo_decode_token_threshold
        if has_acl_graphs or decode != type(parallel).dbo_decode_token_threshold:
            thresholds["micro_batch_tokens"] = decode
        config.additional_config = thresholds | config.additional_config
        parallel.enable_dbo, parallel.ubatch_size = False, 0
    settings = Settings.of(config)
    if not (settings.micro_batch_tokens or settings.micro_batch_prefill_tokens):
        return
    text = model.hf_text_config
    known = text.model_type in _MODEL_TYPES and model.use_mla
    plain = getattr(text, "moe_layer_freq", 1) == 1 and not hasattr(text, "llama_4_scaling")
    for unfit, need in (
        (not (known and plain), "a DeepSeek or GLM-5 model"),
        (parallel.prefill_context_parallel_size > 1, "a server without PCP"),
        (
            parallel.decode_context_parallel_size > 1,
            "a server without DCP, since DCP and EP collectives could deadlock each other",
        ),
        (
            parallel.data_parallel_size == 1 or not parallel.enable_expert_parallel,
            "data and expert parallelism, since it overlaps their communication with compute",
        ),
        (
            settings.micro_batch_tokens and not has_acl_graphs,
            "ACL graphs if --dbo-decode-token-threshold is set, since only they can run "
            "a decode step on two streams",
        ),
        (parallel.dbo_schedule == "all-reduce-overlap", "the default --dbo-schedule"),
    ):
        if unfit:
            refuse(f"micro-batching needs {need}", "Change that, or remove --enable-dbo")


def micro_batched_sizes(config: VllmConfig, sizes: list[int]) -> set[int]:
    """The graph sizes, in rows, at which a decode step runs as two micro-batches."""
    tokens, width = Settings.of(config).micro_batch_tokens, 1 + config.num_speculative_tokens
    most = config.scheduler_config.max_num_seqs
    return {size for size in sizes if 0 < tokens <= size * width and 2 <= size <= most}
