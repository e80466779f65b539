"""The vendor's fused operators: real schemas, strict contracts, fp32 arithmetic on the CPU."""

import functools
from collections.abc import Callable
from typing import Any

from vllm_ascend_mtp.simulator.operators import (  # noqa: F401  (importing declares the operators)
    attention,
    cache,
    expert_parallel,
    matmul,
    merge,
    norms,
    rope,
    routing,
    sampling,
)
from vllm_ascend_mtp.simulator.operators.registry import define_all


@functools.cache
def register() -> dict[str, Callable[..., Any]]:
    """Define the operators under `torch.ops.npu`; return the names that `torch_npu` exports."""
    return define_all()
