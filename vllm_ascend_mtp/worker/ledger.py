"""Counts of what decode steps cost the host."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from vllm_ascend_mtp import probe
from vllm_ascend_mtp.decoding.step import DecodeStep

_COUNTS = ("host_waits", "launches", "graph_replays", "graph_updates", "collectives")
_EAGER = "eager_model_launches"


class StepLedger:
    """Counts beneath the plugin where a probe lets it, and otherwise what the plugin itself did."""

    def __init__(self, step: DecodeStep) -> None:
        self._step = step
        self._total: Counter[str] = Counter()
        self._open: Counter[str] = Counter()

    @contextmanager
    def counting(self) -> Iterator[None]:
        """Around each part of a decode step. What vLLM does between them is its own."""
        before = self._read()
        yield
        self._open.update({name: count - before[name] for name, count in self._read().items()})

    def close_step(self) -> None:
        self._total.update(
            self._open, decode_steps=1, eager_decode_steps=int(self._open[_EAGER] > 0)
        )
        self._open = Counter()

    def report(self) -> dict[str, int | None]:
        countable = self._read()
        return {
            "decode_steps": self._total["decode_steps"],
            "eager_decode_steps": self._total["eager_decode_steps"],
            **{name: self._total[name] if name in countable else None for name in _COUNTS},
        }

    def _read(self) -> dict[str, int]:
        if probe.attached is not None:
            return probe.attached.counts()
        graphs = self._step.graphs
        return {
            "graph_replays": graphs.replays,
            "graph_updates": graphs.updates,
            _EAGER: self._step.eager_passes,
        }
