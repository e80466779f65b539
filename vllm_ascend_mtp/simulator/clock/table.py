"""The cost table of a chip. A constant changes only with a new source, in a commit of its own."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from vllm_ascend_mtp.simulator.clock.derived import kernels_for
from vllm_ascend_mtp.simulator.clock.entry import ChipName, Entry
from vllm_ascend_mtp.simulator.clock.fitted import FITTED
from vllm_ascend_mtp.simulator.clock.links import collectives_for


class Overhead(NamedTuple):
    value: float
    source: str
    measured: bool


_OVERHEADS = {
    "step": Overhead(2000, "a guess: the idle time of a round of TileRT's", False),
    "launch": Overhead(10.09, "TileRT: a chain of tiny eager kernels", True),
    "event": Overhead(10.09, "a guess: as much as a launch", False),
    "replay": Overhead(50, "a guess: most of the 85 us that a wait before a replay costs", False),
    "update": Overhead(184, "vllm-ascend #13058: 3.68 ms for 20 layers", True),
    "wait": Overhead(73, "vllm-ascend #4233: a bubble of 85 us, less the graph's start", False),
    "graph_start": Overhead(12, "TileRT: the intercept of a chain in a graph", True),
    "gap": Overhead(0.95, "zxavllm: 14.2 us of gaps between 15 kernels", True),
    "overlap": Overhead(1.15, "aiconfigurator: the least slowed kernels of a second stream", False),
}


@dataclass(frozen=True)
class CostTable:
    chip: ChipName
    entries: Mapping[str, Entry]
    overheads: Mapping[str, Overhead]
    """The keys are the field names of `Overheads`."""

    def corrected(
        self, name: str, source: str, error: float, scale: float, shift: float
    ) -> CostTable:
        """Multiply one entry's prices by `scale` and add `shift`. Derived entries do not change."""
        old = self.entries[name]
        prices = {"scale": scale * old.scale, "shift": scale * old.shift + shift}
        new = Entry(old.form, old.unit, old.constants, source, error, True, **prices)
        return replace(self, entries={**self.entries, name: new})

    def with_overhead(self, name: str, value: float, *, source: str) -> CostTable:
        """A copy of the table in which one overhead is replaced by a measured value."""
        if name not in self.overheads:
            raise ValueError(f"There is no overhead {name!r}, only {sorted(self.overheads)}.")
        return replace(self, overheads={**self.overheads, name: Overhead(value, source, True)})


def table_from(chip: ChipName, fitted: Mapping[ChipName, Mapping[str, Entry]]) -> CostTable:
    return CostTable(chip, kernels_for(chip, fitted) | collectives_for(chip, fitted), _OVERHEADS)


@functools.cache
def cost_table(chip: ChipName) -> CostTable:
    return table_from(chip, FITTED)
