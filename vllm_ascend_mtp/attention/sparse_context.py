"""Under DCP, gathers some requests' sharded blocks into one paged copy for the sparse operators."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor
from vllm.distributed import get_dcp_group

from vllm_ascend_mtp.attention.shard import Shard

POSITIONS_AT_A_TIME = 1 << 17
"""Bounds the size of one all-gather, and so the memory that it needs in addition to the copy."""


def blocks_at_a_time(block_size: int, shard: Shard) -> int:
    return max(POSITIONS_AT_A_TIME // (block_size * shard.size), 1)


def gather(cache: Tensor, blocks: Tensor, shard: Shard) -> Tensor:
    """Gathers all ranks' parts of these blocks, as the pages that `table_of_copy` indexes."""
    whole, dcp = cache.new_empty(len(blocks) * shard.size, *cache.shape[1:]), get_dcp_group()
    step = blocks_at_a_time(cache.shape[1], shard)
    for some, part in zip(blocks.split(step), whole.split(step * shard.size), strict=True):
        own = cache.index_select(0, some)
        # Each page comes from one rank, so none is reordered.
        if shard.interleave == cache.shape[1]:
            torch.distributed.all_gather_into_tensor(part, own, dcp.device_group)
        else:
            in_order(dcp.all_gather(own, dim=0), shard, part)
    return whole


def in_order(by_rank: Tensor, shard: Shard, out: Tensor) -> Tensor:
    run = shard.interleave * out.shape[-1]
    out.view(-1, shard.size, run).copy_(by_rank.view(shard.size, -1, run).transpose(0, 1))
    return out


def groups(table: np.ndarray, counts: np.ndarray, room: int) -> Iterator[tuple[slice, np.ndarray]]:
    """Neighbouring rows whose first `counts` blocks fit in `room` together, and those blocks.

    A block that several share, as in a common prefix, counts once.
    """
    first, blocks = 0, table[0, :0]
    for row, count in enumerate(counts.tolist()):
        own = np.unique(table[row, :count])
        if len(together := np.union1d(blocks, own)) > room:
            yield slice(first, row), blocks
            first, together = row, own
        blocks = together
    yield slice(first, len(table)), blocks


def table_of_copy(
    table: np.ndarray, blocks: np.ndarray, block_size: int, shard: Shard
) -> np.ndarray:
    """The block table for the result of `gather`.

    Entries past a request's end are any valid page.
    """
    pages = np.arange(len(blocks) * shard.size)
    if shard.interleave == block_size:  # A message holds one rank's pages, then the next one's.
        size = blocks_at_a_time(block_size, shard) * shard.size
        messages = np.split(pages, range(size, len(pages), size))
        pages = np.concatenate([some.reshape(shard.size, -1).T.ravel() for some in messages])
    places = np.searchsorted(blocks, table).clip(max=len(blocks) - 1)
    return pages.reshape(-1, shard.size)[places].reshape(len(table), -1)
