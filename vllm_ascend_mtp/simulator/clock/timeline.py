"""Computes when each entry of a journal starts and ends."""

from __future__ import annotations

from collections import Counter, defaultdict, deque
from dataclasses import dataclass, field
from typing import NamedTuple

from vllm_ascend_mtp.simulator.clock.journal import Entry, Journal, Lane, Overhead, Record, Wait
from vllm_ascend_mtp.simulator.clock.kernel import Kernel, Overheads

_SAME_INSTANT = 1e-9


class Span(NamedTuple):
    lane: Lane
    work: Kernel | Overhead
    start: float
    end: float
    """In microseconds."""
    device_time: float
    """Its part of the time for which the device is busy. Work that overlaps shares it equally."""


@dataclass
class Timeline:
    spans: list[Span]
    start: float
    end: float


@dataclass(slots=True)
class _Running:
    work: Kernel | Overhead
    round: int
    start: float
    left: float
    """The microseconds that it would still take alone."""
    device_time: float = 0.0


@dataclass
class _Player:
    overheads: Overheads
    queues: dict[Lane, deque[tuple[int, Entry]]]
    now: float = 0.0
    recorded: set[int] = field(default_factory=set)
    running: dict[Lane, _Running] = field(default_factory=dict)
    spans: dict[int, list[Span]] = field(default_factory=lambda: defaultdict(list))

    def play(self) -> None:
        while True:
            self._start_what_can()
            if not self.running:
                return
            self._run_until_something_ends()

    def _start_what_can(self) -> None:
        """Repeats, because a record in one lane may release a lane that was tried before it."""
        known = -1
        while known < len(self.recorded):
            known = len(self.recorded)
            for lane, queue in self.queues.items():
                while queue and lane not in self.running:
                    round_, entry = queue[0]
                    if isinstance(entry, Wait):
                        if entry.mark not in self.recorded:
                            break
                    elif isinstance(entry, Record):
                        self.recorded.add(entry.mark)
                    else:
                        gap = self.overheads.gap if isinstance(entry, Kernel) else 0
                        self.running[lane] = _Running(
                            entry, round_, self.now, entry.microseconds + gap
                        )
                    queue.popleft()

    def _run_until_something_ends(self) -> None:
        on_device = [each for lane, each in self.running.items() if not lane.is_host]
        slowdown = self._slowdown([e.work for e in on_device if isinstance(e.work, Kernel)])
        paces = [
            (lane, each, slowdown if isinstance(each.work, Kernel) else 1)
            for lane, each in self.running.items()
        ]
        elapsed = min(each.left * pace for _, each, pace in paces)
        self.now += elapsed
        for each in on_device:
            each.device_time += elapsed / len(on_device)
        for lane, each, pace in paces:
            each.left -= elapsed / pace
            if each.left < _SAME_INSTANT:
                del self.running[lane]
                span = Span(lane, each.work, each.start, self.now, each.device_time)
                self.spans[each.round].append(span)

    def _slowdown(self, kernels: list[Kernel]) -> float:
        """Overlapping kernels all slow down by the demand on the most oversubscribed resource."""
        if len(kernels) < 2:
            return 1
        demands: Counter[str] = Counter()
        for kernel in kernels:
            demands.update(kernel.demands)
        return max(self.overheads.overlap, *demands.values())


def play(journal: Journal) -> Timeline:
    """The timeline of one run of the journal, starting on an idle device."""
    (timeline,) = _play_rounds(journal, rounds=1, in_flight=1)
    return timeline


def play_steadily(journal: Journal, in_flight: int) -> Timeline:
    """The timeline of one step in steady state, from the end of the previous step to its own end.

    The host begins a step once it has the output of the step that is `in_flight` earlier.
    """
    return _play_rounds(journal, rounds=in_flight + 2, in_flight=in_flight)[-2]


def _play_rounds(journal: Journal, rounds: int, in_flight: int) -> list[Timeline]:
    queues: dict[Lane, deque[tuple[int, Entry]]] = {lane: deque() for lane, _ in journal.entries}
    # A graph records the same marks at each replay, so each record gets a number of its own.
    latest: dict[int, int] = {}
    ends: list[list[int]] = []
    number = 0
    wake = Overhead("wait", journal.overheads.wait)
    for round_ in range(rounds):
        for lane, queue in queues.items():
            if lane.is_host and round_ >= in_flight:
                queue += [(round_, Wait(mark)) for mark in ends[round_ - in_flight]]
                queue.append((round_, wake))
        for lane, entry in journal.entries:
            if isinstance(entry, Record):
                number = latest[entry.mark] = number + 1
                queues[lane].append((round_, Record(number)))
            elif not isinstance(entry, Wait):
                queues[lane].append((round_, entry))
            elif entry.mark in latest:
                queues[lane].append((round_, Wait(latest[entry.mark])))
        ends.append(list(range(number + 1, number + 1 + len(queues))))
        number += len(queues)
        for queue, mark in zip(queues.values(), ends[-1], strict=True):
            queue.append((round_, Record(mark)))

    player = _Player(journal.overheads, queues)
    player.play()
    timelines, start = [], 0.0
    for round_ in range(rounds):
        end = max((span.end for span in player.spans[round_]), default=start)
        timelines.append(Timeline(player.spans[round_], start, end))
        start = end
    return timelines
