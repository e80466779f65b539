"""One operator call, with the bytes of each of its arguments."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

RESULTS = "results"
_OVERWRITES = ("copy_", "fill_", "zero_")


@dataclass
class Call:
    name: str
    arguments: dict[str, Any]
    results: list[Tensor]
    bytes: dict[str, float]
    """The bytes moved for each argument, and for all results under the key `RESULTS`."""
    half_flops: float = 0.0
    """An int8 operation counts as half of one."""
    rows: float = 0.0
    """For an expert operator, the rows that hold a token. For the delta rule, the chunks."""
    experts: float = 0.0
    """For an expert operator, the number of experts that receive a token."""
    lengths: tuple[Any, Any] = ((), ())
    """For attention, each request's query length and key length."""
    ranks: int = 1
    sent: float = 0.0

    def __getitem__(self, name: str) -> Any:
        return self.arguments[name]

    def scale(self, names: tuple[str, ...], share: float) -> None:
        for name in self.bytes.keys() & names:
            self.bytes[name] *= share

    def touch_entries(self, names: tuple[str, ...], entries: float) -> None:
        """Count only `entries` tokens of each named paged cache.

        A cache is `[blocks, block size, ...]` or `[blocks, 1, strips, block size, strip]`.
        """
        for name in self.bytes.keys() & names:
            if (cache := self[name]).numel():
                block_size = cache.shape[3 if cache.dim() == 5 else 1]
                self.bytes[name] = entries * (cache[0].nbytes // block_size)


def describe(operator: str, overload: str, values: list[Any], results: list[Any]) -> Call:
    name, formals = _signature(operator, overload)
    arguments = dict(zip(formals, values, strict=True))
    sizes: dict[str, float] = {}
    addresses: set[int] = set()
    for formal, value in arguments.items():
        if tensors := {tensor.data_ptr(): tensor for tensor in tensors_in(value)}:
            addresses.update(tensors)
            sizes[formal] = formals[formal] * sum(map(footprint, tensors.values()))
    if "value" in sizes and "key" in sizes and _values_are_keys(arguments):
        del sizes["value"]
    fresh = [tensor for tensor in tensors_in(results) if tensor.data_ptr() not in addresses]
    sizes[RESULTS] = sum(tensor.nbytes for tensor in fresh)
    return Call(name, arguments, fresh, sizes)


def _values_are_keys(arguments: dict[str, Any]) -> bool:
    return arguments["key"].data_ptr() == arguments["value"].data_ptr()


@functools.cache
def _signature(operator: str, overload: str) -> tuple[str, dict[str, int]]:
    """The operator's short name, and the number of memory passes over each argument."""
    name = operator.partition("::")[2]
    passes = {}
    for formal in torch._C._get_schema(operator, overload).arguments:
        updated = formal.name == "self" and name.endswith("_") and name not in _OVERWRITES
        passes[formal.name] = 2 if updated else 1
    return name, passes


def tensors_in(value: Any) -> list[Tensor]:
    if isinstance(value, Tensor):
        return [value]
    if isinstance(value, list) and value and not isinstance(value[0], int):
        return [tensor for item in value for tensor in tensors_in(item)]
    return []


def footprint(tensor: Tensor) -> int:
    """A broadcast axis costs nothing."""
    if 0 not in (strides := tensor.stride()):
        return tensor.nbytes
    sizes = (
        size if stride else min(size, 1) for size, stride in zip(tensor.shape, strides, strict=True)
    )
    return math.prod(sizes) * tensor.element_size()
