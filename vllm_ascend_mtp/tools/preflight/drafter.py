"""What `enforce_eager` in the speculative config costs: the same step, drafted from a graph."""

from __future__ import annotations

import torch
from vllm.config import set_current_vllm_config

from vllm_ascend_mtp.simulator import runtime
from vllm_ascend_mtp.tools.preflight.measurement import Measurer
from vllm_ascend_mtp.tools.preflight.rank import ShapesWorker
from vllm_ascend_mtp.tools.preflight.report import EagerDrafter, Step


def saving(worker: ShapesWorker, measurer: Measurer, step: Step) -> EagerDrafter | None:
    """Call this last, because it leaves the drafter running in graphs."""
    pipeline = worker.model_runner.pipeline
    if not (pipeline.stages._is_drafter_eager and len(pipeline.stages.graphs)):
        return None
    pipeline.stages._is_drafter_eager = False
    runtime.serving.clear()  # The drafter's graphs have to be captured now.
    with torch.inference_mode(), set_current_vllm_config(worker.vllm_config):
        pipeline.run_padding(next(size for size in pipeline.sizes if size >= step.batch), True)
    runtime.serving.set()
    other, _ = measurer.decode(step.batch, step.context - step.tokens // step.batch)
    return EagerDrafter(
        launches=step.counts["launches"] - other.counts["launches"],
        host_ms=step.estimate.host_ms - other.estimate.host_ms,
        step_ms=step.estimate.step_ms - other.estimate.step_ms,
    )
