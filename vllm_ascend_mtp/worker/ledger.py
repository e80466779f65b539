"""Counts of what decode steps cost the host."""

from __future__ import annotations

from vllm_ascend_mtp.step.pipeline import DecodeStep
from vllm_ascend_mtp.worker import probe

_COUNTS = ("host_waits", "launches", "graph_replays", "graph_updates", "collectives")
_EAGER = "eager_model_launches"


class StepLedger:
    """Counts beneath the plugin where a probe lets it, and otherwise what the plugin itself did.

    Enter it for each part of a decode step. What vLLM does between the parts is its own.
    """

    def __init__(self, step: DecodeStep) -> None:
        self._step = step
        self._counted = [name for name in _COUNTS if name in self._read()]
        self._total = dict.fromkeys(["decode_steps", "eager_decode_steps", *self._counted], 0)
        self._exported = self._total | {"length_reads": 0}
        self._ran_eagerly = False

    def __enter__(self) -> None:
        self._before = self._read()

    def __exit__(self, *_: object) -> None:
        before, after = self._before, self._read()
        self._ran_eagerly |= after[_EAGER] > before[_EAGER]
        for name in self._counted:
            self._total[name] += after[name] - before[name]

    def close_step(self) -> None:
        self._total["decode_steps"] += 1
        self._total["eager_decode_steps"] += self._ran_eagerly
        self._ran_eagerly = False

    def report(self) -> dict[str, int | None]:
        return {**dict.fromkeys(_COUNTS), **self._total}

    def export(self) -> dict[str, int]:
        """What has been counted since the last export, which under DP includes idle steps."""
        before = self._exported
        self._exported = now = self._total | {"length_reads": self._step.length_reads}
        return {name: now[name] - before[name] for name in now}

    def _read(self) -> dict[str, int]:
        if probe.attached is not None:
            return probe.attached.counts()
        graphs = self._step.graphs
        return {
            "graph_replays": graphs.replays,
            "graph_updates": graphs.updates,
            _EAGER: self._step.eager_passes,
        }
