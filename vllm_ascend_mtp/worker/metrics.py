"""The step ledger in `/metrics`.

A step's counts travel from the worker in vLLM's graph statistics, the one part of a step's output
that reaches the server's loggers untouched.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any
from urllib.parse import parse_qsl

from vllm.compilation.cuda_graph import CUDAGraphStat
from vllm.v1.metrics.loggers import PrometheusStatLogger

if TYPE_CHECKING:
    from vllm.v1.metrics.stats import SchedulerStats

COUNTERS = {
    "decode_steps": "Steps in which every request was past its prompt.",
    "eager_decode_steps": "Decode steps in which the target or a draft pass ran outside a graph.",
    "length_reads": "Times that a decode step waited for the device to give its lengths.",
    "graph_replays": "Graphs replayed in decode steps.",
    "graph_updates": "Attention tasks given new lengths in decode steps.",
    "host_waits": "Times that a decode step blocked on the device. Simulator only.",
    "launches": "Replays, and operators outside a graph, in decode steps. Simulator only.",
    "collectives": "Collectives in decode steps. Simulator only.",
}


def as_graph_statistics(counts: Mapping[str, int], tokens: int, padded: int) -> CUDAGraphStat:
    mode = "&".join([f"{name}={count}" for name, count in counts.items()])
    return CUDAGraphStat(tokens, padded, padded - tokens, mode)


class LedgerStatLogger(PrometheusStatLogger):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._ledger = {
            name: self._counter_cls(
                name=f"vllm:ascend_{name}", documentation=text, labelnames=["model_name", "engine"]
            )
            for name, text in COUNTERS.items()
        }

    def record(
        self,
        scheduler_stats: SchedulerStats | None,
        iteration_stats: Any,
        mm_cache_stats: Any = None,
        engine_idx: int = 0,
    ) -> None:
        super().record(scheduler_stats, iteration_stats, mm_cache_stats, engine_idx)
        if scheduler_stats is not None and scheduler_stats.cudagraph_stats is not None:
            labels = self.per_engine_labelvalues[engine_idx]
            for name, count in parse_qsl(scheduler_stats.cudagraph_stats.runtime_mode):
                self._ledger[name].labels(*labels).inc(int(count))
