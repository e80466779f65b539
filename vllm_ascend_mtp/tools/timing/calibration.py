"""Corrects the cost table, so that it gives each timed call the time that an NPU took."""

import torch
import torch_npu

from vllm_ascend_mtp.simulator.clock.kernel import Kernel
from vllm_ascend_mtp.simulator.clock.pricing import Pricer, chip_of
from vllm_ascend_mtp.simulator.clock.table import CostTable
from vllm_ascend_mtp.simulator.shapes import observed_by
from vllm_ascend_mtp.tools.timing.samples import SAMPLES
from vllm_ascend_mtp.tools.timing.times import Times


def calibrated(table: CostTable, times: Times) -> CostTable:
    if chip_of(times.device) != table.chip:
        raise ValueError(
            f"The times were measured on an {times.device}, and --chip is {table.chip}."
        )
    for name, measured in times.kernels.items():
        if name not in SAMPLES or measured.keys() != set(SAMPLES[name].sizes):
            raise ValueError(f"`doctor --time` does not time {name!r} at sizes {list(measured)}.")
    source = f"doctor --time on an {times.device}"
    for name, value in times.overheads.items():
        table = table.with_overhead(name, value, source=source)
    # Backwards, because the first samples also run small kernels of the later classes.
    for name in reversed(SAMPLES):
        if name in times.kernels:
            table = _corrected(table, name, times.kernels[name], source)
    torch_npu.npu.empty_cache()
    return table


@torch.inference_mode()
def kernels_of(table: CostTable, name: str, size: int) -> list[Kernel]:
    launch, pricer = SAMPLES[name].make(size), Pricer(table.chip, table=table)
    kernels: list[Kernel] = []
    with observed_by(lambda *call: kernels.extend(pricer(*call))):
        launch()
    return kernels


def _corrected(table: CostTable, name: str, measured: dict[int, float], source: str) -> CostTable:
    """Fit the fixed cost and the rate to two sizes, which are too few to lower the error."""
    entry, priced, wanted = table.entries[name], [], []
    for size, time in sorted(measured.items()):
        kernels = kernels_of(table, name, size)
        own = sum(kernel.microseconds for kernel in kernels if kernel.entry == name)
        whole = sum(kernel.microseconds + table.overheads["gap"].value for kernel in kernels)
        priced.append(own)
        wanted.append(max(time - (whole - own), time * own / whole / 2))
    scale = (wanted[1] - wanted[0]) / (priced[1] - priced[0])
    shift = wanted[0] - scale * priced[0]
    if scale <= 0 or scale * entry.scale * entry.constants["fixed"] + shift < 0:
        scale, shift = (wanted[0] * wanted[1] / priced[0] / priced[1]) ** 0.5, 0
    misses = (abs((scale * p + shift) / w - 1) for p, w in zip(priced, wanted, strict=True))
    return table.corrected(name, source, max(entry.error, *misses), scale, shift)
