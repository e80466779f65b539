"""Checks pipeline parallelism. Only a prefill server supports it, as its steps need no graph."""

from __future__ import annotations

from typing import TYPE_CHECKING

from vllm_ascend_mtp.config.refusals import refuse
from vllm_ascend_mtp.config.settings import Settings

if TYPE_CHECKING:
    from vllm.config import KVTransferConfig, ModelConfig, VllmConfig


def configure_pipeline(config: VllmConfig) -> None:
    from vllm import envs
    from vllm.config import CUDAGraphMode

    model, parallel = config.model_config, config.parallel_config
    if model is None or parallel.pipeline_parallel_size == 1:
        return
    require_prefill_server(config.kv_transfer_config)
    settings, spec = Settings.of(config), config.speculative_config
    halves = settings.micro_batch_tokens or settings.micro_batch_prefill_tokens
    for in_use, obstacle, setting in (
        (
            config.compilation_config.cudagraph_mode not in (None, CUDAGraphMode.NONE),
            "graphs",
            "cudagraph_mode from --compilation-config",
        ),
        (settings.torchair_graph_config.enabled, "graphs", "torchair_graph_config"),
        (parallel.use_ubatching or halves, "micro-batches", "--enable-dbo"),
        (
            settings.finegrained_tp_config.by_part,
            "weights sharded across DP ranks",
            "finegrained_tp_config",
        ),
        (
            spec and (spec.custom_method or spec.method) != "mtp",
            "Medusa heads",
            "--speculative-config, since the heads have no KV cache to prefill",
        ),
        (model.is_multimodal_model, "a model that takes images", "--pipeline-parallel-size"),
        (
            # vLLM returns a pipeline's sampled tokens on a schedule that only the async scheduler
            # follows.
            not config.scheduler_config.async_scheduling,
            "synchronous scheduling",
            "--no-async-scheduling",
        ),
        (envs.VLLM_PP_TRANSPORT == "copy_engine", "CUDA's copy engines", "VLLM_PP_TRANSPORT"),
    ):
        if in_use:
            refuse(f"pipeline parallelism is not supported with {obstacle}", f"Remove {setting}")
    _check_partition(model, parallel.pipeline_parallel_size)
    config.compilation_config.cudagraph_mode = CUDAGraphMode.NONE


def require_prefill_server(transfer: KVTransferConfig | None) -> None:
    if transfer is None or transfer.kv_role != "kv_producer":
        refuse(
            "pipeline parallelism would cut the decode step's graphs between ranks, so only a "
            "prefill server (kv_producer) supports it",
            "Use tensor, expert or data parallelism in place of --pipeline-parallel-size",
        )


def _check_partition(model: ModelConfig, stages: int) -> None:
    """Check the partition early. vLLM reads it only in the workers, and accepts an empty stage."""
    from vllm.distributed.utils import get_pp_indices
    from vllm.logger import suppress_logging

    layers = model.get_total_num_hidden_layers()
    remedy = (
        f"Give each of the {stages} stages at least one of the {layers} layers in "
        "VLLM_PP_LAYER_PARTITION, or use fewer stages"
    )
    try:
        with suppress_logging():
            spans = [get_pp_indices(layers, stage, stages) for stage in range(stages)]
    except ValueError as error:
        refuse(f"VLLM_PP_LAYER_PARTITION does not fit the model ({error})", remedy)
    if any(first == end for first, end in spans):
        refuse("a stage of the pipeline would have no layer", remedy)
    dense = getattr(model.hf_text_config, "first_k_dense_replace", 0)
    if model.architecture.startswith("Glm4Moe") and spans[0][1] <= dense:
        refuse(
            "vLLM's GLM-4 needs a layer with experts in every stage",
            f"Give the first stage at least {dense + 1} layers in VLLM_PP_LAYER_PARTITION",
        )
