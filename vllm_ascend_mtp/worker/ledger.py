"""Counts of what steps cost the host."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from vllm.config import ParallelConfig

from vllm_ascend_mtp.compat.engine import StepStats
from vllm_ascend_mtp.config.forms import withdrawn
from vllm_ascend_mtp.step.pipeline import Pipeline, Step
from vllm_ascend_mtp.worker import probe

_DECODE_COUNTS = (
    "host_waits",
    "launches",
    "graph_replays",
    "graph_updates",
    "collectives",
    "ai_cpu_kernels",
)
_ALL_COUNTS = {"all_host_waits": "host_waits", "all_launches": "launches"}
_OWN = ("decode_steps", "eager_decode_steps", "all_steps", "all_eager_steps")
_WAITS_FOR_HOSTS = ("dp_votes", "grammar_waits")
_EAGER = "eager_model_launches"


class StepLedger:
    """Takes its counts from the device probe if there is one, and otherwise from the plugin.

    Enter it as a context manager for each part of a step, and then call `close_step`.
    """

    def __init__(self, parallel: ParallelConfig, pipeline: Callable[[], Pipeline]) -> None:
        self._pipeline = pipeline
        self._has_dp_peers = parallel.data_parallel_size > 1
        self._total = Counter(dict.fromkeys([*_OWN, *_WAITS_FOR_HOSTS], 0))
        self._exported: dict[str, int] = {}
        self._step = Counter[str]()

    def __enter__(self) -> None:
        self._before = self._read()

    def __exit__(self, *_: object) -> None:
        spent = {name: count - self._before[name] for name, count in self._read().items()}
        self._step.update(spent)
        self._total.update({key: spent[name] for key, name in _ALL_COUNTS.items() if name in spent})

    @contextmanager
    def between_steps(self) -> Iterator[None]:
        """Work in this context counts only in the `all_` keys."""
        step, self._step = self._step, Counter()
        with self:
            yield
        self._step = step

    def close_step(self, step: Step | None, waited_for_grammar: bool = False) -> None:
        """None stands for a vote after which no DP rank had anything to run."""
        spent, self._step = self._step, Counter()
        self._total.update(dp_votes=self._has_dp_peers, grammar_waits=waited_for_grammar)
        if step is None:
            return
        self._total.update(all_steps=1, all_eager_steps=spent[_EAGER] > 0)
        if not step.holds_prefill:
            self._total.update(decode_steps=1, eager_decode_steps=spent[_EAGER] > 0)
            self._total.update({name: spent[name] for name in _DECODE_COUNTS if name in spent})

    def report(self) -> dict[str, int | None]:
        """A count is None if this device cannot provide it."""
        known, names = self._read(), {name: name for name in _DECODE_COUNTS} | _ALL_COUNTS
        return {key: 0 if name in known else None for key, name in names.items()} | self._total

    def export(self, step: Step, tokens: int) -> StepStats:
        """Returns the counts since the last export, which under DP include idle steps."""
        pipeline, before = self._pipeline(), self._exported
        self._exported = now = {**self._total, "length_reads": pipeline.host_lengths.reads}
        stages, padded = pipeline.stages, step.tokens
        mode = (
            "FULL" if len(stages.graphs) and not (step.eager or stages.bypasses_graphs) else "NONE"
        )
        counts = {name: count - before.get(name, 0) for name, count in now.items()}
        return StepStats(
            tokens, padded, max(padded - tokens, 0), mode, counts, list(map(str, withdrawn))
        )

    def _read(self) -> dict[str, int]:
        if probe.attached is not None:
            return probe.attached.counts()
        stages = self._pipeline().stages
        return {
            "graph_replays": stages.graphs.replays,
            "graph_updates": stages.graphs.updates,
            _EAGER: stages.eager_passes,
        }
