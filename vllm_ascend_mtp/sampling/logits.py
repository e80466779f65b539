"""Metrics of the raw logits."""

import torch
from torch import Tensor


def get_num_nans(logits: Tensor) -> Tensor:
    return logits.isnan().sum(-1, dtype=torch.int32)
