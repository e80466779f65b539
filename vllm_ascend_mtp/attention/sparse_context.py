"""Under DCP, a whole copy of some requests' sharded cache, for the sparse operators to page."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
from torch import Tensor
from vllm.distributed import get_dcp_group

from vllm_ascend_mtp.attention.shard import Shard

POSITIONS_AT_A_TIME = 1 << 17
"""Bounds a message, and the memory that it takes beside the copy."""


def blocks_at_a_time(block_size: int, shard: Shard) -> int:
    return max(POSITIONS_AT_A_TIME // (block_size * shard.size), 1)


def gather(cache: Tensor, blocks: Tensor, shard: Shard) -> Tensor:
    """The ranks' parts of `blocks[i]` become blocks `i * ranks` and on, in order of position."""
    whole = cache.new_empty(len(blocks) * shard.size, *cache.shape[1:])
    step = blocks_at_a_time(cache.shape[1], shard)
    for some, part in zip(blocks.split(step), whole.split(step * shard.size), strict=True):
        in_order(get_dcp_group().all_gather(cache.index_select(0, some), dim=0), shard, part)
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


def table_of_copy(table: np.ndarray, blocks: np.ndarray, ranks: int) -> np.ndarray:
    """Past a request's end it names any block of the copy."""
    places = np.searchsorted(blocks, table).clip(max=len(blocks) - 1)
    return (places[..., None] * ranks + np.arange(ranks)).reshape(len(table), -1)
