"""Linear layers with int8 weights.

After loading, the float weight is `(weight * weight_scale).T`.
"""

from __future__ import annotations

from typing import Any

import torch
import torch_npu
from typing_extensions import override
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.linear import LinearMethodBase, RowParallelLinear

from vllm_ascend_mtp.config.settings import Settings
from vllm_ascend_mtp.quantization.description import Form
from vllm_ascend_mtp.quantization.formats import lay_out, scale_bits, to_nd


def float_weight(layer: Any) -> torch.Tensor:
    """Any loaded linear layer's weight, `[out, in]` in the model's dtype."""
    if layer.weight.dtype != torch.int8:
        return layer.weight
    return (to_nd(layer.weight.data) * layer.weight_scale).T.to(layer.params_dtype).contiguous()


def add_parameter(
    layer: torch.nn.Module, name: str, shape: tuple[int, ...], dtype: torch.dtype, **attributes: Any
) -> None:
    """The attributes are those that vLLM's weight loaders read."""
    parameter = torch.nn.Parameter(torch.empty(shape, dtype=dtype), requires_grad=False)
    vars(parameter).update(attributes)
    layer.register_parameter(name, parameter)


class DynamicLinear(LinearMethodBase):
    form = Form.DYNAMIC

    def __init__(self) -> None:
        self._tiled = Settings.of(get_current_vllm_config()).weight_nz_mode > 0

    @override
    def create_weights(
        self,
        layer: torch.nn.Module,
        input_size_per_partition: int,
        output_partition_sizes: list[int],
        input_size: int,
        output_size: int,
        params_dtype: torch.dtype,
        **loading: Any,
    ) -> None:
        shape = sum(output_partition_sizes), input_size_per_partition
        add_parameter(layer, "weight", shape, torch.int8, output_dim=0, input_dim=1, **loading)
        add_parameter(layer, "weight_scale", shape[:1], torch.float32, output_dim=0, **loading)

    @override
    def process_weights_after_loading(self, layer: Any) -> None:
        lay_out(layer.weight, self._tiled)
        if layer.bias is not None:  # The operator takes no fp16 bias.
            layer.bias.data = layer.bias.data.float()

    @override
    def apply(self, layer: Any, x: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        rows, scales = torch_npu.npu_dynamic_quant(x)
        return multiply_int8(layer, rows, scales, bias)


def multiply_int8(
    layer: Any, rows: torch.Tensor, scales: torch.Tensor, bias: torch.Tensor | None = None
) -> torch.Tensor:
    return torch_npu.npu_quant_matmul(
        rows,
        layer.weight,
        layer.weight_scale,
        pertoken_scale=scales,
        bias=bias,
        output_dtype=layer.params_dtype,
    )


class StaticLinear(DynamicLinear):
    """Int8 with a fixed input scale. `quant_bias` is loaded without the input offset's term."""

    form = Form.STATIC

    @override
    def create_weights(self, layer: Any, *sizes: Any, **more: Any) -> None:
        super().create_weights(layer, *sizes, **more)
        by_channel = {"output_dim": 0, "weight_loader": more["weight_loader"]}
        add_parameter(layer, "quant_bias", layer.weight_scale.shape, torch.int32, **by_channel)
        for name in ("input_scale", "input_offset"):
            add_parameter(layer, name, (1,), torch.float32, weight_loader=_load_whole)
        layer.input_scale.dummy_weight_value = 1
        layer.quant_bias.dummy_weight_value = 0

    @override
    def process_weights_after_loading(self, layer: Any) -> None:
        dtype, width = layer.params_dtype, layer.weight.shape[1]
        reciprocal, offset = layer.input_scale.reciprocal().to(dtype), layer.input_offset.to(dtype)
        # Dividing by the rounded reciprocal makes up for its rounding.
        scale = layer.weight_scale / reciprocal.float()
        layer.deq_scale = _frozen(scale_bits(scale) if dtype == torch.float16 else scale)
        layer.input_reciprocal = _frozen(reciprocal.repeat(width))
        layer.input_offset.data = offset.repeat(width)
        if isinstance(layer, RowParallelLinear) and layer.tp_rank > 0:
            layer.quant_bias.zero_()
        # Each rank subtracts the offset's term from its own partial sum, before that is rounded.
        layer.quant_bias.sub_(offset_products(layer.weight, offset))
        super().process_weights_after_loading(layer)

    @override
    def apply(self, layer: Any, x: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        rows = torch_npu.npu_quantize(
            x, layer.input_reciprocal, layer.input_offset, torch.qint8, axis=-1, div_mode=False
        )
        return torch_npu.npu_quant_matmul(
            rows, layer.weight, layer.deq_scale, bias=layer.quant_bias, output_dtype=x.dtype
        )


def offset_products(weight: torch.Tensor, offset: torch.Tensor) -> torch.Tensor:
    """What the input offset adds to each output. Rows are cast in chunks, to save memory."""
    sums = torch.cat([rows.float().sum(dim=1) for rows in weight.split(1024)])
    return (sums * offset.float()).round().int()


def _frozen(tensor: torch.Tensor) -> torch.nn.Parameter:
    return torch.nn.Parameter(tensor, requires_grad=False)


def _load_whole(parameter: torch.Tensor, value: torch.Tensor, part: object = None) -> None:
    parameter.data.copy_(value)
