"""Poisons each element of an integer result that the vendor does not guarantee to be exact.

The A2 and A3 kernels of these operators are closed source, so the rules come from ops-math's docs:

- aclnnRemainderTensorTensor promises int32 within 2**24 of zero, and nothing of int64. Floor
  division, which promises nothing, is held to the same.
- aclnnAdds warns that a scalar above 2**24 may be rounded. Subtraction is the same code.
- aclnnCast promises int32 to int8 only within 1920 of zero, and a little more below it.
- No page promises that a product or a cast wraps, nor that 64 bits are multiplied exactly.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from vllm_ascend_mtp.simulator.aten.call import Call

# Takes a call's arguments before it runs. May return a function that poisons its results.
Guard = Callable[[list[Any]], Callable[[list[Tensor]], None] | None]

_FLOAT32_EXACT = 2**24
_INT32_MAX = 2**31 - 1


def guard_for(call: Call, dtype: torch.dtype) -> Guard | None:
    if call.name == "copy":
        return _CASTS.get((getattr(call["src"], "dtype", None), dtype))
    if dtype not in (torch.int32, torch.int64):
        return None
    if call.name in ("add", "sub", "rsub"):
        return None if isinstance(call["other"], Tensor) else _large_scalar
    return _ARITHMETIC.get(call.name)


def _guard(unpromised: Callable[[Any, Any], Any], looks_at_first: bool = True) -> Guard:
    """`unpromised` takes the magnitudes of a call's first two arguments, as numbers or arrays."""

    def guard(arguments: list[Any]) -> Callable[[list[Tensor]], None] | None:
        left, right = arguments[0] if looks_at_first else 0, arguments[1]
        if not unpromised(_peak(left), _peak(right)):
            return None
        mask = unpromised(*(torch.as_tensor(each).double().abs() for each in (left, right)))
        return functools.partial(_poison, mask)

    return guard


def _peak(value: Any) -> int:
    if not isinstance(value, Tensor):
        return abs(value)
    values = value.numpy()
    ends = values.ravel().tolist() if values.size < 64 else [int(values.min()), int(values.max())]
    return max(map(abs, ends), default=0)


def _poison(mask: Tensor, results: list[Tensor]) -> None:
    results[0].masked_fill_(mask, torch.iinfo(results[0].dtype).max)


_large_scalar = _guard(lambda _, other: other > _FLOAT32_EXACT, looks_at_first=False)
_division = _guard(lambda left, right: (left > _FLOAT32_EXACT) | (right > _FLOAT32_EXACT))
_ARITHMETIC = {
    "mul": _guard(lambda left, right: left * right > _INT32_MAX),
    "remainder": _division,
    "fmod": _division,
    "floor_divide": _division,
    "div": _division,
}
_CASTS: dict[tuple[torch.dtype | None, torch.dtype], Guard] = {
    (torch.int64, torch.int32): _guard(lambda _, source: source > _INT32_MAX, looks_at_first=False),
    (torch.int32, torch.int8): _guard(lambda _, source: source >= 1920, looks_at_first=False),
}
