"""How a case is declared, calls the simulator, and compares."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch_npu
from torch import Tensor
from torch.utils._pytree import tree_map_only

from conformance.vendor_tests.checkouts import Checkouts, Source

# The relative tolerance of CANN's own comparisons in bf16, and that format's largest step.
BF16_STEP = 2**-7

Body = Callable[..., None]


@dataclass(frozen=True)
class Case:
    operator: str
    name: str
    source: Source
    body: Body
    settings: dict[str, Any]

    def run(self, checkouts: Checkouts) -> None:
        self.body(self.source.load(checkouts), **self.settings)


declared: list[Case] = []


def golden(operator: str, source: Source, **variants: dict[str, Any]) -> Callable[[Body], Body]:
    """The body takes the vendor's module, then a variant's settings."""

    def declare(body: Body) -> Body:
        for variant, settings in (variants or {"": {}}).items():
            name = f"{body.__name__} {variant}".strip()
            declared.append(Case(operator, name, source, body, settings))
        return body

    return declare


def bf16(*shape: int, spread: float = 1.0) -> Tensor:
    return (torch.randn(shape) * spread).bfloat16()


def angles(*shape: int) -> Tensor:
    """Two tensors that pass for cosines and sines. No relation between them hides a mistake."""
    return (torch.rand(2, *shape) * 2 - 1).bfloat16()


def int8(*shape: int) -> Tensor:
    return torch.randint(-127, 128, shape, dtype=torch.int8)


def scales(*shape: int, around: float) -> Tensor:
    return (torch.rand(shape) + 0.5) * around


def tiled(weight: Tensor) -> Tensor:
    return torch_npu.npu_format_cast(weight.npu(), 29)


def simulate(operator: str, *args: Any, **kwargs: Any) -> Any:
    """Host tensors go to the device, and results come back."""
    args, kwargs = tree_map_only(Tensor, lambda tensor: tensor.npu(), (args, kwargs))
    return tree_map_only(Tensor, Tensor.cpu, getattr(torch_npu, operator)(*args, **kwargs))


def assert_same(actual: Tensor, expected: Any, within: int = 0) -> None:
    """`within=1` is for int8, where a value on a boundary may round either way."""
    expected = torch.as_tensor(expected).double()
    torch.testing.assert_close(actual.cpu().double(), expected, rtol=0, atol=within)


def assert_near(actual: Tensor, expected: Any, tolerance: float = BF16_STEP) -> None:
    """Every value is within `tolerance` of its own size plus the typical one."""
    expected = torch.as_tensor(expected).double()
    typical = float(expected.square().mean().sqrt())
    actual = actual.cpu().double()
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance * typical)
