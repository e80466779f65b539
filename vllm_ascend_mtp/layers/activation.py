"""SwiGLU."""

import torch
import torch_npu
from typing_extensions import override
from vllm.model_executor.layers.activation import SiluAndMul

from vllm_ascend_mtp.config.forms import Form, withdrawn


class AscendSiluAndMul(SiluAndMul):
    @override
    def forward_oot(self, x: torch.Tensor) -> torch.Tensor:
        if Form.SWIGLU in withdrawn:
            return self.forward_native(x)
        return torch_npu.npu_swiglu(x.contiguous())
