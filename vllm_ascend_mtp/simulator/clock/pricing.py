"""Turns each operator call into priced kernels."""

from typing import Any

from torch import Tensor

from vllm_ascend_mtp.simulator.clock.aten_kernels import Piece, aten_kernels, rows_of
from vllm_ascend_mtp.simulator.clock.call import Call
from vllm_ascend_mtp.simulator.clock.derived import KIN_ERROR
from vllm_ascend_mtp.simulator.clock.entry import MEMORY_GBPS, PEAK_TFLOPS, ChipName, Entry
from vllm_ascend_mtp.simulator.clock.forms import Work
from vllm_ascend_mtp.simulator.clock.kernel import Kernel, Overheads, Resource
from vllm_ascend_mtp.simulator.clock.links import KINDS, RANKS
from vllm_ascend_mtp.simulator.clock.npu_kernels import npu_kernels
from vllm_ascend_mtp.simulator.clock.table import CostTable, cost_table
from vllm_ascend_mtp.simulator.clock.traffic import Meter

_PRICED_AS = {"gather": "all_gather", "scatter": "all_gather", "transfer": "all_gather"}
_MOST_EXCHANGING_RANKS = 32
_MOST_REMEMBERED = 1 << 16


def chip_of(device_name: str) -> ChipName:
    if device_name.startswith("Ascend910_93"):
        return "A3"
    if device_name.startswith("Ascend910B"):
        return "A2"
    raise ValueError(f"The clock knows A2 (Ascend910B) and A3 (Ascend910_93), not {device_name}.")


class Pricer:
    """An observer of the simulated device. `skew` is the busiest rank's load over the mean.

    A step waits for that rank, so it is the one priced. Under PCP, `copies` ranks route the same
    tokens. The lists that it returns are shared between calls, and must not be changed.
    """

    def __init__(
        self, chip: ChipName, *, skew: float = 1.0, copies: int = 1, table: CostTable | None = None
    ) -> None:
        if not 1 <= skew < float("inf"):
            raise ValueError(f"The skew must be a finite number of at least 1, got {skew}.")
        self.table = table or cost_table(chip)
        if self.table.chip != chip:
            raise ValueError(f"The cost table is for {self.table.chip}, not {chip}.")
        self.meter = Meter(copies, skew)
        self.overheads = Overheads(**{name: o.value for name, o in self.table.overheads.items()})
        self._known: dict[Any, list[Kernel]] = {}

    def __call__(
        self, operator: str, overload: str, values: list[Any], results: list[Any]
    ) -> list[Kernel]:
        call = self.meter.measure(operator, overload, values, results)
        if operator.startswith("npu_simulator::"):
            return self._collective(call)
        if call.name == "copy_" and any(map(_is_on_host, values[:2])):
            size = values[0].nbytes
            return [self.price("copy_", "host_copy", rows_of(values[0], size))] if size else []
        if operator.startswith("aten::") or call.name.startswith("npu_scatter_nd_update"):
            key: Any = (operator, overload, _layout(values))
            if key not in self._known:
                self._remember(key, call, aten_kernels(operator, overload, call))
        else:
            pieces = npu_kernels(call)
            if (key := (operator, *pieces)) not in self._known:
                self._remember(key, call, pieces)
        return self._known[key]

    def price(self, operator: str, name: str, work: Work, measured: bool = True) -> Kernel:
        """Price one kernel by the entry `name`. If not `measured`, it is for a similar kernel."""
        if name in ("dispatch", "combine"):
            across_nodes = f"{name}_{_listed(work.ranks)}"
            name = across_nodes if across_nodes in self.table.entries else name
            measured = work.ranks <= _MOST_EXCHANGING_RANKS
        entry = self.table.entries[name]
        at_peak = work.half_flops / PEAK_TFLOPS[self.table.chip] / 1e6
        time = max(entry.microseconds(work), at_peak)
        error = entry.error if measured else max(entry.error, KIN_ERROR)
        demands = _demands(entry, work, time)
        return Kernel(operator, name, time, demands, error, measured and entry.measured)

    def _remember(self, key: Any, call: Call, pieces: list[Piece]) -> None:
        if len(self._known) >= _MOST_REMEMBERED:
            self._known.clear()
        self._known[key] = [self.price(call.name, name, work) for name, work in pieces]

    def _collective(self, call: Call) -> list[Kernel]:
        size = sum(call.bytes.values())
        ranks = 2 if call.name == "transfer" else call.ranks
        if call.name in ("broadcast", "reduce", "gather", "scatter") and ranks == 1:
            ranks = 2  # Only the root's call names every rank.
        if ranks == 1:
            return [self.price(call.name, "copy", Work(size, width=size / 4))] if size else []
        kind = call.name if call.name in KINDS else _PRICED_AS.get(call.name, "all_reduce")
        whole = max(call.bytes.get("sent", 0), call.bytes.get("filled", 0))
        # All of a transfer crosses the link, and only half of a gather between two ranks.
        work = Work(size, ranks=ranks, sent=whole * (2 if call.name == "transfer" else 1))
        measured = kind == call.name and ranks in RANKS
        return [self.price(call.name, f"{kind}_{_listed(ranks)}", work, measured)]


def _listed(ranks: int) -> int:
    return next((listed for listed in RANKS if listed >= ranks), RANKS[-1])


def _demands(entry: Entry, work: Work, time: float) -> dict[Resource, float]:
    """A kernel occupies its cores fully, even while stalled, and by half during its fixed cost."""
    demands: dict[Resource, float] = {"memory": min(work.bytes / MEMORY_GBPS / 1e3 / time, 1)}
    busy = 1 - min(entry.scale * entry.constants["fixed"] / time, 1) / 2
    if entry.unit == "ai_cpu":
        demands["ai_cpu"] = 1.0
    elif entry.unit == "link":
        # Collectives run on vector cores, of which CloudMatrix384 gives them a third.
        demands |= {"link": busy, "vector": 1 / 3}
    elif entry.unit == "vector":
        demands["vector"] = busy
    elif entry.unit == "cube":
        demands["cube"] = busy
    elif entry.unit == "mixed":
        demands |= {"cube": busy, "vector": busy * 2 / 3}
    return demands


def _is_on_host(value: Any) -> bool:
    """A view of the device's memory can neither be resized nor be pinned."""
    return isinstance(value, Tensor) and (value.untyped_storage().resizable() or value.is_pinned())


def _layout(value: Any) -> Any:
    """A cache key that holds everything on which an ATen call's kernels depend."""
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype
    if isinstance(value, list):
        return tuple(map(_layout, value))
    return value if type(value) is int else type(value)
