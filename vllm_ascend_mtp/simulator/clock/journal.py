"""Records the host's calls, the device's kernels and the dependencies between them.

Each host thread and each stream is a lane, whose entries follow one another. Lanes meet at marks:
one lane records a mark, and others wait for it.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from vllm_ascend_mtp.simulator.clock.kernel import Kernel, Overheads
from vllm_ascend_mtp.simulator.shapes import observed_by


class Lane(NamedTuple):
    name: str
    is_host: bool


@dataclass(frozen=True, slots=True)
class Overhead:
    """Time that keeps a lane busy without slowing down any other lane."""

    name: str
    microseconds: float


@dataclass(frozen=True, slots=True)
class Record:
    mark: int


@dataclass(frozen=True, slots=True)
class Wait:
    """Waits for the latest record of the mark. If the journal has none, it does not block."""

    mark: int


Entry = Kernel | Overhead | Record | Wait


class Prices(Protocol):
    @property
    def overheads(self) -> Overheads: ...

    def __call__(
        self, operator: str, overload: str, values: list[Any], results: list[Any]
    ) -> list[Kernel]: ...


class Journal:
    def __init__(self, overheads: Overheads) -> None:
        self.overheads = overheads
        self.entries: list[tuple[Lane, Entry]] = []
        """In an order that could have happened: no wait comes before its record."""
        self._running = Lane("", is_host=False)
        self._host_calls = {
            name: Overhead(name, getattr(overheads, name))
            for name in ("step", "launch", "event", "replay", "update", "wait")
        }

    def begin_step(self) -> None:
        self.entries.append((_this_thread(), self._host_calls["step"]))

    def note(self, entry: str, stream: int, mark: int) -> None:
        """The device's listener, in `csrc/journal.h`."""
        lane = Lane(f"stream {stream}" if stream >= 0 else f"graph's stream {-1 - stream}", False)
        add: Callable[[tuple[Lane, Entry]], None] = self.entries.append
        if entry == "run":
            self._running = lane
        elif entry == "record":
            add((lane, Record(mark)))
        elif entry == "wait":
            add((lane, Wait(mark)))
        elif entry == "graph":
            add((lane, Overhead("graph start", self.overheads.graph_start)))
        elif entry == "host wait":
            add((_this_thread(), Wait(mark)))
        elif entry == "wake":
            add((_this_thread(), self._host_calls["wait"]))
        else:
            add((_this_thread(), self._host_calls[entry]))
            add((_this_thread(), Record(mark)))

    def run(self, kernels: list[Kernel]) -> None:
        self.entries += [(self._running, kernel) for kernel in kernels]


@contextmanager
def recording(prices: Prices) -> Iterator[Journal]:
    journal = Journal(prices.overheads)
    with observed_by(lambda *call: journal.run(prices(*call)), journal.note):
        yield journal


def _this_thread() -> Lane:
    return Lane(f"host: {threading.current_thread().name}", is_host=True)
