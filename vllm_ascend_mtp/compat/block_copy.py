"""Copies cache blocks. vLLM would index each layer's strided cache, which an NPU copies whole."""

from collections.abc import Iterable, Sequence

import numpy as np
import torch
import torch_npu
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.core.kv_cache_utils import KVCacheBlockCopy

from vllm_ascend_mtp.compat.zeroer import _Pool


class _Pages(_Pool):
    def copy(self, pairs: Sequence[KVCacheBlockCopy]) -> None:
        pages = self._pages + self._strides * np.array(pairs)[:, :, None]
        # One block at a time, so that the gathered pages never take more memory than that.
        for sources, targets in async_tensor_h2d(
            pages, device=self._pool.device, dtype=torch.int32
        ):
            gathered = self._pool.index_select(0, sources)
            torch_npu.npu_scatter_nd_update_(self._pool, targets[:, None], gathered)


def copy_kv_cache_blocks_inplace(
    kv_caches: Iterable[torch.Tensor],
    num_blocks: int,
    kv_cache_block_copies: Sequence[KVCacheBlockCopy],
) -> None:
    """Two operators copy a block in every layer, since all caches lie in one allocation."""
    parts = [part for cache in kv_caches for part in cache.unbind(1)]
    assert len(parts[0]) == num_blocks, "Recurrent models share only whole blocks."
    _Pages(parts, torch.empty(0, dtype=torch.bfloat16)).copy(kv_cache_block_copies)
