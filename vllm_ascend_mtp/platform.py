"""The Ascend implementation of vLLM's platform interface."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
import torch_npu
from typing_extensions import override
from vllm.platforms.interface import Platform, PlatformEnum

from vllm_ascend_mtp.balance.config import configure_balance
from vllm_ascend_mtp.branching.config import configure_branching
from vllm_ascend_mtp.config import files, migration, refusals, variables
from vllm_ascend_mtp.config.caches import configure_caches
from vllm_ascend_mtp.config.micro_batches import configure_micro_batches
from vllm_ascend_mtp.config.model_traits import is_recurrent, is_sparse
from vllm_ascend_mtp.config.pipeline import configure_pipeline
from vllm_ascend_mtp.config.pool import pool_set_aside
from vllm_ascend_mtp.config.profiler import check_profiler
from vllm_ascend_mtp.config.recurrent import configure_recurrent
from vllm_ascend_mtp.config.settings import Settings
from vllm_ascend_mtp.graphs.sizes import default_sizes, keep_one_asked_size
from vllm_ascend_mtp.transfer.config import configure_transfer

if TYPE_CHECKING:
    from vllm.config import ParallelConfig, VllmConfig
    from vllm.config.compilation import CUDAGraphCaptureDefaults
    from vllm.v1.attention.selector import AttentionSelectorConfig

DEFAULT_BLOCK_SIZE = 128


class AscendPlatform(Platform):
    _enum = PlatformEnum.OOT
    device_name = "npu"
    device_type = "npu"
    dispatch_key = "PrivateUse1"
    dist_backend = "hccl"
    simple_compile_backend = "eager"
    ray_device_key = "NPU"
    device_control_env_var = "ASCEND_RT_VISIBLE_DEVICES"
    ray_noset_device_env_vars = ["RAY_EXPERIMENTAL_NOSET_ASCEND_RT_VISIBLE_DEVICES"]  # noqa: RUF012

    @property
    @override
    def supported_dtypes(self) -> list[torch.dtype]:
        return [torch.bfloat16, torch.float16]

    @classmethod
    @override
    def get_device_name(cls, device_id: int = 0) -> str:
        return torch_npu.npu.get_device_name(device_id)

    @classmethod
    @override
    def set_device(cls, device: torch.device) -> None:
        torch_npu.npu.set_device(device)

    @classmethod
    @override
    def manual_seed_all(cls, seed: int) -> None:
        torch_npu.npu.manual_seed_all(seed)

    @classmethod
    @override
    def get_current_memory_usage(cls, device: torch.types.Device = None) -> float:
        return torch_npu.npu.memory_allocated(device)

    @classmethod
    @override
    def is_current_stream_capturing(cls) -> bool:
        return torch_npu.npu.is_current_stream_capturing()

    @classmethod
    @override
    def support_static_graph_mode(cls) -> bool:
        return True

    @override
    def get_cudagraph_capture_defaults(self, vllm_config: VllmConfig) -> CUDAGraphCaptureDefaults:
        from vllm.config.compilation import CUDAGraphCaptureDefaults

        most = vllm_config.scheduler_config.max_num_seqs
        return CUDAGraphCaptureDefaults(max_prefill_tokens=0, max_decode_requests=most)

    @classmethod
    @override
    def get_decode_cudagraph_capture_grid(cls, max_requests: int) -> list[int]:
        return default_sizes(max_requests)

    @classmethod
    @override
    def import_kernels(cls) -> None:
        """Import nothing, since vLLM's compiled kernels are for other devices."""

    @classmethod
    @override
    def register_triton_kernel_overrides(cls) -> None:
        from vllm.triton_utils.dispatcher import register_kernels

        from vllm_ascend_mtp.compat.kernel_table import OVERRIDES

        register_kernels(OVERRIDES)

    @classmethod
    @override
    def get_device_communicator_cls(cls) -> str:
        return "vllm_ascend_mtp.worker.communicator.HcclCommunicator"

    @classmethod
    @override
    def support_hybrid_kv_cache(cls) -> bool:
        return True

    @classmethod
    @override
    def get_kv_cache_config_builder_cls(cls, vllm_config: VllmConfig) -> str:
        if is_recurrent(vllm_config.model_config):
            return "vllm_ascend_mtp.recurrent.layout.HybridCacheBuilder"
        return super().get_kv_cache_config_builder_cls(vllm_config)

    @classmethod
    @override
    def supports_eplb(cls) -> bool:
        return True

    @classmethod
    @override
    def check_and_update_eplb_config(cls, parallel_config: ParallelConfig) -> None:
        if (policy := parallel_config.eplb_config.policy) not in (None, "default"):
            refusals.refuse(
                f"there is no EPLB policy {policy!r}", "Remove it to use vLLM's default"
            )

    @classmethod
    @override
    def get_attn_backend_cls(
        cls,
        selected_backend: Any,
        attn_selector_config: AttentionSelectorConfig,
        num_heads: int | None = None,
    ) -> str:
        """Only GQA layers call this, because the plugin replaces MLA layers entirely."""
        refusals.check_attention_layer(attn_selector_config)
        return "vllm_ascend_mtp.attention.gqa.GqaBackend"

    @classmethod
    @override
    def verify_quantization(cls, quant: str) -> None:
        refusals.check_quantization(quant)

    @classmethod
    @override
    def validate_request(cls, processed_inputs: object, params: object) -> None:
        from vllm_ascend_mtp.config.request_limits import check_request

        check_request(params)

    @classmethod
    @override
    def pre_register_and_update(cls, parser: object = None) -> None:
        from vllm_ascend_mtp.compat import command, engine, modelslim, rebindings
        from vllm_ascend_mtp.quantization import config  # noqa: F401 - registers "ascend"
        from vllm_ascend_mtp.worker.metrics import LedgerStatLogger

        rebindings.refuse_configs_without_mtp_layers()
        rebindings.replace_prometheus_logger(LedgerStatLogger)
        engine.widen_graph_statistics()
        engine.gather_every_ledger()
        rebindings.migrate_speculative_configs()
        rebindings.scale_16_bit_images()
        modelslim.drop_foreign_quantization_config()
        command.check_files_first()
        command.require_num_speculative_tokens()

    @classmethod
    @override
    def validate_environ(cls, hard_fail: bool) -> None:
        migration.migrate_environment()
        variables.check_numbers()
        variables.forward_to_ray()
        super().validate_environ(hard_fail)

    @classmethod
    @override
    def apply_config_platform_defaults(cls, vllm_config: VllmConfig) -> None:
        from vllm.config import CompilationMode, CUDAGraphMode

        from vllm_ascend_mtp.quantization.config import configure_quantization

        if not vllm_config.cache_config.user_specified_block_size:
            vllm_config.cache_config.block_size = DEFAULT_BLOCK_SIZE
        if vllm_config.model_config and is_sparse(vllm_config.model_config):
            vllm_config.parallel_config.dcp_q_replicate = False  # GLM-5's default, for CUDA.
        migration.migrate_config(vllm_config)
        configure_quantization(vllm_config)
        configure_balance(vllm_config)
        refusals.check(vllm_config)
        if (model := vllm_config.model_config) is not None:
            files.check_files(model.generation_config, [files.GENERATION])
        check_profiler(vllm_config.profiler_config)
        configure_recurrent(vllm_config)
        configure_caches(vllm_config)
        configure_pipeline(vllm_config)
        configure_micro_batches(vllm_config)
        Settings.of(vllm_config).finegrained_tp_config.check(vllm_config)

        compilation = vllm_config.compilation_config
        compilation.mode = CompilationMode.NONE
        if compilation.cudagraph_mode != CUDAGraphMode.NONE:
            compilation.cudagraph_mode = CUDAGraphMode.FULL_DECODE_ONLY
            if vllm_config.model_config:
                variables.check_capture()
        vllm_config.kernel_config.enable_jit_warmup = False
        configure_branching(vllm_config)
        keep_one_asked_size(vllm_config)
        with pool_set_aside(vllm_config):
            configure_transfer(vllm_config)

    @classmethod
    @override
    def check_and_update_config(cls, vllm_config: VllmConfig) -> None:
        if vllm_config.parallel_config.worker_cls == "auto":
            vllm_config.parallel_config.worker_cls = "vllm_ascend_mtp.worker.worker.AscendWorker"

    @classmethod
    @override
    def update_block_size_for_backend(cls, vllm_config: VllmConfig) -> None:
        """Do nothing: `apply_config_platform_defaults` has chosen and checked the block size."""
