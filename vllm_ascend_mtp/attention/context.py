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
    queries: slice
    query_ends: list[int]
    key_ends: list[int]


def plan_chunks(
    contexts: np.ndarray, query_counts: np.ndarray, shard: Shard, block_size: int, workspace: int
) -> Iterator[Chunk]:
    """Request `i` attends to its first `contexts[i]` positions."""
    first_query = np.cumsum(query_counts) - query_counts
    # `[ranks, requests]`. All ranks read as many entries as rank 0, which holds the most.
    held = np.stack([replace(shard, rank=rank).count(contexts) for rank in range(shard.size)])
    for pieces in _pack(held[0], block_size, workspace // shard.size):
        requests, offsets, counts = np.array(pieces).T
        useful = (held[:, requests] - offsets).clip(0, counts)
        keep = None
        if shard.size > 1:
            gathered_at = np.arange(shard.size)[:, None] * counts.sum() + np.cumsum(counts) - counts
            keep = ranges(gathered_at.T.ravel(), useful.T.ravel())
        first = int(first_query[requests[0]])
        query_ends = np.cumsum(query_counts[requests]).tolist()
        key_ends = np.cumsum(useful.sum(axis=0)).tolist()
        queries = slice(first, first + query_ends[-1])
        yield Chunk(requests, offsets, counts, keep, queries, query_ends, key_ends)


def _pack(held: np.ndarray, block_size: int, room: int) -> Iterator[list[tuple[int, int, int]]]:
    """Room is counted in whole blocks, because a gather can only start at a block's first entry.

    A request without context ends a chunk, so that each chunk's queries are contiguous.
    """
    pieces: list[tuple[int, int, int]] = []
    free = room
    for request, entries in enumerate(held.tolist()):
        if pieces and not entries:
            yield pieces
            pieces, free = [], room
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
    """The concatenation of `range(start, start + count)` for each pair."""
    return np.repeat(starts - (np.cumsum(counts) - counts), counts) + np.arange(counts.sum())
