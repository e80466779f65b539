"""The worker process, which drives one NPU."""

from __future__ import annotations

import time
from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import asdict
from typing import Any

import torch
import torch_npu
from typing_extensions import override
from vllm.config import CUDAGraphMode, set_current_vllm_config
from vllm.distributed import get_dcp_group
from vllm.logger import init_logger
from vllm.platforms import current_platform
from vllm.platforms.interface import set_assigned_physical_gpu_ids
from vllm.utils.gc_utils import freeze_gc_heap
from vllm.utils.mem_utils import MemorySnapshot
from vllm.utils.torch_utils import set_random_seed
from vllm.v1.worker.gpu_worker import Worker, init_worker_distributed_environment
from vllm.v1.worker.worker_base import CompilationTimes

from vllm_ascend_mtp import layers
from vllm_ascend_mtp.compat import rebindings
from vllm_ascend_mtp.config import variables
from vllm_ascend_mtp.config.model_traits import splits_tokens_for_experts
from vllm_ascend_mtp.config.refusals import refuse
from vllm_ascend_mtp.kernel_check.link import check_link
from vllm_ascend_mtp.kernel_check.verdict import check_kernels
from vllm_ascend_mtp.quantization.loader import register_loaders
from vllm_ascend_mtp.sharding.linear import connect_mlps
from vllm_ascend_mtp.sharding.setup import shard_layers
from vllm_ascend_mtp.worker import probe
from vllm_ascend_mtp.worker.binding import bind_worker
from vllm_ascend_mtp.worker.memory import Blocks, cap_to_addressable, subtract_graph_memory
from vllm_ascend_mtp.worker.profiler import NpuProfiler
from vllm_ascend_mtp.worker.reload.reloader import Reloader, check_reloadable
from vllm_ascend_mtp.worker.runner import AscendRunner
from vllm_ascend_mtp.worker.stage import StageRunner, UnusedPPTransport
from vllm_ascend_mtp.worker.summary import log_summary
from vllm_ascend_mtp.worker.warmup import warm_up

logger = init_logger("vllm.ascend_mtp")


class AscendWorker(Worker):
    model_runner: AscendRunner

    def step_ledger(self) -> dict[str, int | None]:
        """Cumulative counts over this worker's steps. None is a count that it cannot take."""
        return self.model_runner.ledger.report()

    def every_step_ledger(self) -> dict[str, int | None]:
        """The same as `step_ledger`. A server sends a call of this name to all its DP engines."""
        return self.step_ledger()

    def captured_graphs(self) -> list[dict[str, Any]]:
        return [asdict(graph) for graph in self.model_runner.pipeline.stages.captured]

    def bypass_graphs(self, bypass: bool) -> None:
        self.model_runner.pipeline.stages.bypasses_graphs = bypass

    @override
    def init_device(self) -> None:
        variables.expand_segments()
        if self._uses_graphs:
            variables.check_capture()  # A Ray node has an environment of its own.
        if self.profiler_config.profiler is not None:
            self.profiler = NpuProfiler(self.profiler_config)  # Or vLLM would make its own.
        rebindings.apply()
        if splits_tokens_for_experts(self.vllm_config):
            rebindings.split_tokens_for_experts()
        layers.register()
        register_loaders(self.vllm_config)
        # vLLM compiles a few small helpers at their first use, which may be in mid-service.
        torch.compiler.set_stance("force_eager")
        self.device = self._choose_device()
        torch_npu.npu.set_device(self.device)
        init_worker_distributed_environment(
            self.vllm_config,
            self.rank,
            self.distributed_init_method,
            self.device.index,
            current_platform.dist_backend,
        )
        set_random_seed(self.model_config.seed)
        self.init_snapshot = MemorySnapshot(device=self.device)
        self.requested_memory = self._resolve_requested_memory()
        self._check_kernels()
        shard_layers(self.vllm_config)
        self._init_workspace_and_model_runner()

    @override
    def load_model(self, *, load_dummy_weights: bool = False) -> None:
        super().load_model(load_dummy_weights=load_dummy_weights)
        context = self.model_runner.pipeline.context
        connect_mlps(filter(None, (context.model, context.draft_model)))
        self._reloader = Reloader(self.model_runner)

    @override
    def reload_weights(
        self,
        weights_iterator: Iterable[tuple[str, torch.Tensor]] | None = None,
        weights_path: str | None = None,
        is_checkpoint_format: bool = True,
    ) -> None:
        if weights_iterator is not None or not is_checkpoint_format:
            given = "is_checkpoint_format=False" if weights_iterator is None else "weights_iterator"
            refuse(
                f"reload_weights reads only whole checkpoints, and takes no {given}",
                "Save the weights in a folder, and name it as weights_path",
            )
        self._reloader.reload(weights_path)

    @override
    def reset_weights(self) -> None:
        check_reloadable(self.vllm_config)  # Only a reload could restore the weights.
        super().reset_weights()

    @override
    def update_config(self, overrides: dict[str, Any]) -> None:
        if others := sorted(set(overrides) - {"load_config"}):
            refuse(
                f"update_config cannot change {', '.join(others)}, on which the graphs depend",
                "Restart the server, or give reload_weights a weights_path",
            )
        super().update_config(overrides)

    @torch.inference_mode()
    @override
    def determine_available_memory(self) -> int:
        # The profile runs no attention, so this group would take its HCCL buffers only later.
        get_dcp_group().all_gather(torch.zeros(1, device=self.device), 0)
        available = super().determine_available_memory()
        self.blocks = Blocks.of(self.vllm_config, self.get_kv_cache_layer_configs())
        if not self.cache_config.kv_cache_memory_bytes:
            beyond = self.init_snapshot.free_memory - self.requested_memory
            available = subtract_graph_memory(self.model_runner, self.blocks, available, beyond)
        return cap_to_addressable(self.vllm_config, self.blocks, available)

    @torch.inference_mode()
    @override
    def compile_or_warm_up_model(self) -> CompilationTimes:
        pipeline, started = self.model_runner.pipeline, time.perf_counter()
        with set_current_vllm_config(self.vllm_config):
            warm_up(pipeline, self.model_runner.kv_cache_config, capture=self._uses_graphs)
        torch_npu.npu.synchronize()
        if self._uses_graphs:
            logger.info(
                "Captured %d %s graphs in %.1f s, for steps of %s rows.",
                len(pipeline.stages.graphs),
                pipeline.stages.graphs.mode,
                time.perf_counter() - started,
                pipeline.sizes,
            )
        set_random_seed(self.model_config.seed, self.parallel_config.data_parallel_index)
        log_summary(pipeline, self._bind_to_cpus())
        freeze_gc_heap()
        if probe.attached is not None:
            probe.attached.begin_serving()
        return CompilationTimes(language_model=0.0, encoder=0.0)

    @override
    def execute_dummy_batch(self) -> None:
        self.model_runner.run_idle_step()

    @torch.inference_mode()
    @override
    def probe_forward(self) -> str | None:
        """Runs the smallest graphs. vLLM's own probe would run the largest prefill."""
        pipeline = self.model_runner.pipeline
        try:
            pipeline.run_padding(pipeline.sizes[0])
            torch_npu.npu.synchronize()
        except Exception as error:
            logger.exception("The health probe failed.")
            return repr(error)
        return None

    @property
    def _uses_graphs(self) -> bool:
        return self.compilation_config.cudagraph_mode != CUDAGraphMode.NONE

    def _bind_to_cpus(self) -> str:
        return bind_worker(self.vllm_config, self.device.index)

    def _check_kernels(self) -> None:
        check_kernels(self.vllm_config, self.device)
        check_link(self.vllm_config, self.device)

    def _choose_device(self) -> torch.device:
        parallel = self.parallel_config
        assigned = parallel.assigned_physical_gpu_ids  # Under DP, this replica's alone.
        if assigned is None and parallel.nnodes_within_dp > 1:
            # Otherwise vLLM assumes one rank per device on this node, and misjudges which ranks are
            # remote.
            local = range(parallel.local_world_size)
            assigned = [current_platform.device_id_to_physical_device_id(rank) for rank in local]
        if assigned is not None:
            set_assigned_physical_gpu_ids(assigned)
            index = current_platform.logical_device_id_to_visible_device_id(self.local_rank)
        else:
            index = parallel.get_local_gpu_index(self.local_rank)
        if index >= (count := torch_npu.npu.device_count()):
            refuse(
                f"this layout needs more than the {count} NPUs that are visible",
                "Use fewer ranks on this machine, or widen ASCEND_RT_VISIBLE_DEVICES",
            )
        return torch.device("npu", index)

    @override
    def _make_model_runner(self) -> AscendRunner:
        if self.parallel_config.pipeline_parallel_size == 1:
            return AscendRunner(self.vllm_config, self.device)
        self._pp_transport = UnusedPPTransport()
        return StageRunner(self.vllm_config, self.device)

    @override
    def _maybe_get_memory_pool_context(self, tag: str) -> AbstractContextManager[None]:
        return nullcontext()

    @override
    def _validate_profiler_config(self) -> None:
        """vLLM's check does not know NPUs. The platform has already validated this config."""

    @override
    def _validate_triton(self) -> None:
        """The plugin replaces every Triton kernel that serving uses, so Triton is not needed."""
