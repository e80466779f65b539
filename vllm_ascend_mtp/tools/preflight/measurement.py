"""Runs single steps on a started rank, counts what they ask of the device, and times them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import asdict, replace
from functools import partial
from typing import Literal

import torch_npu

from vllm_ascend_mtp.config.model_traits import steps_in_flight
from vllm_ascend_mtp.simulator import Probe
from vllm_ascend_mtp.simulator.clock.estimate import summarize
from vllm_ascend_mtp.simulator.clock.journal import recording
from vllm_ascend_mtp.simulator.clock.pricing import Pricer
from vllm_ascend_mtp.simulator.clock.table import CostTable
from vllm_ascend_mtp.simulator.clock.timeline import Timeline, play, play_steadily
from vllm_ascend_mtp.tools.preflight.chips import Chip
from vllm_ascend_mtp.tools.preflight.floor import decode_floor
from vllm_ascend_mtp.tools.preflight.loads import even_loads
from vllm_ascend_mtp.tools.preflight.options import Options, Prompts, largest_chunk
from vllm_ascend_mtp.tools.preflight.rank import ShapesWorker
from vllm_ascend_mtp.tools.preflight.report import Projection, Step, StepEstimate
from vllm_ascend_mtp.tools.preflight.steps import Batch, running

_COUNTS = (
    "launches",
    "graph_replays",
    "graph_updates",
    "host_waits",
    "collectives",
    "ai_cpu_kernels",
)


class Measurer:
    def __init__(
        self, worker: ShapesWorker, chip: Chip, table: CostTable, options: Options
    ) -> None:
        self._worker = worker
        self._chip = chip
        self._table = table
        self._pricer = partial(Pricer, table.chip, skew=options.skew, table=table)
        self._options = options
        self._config = worker.vllm_config
        self._width = 1 + self._config.num_speculative_tokens
        self._acceptance = options.tokens_per_step(self._config)
        self.max_length = self._config.model_config.max_model_len

    def at_skew(self, skew: float) -> Measurer:
        return Measurer(self._worker, self._chip, self._table, replace(self._options, skew=skew))

    def move(self) -> tuple[float, int] | None:
        """The largest time and memory for moving one layer's experts, or None if none move."""
        if (balancer := self._worker.model_runner.balancer) is None or not balancer.is_live:
            return None
        torch_npu.npu.reset_peak_memory_stats()
        before, times = torch_npu.npu.memory_allocated(), []
        for layer in balancer.unlike_layers():
            with recording(self._pricer()) as journal:
                journal.begin_step()
                balancer.rehearse_move(layer)
            times.append(summarize(play(journal)).step_ms)
        return max(times), torch_npu.npu.max_memory_allocated() - before

    def room(self, context: int) -> int:
        """Tokens that a request needs: its prompt, a first step, a measured one and its drafts."""
        return min(context + 3 * self._width, self.max_length)

    def prefill(self, prompts: Prompts) -> tuple[Step, Timeline]:
        """The prompts' last and largest chunk."""
        chunk = min(prompts.tokens, largest_chunk(self._config, prompts.requests))
        step, timeline = self._chunk(prompts, prompts.tokens - chunk, chunk)
        first = self._chunk(prompts, 0, chunk)[0] if step.context else step
        # A chunk's time grows about evenly with its context.
        mean_ms = (first.estimate.step_ms + step.estimate.step_ms) / 2
        step.estimate.first_token_ms = mean_ms * prompts.tokens / chunk
        step.estimate.tokens_per_second_per_card = self._rate(step.tokens, mean_ms)
        return step, timeline

    def _chunk(self, prompts: Prompts, cached: int, tokens: int) -> tuple[Step, Timeline]:
        with running(self._worker, prompts.requests, cached, self._options) as batch:
            work = partial(batch.prefill, tokens, self.room(prompts.tokens))
            return self._measure("prefill", batch, tokens, work, Probe().counts)

    def decode(self, requests: int, context: int) -> tuple[Step, Timeline]:
        """The second step after the prompts, since the first may update attention's tasks."""
        room = self.room(context)
        prompt = max(room - 3 * self._width, 1)
        with running(self._worker, requests, prompt - 1, self._options) as batch:
            batch.prefill(1, room)
            batch.decode()
            batch.collect()
            step, timeline = self._measure("decode", batch, self._width, batch.decode, self._ledger)
        caches = self._worker.get_kv_cache_layer_configs()
        step.floor = decode_floor(
            self._config, self._worker.weights, caches, requests, step.context
        )
        step.bytes_over_floor = step.device_bytes / (
            step.floor.weight_bytes + step.floor.cache_bytes
        )
        time = step.estimate
        time.token_ms = time.step_ms / self._acceptance
        time.tokens_per_second_per_card = self._rate(requests, time.token_ms)
        return step, timeline

    def _rate(self, tokens: int, milliseconds: float) -> float:
        """Tokens per second per card, if each DP rank takes `milliseconds` for `tokens`."""
        cards = self._config.parallel_config.world_size / self._chip.ranks_per_card
        return 1000 * tokens / milliseconds / cards

    def _ledger(self) -> dict[str, int]:
        return {name: count or 0 for name, count in self._worker.step_ledger().items()}

    def _measure(
        self,
        kind: Literal["prefill", "decode"],
        batch: Batch,
        width: int,
        work: Callable[[], None],
        counts: Callable[[], dict[str, int]],
    ) -> tuple[Step, Timeline]:
        copies = self._config.parallel_config.prefill_context_parallel_size
        pricer, context = self._pricer(copies=copies if kind == "decode" else 1), batch.length
        torch_npu.npu.reset_peak_memory_stats()
        with even_loads(self._options.skew), recording(pricer) as journal:
            before = counts()
            journal.begin_step()
            work()
            after = counts()
        in_flight = steps_in_flight(self._config)
        timeline = play_steadily(journal, in_flight) if kind == "decode" else play(journal)
        meter = pricer.meter
        moved = sum(meter.bytes.values())
        memory_ms = 1e3 * moved / self._chip.bytes_per_second
        compute_ms = 1e3 * meter.half_flops / self._chip.half_flops
        step_ms = max(memory_ms, compute_ms)
        largest_first = sorted(meter.bytes.items(), key=lambda item: -item[1])
        step = Step(
            kind=kind,
            batch=len(batch.ids),
            context=context,
            tokens=len(batch.ids) * width,
            fits=len(batch.ids) <= self._worker.memory.requests_of(batch.length),
            peak_memory_bytes=torch_npu.npu.max_memory_reserved(),
            counts={"operators": meter.operators.total()}
            | {name: after[name] - before[name] for name in _COUNTS},
            collectives=list(meter.collectives.values()),
            device_bytes=round(moved),
            bytes_by_operator={name: round(count) for name, count in largest_first},
            projection=Projection(memory_ms, compute_ms, step_ms, step_ms / width),
            estimate=StepEstimate(**asdict(summarize(timeline)), tokens_per_second_per_card=0),
        )
        return step, timeline
