"""Cuts the cached context of a batch of prefills into chunks of bounded size."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from vllm_ascend_mtp.attention.shard import Shard


@dataclass
class Chunk:
    """Each rank reads `counts[i]` of its entries for `requests[i]`, from `offsets[i]` on."""

    requests: np.ndarray
    offsets: np.ndarray
    counts: np.ndarray
    keep: np.ndarray | None
    queries: np.ndarray
    query_ends: list[int]
    key_ends: list[int]


def plan_chunks(
    contexts: np.ndarray,
    gathered: np.ndarray,
    query_counts: np.ndarray,
    shard: Shard,
    block_size: int,
    workspace: int,
) -> Iterator[Chunk]:
    """Request `i` attends to its first `contexts[i]` positions, in `gathered[i]` entries a rank."""
    first_query = np.cumsum(query_counts) - query_counts
    for pieces in _pack(gathered, block_size, workspace // shard.size):
        requests, offsets, counts = np.array(pieces).T
        # By rank and piece, how many of the entries read lie inside the context.
        held = np.stack(
            [replace(shard, rank=rank).count(contexts[requests]) for rank in range(shard.size)]
        )
        useful = (held - offsets).clip(0, counts)
        keep = None
        if shard.size > 1 or (useful < counts).any():
            gathered_at = np.arange(shard.size)[:, None] * counts.sum() + np.cumsum(counts) - counts
            keep = ranges(gathered_at.T.ravel(), useful.T.ravel())
        keys = useful.sum(axis=0)
        attending = requests[keys > 0]
        yield Chunk(
            requests,
            offsets,
            counts,
            keep,
            ranges(first_query[attending], query_counts[attending]),
            np.cumsum(query_counts[attending]).tolist(),
            np.cumsum(keys[keys > 0]).tolist(),
        )


def _pack(gathered: np.ndarray, block_size: int, room: int) -> Iterator[list[tuple[int, int, int]]]:
    """Room is spent in whole blocks, because a gather can only start at a block's first entry."""
    pieces: list[tuple[int, int, int]] = []
    free = room
    for request, entries in enumerate(gathered.tolist()):
        offset = 0
        while offset < entries:
            count = min(entries - offset, free)
            pieces.append((request, offset, count))
            offset += count
            free -= -(-count // block_size) * block_size
            if not free:
                yield pieces
                pieces, free = [], room
    if pieces:
        yield pieces


def ranges(starts: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """`range(start, start + count)` for each pair, joined."""
    return np.repeat(starts - (np.cumsum(counts) - counts), counts) + np.arange(counts.sum())
