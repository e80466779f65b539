"""MLA's projections, norms, rope and cache write as one operator, for the sizes that it takes."""

from __future__ import annotations

from typing import Any

import torch
import torch_npu
from torch import Tensor
from vllm.model_executor.layers.mla import MLAModules

from vllm_ascend_mtp.attention.fused import Queries
from vllm_ascend_mtp.attention.indexer import Rows
from vllm_ascend_mtp.attention.latents import Latents
from vllm_ascend_mtp.config.forms import Form, withdrawn
from vllm_ascend_mtp.quantization.formats import to_nd, to_nz

_HIDDEN_SIZES = (1024, 2048, 3072, 4096, 5120, 6144, 7168, 7680, 8192)
_QUERY_RANKS = (1536, 2048)
_HEADS = (1, 2, 4, 8, 16, 32, 64, 128)

Quantized = tuple[Tensor, Tensor]
"""Int8 rows, and an fp32 scale for each."""


def fits_prolog(parts: MLAModules, heads: int, cache: Latents) -> bool:
    down, up = parts.fused_qkv_a_proj, parts.q_b_proj
    if down is None or down.bias is not None or down.tp_size > 1:
        return False
    sizes = down.input_size in _HIDDEN_SIZES and up.input_size in _QUERY_RANKS and heads in _HEADS
    int8_down, int8_up = (each.weight.dtype == torch.int8 for each in (down, up))
    return sizes and int8_up >= int8_down and int8_up + int8_down >= cache.int8_matrices


class Tiled(torch.nn.Module):
    """An `[in, out]` matrix in the NZ format. An int8 one has a `[1, out]` scale."""

    def __init__(self, weight: Tensor, scale: Tensor | None) -> None:
        super().__init__()
        self.weight = torch.nn.Parameter(to_nz(weight), requires_grad=False)
        self.scale = None if scale is None else torch.nn.Parameter(scale, requires_grad=False)

    @classmethod
    def take(cls, layer: Any, widths: list[int]) -> list[Tiled]:
        """Splits a linear layer's weight by outputs, and empties the layer to avoid a duplicate."""
        weight, layer.weight.data = layer.weight.data, layer.weight.new_empty(0)
        if weight.dtype != torch.int8:
            return [cls(part.T, None) for part in weight.split(widths)]
        parts = zip(to_nd(weight).split(widths, 1), layer.weight_scale.split(widths), strict=True)
        return [cls(part, scale[None].clone()) for part, scale in parts]

    def prepare(self, x: Tensor, quantized: Quantized | None = None) -> Rows:
        if self.scale is None:
            return Rows(x.contiguous())
        return Rows(*(quantized or torch_npu.npu_dynamic_quant(x)))

    def forward(self, rows: Tensor, row_scales: Tensor | None) -> Tensor:
        if self.scale is None:
            return rows @ self.weight
        return torch_npu.npu_quant_matmul(
            rows, self.weight, self.scale[0], pertoken_scale=row_scales, output_dtype=torch.bfloat16
        )


class Prolog(torch.nn.Module):
    """Owns the three projection weights, so it also runs them where the fused operator cannot."""

    def __init__(self, parts: MLAModules) -> None:
        super().__init__()
        down, up = parts.fused_qkv_a_proj, parts.q_b_proj
        self.query_down, self.entry_down = Tiled.take(down, down.output_sizes)
        (self.query_up,) = Tiled.take(up, [up.output_size_per_partition])
        self._parts = parts

    def project(self, rows: Rows) -> tuple[Tensor, Tensor, Rows]:
        """The unfused path. Returns the queries, the compressed KV and the query latent."""
        latent = self._normed(self.query_down(*rows))
        return self.query_up(*latent), self.entry_down(*rows), latent

    def _normed(self, latent: Tensor) -> Rows:
        norm = self._parts.q_a_layernorm
        if self.query_up.scale is None or Form.NORM_TO_INT8 in withdrawn:
            return self.query_up.prepare(norm(latent))
        # The fused operator normalizes a sum. `latent + latent` gives the same result as `latent`
        # if epsilon is four times as large.
        rows, _, _, scales, _ = torch_npu.npu_add_rms_norm_dynamic_quant(
            latent,
            latent,
            norm.weight,
            epsilon=4 * norm.variance_epsilon,
            output_mask=[True, False],
        )
        return Rows(rows, scales)

    def forward(
        self,
        inputs: Rows,
        key_up: Tensor,
        cos_sin: list[Tensor],
        slots: Tensor,
        cache: Latents,
        with_latent: bool,
    ) -> tuple[Queries, Rows]:
        """Writes the cache. Returns the absorbed queries and, if asked, the query latent."""
        rows, row_scales = inputs
        cos, sin = (part.flatten(1) for part in cos_sin)
        query_norm, entry_norm = self._parts.q_a_layernorm, self._parts.kv_a_layernorm
        caches, options = cache.for_prolog()
        query, query_rope, query_scales, latent, latent_scales = torch_npu.npu_mla_prolog_v3(
            rows,
            self.query_down.weight,
            self.query_up.weight,
            key_up,
            self.entry_down.weight,
            query_norm.weight,
            entry_norm.weight,
            sin,
            cos,
            *caches,
            cache_index=slots,
            dequant_scale_x=None if row_scales is None else row_scales[:, None],
            dequant_scale_w_dq=self.query_down.scale,
            dequant_scale_w_uq_qr=self.query_up.scale,
            dequant_scale_w_dkv_kr=self.entry_down.scale,
            rmsnorm_epsilon_cq=query_norm.variance_epsilon,
            rmsnorm_epsilon_ckv=entry_norm.variance_epsilon,
            query_norm_flag=with_latent,
            weight_quant_mode=(self.query_up.scale is not None) + (row_scales is not None),
            **options,
        )
        scales = None if self.query_up.scale is None else latent_scales.view(-1)
        queries = Queries(query, query_rope, query_scales if query.dtype == torch.int8 else None)
        return queries, Rows(latent, scales)
