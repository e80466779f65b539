"""The device's side of a step: its stages, and the graphs that hold them."""

from __future__ import annotations

import time
from enum import Enum, auto
from functools import cache, partial

import torch_npu
from vllm.config.model import PROCESSED_LOGPROBS_MODES

from vllm_ascend_mtp.graphs.base import CapturedGraph, Graphs
from vllm_ascend_mtp.sampling.draw import Draw
from vllm_ascend_mtp.step.buffers import StepBuffers
from vllm_ascend_mtp.step.commit import sample_and_commit
from vllm_ascend_mtp.step.context import StepContext
from vllm_ascend_mtp.step.drafters.base import Drafter
from vllm_ascend_mtp.step.drafters.medusa import MedusaDrafter
from vllm_ascend_mtp.step.drafters.mtp import MtpDrafter
from vllm_ascend_mtp.step.extras import with_extras
from vllm_ascend_mtp.step.forward import Forward
from vllm_ascend_mtp.step.lengths import DeviceLengths
from vllm_ascend_mtp.step.sampling import ACL_SAMPLINGS, TORCHAIR_SAMPLINGS, Sampling
from vllm_ascend_mtp.step.synthetic import SyntheticAcceptance
from vllm_ascend_mtp.step.target import Target


class Stage(Enum):
    TARGET = auto()
    TARGET_HALVES = auto()
    DRAFT = auto()


Program = tuple[Stage | Sampling, ...]
"""Stages that run as one graph."""


@cache
def _graph_name(size: int, width: int, widest: int, program: Program) -> str:
    drafts = [f"k{width - 1}"] if width < widest else []
    return "_".join([*(stage.name.lower() for stage in program), *drafts, str(size)])


class Stages:
    def __init__(
        self, context: StepContext, forward: Forward, lengths: DeviceLengths, graphs: Graphs
    ) -> None:
        self.graphs = graphs
        self.samplings = ACL_SAMPLINGS if graphs.mode == "ACL" else TORCHAIR_SAMPLINGS
        self.captured: list[CapturedGraph] = []
        self.bypasses_graphs = False
        self.eager_passes = 0
        self.target = Target(context, forward)
        self.drafter = Drafter(context)
        self._context = context
        self._lengths = lengths
        self._is_drafter_eager = False
        self._synthetic = None
        if context.sampler is None:
            return
        reports_processed = context.sampler.logprobs_mode in PROCESSED_LOGPROBS_MODES
        self._draw = Draw(context.states.vocab_size, context.device, in_place=reports_processed)
        if (speculation := context.config.speculative_config) is not None:
            is_mtp = (speculation.custom_method or speculation.method) == "mtp"
            self.drafter = MtpDrafter(context, forward) if is_mtp else MedusaDrafter(context)
            self._is_drafter_eager = bool(speculation.enforce_eager)
            if rates := speculation.synthetic_acceptance_rates:
                self._synthetic = SyntheticAcceptance(rates, context.device)

    def after_target(self, sampling: Sampling) -> list[Program]:
        if self._context.sampler is None:
            return []
        if self._context.width == 1:
            return [(sampling,)]
        if self._lengths.waits_before_drafting or self._is_drafter_eager:
            return [(sampling,), (Stage.DRAFT,)]
        return [(sampling, Stage.DRAFT)]

    def run(self, rows: StepBuffers, program: Program) -> None:
        name = _graph_name(len(rows.positions), rows.width, self._context.width, program)
        if name in self.graphs and not self.bypasses_graphs:
            self.graphs.replay(name)
        else:
            self.eager_passes += 1
            self._execute(rows, program)

    def capture(self, rows: StepBuffers, halves: bool) -> None:
        targets = [(Stage.TARGET,), *[(Stage.TARGET_HALVES,)] * halves]
        # The costliest first, so that the others fit in its memory.
        programs = [program for each in self.samplings[::-1] for program in self.after_target(each)]
        for program in dict.fromkeys([*targets, *programs]):
            if self._is_drafter_eager and Stage.DRAFT in program:
                continue
            size, tokens = len(rows.positions), rows.positions.numel()
            name = _graph_name(size, rows.width, self._context.width, program)
            started, reserved = time.perf_counter(), torch_npu.npu.memory_reserved()
            self.graphs.capture(name, partial(self._execute, rows, program))
            torch_npu.npu.synchronize()
            grown = max(torch_npu.npu.memory_reserved() - reserved, 0)
            self.captured.append(
                CapturedGraph(name, size, tokens, time.perf_counter() - started, grown)
            )

    def _execute(self, rows: StepBuffers, program: Program) -> None:
        for stage in program:
            if isinstance(stage, Sampling):
                self._sample(rows.last_rows, stage)
            elif stage is Stage.TARGET:
                self.target.run(rows, self._lengths.of_pass(0))
            elif stage is Stage.TARGET_HALVES:
                self.target.run_in_halves(rows, self._lengths.of_pass(0))
            else:
                self.drafter.draft(rows, self._lengths)

    def _sample(self, rows: StepBuffers, sampling: Sampling) -> None:
        context = self._context
        sample = partial(sample_and_commit, context, rows, sampling, self._draw, self._synthetic)
        if sampling.extras:
            with_extras(context, rows, sample)
        else:
            sample()
