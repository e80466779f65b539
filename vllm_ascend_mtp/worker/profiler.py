"""`/start_profile` and `/stop_profile`, on torch_npu's profiler."""

from __future__ import annotations

import os
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import torch
import torch_npu
from typing_extensions import override
from vllm.config import ProfilerConfig
from vllm.logger import init_logger
from vllm.profiler.wrapper import WorkerProfiler

from vllm_ascend_mtp.config.profiler import ACTIVITIES
from vllm_ascend_mtp.config.refusals import refuse

logger = init_logger("vllm.ascend_mtp")


class NpuProfiler(WorkerProfiler):
    @override
    def __init__(self, profiler_config: ProfilerConfig) -> None:
        super().__init__(profiler_config)
        _check_folder(Path(profiler_config.torch_profiler_dir))
        self._config = profiler_config
        self._activities = profiler_config.torch_profiler_activities or ACTIVITIES
        self._unrecorded_steps = profiler_config.wait_iterations + profiler_config.warmup_iterations
        self._name: str | None = None
        self._overrides: dict[str, Any] = {}
        self._session: Any = None
        self._steps = 0

    @override
    def set_output_name(self, worker_name: str) -> None:
        if not self._active:
            self._name = worker_name

    @override
    def set_profiler_kwargs(self, profiler_kwargs: dict | None) -> None:
        if not self._active:
            self._overrides = profiler_kwargs or {}

    @property
    @override
    def should_annotate(self) -> bool:
        return self._running and "CPU" in self._activities

    @override
    def annotate_context_manager(self, name: str) -> AbstractContextManager[Any]:
        return torch.profiler.record_function(name)

    @override
    def _start(self) -> None:
        config, switches, schedule = self._config, self._switches(), None
        if self._unrecorded_steps:
            schedule = torch_npu.profiler.schedule(
                wait=config.wait_iterations,
                warmup=config.warmup_iterations,
                active=config.active_iterations,
                repeat=1,
            )
        # Analysis cannot run in a daemon process, as most workers are, and would stall any other.
        handler = torch_npu.profiler.tensorboard_trace_handler(
            config.torch_profiler_dir, worker_name=self._name, analyse_flag=False
        )
        if handler is None:  # torch_npu only logs the error, and would then discard the profile.
            raise RuntimeError(f"torch_npu cannot write to {config.torch_profiler_dir}")
        kinds = {
            "CPU": torch_npu.profiler.ProfilerActivity.CPU,
            "PrivateUse1": torch_npu.profiler.ProfilerActivity.NPU,
        }
        self._session = torch_npu.profiler.profile(
            activities=[kinds[name] for name in self._activities],
            schedule=schedule,
            on_trace_ready=handler,
            record_shapes=switches["record_shapes"],
            profile_memory=switches["profile_memory"],
            with_stack=switches["with_stack"],
            with_flops=switches["with_flops"],
            with_modules=switches["with_modules"],
            # Level 1 adds the sums by operator and the collectives. FLOPs travel as mstx marks.
            experimental_config=torch_npu.profiler._ExperimentalConfig(
                profiler_level=torch_npu.profiler.ProfilerLevel.Level1, mstx=switches["with_flops"]
            ),
        )
        self._steps = 0
        self._session.start()

    @override
    def _profiler_step(self) -> bool:
        self._session.step()
        self._steps += 1
        return self._steps >= self._unrecorded_steps

    @override
    def _stop(self) -> None:
        self._session.stop()
        logger.info(
            "The profile is under %r. On an NPU, turn it into a trace and tables with "
            "torch_npu.profiler.profiler.analyse, given that folder.",
            self._config.torch_profiler_dir,
        )

    def _switches(self) -> dict[str, bool]:
        config = self._config
        switches = {
            "record_shapes": config.torch_profiler_record_shapes,
            "profile_memory": config.torch_profiler_with_memory,
            "with_stack": config.torch_profiler_with_stack,
            "with_flops": config.torch_profiler_with_flops,
            "with_modules": False,
        }
        for name, value in self._overrides.items():
            if name not in switches or not isinstance(value, bool):
                raise ValueError(
                    f"profiler_kwargs has {name}={value!r}, and takes only true or false for "
                    f"{', '.join(switches)}"
                )
        return switches | self._overrides


def _check_folder(folder: Path) -> None:
    """torch_npu would only log this, and not until a profile was wanted."""
    nearest = next(path for path in (folder, *folder.parents) if os.path.exists(path))
    if not (nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)):
        refuse(
            f"profiles cannot be written to {folder}, because {nearest} is not a writable folder",
            "Change torch_profiler_dir in --profiler-config",
        )
