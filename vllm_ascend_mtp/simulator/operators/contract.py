"""The argument checks that operators share, and the poison values for undefined outputs."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from vllm_ascend_mtp.simulator.rules import ContractError, report

HALF = (torch.bfloat16, torch.float16)
FLOAT = (*HALF, torch.float32)
FP32 = (torch.float32,)
FP16 = (torch.float16,)
BF16 = (torch.bfloat16,)
INT8 = (torch.int8,)
INT32 = (torch.int32,)
INT64 = (torch.int64,)


@dataclass(frozen=True)
class Contract:
    """Checks on behalf of one operator. A message is only formatted once its rule is broken."""

    operator: str
    source: str
    # True in the Meta kernel, which returns before the first line that reads a tensor's contents.
    shapes_only: bool

    def error(self, rule: str, source: str | None = None) -> ContractError:
        return ContractError(f"{self.operator}: {rule}", source or self.source)

    def require(
        self, condition: object, rule: str, *values: object, source: str | None = None
    ) -> None:
        if not condition:
            report(self.error(rule.format(*values), source))

    def one_of(self, name: str, value: object, allowed: Collection[object]) -> None:
        if value not in allowed:
            report(self.error(f"{name} must be one of {tuple(allowed)}, got {value!r}"))

    def simulated(self, name: str, value: object, known: Collection[object]) -> None:
        """Refuse a setting that the hardware may have but whose behaviour is not modelled."""
        if value not in known:
            report(self.error(f"{name}={value!r} is not simulated, only {tuple(known)}"))

    def between(self, name: str, value: int, low: int, high: int) -> None:
        if not low <= value <= high:
            report(self.error(f"{name} must be in {low}..{high}, got {value}"))

    def tensor(
        self,
        name: str,
        tensor: Tensor,
        dtypes: Collection[torch.dtype],
        shape: Sequence[int | None] | None = None,
        *,
        contiguous: bool = False,
        nonempty: bool = False,
    ) -> None:
        """Check a tensor's metadata. None in `shape` stands for any size."""
        if tensor.dtype not in dtypes:
            expected = " or ".join(map(str, dtypes))
            report(self.error(f"{name} must have dtype {expected}, got {tensor.dtype}"))
        if shape is not None and not _fits(tensor.shape, shape):
            expected = ", ".join("*" if size is None else str(size) for size in shape)
            report(self.error(f"{name} must have shape [{expected}], got {list(tensor.shape)}"))
        if contiguous and not tensor.is_contiguous():
            report(self.error(f"{name} must be contiguous, got strides {tensor.stride()}"))
        if nonempty and tensor.numel() == 0:
            report(self.error(f"{name} must not be empty, got shape {list(tensor.shape)}"))

    def indices(self, name: str, values: Sequence[int], low: int, high: int) -> None:
        """Check that every value lies in `low..high`, both included."""
        if values and (min(values) < low or max(values) > high):
            stray = next(value for value in values if not low <= value <= high)
            report(self.error(f"{name} must be in {low}..{high}, got {stray}"))


def _fits(shape: Sequence[int], pattern: Sequence[int | None]) -> bool:
    if len(shape) != len(pattern):
        return False
    for size, expected in zip(shape, pattern, strict=True):
        if expected is not None and size != expected:
            return False
    return True


def undefined(like: Tensor, shape: Sequence[int], dtype: torch.dtype | None = None) -> Tensor:
    """A poisoned tensor, filled with NaN or with an integer that is too large to be an index."""
    dtype = dtype or like.dtype
    poison = torch.nan if dtype.is_floating_point else torch.iinfo(dtype).max
    return like.new_full(shape, poison, dtype=dtype)


def align(size: int, multiple: int) -> int:
    return (size + multiple - 1) // multiple * multiple
