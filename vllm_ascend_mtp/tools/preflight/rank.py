"""Starts rank 0 as a server would: vLLM's engine core, and the plugin's own worker."""

from __future__ import annotations

from typing import Any
from unittest.mock import patch

import torch_npu
from typing_extensions import override
from vllm.config import ModelConfig, VllmConfig
from vllm.distributed.device_communicators.shm_broadcast import MessageQueue
from vllm.model_executor import model_loader
from vllm.v1.engine.core import EngineCore
from vllm.v1.executor.uniproc_executor import UniProcExecutor
from vllm.v1.worker import gpu_worker
from vllm.v1.worker.worker_base import CompilationTimes

from vllm_ascend_mtp.simulator.hccl import held_bytes
from vllm_ascend_mtp.simulator.peers import stand_alone
from vllm_ascend_mtp.tools.preflight.floor import Weights
from vllm_ascend_mtp.tools.preflight.loads import even_loads
from vllm_ascend_mtp.tools.preflight.report import Memory
from vllm_ascend_mtp.worker.worker import AscendWorker


def start(config: VllmConfig) -> ShapesWorker:
    stand_alone(config.parallel_config.world_size_across_dp)
    # A group's message queue would wait for readers in other processes, and has no hook.
    with (
        patch.object(MessageQueue, "create_from_process_group", return_value=None),
        patch.object(gpu_worker, "ensure_kv_transfer_initialized"),
        even_loads(),
    ):
        engine = EngineCore(config, UniProcExecutor, collect_stats=False)
    return engine.model_executor.driver_worker.worker


class ShapesWorker(AscendWorker):
    weights: list[Weights]
    """The target's, then any drafter's."""
    memory: Memory

    @override
    def load_model(self, *, load_dummy_weights: bool = False) -> None:
        weights = self.weights = []
        stock: Any = model_loader._LOAD_FORMAT_TO_MODEL_LOADER["dummy"]

        class WeighingLoader(stock):
            """Sees the parameters as a checkpoint holds them, before any is copied or dropped."""

            def load_weights(self, model: object, model_config: ModelConfig) -> None:
                super().load_weights(model, model_config)
                weights.append(Weights.of(model))

        # Registering it would log a warning, and other code knows the format by this name.
        with patch.dict(model_loader._LOAD_FORMAT_TO_MODEL_LOADER, dummy=WeighingLoader):
            super().load_model(load_dummy_weights=load_dummy_weights)
        if (balancer := self.model_runner.balancer) is not None:
            # The measured steps must not include the balancer's load readings or moves.
            patch.object(balancer, "before_step").start()

    @override
    def determine_available_memory(self) -> int:
        """Never less than one request needs, so that a layout that does not fit is still run."""
        available = super().determine_available_memory()
        total, held = (
            self.init_snapshot.total_memory,
            torch_npu.npu.memory_reserved() + held_bytes(),
        )
        # vLLM counts from the free memory, which stops at 0.
        available -= max(held - total, 0)

        block_bytes = self.blocks.size
        if (blocks := self.cache_config.num_gpu_blocks_override) is None:
            blocks = max(available, 0) // block_bytes
        weights = int(self.model_runner.model_memory_usage)
        self.memory = Memory(
            device_bytes=total,
            budget_bytes=int(self.requested_memory),
            weight_bytes=weights,
            working_bytes=int(self.requested_memory) - weights - available,
            cache_bytes=blocks * block_bytes,
            cache_blocks=blocks,
            block_bytes=block_bytes,
            block_tokens=self.blocks.tokens,
            state_blocks=self.blocks.for_states,
        )
        if self.model_config.original_max_model_len == -1 and blocks > 1:
            return available  # vLLM will shorten the context to fit.
        return max(available, self.memory.bytes_for(1, self.model_config.max_model_len))

    @override
    def compile_or_warm_up_model(self) -> CompilationTimes:
        times = super().compile_or_warm_up_model()
        # The weights and graphs needed `kv_role`, but the scheduler must not open a connector.
        self.vllm_config.kv_transfer_config = None
        return times

    def _bind_to_cpus(self) -> str:
        return "not bound in a preflight"

    def _check_kernels(self) -> None:
        """The kernel check needs tensor values, so preflight assumes that it passes."""
