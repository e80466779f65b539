"""The plugin's worker, with a stopwatch around each step."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Callable
from typing import Any

from vllm_ascend_mtp.worker import probe
from vllm_ascend_mtp.worker.worker import AscendWorker


class TimedWorker(AscendWorker):
    _steps: list[Counter[str]] | None = None

    def start_timing(self) -> None:
        self._steps = [Counter()]

    def stop_timing(self) -> list[dict[str, int]]:
        assert self._steps is not None
        steps, self._steps = self._steps[:-1], None
        return [dict(step) for step in steps]

    def mask_bytes(self) -> int:
        cache = self.model_runner.pipeline.cache
        return cache.visibility.mask_buffer.nbytes if cache else 0

    def execute_model(self, scheduler_output: Any) -> Any:
        if self._steps is not None:
            self._steps[-1]["requests"] = len(scheduler_output.num_scheduled_tokens)
        return self._timed(super().execute_model, scheduler_output)

    def sample_tokens(self, grammar_output: Any) -> Any:
        output = self._timed(super().sample_tokens, grammar_output)
        if self._steps is not None:
            self._steps.append(Counter())
        return output

    def _timed(self, part: Callable[[Any], Any], argument: Any) -> Any:
        if self._steps is None:
            return part(argument)
        before, started = self._counts(), time.thread_time_ns()
        result = part(argument)
        elapsed, after = time.thread_time_ns() - started, self._counts()
        spent = {name: after[name] - before[name] for name in after}
        self._steps[-1].update(spent, host_ns=elapsed - spent.get("simulator_ns", 0))
        return result

    def _counts(self) -> dict[str, int]:
        beneath = probe.attached.counts() if probe.attached is not None else {}
        return beneath | {name: n for name, n in self.step_ledger().items() if n is not None}
