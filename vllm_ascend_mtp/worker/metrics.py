"""The step ledger, and the start-up check's verdict, in `/metrics`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from typing_extensions import override
from vllm.v1.metrics.loggers import PrometheusStatLogger

from vllm_ascend_mtp.config.forms import Form

if TYPE_CHECKING:
    from vllm.v1.metrics.stats import SchedulerStats

COUNTERS = {
    "all_steps": "Steps of any kind.",
    "all_eager_steps": "Steps in which the target or a draft pass ran outside a graph.",
    "all_launches": "Replays, and operators outside a graph, in all steps. Simulator only.",
    "all_host_waits": "Times that any step blocked on the device. Simulator only.",
    "dp_votes": "Times that the host waited for the other DP ranks to agree on a step.",
    "grammar_waits": "Steps whose sampling waited for a grammar to see the step before.",
    "decode_steps": "Steps in which every request was past its prompt.",
    "eager_decode_steps": "Decode steps in which the target or a draft pass ran outside a graph.",
    "length_reads": "Times that a step waited for the device to give its lengths.",
    "graph_replays": "Graphs replayed in decode steps.",
    "graph_updates": "Attention tasks given new lengths in decode steps.",
    "host_waits": "Times that a decode step blocked on the device. Simulator only.",
    "launches": "Replays, and operators outside a graph, in decode steps. Simulator only.",
    "collectives": "Collectives in decode steps. Simulator only.",
    "ai_cpu_kernels": "Kernels of decode steps that CANN would run on the AI CPU. Simulator only.",
}
EXPERT_GAUGES = {
    "expert_imbalance": "The busiest rank's expert load over the mean, in the latest steps.",
    "expert_worst_layer_imbalance": "The same, in the layer where it is highest.",
    "experts_moved": "Slots that have been given another expert since the start.",
}


class LedgerStatLogger(PrometheusStatLogger):
    @override
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        labels = ["model_name", "engine"]
        self._ledger = {
            name: self._counter_cls(f"vllm:ascend_{name}", text, labels)
            for name, text in COUNTERS.items()
        }
        self._plain_forms = self._gauge_cls(
            "vllm:ascend_plain_form",
            "1 where a fused form failed the start-up check, and its plain form runs instead.",
            [*labels, "form"],
            multiprocess_mode="mostrecent",
        )
        # These have no engine label, as all engines share the experts and an idle one reports
        # nothing.
        self._experts = {
            name: self._gauge_cls(
                f"vllm:ascend_{name}", text, labels[:1], multiprocess_mode="mostrecent"
            )
            for name, text in EXPERT_GAUGES.items()
        }
        self._reported_engines: set[int] = set()

    @override
    def record(
        self,
        scheduler_stats: SchedulerStats | None,
        iteration_stats: Any,
        mm_cache_stats: Any = None,
        engine_idx: int = 0,
    ) -> None:
        super().record(scheduler_stats, iteration_stats, mm_cache_stats, engine_idx)
        if scheduler_stats is None or (step := scheduler_stats.cudagraph_stats) is None:
            return
        labels = self.per_engine_labelvalues[engine_idx]
        for name, count in step.ledger.items():
            self._ledger[name].labels(*labels).inc(count)
        for name, value in step.experts.items():
            self._experts[name].labels(labels[0]).set(value)
        if engine_idx not in self._reported_engines:
            self._reported_engines.add(engine_idx)
            for form in Form:
                self._plain_forms.labels(*labels, form).set(form in step.plain_forms)
