"""An array that is read and written by slot."""

from __future__ import annotations

import math

import torch
import torch_npu
from torch import Tensor

from vllm_ascend_mtp.config.limits import LARGEST_SCATTERED_ROW


class Store:
    def __init__(self, array: Tensor) -> None:
        self.array = array
        size = math.prod(array.shape[1:])
        page = math.gcd(LARGEST_SCATTERED_ROW, size)
        self._pages = array.view(-1, page)
        self._within = torch.arange(size // page, dtype=torch.int32, device=array.device)

    def read(self, slots: Tensor) -> Tensor:
        return self.array.index_select(0, slots)

    def places(self, slots: Tensor) -> Tensor:
        """For `write`. The last dimension of `slots` becomes `[pages, 1]`."""
        return (slots[..., None] * len(self._within) + self._within).flatten(-2)[..., None]

    def write(self, places: Tensor, values: Tensor) -> None:
        torch_npu.npu_scatter_nd_update_(self._pages, places, values.view(len(places), -1))
