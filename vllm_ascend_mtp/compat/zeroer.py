"""Zeroes and copies cache blocks. vLLM's own zeroer is a Triton kernel on raw pointers."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
import torch
import torch_npu
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.core.kv_cache_utils import KVCacheBlockCopy

from vllm_ascend_mtp.attention.context import ranges
from vllm_ascend_mtp.config.limits import LARGEST_SCATTERED_ROW

ZEROED_AT_A_TIME = 8
"""How many blocks a launch zeroes or copies. A buffer of zeros of that size stays allocated."""


class BlockZeroer:
    """Zeroes or copies blocks in many layers at once, since all caches lie in one allocation."""

    def __init__(self, caches: Sequence[torch.Tensor], zeros: torch.Tensor) -> None:
        """Each cache is `[blocks, parts, ...]`, and a block's part is contiguous."""
        # Int8 caches and scales get separate pools, or their odd sizes would shrink every page.
        kinds: dict[int, list[torch.Tensor]] = {}
        for cache in caches:
            is_usual = cache.dtype == zeros.dtype and cache.shape[-1] > 1
            kinds.setdefault(0 if is_usual else cache.shape[-1], []).extend(cache.unbind(1))
        self._pools = [_Pool(parts, zeros) for parts in kinds.values()]

    def zero(self, blocks: list[int]) -> None:
        for pool in self._pools if blocks else ():
            pool.zero(blocks)

    def copy(self, pairs: Sequence[KVCacheBlockCopy]) -> None:
        for pool in self._pools:
            pool.copy(pairs)


class _Pool:
    def __init__(self, parts: list[torch.Tensor], zeros: torch.Tensor) -> None:
        parts = [part.view(zeros.dtype) for part in parts]
        facts = np.array([(p.storage_offset(), p.stride(0), p[0].numel()) for p in parts])
        start = int(facts[:, 0].min())
        facts[:, 0] -= start
        page = math.gcd(LARGEST_SCATTERED_ROW, *facts.flat)
        firsts, strides, counts = (facts // page).T
        self._pages = ranges(firsts, counts)
        self._strides = np.repeat(strides, counts)
        pages = (parts[0].untyped_storage().nbytes() // zeros.element_size() - start) // page
        self._pool = parts[0].as_strided((pages, page), (page, 1), start)
        self._zeros = zeros[: len(zeros) // page * page].view(-1, page)

    def zero(self, blocks: list[int]) -> None:
        pages = (self._pages + self._strides * np.array(blocks)[:, None]).reshape(-1, 1)
        on_device = async_tensor_h2d(pages, device=self._pool.device, dtype=torch.int32)
        for some in on_device.split(len(self._zeros)):
            torch_npu.npu_scatter_nd_update_(self._pool, some, self._zeros[: len(some)])

    def copy(self, pairs: Sequence[KVCacheBlockCopy]) -> None:
        blocks = np.ascontiguousarray(np.transpose(pairs))
        pages = self._pages + self._strides * blocks[:, :, None]
        sources, targets = async_tensor_h2d(pages, device=self._pool.device, dtype=torch.int32)
        # A few blocks at a time, since the gathered pages take memory.
        for first in range(0, len(pairs), ZEROED_AT_A_TIME):
            some = slice(first, first + ZEROED_AT_A_TIME)
            gathered = self._pool.index_select(0, sources[some].flatten())
            torch_npu.npu_scatter_nd_update_(self._pool, targets[some].view(-1, 1), gathered)
