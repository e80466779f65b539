"""Copies KV cache blocks.

vLLM indexes each layer's strided cache, for which an NPU would copy the entire cache.
"""

from collections.abc import Iterable, Sequence

import numpy as np
import torch
import torch_npu
from torch.utils.weak import WeakTensorKeyDictionary
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.core.kv_cache_utils import KVCacheBlockCopy

from vllm_ascend_mtp.compat.zeroer import ZEROED_AT_A_TIME, BlockZeroer


class _BlockCopier(BlockZeroer):
    """Reuses the zeroer's page layout, so that one gather and one scatter cover many layers."""

    def copy(self, pairs: Sequence[KVCacheBlockCopy]) -> None:
        for pool in self._pools:
            blocks = np.ascontiguousarray(np.transpose(pairs))
            pages = pool._pages + pool._strides * blocks[:, :, None]
            sources, targets = async_tensor_h2d(pages, device=pool._pool.device, dtype=torch.int32)
            # A few blocks at a time, since the gathered pages take memory.
            for first in range(0, len(pairs), ZEROED_AT_A_TIME):
                some = slice(first, first + ZEROED_AT_A_TIME)
                gathered = pool._pool.index_select(0, sources[some].flatten())
                torch_npu.npu_scatter_nd_update_(pool._pool, targets[some].view(-1, 1), gathered)


_copiers = WeakTensorKeyDictionary()
"""One copier for each model, keyed by its first layer's cache."""


def copy_kv_cache_blocks_inplace(
    kv_caches: Iterable[torch.Tensor],
    num_blocks: int,
    kv_cache_block_copies: Sequence[KVCacheBlockCopy],
) -> None:
    caches = list(kv_caches)
    assert len(caches[0]) == num_blocks, "Recurrent models share only whole blocks."
    if caches[0] not in _copiers:
        _copiers[caches[0]] = _BlockCopier(caches, torch.empty(0, dtype=torch.bfloat16))
    _copiers[caches[0]].copy(kv_cache_block_copies)
