"""RMS norm, alone or after a residual sum."""

import torch
import torch_npu
from typing_extensions import override
from vllm.model_executor.layers.layernorm import RMSNorm

from vllm_ascend_mtp.config.forms import Form, withdrawn


class AscendRMSNorm(RMSNorm):
    @override
    def forward_oot(
        self, x: torch.Tensor, residual: torch.Tensor | None = None
    ) -> torch.Tensor | tuple[torch.Tensor, torch.Tensor]:
        fits = self.variance_size_override is None and self.weight.dtype == x.dtype
        if not fits or Form.NORM in withdrawn:
            return self.forward_native(x, residual)
        if residual is None:
            return torch_npu.npu_rms_norm(x, self.weight, self.variance_epsilon)[0]
        normed, _, total = torch_npu.npu_add_rms_norm(
            x, residual, self.weight, self.variance_epsilon
        )
        return normed, total

    def to_int8(self, x: torch.Tensor, residual: torch.Tensor) -> tuple[torch.Tensor, ...]:
        """The normed sum as int8 rows, their scales, and the sum itself."""
        rows, _, total, scales, _ = torch_npu.npu_add_rms_norm_dynamic_quant(
            x, residual, self.weight, epsilon=self.variance_epsilon, output_mask=[True, False]
        )
        return rows, scales, total
