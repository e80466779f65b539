"""Copies KV cache blocks.

vLLM indexes each layer's strided cache, for which an NPU would copy the entire cache.
"""

from collections.abc import Iterable, Sequence

import torch
from torch.utils.weak import WeakTensorKeyDictionary
from vllm.v1.core.kv_cache_utils import KVCacheBlockCopy

from vllm_ascend_mtp.compat.zeroer import BlockZeroer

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
        _copiers[caches[0]] = BlockZeroer(caches, torch.empty(0, dtype=torch.bfloat16))
    _copiers[caches[0]].copy(kv_cache_block_copies)
