"""Runs single steps on a started rank, and counts what they ask of the device."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Literal

import torch_npu

from vllm_ascend_mtp.simulator import Probe
from vllm_ascend_mtp.simulator.clock.traffic import Meter
from vllm_ascend_mtp.simulator.shapes import observed_by
from vllm_ascend_mtp.tools.preflight.chips import Chip
from vllm_ascend_mtp.tools.preflight.floor import decode_floor
from vllm_ascend_mtp.tools.preflight.rank import ShapesWorker
from vllm_ascend_mtp.tools.preflight.report import Projection, Step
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
    def __init__(self, worker: ShapesWorker, chip: Chip, temperature: float) -> None:
        self._worker = worker
        self._chip = chip
        self._temperature = temperature
        self._config = worker.vllm_config
        self._width = 1 + self._config.num_speculative_tokens
        self.max_length = self._config.model_config.max_model_len

    def room(self, context: int) -> int:
        """Tokens that a request needs: its prompt, a first step, a measured one and its drafts."""
        return min(context + 3 * self._width, self.max_length)

    def largest_prefill(self) -> Step:
        """The last and largest chunk of the longest prompt."""
        prompt, scheduler = self.max_length - 1, self._config.scheduler_config
        chunk = min(prompt, scheduler.max_num_scheduled_tokens or scheduler.max_num_batched_tokens)
        chunk = min(chunk, scheduler.long_prefill_token_threshold or chunk)
        with running(self._worker, 1, prompt - chunk, self._temperature) as batch:
            work = partial(batch.prefill, chunk, self.max_length)
            return self._measure("prefill", batch, chunk, work, Probe().counts)

    def decode(self, requests: int, context: int) -> Step:
        """The second step after the prompts, since the first may rebind attention."""
        room = self.room(context)
        prompt = max(room - 3 * self._width, 1)
        with running(self._worker, requests, prompt - 1, self._temperature) as batch:
            batch.prefill(1, room)
            batch.decode()
            step = self._measure("decode", batch, self._width, batch.decode, self._ledger)
        caches = self._worker.get_kv_cache_layer_configs()
        step.floor = decode_floor(
            self._config, self._worker.weights, caches, requests, step.context
        )
        step.bytes_over_floor = step.device_bytes / (
            step.floor.weight_bytes + step.floor.cache_bytes
        )
        return step

    def _ledger(self) -> dict[str, int]:
        return {name: count or 0 for name, count in self._worker.step_ledger().items()}

    def _measure(
        self,
        kind: Literal["prefill", "decode"],
        batch: Batch,
        width: int,
        work: Callable[[], None],
        counts: Callable[[], dict[str, int]],
    ) -> Step:
        copies = self._config.parallel_config.prefill_context_parallel_size
        meter, context = Meter(copies if kind == "decode" else 1), batch.length
        torch_npu.npu.reset_peak_memory_stats()
        with observed_by(meter):
            before = counts()
            work()
            after = counts()
        moved = sum(meter.bytes.values())
        memory_ms = 1e3 * moved / self._chip.bytes_per_second
        compute_ms = 1e3 * meter.half_flops / self._chip.half_flops
        step_ms = max(memory_ms, compute_ms)
        largest_first = sorted(meter.bytes.items(), key=lambda item: -item[1])
        return Step(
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
        )
