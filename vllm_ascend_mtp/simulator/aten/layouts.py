"""The shapes and strides that send a call to the AI CPU, whatever its dtype.

CANN keeps a few rare forms on the AI cores that are counted here, so the count may be too high.
"""

import math
from itertools import pairwise

import torch
from torch import Tensor

from vllm_ascend_mtp.simulator.aten.call import Call
from vllm_ascend_mtp.simulator.operators.contract import FLOAT, HALF

_UNCASTABLE = {
    (torch.uint8, torch.bool),
    (torch.int16, torch.bool),
    (torch.bool, torch.int16),
    (torch.int16, torch.bfloat16),
    (torch.bfloat16, torch.int16),
}
# The scatter kernel passes over a row at most 50 times, with half of a core's 192 KiB.
_SCATTER_ROW_BYTES = 50 * 96 * 1024


def is_scattered(target: object) -> bool:
    """Whether writing to this view takes the AI CPU. Reading any view stays on the cores.

    Source: ops-math, conversion/contiguous (contiguous.cpp) and conversion/view_copy.
    """
    if not isinstance(target, Tensor) or target.is_cpu or target.is_contiguous():
        return False
    axes = list(zip(target.shape, target.stride(), strict=True))
    if len(_runs(sorted((axis for axis in axes if axis[0] > 1), key=lambda axis: -axis[1]))) == 1:
        return False  # A transpose.
    runs = _runs(axes)
    innermost = runs[0][0]
    if any(stride < innermost for _, stride in runs[1:]):
        return True
    return not (len(runs) == 2 or (len(runs) <= 4 and innermost >= 32))


def _runs(axes: list[tuple[int, int]]) -> list[tuple[int, int]]:
    """Sizes and strides with evenly spaced axes merged, from a dense innermost run outwards."""
    runs = [(1, 1)]
    for size, stride in reversed(axes):
        length, step = runs[-1]
        if stride == length * step:
            runs[-1] = (length * size, step)
        else:
            runs.append((size, stride))
    return runs


def cast(call: Call) -> str | None:
    pair = (getattr(call["src"], "dtype", None), call["self"].dtype)
    return f"from {pair[0]} to {pair[1]}" if pair in _UNCASTABLE else None


def index(call: Call) -> str | None:
    indices = call["indices"]
    # A mask becomes one index vector for each of its axes.
    shapes = {each.shape for each in indices if each is not None and each.dtype != torch.bool}
    if len(shapes) > 1:
        return "with indices of unequal shapes"
    if any(before is not None and after is None for before, after in pairwise(indices)):
        return "with a slice after an index"
    return None


def index_put(call: Call) -> str | None:
    target, indices = call["self"], call["indices"]
    if target.dtype in (torch.int64, torch.uint8) and (
        indices[0] is None
        or indices[0].numel() > 100
        or math.prod(target.shape[len(indices) :]) > 70
        or target.numel() > 5_400_000
    ):
        return f"beyond the size limits for {target.dtype}"
    return index(call)


def gather(call: Call) -> str | None:
    source, indices = call["self"], call["index"]
    if source.dtype in (*FLOAT, torch.int32) and _same_but_for(call["dim"], source, indices):
        return None
    large = source.nbytes > 3000 * 1024 and indices.numel() > 2000
    return "of many elements from a large tensor" if large or source.nbytes >= 2**31 else None


def scatter(call: Call) -> str | None:
    target, indices = call["self"], call["index"]
    if not target.dim():
        return None
    width = target.shape[call["dim"]]
    if target.dtype == torch.bool:
        along_rows = target.dim() == 2 and call["dim"] in (1, -1) and call.name == "scatter"
        return None if along_rows and width < 40_000 and len(indices) >= 48 else "on torch.bool"
    if target.dim() > 2 and not _same_but_for(call["dim"], target, indices):
        return "with an index smaller than its target"
    # The kernel keeps an fp32 copy of a half-precision row, so an element takes 6 bytes.
    if width * (6 if target.dtype in HALF else target.element_size()) <= _SCATTER_ROW_BYTES:
        return None
    # An older AI core kernel accepts slightly longer rows, but copies the whole target.
    small = target.numel() <= 2**21 and indices.numel() <= 5500
    return None if small and target.dtype != torch.bfloat16 else "along a very long axis"


def _same_but_for(dim: int, left: Tensor, right: Tensor) -> bool:
    sizes = enumerate(zip(left.shape, right.shape, strict=False))
    return all(one == other for axis, (one, other) in sizes if axis != dim % left.dim())
