"""`doctor --time`: a row for each class of kernel, and then the file."""

from collections.abc import Iterator
from pathlib import Path

import torch_npu

from vllm_ascend_mtp.tools.doctor.machine import is_simulated
from vllm_ascend_mtp.tools.doctor.report import Result, summarise
from vllm_ascend_mtp.tools.preflight.chips import CHIPS
from vllm_ascend_mtp.tools.timing.samples import SAMPLES
from vllm_ascend_mtp.tools.timing.stopwatch import OVERHEADS, time_kernel
from vllm_ascend_mtp.tools.timing.times import VERSION, Times

_REMEDY = "The clock keeps its default cost here. Run `doctor` without --time to find the cause."


def time_kernels(only: str, file: Path) -> Iterator[Result]:
    names = [name for name in (*SAMPLES, *OVERHEADS) if only.lower() in name]
    if not names:
        remedy = "Give --only a part of a name that a full run prints."
        yield Result("times", "failed", f"nothing timed has {only!r} in its name", remedy)
        return
    broken = _rehearse_on_shapes() if is_simulated() else []
    times = Times(version=VERSION, device=torch_npu.npu.get_device_name(), simulated=is_simulated())
    for name in names:
        try:
            detail = _time(name, times)
            if broken:
                raise broken.pop()
        except Exception as error:
            yield Result(name, "failed", summarise(error), _REMEDY)
        else:
            yield Result(name, "ok", "rehearsed" if times.simulated else detail)
        broken.clear()
        torch_npu.npu.empty_cache()
    file.write_text(times.model_dump_json(indent=2))
    if times.simulated:
        yield Result("times", "warning", f"{file} is marked simulated, so preflight will refuse it")
    else:
        yield Result("times", "ok", f"give {file} to `preflight --calibration`")


def _time(name: str, times: Times) -> str:
    if name in OVERHEADS:
        times.overheads[name] = OVERHEADS[name]()
        return f"{times.overheads[name]:,.1f} us on the host"
    times.kernels[name] = {size: time_kernel(SAMPLES[name], size) for size in SAMPLES[name].sizes}
    return ", ".join(f"{time:,.1f} us at {size}" for size, time in times.kernels[name].items())


def _rehearse_on_shapes() -> list:
    """These sizes would take hours on a CPU. Returns the list that collects contract errors."""
    from vllm_ascend_mtp.simulator.shapes import keep_shapes_only

    return keep_shapes_only(CHIPS["A2"].memory_bytes)
