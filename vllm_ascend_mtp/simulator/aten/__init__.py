"""How CANN runs an ATen call on an A2 or A3. The device caches this for each form of a call."""

import functools
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from vllm_ascend_mtp.simulator.aten import layouts
from vllm_ascend_mtp.simulator.aten.call import Call
from vllm_ascend_mtp.simulator.aten.exactness import Guard, guard_for
from vllm_ascend_mtp.simulator.aten.table import ENTRIES
from vllm_ascend_mtp.simulator.rules import require


@dataclass(frozen=True)
class Verdict:
    ai_cpu: list[str]
    guard: Guard | None = None


def verdict_on(qualified_name: str, overload: str, values: list[Any]) -> Verdict:
    name, formals, written = _schema_of(qualified_name, overload)
    call = Call(name, overload, dict(zip(formals, values, strict=True)))
    if isinstance(values[0], Tensor) and values[0].numel() == 0:
        return Verdict([])
    entry = ENTRIES.get(f"{name}.{overload.removesuffix('_out')}") or ENTRIES.get(name)
    if entry is None:
        return Verdict([f"{name}, which is not in the table"])
    dtype = entry.dtype(call)
    require(dtype not in entry.refuses, f"{name} does not take {dtype}", entry.source)
    kernels = []
    if dtype not in entry.on_cores:
        kernels.append(f"{name} on {dtype}")
    elif entry.exception and (form := entry.exception(call)):
        kernels.append(f"{name} {form}")
    if any(layouts.is_scattered(call[argument]) for argument in written):
        kernels.append(f"{name} into an unevenly strided view")
    return Verdict(kernels, guard_for(call, dtype))


@functools.cache
def _schema_of(qualified_name: str, overload: str) -> tuple[str, list[str], list[str]]:
    """The operator's name without underscores, its arguments, and the arguments that it writes."""
    arguments = torch._C._get_schema(qualified_name, overload).arguments
    return (
        qualified_name.partition("::")[2].strip("_"),
        [argument.name for argument in arguments],
        [argument.name for argument in arguments if argument.is_write],
    )
