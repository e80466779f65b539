"""Watches the calls of one simulated operator, and can make its results wrong."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from vllm_ascend_mtp.simulator.rules import ContractError

# The loosest bound in the vendor's tests of these operators is 4%.
_FACTOR = 1.0625


class Watched:
    """Stands where `torch_npu` exports the operator."""

    def __init__(self, operator: Callable[..., Any], name: str, planted: bool) -> None:
        self.name, self._operator, self._planted = name, operator, planted
        self._schema = getattr(torch.ops.npu, name).default._schema
        self.answered = False
        self.refusal: ContractError | None = None

    def __getattr__(self, overload: str) -> Any:
        return getattr(self._operator, overload)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        written = self._written(args, kwargs) if self._planted else []
        before = [tensor.cpu() for tensor in written]
        try:
            results = self._operator(*args, **kwargs)
        except ContractError as error:
            self.refusal = self.refusal or error
            raise
        self.answered = True
        for tensor, old in zip(written, before, strict=True):
            new = tensor.cpu()
            tensor.copy_(torch.where(new == old, old, _wrong(new)))
        first = results[0] if isinstance(results, list | tuple) else results
        if self._planted and not written:
            first.copy_(_wrong(first.cpu()))
        return results

    def _written(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
        parameters = self._schema.arguments
        given = dict(zip((each.name for each in parameters), args, strict=False)) | kwargs
        return [given[each.name] for each in parameters if each.is_write and each.name in given]


def _wrong(values: Tensor) -> Tensor:
    return values * _FACTOR if values.is_floating_point() else values.roll(1)
