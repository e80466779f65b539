"""The priced kernels and the fixed overheads from which a timeline is built."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

Resource = Literal["memory", "cube", "vector", "link", "ai_cpu"]


@dataclass(frozen=True)
class Kernel:
    operator: str
    """The short name of the operator or collective that runs it."""
    entry: str
    """The cost table's entry that priced it."""
    microseconds: float
    """Its time when no other kernel is running."""
    demands: Mapping[Resource, float]
    """The share of each resource, from 0 to 1, that it keeps busy meanwhile."""
    error: float
    """The entry's relative error."""
    measured: bool
    """False if the price is not based on a measurement of this kind of kernel."""


@dataclass(frozen=True)
class Overheads:
    """All fields except `overlap` are in microseconds."""

    step: float
    """The host's own work in a step, besides its calls to the device."""
    launch: float
    event: float
    """On the host, to record an event or to make a stream wait for one."""
    replay: float
    """On the host, to start a graph replay."""
    update: float
    """On the host, to update one task of a graph."""
    wait: float
    """From the end of the awaited work until the host goes on."""
    graph_start: float
    """On the device, before a replay's first kernel."""
    gap: float
    """On the device, between two kernels of a stream."""
    overlap: float
    """How many times slower a kernel runs beside another, even if they share no resource."""
