"""Integer results that no source promises are poisoned, element by element.

The A2 and A3 kernels of these operators are closed, so their pages in ops-math are all there is:

- aclnnRemainderTensorTensor promises int32 within 2**24 of zero, and nothing of int64. Floor
  division, which promises nothing, is held to the same.
- aclnnAdds warns that a scalar above 2**24 may be rounded. Subtraction is the same code.
- aclnnCast promises int32 to int8 between -2048 and 1920.
- No page promises that a product or a cast wraps, nor that 64 bits are multiplied exactly.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from vllm_ascend_mtp.simulator.aten.call import Call

# Takes a call's arguments before it runs. May return a function that spoils its results.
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


def _guard(unpromised: Callable[[Any, Any], Any]) -> Guard:
    """`unpromised` takes a call's first two arguments as arrays or numbers, and gives a mask."""

    def guard(arguments: list[Any]) -> Callable[[list[Tensor]], None] | None:
        mask = unpromised(*map(_array, arguments[:2]))
        return functools.partial(_poison, mask) if np.count_nonzero(mask) else None

    return guard


def _array(value: Any) -> Any:
    return value.numpy() if isinstance(value, Tensor) else value


def _poison(mask: Any, results: list[Tensor]) -> None:
    results[0].masked_fill_(torch.as_tensor(mask), torch.iinfo(results[0].dtype).max)


def _size(value: Any) -> Any:
    return np.abs(value, dtype=np.float64)


_large_scalar = _guard(lambda _, other: abs(other) > _FLOAT32_EXACT)
_division = _guard(lambda left, right: np.maximum(_size(left), _size(right)) > _FLOAT32_EXACT)
_ARITHMETIC = {
    "mul": _guard(lambda left, right: _size(left) * _size(right) > _INT32_MAX),
    "remainder": _division,
    "fmod": _division,
    "floor_divide": _division,
    "div": _division,
}
_CASTS: dict[tuple[torch.dtype | None, torch.dtype], Guard] = {
    (torch.int64, torch.int32): _guard(lambda _, source: source != source.astype(np.int32)),
    (torch.int32, torch.int8): _guard(lambda _, source: (source <= -2048) | (source >= 1920)),
}
