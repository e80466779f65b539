"""Zeroes cache blocks. vLLM's own zeroer is a Triton kernel on raw pointers."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
import torch
import torch_npu
from vllm.utils.torch_utils import async_tensor_h2d

from vllm_ascend_mtp.attention.context import ranges

ZEROED_AT_A_TIME = 8
"""Blocks. As much memory is kept as zeros."""
# A page must fit a vector core's buffer twice over (scatter_nd_update_no_sort.h).
_LARGEST_PAGE = 8192


class BlockZeroer:
    """Zeroes blocks in every layer with one operator, since all caches lie in one allocation."""

    def __init__(self, caches: Sequence[torch.Tensor], zeros: torch.Tensor) -> None:
        """Each cache is `[blocks, parts, ...]`, and a block's part is contiguous."""
        parts = [part for cache in caches for part in cache.unbind(1)]
        facts = np.array([(p.storage_offset(), p.stride(0), p[0].numel()) for p in parts])
        page = math.gcd(_LARGEST_PAGE, *facts.flat)
        firsts, strides, counts = (facts // page).T
        self._pages = ranges(firsts, counts)
        self._strides = np.repeat(strides, counts)
        pages = caches[0].untyped_storage().nbytes() // (page * zeros.element_size())
        self._pool = caches[0].as_strided((pages, page), (page, 1), 0)
        self._zeros = zeros.view(-1, page)

    def zero(self, blocks: list[int]) -> None:
        if not blocks:
            return
        pages = (self._pages + self._strides * np.array(blocks)[:, None]).reshape(-1, 1)
        on_device = async_tensor_h2d(pages, device=self._pool.device, dtype=torch.int32)
        for some in on_device.split(len(self._zeros)):
            torch_npu.npu_scatter_nd_update_(self._pool, some, self._zeros[: len(some)])
