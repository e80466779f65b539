"""The real scheduler and worker on shapes alone. A script gives the tokens, the clock the times."""

from collections import Counter, deque
from contextlib import ExitStack
from typing import Any, NamedTuple

from typing_extensions import override
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.engine import EngineCoreOutputs
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request

from benchmarks.forking.page import Script
from vllm_ascend_mtp.reference.parser.tokens import CHILD, FORK
from vllm_ascend_mtp.simulator.clock.estimate import summarize
from vllm_ascend_mtp.simulator.clock.journal import Journal, recording
from vllm_ascend_mtp.simulator.clock.pricing import Pricer
from vllm_ascend_mtp.simulator.clock.table import CostTable
from vllm_ascend_mtp.simulator.clock.timeline import play, play_steadily
from vllm_ascend_mtp.tools.preflight.rank import ShapesWorker

_REPRICED_EVERY = 64
"""Tokens of context."""


class ScriptedScheduler(AsyncScheduler):
    """Puts the tokens of each request's script in place of those that the worker sampled."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._sampling: deque[list[str]] = deque()
        """For each step in flight, the requests that are past their prompts."""
        self._rounds = Counter[str]()

    @override
    def _update_after_schedule(self, scheduler_output: SchedulerOutput) -> None:
        super()._update_after_schedule(scheduler_output)
        names = scheduler_output.num_scheduled_tokens
        self._sampling.append([name for name in names if not self.requests[name].is_prefill_chunk])

    @override
    def update_from_output(
        self, scheduler_output: SchedulerOutput, model_runner_output: ModelRunnerOutput
    ) -> dict[int, EngineCoreOutputs]:
        said = {
            name: self._next_tokens(self.requests[name])
            for name in self._sampling.popleft()
            if name in self.requests
        }
        output = model_runner_output
        output.sampled_token_ids = [said.get(name, []) for name in output.req_ids]
        return super().update_from_output(scheduler_output, output)

    def _next_tokens(self, request: Request) -> list[int]:
        script: Script = request.sampling_params.extra_args["script"]
        prompt, done, count = list(request.prompt_token_ids), request.num_output_tokens, 1
        tokens = script.children[prompt.count(FORK)] if prompt[-1] == CHILD else script.root
        if done:  # Whole numbers of tokens, whose running mean is the accepted length.
            self._rounds[request.request_id] += 1
            count = 1 + round(self._rounds[request.request_id] * script.accepted_length) - done
        return tokens[done : done + count]


class TimedStep(NamedTuple):
    ms: float
    error: float
    is_eager: bool


class TimedWorker(ShapesWorker):
    """Pricing is slow, so steps that repeat a batch are priced again only as it grows."""

    table: CostTable
    steps: list[TimedStep]
    _journal: Journal | None = None
    _batch: object = None
    _repeats = 0

    @override
    def execute_model(self, scheduler_output: SchedulerOutput) -> Any:
        if not (tokens := scheduler_output.num_scheduled_tokens):
            return super().execute_model(scheduler_output)
        context = max(scheduler_output.scheduled_cached_reqs.num_computed_tokens, default=0)
        batch = tokens, context // _REPRICED_EVERY
        self._batch, self._repeats = batch, (self._repeats + 1) * (batch == self._batch)
        self._eager_before = self.step_ledger()["all_eager_steps"]
        self._recording, self._journal = ExitStack(), None
        if self._repeats < 2:  # The first may update attention's tasks, and the second is typical.
            pricer = Pricer(self.table.chip, table=self.table)
            self._journal = self._recording.enter_context(recording(pricer))
            self._journal.begin_step()
        return super().execute_model(scheduler_output)

    @override
    def sample_tokens(self, grammar_output: Any) -> Any:
        with self._recording:
            output = super().sample_tokens(grammar_output)
        if (journal := self._journal) is None:
            self.steps.append(self.steps[-1])
            return output
        is_eager = self.step_ledger()["all_eager_steps"] != self._eager_before
        # As in preflight, the host prepares a replayed step while the device runs the one before.
        estimate = summarize(play(journal) if is_eager else play_steadily(journal, in_flight=2))
        self.steps.append(TimedStep(estimate.step_ms, estimate.error, is_eager))
        return output
