"""The vendor's fused operators: real schemas, strict contracts, fp32 arithmetic on the CPU."""

import functools
import importlib
import pkgutil
from collections.abc import Callable
from typing import Any

from vllm_ascend_mtp.simulator.operators.registry import define_all


@functools.cache
def register() -> dict[str, Callable[..., Any]]:
    """Define the operators under `torch.ops.npu`; return the names that `torch_npu` exports."""
    for module in pkgutil.iter_modules(__path__, f"{__name__}."):
        importlib.import_module(module.name)  # Importing declares the operators.
    return define_all()
