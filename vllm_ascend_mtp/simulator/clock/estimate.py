"""Summarizes a timeline as a step's time, its breakdown and its error."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass

from vllm_ascend_mtp.simulator.clock.kernel import Kernel
from vllm_ascend_mtp.simulator.clock.timeline import Timeline

# The host's costs were measured on other machines and other code, so they may be off by half.
_HOST_ERROR = 0.5


@dataclass
class Estimate:
    step_ms: float
    device_ms: float
    """How long the device is busy."""
    host_ms: float
    """How long the host is busy. It overlaps the device's time, unless one waits for the other."""
    kernels: int
    kernel_ms: float
    """The sum of the kernels' times, each with the device to itself."""
    ms_by_operator: dict[str, float]
    """Each operator's time, largest first. The values add up to `device_ms`."""
    unmeasured_share: float
    """The share of `step_ms` spent in unmeasured kernels, or waiting for the host."""
    error: float
    """The time-weighted mean of the relative errors, as if all were in the same direction."""


def summarize(timeline: Timeline) -> Estimate:
    by_operator: dict[str, float] = defaultdict(float)
    host = unmeasured = doubt = alone = 0.0
    kernels = 0
    for lane, work, start, end, device_time in timeline.spans:
        if isinstance(work, Kernel):
            kernels += 1
            alone += work.microseconds
            by_operator[work.operator] += device_time
            unmeasured += 0 if work.measured else device_time
            doubt += work.error * device_time
        elif lane.is_host:
            host += end - start
        else:
            by_operator[work.name] += device_time
    step, device = timeline.end - timeline.start, sum(by_operator.values())
    idle = max(step - device, 0)
    largest_first = sorted(by_operator.items(), key=lambda item: -item[1])
    return Estimate(
        step_ms=step / 1000,
        device_ms=device / 1000,
        host_ms=host / 1000,
        kernels=kernels,
        kernel_ms=alone / 1000,
        ms_by_operator={name: time / 1000 for name, time in largest_first},
        unmeasured_share=(unmeasured + idle) / step,
        error=(doubt + _HOST_ERROR * idle) / step,
    )
