"""The weights of quantized experts. `moe/experts.py` runs them."""

from __future__ import annotations

from typing import Any

import torch
from typing_extensions import override
from vllm.model_executor.layers.fused_moe.config import FusedMoEConfig
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts

from vllm_ascend_mtp.quantization.description import Form
from vllm_ascend_mtp.quantization.linear import add_parameter


def projections(layer: RoutedExperts) -> dict[str, list[str]]:
    """The names of the checkpoint's layers that make up `w13` and `w2`, for all experts."""
    experts = range(layer.moe_config.num_logical_experts)
    parts = {
        "w13": (layer.ckpt_gate_proj_name, layer.ckpt_up_proj_name),
        "w2": (layer.ckpt_down_proj_name,),
    }
    return {
        matrix: [f"{layer.layer_name}.{expert}.{name}" for expert in experts for name in names]
        for matrix, names in parts.items()
    }


class QuantizedExperts(FusedMoEMethodBase):
    def __init__(self, moe: FusedMoEConfig, forms: dict[str, Form]) -> None:
        super().__init__(moe)
        self.forms = forms

    @property
    @override
    def supports_eplb(self) -> bool:
        return True

    @override
    def create_weights(
        self,
        layer: RoutedExperts,
        num_experts: int,
        hidden_size: int,
        intermediate_size_per_partition: int,
        params_dtype: torch.dtype,
        **more: Any,
    ) -> None:
        width, loading = intermediate_size_per_partition, {"weight_loader": more["weight_loader"]}
        sizes = {"w13": (2 * width, hidden_size), "w2": (hidden_size, width)}
        for matrix, (outputs, inputs) in sizes.items():
            form = self.forms[matrix]
            shape = num_experts, outputs // 2 if form is Form.INT4 else outputs, inputs
            dtype = params_dtype if form is Form.FLOAT else torch.int8
            add_parameter(layer, f"{matrix}_weight", shape, dtype, **loading)
            if form is not Form.FLOAT:
                name, rows = f"{matrix}_weight_scale", (num_experts, outputs)
                add_parameter(layer, name, rows, torch.float32, quant_method="channel", **loading)

    @override
    def get_fused_moe_quant_config(self, layer: RoutedExperts) -> None:
        """Return None, since only vLLM's own MoE kernels read this config."""
