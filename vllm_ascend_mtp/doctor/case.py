"""One use of the device, with what it should compute."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

Inputs = dict[str, Any]
Outputs = Tensor | tuple[Tensor, ...]

UPGRADE = "Upgrade CANN and its operator package. If that does not help, report `doctor --json`."


@dataclass(frozen=True)
class KeyLengths:
    """An input that `run` receives as paged attention over keys of these lengths."""

    values: list[int]


@dataclass(frozen=True)
class Case:
    name: str
    inputs: Callable[[int], Inputs]
    """Host tensors for a numbered trial. Their values differ between trials; shapes do not."""
    run: Callable[..., Outputs]
    """Takes the inputs by name, on the device."""
    reference: Callable[..., Outputs]
    """Takes them on the host, floats in fp32. NaN in its result accepts any value."""
    in_graphs: bool = True
    """False for a form that only prefill uses."""
    remedy: str = UPGRADE


def half(*shape: int) -> Tensor:
    return torch.randn(shape).bfloat16()
