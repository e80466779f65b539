"""`torch_npu.profiler`, whose trace is the clock's timeline.

The real one logs a bad argument or a call out of order, and continues. This one raises.
"""

from __future__ import annotations

import multiprocessing
import os
import socket
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from datetime import datetime
from enum import Enum
from pathlib import Path

import torch
from torch.profiler import ProfilerAction

from vllm_ascend_mtp.simulator import npu
from vllm_ascend_mtp.simulator.clock.journal import Journal, recording
from vllm_ascend_mtp.simulator.clock.pricing import Pricer, chip_of
from vllm_ascend_mtp.simulator.clock.timeline import play
from vllm_ascend_mtp.simulator.clock.trace import write_trace

_MAX_WORKER_NAME = 225
_RECORDING = (ProfilerAction.RECORD, ProfilerAction.RECORD_AND_SAVE)

Schedule = Callable[[int], ProfilerAction]


class ProfilerActivity(Enum):
    CPU = 0
    NPU = 1


class ProfilerLevel(Enum):
    Level0 = "Level0"
    Level1 = "Level1"
    Level2 = "Level2"


@dataclass(frozen=True, kw_only=True)
class _ExperimentalConfig:
    profiler_level: ProfilerLevel = ProfilerLevel.Level0
    mstx: bool = False

    def __post_init__(self) -> None:
        _expect(ProfilerLevel, profiler_level=self.profiler_level)
        _expect(bool, mstx=self.mstx)


def schedule(wait: int, active: int, warmup: int = 0, repeat: int = 0) -> Schedule:
    """PyTorch's schedule, with torch-npu's order of arguments."""
    return torch.profiler.schedule(wait=wait, warmup=warmup, active=active, repeat=repeat)


def tensorboard_trace_handler(
    dir_name: str, worker_name: str | None = None, analyse_flag: bool = True
) -> Callable[[profile], None]:
    """There is no raw data to analyse later, so the trace is written whatever the flag says."""
    _expect(str, dir_name=dir_name)
    _expect(bool, analyse_flag=analyse_flag)
    if worker_name is not None and not 0 < len(worker_name) <= _MAX_WORKER_NAME:
        raise ValueError(f"worker_name must have 1 to {_MAX_WORKER_NAME} characters.")
    if analyse_flag and multiprocessing.current_process().daemon:
        raise RuntimeError("A daemon process cannot analyse a profile. Pass analyse_flag=False.")
    worker = f"{worker_name or socket.gethostname()}_{os.getpid()}"

    def save(session: profile) -> None:
        time = datetime.now().strftime("%Y%m%d%H%M%S%f")[:-3]
        folder = Path(dir_name, f"{worker}_{time}_ascend_pt", "ASCEND_PROFILER_OUTPUT")
        folder.mkdir(parents=True)
        session._write(folder / "trace_view.json", worker)

    return save


class profile:
    def __init__(
        self,
        *,
        on_trace_ready: Callable[[profile], None],
        activities: Iterable[ProfilerActivity] | None = None,
        schedule: Schedule | None = None,
        record_shapes: bool = False,
        profile_memory: bool = False,
        with_stack: bool = False,
        with_flops: bool = False,
        with_modules: bool = False,
        experimental_config: _ExperimentalConfig | None = None,
    ) -> None:
        """The switches are checked, but the timeline has no shapes, memory or stacks to show."""
        _expect(bool, record_shapes=record_shapes, profile_memory=profile_memory)
        _expect(bool, with_stack=with_stack, with_flops=with_flops, with_modules=with_modules)
        self._activities = set(activities or ProfilerActivity)
        for activity in self._activities:
            _expect(ProfilerActivity, activity=activity)
        experimental_config = experimental_config or _ExperimentalConfig()
        if with_flops and not experimental_config.mstx:
            raise ValueError("with_flops counts nothing unless experimental_config has mstx=True.")
        self._schedule = schedule or (lambda step: ProfilerAction.RECORD)
        self._on_trace_ready = on_trace_ready
        self._is_started = False
        self._recording = ExitStack()
        self._journal: Journal | None = None
        self._step = 0

    def start(self) -> None:
        self._expect_started(False)
        self._is_started = True
        self._record_if_due()

    def step(self) -> None:
        self._expect_started(True)
        if self._schedule(self._step) is ProfilerAction.RECORD_AND_SAVE:
            self._save()
        self._step += 1
        self._record_if_due()
        if self._journal is not None:
            self._journal.begin_step()

    def stop(self) -> None:
        self._expect_started(True)
        self._is_started = False
        if self._journal is not None:
            self._save()

    def _record_if_due(self) -> None:
        if self._journal is None and self._schedule(self._step) in _RECORDING:
            prices = Pricer(chip_of(npu.get_device_name()))
            self._journal = self._recording.enter_context(recording(prices))

    def _save(self) -> None:
        self._recording.close()
        self._on_trace_ready(self)
        self._journal = None

    def _write(self, path: Path, title: str) -> None:
        assert self._journal is not None
        timeline, kinds = play(self._journal), (ProfilerActivity.NPU, ProfilerActivity.CPU)
        spans = [span for span in timeline.spans if kinds[span.lane.is_host] in self._activities]
        write_trace(path, {title: replace(timeline, spans=spans)})

    def _expect_started(self, wanted: bool) -> None:
        if self._is_started != wanted:
            raise RuntimeError(
                f"The profiler is {'already' if self._is_started else 'not'} running."
            )


def _expect(kind: type, **arguments: object) -> None:
    for name, value in arguments.items():
        if not isinstance(value, kind):
            raise TypeError(f"{name} must be a {kind.__name__}, not {value!r}.")
