"""Replaces names in vLLM and torch that have no hook. In a server, only `compat` does this."""

import pkgutil
from typing import Any

import torch_npu
from vllm.config import ParallelConfig
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.models.glm4_moe_mtp import Glm4MoeMultiTokenPredictorLayer
from vllm.multimodal import media, parse
from vllm.v1.metrics import loggers
from vllm.v1.worker.gpu.model_states.default import DefaultModelState
from vllm.v1.worker.gpu.spec_decode.mtp.config import MTPSpeculatorConfig

from vllm_ascend_mtp.compat.block_table import make_block_tables
from vllm_ascend_mtp.compat.lite_experts import BalancedLiteExperts
from vllm_ascend_mtp.compat.patching import patch_once
from vllm_ascend_mtp.compat.process_groups import size_hccl_buffers
from vllm_ascend_mtp.compat.sampler import StepSampler
from vllm_ascend_mtp.compat.staged_writes import apply_write
from vllm_ascend_mtp.config.migration import migrate_arguments
from vllm_ascend_mtp.config.refusals import refuse_missing_mtp_layer
from vllm_ascend_mtp.layers.decoder import AscendDecoderLayer
from vllm_ascend_mtp.vision.depth import convert_at_any_depth

REBINDINGS: dict[str, object] = {
    # The model runner and its structured output worker call CUDA's stream API directly.
    "torch.cuda.Stream": torch_npu.npu.Stream,
    "torch.cuda.stream": torch_npu.npu.stream,
    "torch.cuda.current_stream": torch_npu.npu.current_stream,
    # The store connector creates a CUDA event for each save to wait on.
    "torch.cuda.Event": torch_npu.npu.Event,
    # vLLM assumes that the device can address pinned host memory, which an NPU cannot.
    "vllm.v1.worker.gpu.buffer_utils.is_uva_available": lambda: False,
    # vLLM's block tables are accessed through raw pointers, which needs Triton.
    "vllm.v1.worker.gpu.model_runner.BlockTables": make_block_tables,
    # vLLM also copies recurrent states through raw pointers. The plugin copies them itself.
    "vllm.v1.worker.gpu.model_states.mamba_hybrid.MambaHybridModelState": DefaultModelState,
    # vLLM's version takes four uploads and a Triton kernel.
    "vllm.v1.worker.gpu.buffer_utils.StagedWriteTensor.apply_write": apply_write,
    # The plugin samples in its own graphs, so vLLM's sampler would upload unused parameters.
    "vllm.v1.worker.gpu.model_runner.Sampler": StepSampler,
    # vLLM's version pads in every layer, with an operator that torchair cannot convert.
    "vllm.model_executor.models.deepseek_v2.DeepseekV2DecoderLayer": AscendDecoderLayer,
    "vllm.model_executor.models.deepseek_mtp.DeepseekV2DecoderLayer": AscendDecoderLayer,
    # vLLM's version does not pass `enable_eplb` to its experts.
    "vllm.model_executor.models.glm4_moe_lite.Glm4MoeLite": BalancedLiteExperts,
    # vLLM's Lite layer indexes with a boolean mask, which cannot be captured in a graph. It is
    # otherwise the same as GLM-4's.
    "vllm.model_executor.models.glm4_moe_lite_mtp.Glm4MoeLiteMultiTokenPredictorLayer.forward": (
        Glm4MoeMultiTokenPredictorLayer.forward
    ),
}


def refuse_configs_without_mtp_layers() -> None:
    """Refuse a count of 0 MTP layers, which vLLM divides by before the platform sees the config."""
    stock = MTPSpeculatorConfig.resolve_num_speculative_tokens.__func__

    def resolve(cls: type, spec: Any) -> None:
        if getattr(spec.draft_model_config.hf_config, "n_predict", None) == 0:
            refuse_missing_mtp_layer()
        stock(cls, spec)

    patch_once(MTPSpeculatorConfig, "resolve_num_speculative_tokens", classmethod(resolve))


def replace_prometheus_logger(logger: type) -> None:
    """Replace the class.

    A logger plugin would load on every platform and undo --disable-log-stats.
    """
    loggers.PrometheusStatLogger = logger


def migrate_speculative_configs() -> None:
    """Migrate early, since vLLM rejects an obsolete key before the platform sees the config."""
    stock = EngineArgs.create_speculative_config

    def create(arguments: EngineArgs, *args: Any, **kwargs: Any) -> Any:
        migrate_arguments(arguments)
        return stock(arguments, *args, **kwargs)

    patch_once(EngineArgs, "create_speculative_config", create)


def scale_16_bit_images() -> None:
    """vLLM converts an image's bit depth on loading, before our processor sees the image."""
    media.image.convert_image_mode = parse.convert_image_mode = convert_at_any_depth


def split_tokens_for_experts() -> None:
    """Force sequence-parallel MoE. vLLM's models support it without DP, but its config does not."""
    ParallelConfig.use_sequence_parallel_moe = True


def apply() -> None:
    size_hccl_buffers()
    for name, replacement in REBINDINGS.items():
        owner_name, _, attribute = name.rpartition(".")
        owner = pkgutil.resolve_name(owner_name)
        if not hasattr(owner, attribute):
            raise AttributeError(f"{name} has moved, so the plugin cannot replace it.")
        setattr(owner, attribute, replacement)
