"""One use of the device, with what it should compute."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

Mode = Literal["acl", "torchair"]
Inputs = dict[str, Any]
Outputs = Tensor | tuple[Tensor, ...]

UPGRADE = "Upgrade CANN and its operator package. If that does not help, report `doctor --json`."


@dataclass(frozen=True)
class KeyLengths:
    """An input that `run` receives as paged attention over keys of these lengths."""

    values: list[int]


@dataclass(frozen=True)
class Weights:
    """An input that `run` receives prepared, as at load. All trials use the same weights."""

    tensors: tuple[Tensor, ...]
    prepare: Callable[..., Any]


@dataclass(frozen=True)
class Case:
    name: str
    inputs: Callable[[int], Inputs]
    """Host tensors for a numbered trial. Their values differ between trials; shapes do not."""
    run: Callable[..., Outputs]
    """Takes the inputs by name, on the device."""
    reference: Callable[..., Outputs]
    """Takes them on the host, floats in fp32. NaN in its result accepts any value."""
    graphs: tuple[Mode, ...] = ("acl", "torchair")
    """The graph modes that use this form. Prefill is in neither."""
    remedy: str = UPGRADE
    rounds_to_int8: bool = False
    """Activations are quantized on the way, which the reference does not imitate."""


def half(*shape: int) -> Tensor:
    return torch.randn(shape).bfloat16()
