"""A whole preflight: start the rank, run its steps, and note all that goes wrong."""

from __future__ import annotations

import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from operator import methodcaller
from pathlib import Path

from pydantic import ValidationError
from vllm.config import VllmConfig
from vllm.v1.worker.dp_utils import skip_dp_coordination

from vllm_ascend_mtp.config.model_traits import ranks_of_a_stage
from vllm_ascend_mtp.config.outcomes import Entry, pending, recorded
from vllm_ascend_mtp.quantization.description import Description, Type
from vllm_ascend_mtp.simulator.clock.pricing import chip_of
from vllm_ascend_mtp.simulator.clock.table import CostTable, cost_table
from vllm_ascend_mtp.simulator.clock.timeline import Timeline
from vllm_ascend_mtp.simulator.hccl import held_bytes
from vllm_ascend_mtp.simulator.rules import ContractError
from vllm_ascend_mtp.simulator.shapes import graph_streams, keep_shapes_only
from vllm_ascend_mtp.tools.preflight import drafter, rank, stages
from vllm_ascend_mtp.tools.preflight.balance import skews
from vllm_ascend_mtp.tools.preflight.chips import Chip
from vllm_ascend_mtp.tools.preflight.configuration import configure
from vllm_ascend_mtp.tools.preflight.measurement import Measurer
from vllm_ascend_mtp.tools.preflight.options import Options, Prompts, most_requests
from vllm_ascend_mtp.tools.preflight.report import (
    Balance,
    Capacity,
    Graphs,
    Ignored,
    Problem,
    Report,
    Step,
)
from vllm_ascend_mtp.tools.preflight.text import size, title
from vllm_ascend_mtp.tools.timing.calibration import calibrated
from vllm_ascend_mtp.tools.timing.times import read_times

_USUAL_CONTEXT = 4096


class _Stop(Exception):
    """Ends the run after a failure, because the rank's state is then unknown."""


class Examination:
    """It takes over the process's simulator and torch.distributed, so a process runs only one."""

    def __init__(self, report: Report, chip: Chip) -> None:
        self._report = report
        self._chip = chip
        self._broken = keep_shapes_only(chip.memory_bytes)
        self.timelines: dict[str, Timeline] = {}
        """By each step's title."""

    def run(self, model: Path, flags: Sequence[str], options: Options) -> None:
        entries: list[Entry] = pending  # They stay in `pending` if the command is refused.
        # Without DP's coordination, vLLM takes every rank to have this one's batch.
        with suppress(_Stop), skip_dp_coordination():
            with self._stage("configuration", refusals=True):
                config, notes = configure(model, flags, options.recipe, options.placement)
                entries = recorded(config)
                self._report.notes += notes
                self._report.layout = _describe(config)
                options.check(config)
                if options.expert_load is not None:
                    self._report.balance = Balance(*skews(config, options.expert_load))
                    options = replace(options, skew=self._report.balance.skew)
                self._report.acceptance = options.tokens_per_step(config)
                table = cost_table(chip_of(self._chip.device_name))
                if options.calibration is not None:
                    table = calibrated(table, read_times(options.calibration))
                    self._report.notes.append(
                        f"The estimates are calibrated with {options.calibration}."
                    )
            if config.parallel_config.pipeline_parallel_size == 1:
                self._run_rank(partial(rank.start, config), table, options)
            else:
                self._run_pipeline(config, table, options)
        self._report.ignored = [
            Ignored(each.name, each.place, each.text)
            for each in entries
            if each.outcome == "ignored"
        ]
        self._report.built_in = [each.name for each in entries if each.outcome == "built in"]

    def _run_rank(
        self, start: Callable[[], rank.ShapesWorker], table: CostTable, options: Options
    ) -> None:
        with self._stage("start-up", refusals=True):
            worker = start()
        self._measure(worker, Measurer(worker, self._chip, table, options), options)

    def _run_pipeline(self, config: VllmConfig, table: CostTable, options: Options) -> None:
        def examine(number: int) -> tuple[Report, dict[str, Timeline]]:
            self._report, self.timelines = Report(self._report.chip), {}
            with suppress(_Stop):
                self._run_rank(partial(stages.start, config, number), table, options)
            return self._report, self.timelines

        parts, self._report.acceptance = [], None
        for number in range(config.parallel_config.pipeline_parallel_size):
            with self._stage(name := f"stage {number}"):
                part, timelines = stages.in_own_process(partial(examine, number))
            for problem in part.problems:
                self._add(replace(problem, during=f"{problem.during} of {name}"))
            if not part.steps:
                raise _Stop
            self.timelines |= {f"{title}, {name}": each for title, each in timelines.items()}
            parts.append(part)
        stages.combine(self._report, parts, config)

    def _measure(self, worker: rank.ShapesWorker, measurer: Measurer, options: Options) -> None:
        memory, longest = worker.memory, measurer.max_length
        contexts = options.contexts or [min(_USUAL_CONTEXT, longest)]
        fitting = {at: memory.requests_of(measurer.room(at)) for at in (*contexts, longest)}
        limit = worker.model_config.get_and_verify_max_len(None)
        self._report.memory = replace(memory, hccl_buffer_bytes=held_bytes())
        self._report.capacity = Capacity(
            memory.cache_tokens, min(memory.longest_request, max(limit, longest)), fitting
        )
        self._report.graphs = _graphs(worker)
        if not fitting[longest]:
            needed = memory.weight_bytes + memory.working_bytes + memory.bytes_for(1, longest)
            self._add(
                Problem(
                    "memory",
                    f"one request of {longest:,} tokens needs {size(needed)} per rank, and the "
                    f"budget is {size(memory.budget_bytes)}. Use more ranks, W8A8, or a smaller "
                    "--max-model-len, --max-num-batched-tokens or HCCL_BUFFSIZE.",
                    "start-up",
                )
            )

        most = most_requests(worker.vllm_config)
        steps = [
            (batch, context)
            for context in contexts
            for batch in options.batches or [min(fitting[context] or most, most)]
        ]
        decodes = worker.parallel_config.pipeline_parallel_size == 1  # Pipelines only prefill.
        for batch, context in dict.fromkeys([*steps, (1, longest)]) if decodes else ():
            with self._stage(during := f"decode of {batch} at {context:,} tokens"):
                self._keep(measurer, methodcaller("decode", batch, context), during)
        with self._stage("prefill"):
            prompts = options.prefill or Prompts(1, longest - 1)
            self._keep(measurer, methodcaller("prefill", prompts), "prefill")
        with self._stage("a move of experts"):
            if move := measurer.move():
                balance = self._report.balance = self._report.balance or Balance(options.skew)
                balance.move_ms, balance.move_bytes = move
        with self._stage("decode with the drafter in graphs"):
            self._report.eager_drafter = drafter.saving(worker, measurer, self._report.steps[0])

    def _keep(
        self, measurer: Measurer, measure: Callable[[Measurer], tuple[Step, Timeline]], during: str
    ) -> None:
        step, timeline = measure(measurer)
        if (balance := self._report.balance) and balance.unplaced_skew:
            unplaced, _ = measure(measurer.at_skew(balance.unplaced_skew))
            step.estimate.unplaced_step_ms = unplaced.estimate.step_ms
        self._report.steps.append(step)
        self.timelines[title(step)] = timeline
        if step.fits and (peak := step.peak_memory_bytes + held_bytes()) > self._chip.memory_bytes:
            message = (
                f"the step peaks at {size(peak)} with HCCL's buffers, and the device has "
                f"{size(self._chip.memory_bytes)}. Lower --gpu-memory-utilization or "
                "--max-num-batched-tokens."
            )
            self._add(Problem("memory", message, during))

    @contextmanager
    def _stage(self, name: str, refusals: bool = False) -> Iterator[None]:
        """vLLM and the plugin refuse a setting with a ValueError."""
        failure = None
        try:
            yield
        except ContractError as error:
            failure = _broken_rule(error, name)
        except Exception as error:
            if refusals and isinstance(error, ValueError):
                failure = Problem("refused", reason_of(error), name)
            else:
                traceback.print_exc()
                failure = Problem("crash", f"{type(error).__name__}: {error}", name)
        for rule in self._broken:
            self._add(_broken_rule(rule, name))
        self._broken.clear()
        if failure is not None:
            self._add(failure)
            raise _Stop

    def _add(self, problem: Problem) -> None:
        if all(known.message != problem.message for known in self._report.problems):
            self._report.problems.append(problem)


def _broken_rule(error: ContractError, during: str) -> Problem:
    return Problem("contract", f"{error.rule} (source: {error.source})", during)


def reason_of(error: ValueError) -> str:
    """pydantic wraps a refusal in a dump of its input."""
    if isinstance(error, ValidationError):
        return " ".join(
            str(
                part.get("ctx", {}).get("error")
                or f"{'.'.join(map(str, part['loc']))}: {part['msg']}."
            )
            for part in error.errors()
        )
    return str(error)


def _graphs(worker: rank.ShapesWorker) -> Graphs:
    captured = worker.captured_graphs()
    sizes = sorted({graph["requests"] for graph in captured})
    pool = sum(graph["memory_bytes"] for graph in captured)
    return Graphs(len(captured), sizes, pool, *graph_streams())


def _describe(config: VllmConfig) -> str:
    model, parallel = config.model_config, config.parallel_config
    ranks = ranks_of_a_stage(config)
    sizes = {
        "DP": parallel.data_parallel_size,
        "PP": parallel.pipeline_parallel_size,
        "PCP": parallel.prefill_context_parallel_size,
        "TP": parallel.tensor_parallel_size,
        "DCP": parallel.decode_context_parallel_size,
        "EP": ranks if parallel.enable_expert_parallel else 1,
    }
    weights = str(model.dtype).removeprefix("torch.")
    if described := Description.find(model.model, None):
        weights = "W4A8" if Type.W4A8_DYNAMIC in described.types.values() else "W8A8"
    parts = [
        model.architecture,
        weights,
        *(f"{name} {count}" for name, count in sizes.items() if count > 1),
        f"K = {config.num_speculative_tokens}",
    ]
    return ", ".join(parts)
