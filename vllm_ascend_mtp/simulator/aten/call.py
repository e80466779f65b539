"""One ATen call, and the ways in which operators choose the dtype that they compute in."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

# A dtype argument arrives as its number in c10::ScalarType.
_BY_NUMBER = {
    **dict(enumerate((torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64))),
    5: torch.float16,
    6: torch.float32,
    7: torch.float64,
    **dict(enumerate((torch.complex32, torch.complex64, torch.complex128), start=8)),
    11: torch.bool,
    15: torch.bfloat16,
}


@dataclass(frozen=True)
class Call:
    name: str
    overload: str
    # In the schema's order. A Python number stays one, even where the schema says Tensor.
    arguments: dict[str, Any]

    def __getitem__(self, argument: str) -> Any:
        return self.arguments.get(argument)


def first(call: Call) -> torch.dtype:
    value = next(iter(call.arguments.values()))
    return (value[0] if isinstance(value, list) else value).dtype


def promoted(call: Call) -> torch.dtype:
    other = call["exponent"] if call.name == "pow" else call["other"]
    return first(call) if other is None else torch.result_type(call["self"], other)


def quotient(call: Call) -> torch.dtype:
    return promoted(call) if call["rounding_mode"] else torch.float32


def accumulated(call: Call) -> torch.dtype:
    if isinstance(call["out"], Tensor):
        return call["out"].dtype
    if call["dtype"] is not None:
        return _BY_NUMBER[call["dtype"]]
    return first(call) if first(call).is_floating_point else torch.int64


def output(call: Call) -> torch.dtype:
    return call["out"].dtype


def as_float(call: Call) -> torch.dtype:
    """For operators that have no AI CPU path, or that cast integers to fp32 first."""
    return torch.float32
