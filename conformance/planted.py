"""Mistakes made on purpose. They are scanned and recorded as the plugin is, and must be caught."""

import torch
import torch_npu


def wrong_keyword(x: torch.Tensor) -> None:
    torch_npu.npu_rms_norm(x, x[0], eps=1e-6)


def fallback_operator(x: torch.Tensor) -> None:
    torch.fmax(x, x)
