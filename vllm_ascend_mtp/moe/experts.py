"""SwiGLU over rows that are sorted by expert, on float, int8 or int4 weights."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
import torch_npu
from torch import Tensor
from torch.nn import Parameter

from vllm_ascend_mtp.config.forms import Form, withdrawn
from vllm_ascend_mtp.quantization.formats import lay_out, scale_bits

COUNTS = 1
"""The operators' code for a list of token counts per expert, as opposed to a cumulative sum."""
_INT4_INPUTS = 64


def can_fuse_swiglu(width: int) -> bool:
    return width % 64 == 0 and width <= 5248 and Form.SWIGLU_TO_INT8 not in withdrawn


def swiglu_to_int8(
    products: Tensor, weight_scales: Tensor, row_scales: Tensor, counts: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Dequantizes an int32 matmul result, applies SwiGLU and quantizes again, in one operator."""
    return torch_npu.npu_dequant_swiglu_quant(
        products,
        weight_scale=weight_scales,
        activation_scale=row_scales[:, None],
        group_index=counts,
        activate_left=True,
        quant_mode=1,
    )


def _swiglu(products: Tensor) -> Tensor:
    if Form.SWIGLU not in withdrawn:
        return torch_npu.npu_swiglu(products)
    gate, up = products.chunk(2, dim=-1)
    return F.silu(gate) * up


class FloatMatrices(torch.nn.Module):
    """One weight matrix for each expert. The constructor changes the weight's layout in place."""

    takes_int8 = False
    scale: Parameter

    def __init__(self, weight: Parameter, tiled: bool) -> None:
        super().__init__()
        lay_out(weight, tiled)
        self.weight = weight

    def forward(self, rows: Tensor, row_scales: Any, counts: Tensor) -> Tensor:
        return self.multiply(rows, counts)

    def multiply(self, rows: Tensor, counts: Tensor, **scaling: Any) -> Tensor:
        return torch_npu.npu_grouped_matmul(
            [rows],
            [self.weight],
            group_list=counts,
            split_item=2,
            group_type=0,
            # The operator wants a running sum for one expert, and there it equals the count.
            group_list_type=COUNTS if len(counts) > 1 else 0,
            **scaling,
        )[0]


class Int8Matrices(FloatMatrices):
    takes_int8 = True

    def __init__(
        self, weight: Parameter, scale: Parameter, dtype: torch.dtype, tiled: bool
    ) -> None:
        super().__init__(weight, tiled)
        self.scale, self.dtype = scale, dtype
        narrow = dtype == torch.bfloat16  # The product wants bf16 scales for a bf16 result.
        self.product_scale = Parameter(scale.to(dtype), requires_grad=False) if narrow else scale

    def forward(self, rows: Tensor, row_scales: Tensor, counts: Tensor) -> Tensor:
        scaling = {"scale": [self.product_scale], "per_token_scale": [row_scales]}
        return self.multiply(rows, counts, **scaling, output_dtype=self.dtype)


class Int4Matrices(FloatMatrices):
    """Each byte of `weight` holds two output channels, the even one in its low half.

    The operator needs a multiple of 64 input channels. It multiplies the weight by `x - 8`, and
    `bias` corrects for that offset.
    """

    takes_int8 = True

    def __init__(
        self, weight: Parameter, scale: Parameter, dtype: torch.dtype, tiled: bool
    ) -> None:
        sums = torch.stack([_channel_sums(packed) for packed in weight])
        padding = -weight.shape[-1] % _INT4_INPUTS
        if padding:
            weight.data = F.pad(weight.data, (0, padding))
        super().__init__(weight, tiled)
        weight.data = weight.data.view(torch.int32)
        self.bias = Parameter(8 * sums * scale, requires_grad=False)
        scale.data = scale_bits(scale.data)[:, None]
        self.scale, self.dtype, self.padding = scale, dtype, padding

    def forward(self, rows: Tensor, row_scales: Tensor, counts: Tensor) -> Tensor:
        if self.padding:
            rows = F.pad(rows, (0, self.padding))
        scaling = {"scale": [self.scale], "bias": [self.bias], "per_token_scale": [row_scales]}
        return self.multiply(rows, counts, **scaling, output_dtype=self.dtype)


def _channel_sums(packed: Tensor) -> Tensor:
    both = packed.float()
    odd = (both / 16).floor()
    even = both - 16 * ((both + 8) / 16).floor()
    return torch.stack([even.sum(dim=1), odd.sum(dim=1)], dim=1).flatten()


def matrices(
    weight: Parameter, scale: Parameter | None, dtype: torch.dtype, nz_mode: int
) -> FloatMatrices:
    """From a weight as loaded, `[experts, out, in]`, and its scales `[experts, out]`."""
    if scale is None:
        return FloatMatrices(weight, tiled=nz_mode > 1)
    if weight.shape[1] == scale.shape[1]:
        return Int8Matrices(weight, scale, dtype, tiled=nz_mode > 0)
    return Int4Matrices(weight, scale, dtype, tiled=nz_mode > 0)


class Experts(torch.nn.Module):
    def __init__(self, up: FloatMatrices, down: FloatMatrices) -> None:
        super().__init__()
        self.up, self.down = up, down
        self.fused = (
            isinstance(up, Int8Matrices)
            and down.takes_int8
            and can_fuse_swiglu(up.weight.shape[2] // 2)
        )

    def forward(
        self, rows: Tensor, row_scales: Tensor, counts: Tensor, full: bool = False
    ) -> Tensor:
        """If `up` takes int8, the rows are int8 with `row_scales`. Otherwise the scales are unused.

        The fused SwiGLU skips the rows past the counts, but it reads int32. If all rows are in use
        (`full`), as in a prefill, separate operators move fewer bytes.
        """
        if self.fused and not full:
            products = self.up.multiply(rows, counts, output_dtype=torch.int32)
            rows, row_scales = swiglu_to_int8(products, self.up.scale, row_scales, counts)
            del products  # The layer's largest tensor.
        else:
            rows = _swiglu(self.up(rows, row_scales, counts))
            if self.down.takes_int8:
                rows, row_scales = torch_npu.npu_dynamic_quant(rows)
        return self.down(rows, row_scales, counts)
