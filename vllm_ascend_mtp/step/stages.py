"""The device's side of a step: its stages, and the graphs that hold them."""

from __future__ import annotations

import time
from enum import Enum, auto
from functools import cache, partial

import torch_npu

from vllm_ascend_mtp.graphs.base import CapturedGraph, Graphs
from vllm_ascend_mtp.step.buffers import StepBuffers
from vllm_ascend_mtp.step.commit import sample_and_commit
from vllm_ascend_mtp.step.context import StepContext
from vllm_ascend_mtp.step.drafters.base import Drafter
from vllm_ascend_mtp.step.drafters.medusa import MedusaDrafter
from vllm_ascend_mtp.step.drafters.mtp import MtpDrafter
from vllm_ascend_mtp.step.forward import Forward
from vllm_ascend_mtp.step.lengths import DeviceLengths
from vllm_ascend_mtp.step.synthetic import SyntheticAcceptance
from vllm_ascend_mtp.step.target import Target


class Stage(Enum):
    TARGET = auto()
    SAMPLE_GREEDY = auto()
    SAMPLE_RANDOM = auto()
    DRAFT = auto()


Program = tuple[Stage, ...]
"""Stages that run as one graph."""


@cache
def _graph_name(size: int, program: Program) -> str:
    return "_".join([*(stage.name.lower() for stage in program), str(size)])


class Stages:
    def __init__(
        self, context: StepContext, forward: Forward, lengths: DeviceLengths, graphs: Graphs
    ) -> None:
        self.graphs = graphs
        self.captured: list[CapturedGraph] = []
        self.bypasses_graphs = False
        self.eager_passes = 0
        self.target = Target(context, forward)
        self.drafter = Drafter(context)
        self._context = context
        self._lengths = lengths
        self._is_drafter_eager = False
        self._synthetic = None
        if (speculation := context.config.speculative_config) is not None:
            is_mtp = (speculation.custom_method or speculation.method) == "mtp"
            self.drafter = MtpDrafter(context, forward) if is_mtp else MedusaDrafter(context)
            self._is_drafter_eager = bool(speculation.enforce_eager)
            if rates := speculation.synthetic_acceptance_rates:
                self._synthetic = SyntheticAcceptance(rates, context.device)

    def after_target(self, sampling: Stage) -> list[Program]:
        if self._context.width == 1:
            return [(sampling,)]
        if self._lengths.waits_before_drafting or self._is_drafter_eager:
            return [(sampling,), (Stage.DRAFT,)]
        return [(sampling, Stage.DRAFT)]

    def run(self, rows: StepBuffers, program: Program) -> None:
        name = _graph_name(len(rows.positions), program)
        if name in self.graphs and not self.bypasses_graphs:
            self.graphs.replay(name)
        else:
            self.eager_passes += 1
            self._execute(rows, program)

    def capture(self, rows: StepBuffers) -> None:
        programs = (Stage.TARGET,), *self.after_target(Stage.SAMPLE_RANDOM)
        for program in dict.fromkeys([*programs, *self.after_target(Stage.SAMPLE_GREEDY)]):
            if self._is_drafter_eager and Stage.DRAFT in program:
                continue
            size, tokens = len(rows.positions), rows.positions.numel()
            name = _graph_name(size, program)
            started, reserved = time.perf_counter(), torch_npu.npu.memory_reserved()
            self.graphs.capture(name, partial(self._execute, rows, program))
            torch_npu.npu.synchronize()
            grown = max(torch_npu.npu.memory_reserved() - reserved, 0)
            self.captured.append(
                CapturedGraph(name, size, tokens, time.perf_counter() - started, grown)
            )

    def _execute(self, rows: StepBuffers, program: Program) -> None:
        for stage in program:
            if stage is Stage.TARGET:
                self.target.run(rows, self._lengths.of_pass(0))
            elif stage is Stage.DRAFT:
                self.drafter.draft(rows, self._lengths)
            else:
                random = stage is Stage.SAMPLE_RANDOM
                sample_and_commit(self._context, rows.last_rows, random, self._synthetic)
