"""The interface that both graph modes implement."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

Program = Callable[[], None]
"""Device work that reads and writes only buffers which outlive it."""


class Graphs(Protocol):
    mode: str
    replays: int
    updates: int

    def __contains__(self, name: str) -> bool: ...

    def __len__(self) -> int: ...

    def capture(self, name: str, program: Program) -> None:
        """`program` has been run eagerly before, and may be run once more."""

    def replay(self, name: str) -> None: ...


@dataclass(frozen=True)
class CapturedGraph:
    name: str
    requests: int
    tokens: int
    seconds: float
    memory_bytes: int
    """What the device's reserved memory grew by. Graphs share a pool, so later ones add little."""
