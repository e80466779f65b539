"""Timelines in Chrome's trace format, which Perfetto opens."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from vllm_ascend_mtp.simulator.clock.kernel import Kernel
from vllm_ascend_mtp.simulator.clock.timeline import Timeline

VERSION = 1


def write_trace(path: Path, timelines: Mapping[str, Timeline]) -> None:
    """Each timeline shows as a process, under its title, with a thread for each lane."""
    events = [
        event
        for number, (title, timeline) in enumerate(timelines.items(), 1)
        for event in _events(number, title, timeline)
    ]
    about = {
        "version": VERSION,
        "simulated": True,
        "note": "Every time is an estimate by the simulator's clock. None was measured on an NPU.",
    }
    path.write_text(json.dumps({"traceEvents": events, "otherData": about}))


def _events(process: int, title: str, timeline: Timeline) -> Iterator[dict[str, Any]]:
    name = f"SIMULATED (estimated times): {title}"
    yield {"ph": "M", "pid": process, "name": "process_name", "args": {"name": name}}
    lanes = sorted(
        {span.lane for span in timeline.spans}, key=lambda lane: (not lane.is_host, lane)
    )
    threads = {lane: number for number, lane in enumerate(lanes, 1)}
    for lane, thread in threads.items():
        named = {"name": "thread_name", "args": {"name": lane.name}}
        yield {"ph": "M", "pid": process, "tid": thread, **named}
    origin = min((span.start for span in timeline.spans), default=0)
    for lane, work, start, end, _ in timeline.spans:
        # Perfetto counts nanoseconds, and drops a slice that rounding makes overlap the next.
        first, last = round(1000 * (start - origin)), round(1000 * (end - origin))
        event = {"ph": "X", "pid": process, "tid": threads[lane]}
        event |= {"ts": first / 1000, "dur": (last - first) / 1000}
        if isinstance(work, Kernel):
            details = {"entry": work.entry, "alone_us": work.microseconds, "error": work.error}
            category = "measured kernel" if work.measured else "unmeasured kernel"
            yield event | {"name": work.operator, "cat": category, "args": details}
        else:
            yield event | {"name": work.name, "cat": "overhead"}
