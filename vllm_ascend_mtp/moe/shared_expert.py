"""The expert that every token passes through, beside the routed ones."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
import torch_npu
from torch import Tensor

from vllm_ascend_mtp.moe.experts import can_fuse_swiglu, swiglu_to_int8
from vllm_ascend_mtp.quantization.linear import DynamicLinear, multiply_int8


def is_fusable(mlp: torch.nn.Module) -> bool:
    """Whether it is two dynamic int8 layers around SwiGLU, and nothing else."""
    parts = dict(mlp.named_children())
    if parts.keys() != {"gate_up_proj", "act_fn", "down_proj"}:
        return False
    layers: Any = parts["gate_up_proj"], parts["down_proj"]
    plain = all(type(each.quant_method) is DynamicLinear and each.bias is None for each in layers)
    return plain and can_fuse_swiglu(layers[1].input_size_per_partition)


def run_fused(mlp: Any, tokens: Tensor) -> Tensor:
    up = mlp.gate_up_proj
    rows, scales = torch_npu.npu_dynamic_quant(tokens)
    products = torch_npu.npu_quant_matmul(
        rows, up.weight, up.weight_scale, output_dtype=torch.int32
    )
    return multiply_int8(mlp.down_proj, *swiglu_to_int8(products, up.weight_scale[None], scales))


def side_by_side(aside: Callable[[], Tensor], main: Callable[[], Tensor]) -> tuple[Tensor, Tensor]:
    """In an ACL graph `aside` takes a second stream. Launched one by one, it would gain nothing.

    What `aside` reads lives until the streams have joined. The memory of its result is reused only
    on its own stream, hence after the next fork.
    """
    if torch.compiler.is_compiling() or not torch_npu.npu.is_current_stream_capturing():
        return aside(), main()
    first = torch_npu.npu.current_stream()
    second = second_stream(first)
    second.wait_stream(first)
    with torch_npu.npu.stream(second):
        beside = aside()
    results = beside, main()
    first.wait_stream(second)
    return results


@cache
def second_stream(first: torch_npu.npu.Stream) -> torch_npu.npu.Stream:
    """One for each, or a fork from another stream could reuse a result that is not yet read."""
    return torch_npu.npu.Stream()
