"""The host's side of a decode step: upload a few numbers, replay, hand the tokens to vLLM."""

from __future__ import annotations

import time
from bisect import bisect_left
from enum import Enum, auto
from functools import cache, partial
from typing import TYPE_CHECKING

import numpy as np
import torch
import torch_npu
from vllm.v1.core.sched.output import GrammarOutput, SchedulerOutput
from vllm.v1.worker.gpu.sample.output import SamplerOutput

from vllm_ascend_mtp.attention.bounds import Bounds
from vllm_ascend_mtp.attention.visibility import Visibility
from vllm_ascend_mtp.graphs.acl import AclGraphs
from vllm_ascend_mtp.graphs.base import CapturedGraph, Graphs
from vllm_ascend_mtp.graphs.cache import GraphCache
from vllm_ascend_mtp.graphs.torchair import TorchairGraphs
from vllm_ascend_mtp.step.batch import DecodeBatch
from vllm_ascend_mtp.step.buffers import StepBuffers, Uploader
from vllm_ascend_mtp.step.drafters.common import Drafter
from vllm_ascend_mtp.step.drafters.medusa import HeadSpeculator
from vllm_ascend_mtp.step.drafters.mtp import MtpDrafter
from vllm_ascend_mtp.step.extras import SamplingExtras
from vllm_ascend_mtp.step.forward import RowsForward
from vllm_ascend_mtp.step.target import Verifier

if TYPE_CHECKING:
    from vllm.v1.worker.gpu.model_runner import GPUModelRunner


class Stage(Enum):
    TARGET = auto()
    SAMPLE_GREEDY = auto()
    SAMPLE_RANDOM = auto()
    DRAFT = auto()


Stages = tuple[Stage, ...]
"""Stages that run as one graph."""


@cache
def _graph_name(size: int, stages: Stages) -> str:
    return "_".join([*(stage.name.lower() for stage in stages), str(size)])


class DecodeStep:
    graphs: Graphs
    visibility: Visibility

    def __init__(self, runner: GPUModelRunner, sizes: list[int], exact: bool) -> None:
        torchair = runner.settings.torchair_graph_config
        if torchair.enabled:
            cached = GraphCache(runner.vllm_config) if torchair.use_cached_graph else None
            self.graphs = TorchairGraphs(cached)
        else:
            self.graphs = AclGraphs(rebinds_every_step=exact)
        self.captured: list[CapturedGraph] = []
        self.bypasses_graphs = False
        self.sizes = sizes
        self.eager_passes = 0
        self.length_reads = 0
        self._runner = runner
        self._states = runner.req_states
        self._width = runner.decode_query_len
        self._exact = exact and not torchair.enabled
        self._buffers = StepBuffers.allocate(runner.vllm_config, sizes[-1], runner.device)
        self._rows = {size: self._buffers.first(size) for size in sizes}
        self._row_starts = self._width * torch.arange(
            sizes[-1] + 1, dtype=torch.int32, device=runner.device
        )
        self._forward = RowsForward(runner.vllm_config, device_lengths=torchair.enabled)
        self._verifier = Verifier(runner, self._forward)
        self._drafter: Drafter | None = None
        self._eager_drafter = False
        if (speculator := runner.speculator) is not None:
            self._drafter = speculator
            if not isinstance(speculator, HeadSpeculator):
                drafts = self._states.draft_tokens
                self._drafter = MtpDrafter(speculator.model, self._forward, drafts)
            self._eager_drafter = bool(runner.speculative_config.enforce_eager)
        self._read_back: dict[str, int] = {}
        self._uploader = Uploader(runner.sampler.sampling_states)
        self._host_lengths = not (torchair.enabled or runner.is_sparse)

    def use_cache(self, visibility: Visibility) -> None:
        self.visibility = visibility
        self._bounds = Bounds(visibility.max_entries)
        (table,) = self._runner.block_tables.block_tables
        self._forward.use_cache(visibility, table.gpu)

    def batch(self, scheduled: SchedulerOutput, requests: int) -> DecodeBatch:
        """The scheduled requests, padded to the size that takes `requests`."""
        if scheduled.scheduled_new_reqs:
            self.forget_lengths()
        size = self.sizes[bisect_left(self.sizes, requests)]
        return DecodeBatch.of(scheduled, self._states, size, self._row_starts)

    def verify(self, batch: DecodeBatch) -> None:
        runner, visibility, live = self._runner, self.visibility, batch.query_lens > 0
        blocks = runner.block_tables.num_blocks.np[0].take(batch.indices)
        allocated = blocks * (visibility.block_size * visibility.shard.size)
        capacity = np.minimum(allocated, runner.max_model_len) * live
        self._uploader.upload(self._rows[batch.size], batch, capacity)
        if self._exact:
            lengths = visibility.lengths(self._exact_lengths(batch), self._width)
            self._verifier.lengths.values = lengths
        elif self._host_lengths:
            starts = self._states.num_computed_tokens_np.take(batch.indices) * live
            # One list serves the target and every draft pass.
            needed = visibility.shard.count(starts + 2 * self._width)
            self._verifier.lengths.values = self._bounds.covering(needed)
        self._run(batch.size, (Stage.TARGET,))

    def sample(self, batch: DecodeBatch, grammar: GrammarOutput | None) -> SamplerOutput:
        """Sample and draft. The output lies in buffers that the next step overwrites."""
        rows = self.live_rows(batch)
        extras = SamplingExtras(self._runner, batch, rows)
        extras.before_sampling(grammar)
        temperatures = self._runner.sampler.sampling_states.temperature.np[batch.live_indices]
        self._finish(batch, Stage.SAMPLE_RANDOM if temperatures.any() else Stage.SAMPLE_GREEDY)
        return SamplerOutput(
            rows.sampled, extras.logprobs(), extras.num_nans, rows.num_sampled, None
        )

    def live_rows(self, batch: DecodeBatch) -> StepBuffers:
        requests = len(batch.req_ids)
        if requests not in self._rows:
            self._rows[requests] = self._buffers.first(requests)
        return self._rows[requests]

    def idle(self, requests: int, sampling: Stage = Stage.SAMPLE_GREEDY) -> None:
        """A step of nothing but padding: the same collectives, and no write to any cache."""
        batch = self.batch(SchedulerOutput.make_empty(), requests)
        self.verify(batch)
        self._finish(batch, sampling)

    def forget_lengths(self) -> None:
        """Requests have moved on, or come back, since their lengths were read."""
        self._read_back = {}

    def profile(self) -> None:
        """The largest step, before there is a cache."""
        stages = Stage.TARGET, Stage.SAMPLE_RANDOM, *([Stage.DRAFT] if self._drafter else [])
        self._execute(self.sizes[-1], stages)

    def warm_up(self, capture: bool) -> None:
        """Largest first, so that the smaller graphs fit in the pool that it leaves."""
        for size in reversed(self.sizes):
            self.idle(size, Stage.SAMPLE_RANDOM)
            if not capture:
                continue
            wanted = [
                (Stage.TARGET,),
                *self._after_target(Stage.SAMPLE_RANDOM),
                *self._after_target(Stage.SAMPLE_GREEDY),
            ]
            for stages in dict.fromkeys(wanted):
                if not (self._eager_drafter and Stage.DRAFT in stages):
                    self._capture(size, stages)

    def _capture(self, size: int, stages: Stages) -> None:
        name = _graph_name(size, stages)
        started, reserved = time.perf_counter(), torch_npu.npu.memory_reserved()
        self.graphs.capture(name, partial(self._execute, size, stages))
        torch_npu.npu.synchronize()
        seconds, grown = time.perf_counter() - started, torch_npu.npu.memory_reserved() - reserved
        self.captured.append(CapturedGraph(name, size, size * self._width, seconds, max(grown, 0)))

    def _after_target(self, sampling: Stage) -> list[Stages]:
        if self._drafter is None:
            return [(sampling,)]
        if self._exact or self._eager_drafter:
            return [(sampling,), (Stage.DRAFT,)]
        return [(sampling, Stage.DRAFT)]

    def _finish(self, batch: DecodeBatch, sampling: Stage) -> None:
        for stages in self._after_target(sampling):
            if self._drafter is not None and self._host_lengths and Stage.DRAFT in stages:
                ends = batch.query_lens  # Unread unless lengths are exact.
                if self._exact:
                    self.forget_lengths()
                    # A padding row drafts as if it had accepted one token.
                    ends = self._exact_lengths(batch).clip(min=1)
                self._drafter.set_lengths(self.visibility, self._verifier.lengths.values, ends)
            self._run(batch.size, stages)

    def _exact_lengths(self, batch: DecodeBatch) -> np.ndarray:
        """The one place where decoding waits for the device."""
        if self._drafter is None:
            return self._states.num_computed_tokens_np[batch.indices] * (batch.query_lens > 0)
        if not self._read_back.keys() >= set(batch.req_ids):
            self.length_reads += 1
            lengths = self._states.num_computed_tokens.gpu.cpu().numpy()[batch.live_indices]
            self._read_back = dict(zip(batch.req_ids, lengths.tolist(), strict=True))
        padding = [0] * (batch.size - len(batch.req_ids))
        return np.array([self._read_back[req_id] for req_id in batch.req_ids] + padding)

    def _run(self, size: int, stages: Stages) -> None:
        name = _graph_name(size, stages)
        if name in self.graphs and not self.bypasses_graphs:
            self.graphs.replay(name)
        else:
            self.eager_passes += 1
            self._execute(size, stages)

    def _execute(self, size: int, stages: Stages) -> None:
        rows = self._rows[size]
        for stage in stages:
            if stage is Stage.TARGET:
                self._verifier.run_target(rows)
            elif stage is not Stage.DRAFT:
                self._verifier.sample(rows, random=stage is Stage.SAMPLE_RANDOM)
            elif self._drafter is not None:
                self._drafter.draft(rows)
