"""The expert that every token passes through, beside the routed ones."""

from __future__ import annotations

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
