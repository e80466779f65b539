"""RMS norm, alone or after a residual sum."""

import torch
import torch_npu
from typing_extensions import override
from vllm import ir
from vllm.model_executor.layers.layernorm import GemmaRMSNorm, RMSNorm
from vllm.model_executor.model_loader.weight_utils import default_weight_loader

from vllm_ascend_mtp.config.forms import Form, withdrawn


class AscendRMSNorm(RMSNorm):
    @override
    def forward_oot(
        self, x: torch.Tensor, residual: torch.Tensor | None = None
    ) -> torch.Tensor | tuple[torch.Tensor, torch.Tensor]:
        fits = self.variance_size_override is None and self.weight.dtype == x.dtype
        if not fits or Form.NORM in withdrawn:
            return self.forward_native(x, residual)
        return _fused(x, residual, self.weight, self.variance_epsilon)

    def to_int8(self, x: torch.Tensor, residual: torch.Tensor) -> tuple[torch.Tensor, ...]:
        """The normed sum as int8 rows, their scales, and the sum itself."""
        rows, _, total, scales, _ = torch_npu.npu_add_rms_norm_dynamic_quant(
            x, residual, self.weight, epsilon=self.variance_epsilon, output_mask=[True, False]
        )
        return rows, scales, total


class AscendOffsetNorm(GemmaRMSNorm):
    """The checkpoint stores each weight minus 1, so 1 is added on load for the fused operators."""

    @override
    def __init__(self, hidden_size: int, eps: float = 1e-6) -> None:
        super().__init__(hidden_size, eps)
        self.weight.weight_loader = lambda gain, held: default_weight_loader(gain, held.float() + 1)
        self.weight.dummy_weight_value = 1.0

    @override
    def forward_oot(
        self, x: torch.Tensor, residual: torch.Tensor | None = None
    ) -> torch.Tensor | tuple[torch.Tensor, torch.Tensor]:
        if Form.NORM not in withdrawn:
            return _fused(x, residual, self.weight, self.variance_epsilon)
        if residual is None:
            return ir.ops.rms_norm(x, self.weight, self.variance_epsilon)
        return ir.ops.fused_add_rms_norm(x, residual, self.weight, self.variance_epsilon)


def _fused(
    x: torch.Tensor, residual: torch.Tensor | None, gain: torch.Tensor, epsilon: float
) -> torch.Tensor | tuple[torch.Tensor, torch.Tensor]:
    if residual is None:
        return torch_npu.npu_rms_norm(x, gain, epsilon)[0]
    normed, _, total = torch_npu.npu_add_rms_norm(x, residual, gain, epsilon)
    return normed, total
