"""Which rank of P sends which bytes to which rank of D.

With a connector, DCP interleaves whole blocks. So block `i` of a prompt lies on DCP rank
`i % size`, at entry `i // size` of the request's table.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from vllm_ascend_mtp.attention.shard import Shard


@dataclass(frozen=True)
class Holding:
    """The part of the KV cache that one rank holds. MLA has one head, which every rank holds."""

    first_head: int = 0
    heads: int = 1
    dcp_size: int = 1
    dcp_rank: int = 0
    stage: int = 0
    """The pipeline stage on P. Ranks of different stages hold different layers."""

    @property
    def blocks(self) -> Shard:
        return Shard(self.dcp_size, self.dcp_rank)

    def shared_heads(self, other: "Holding") -> range:
        end = min(self.first_head + self.heads, other.first_head + other.heads)
        return range(max(self.first_head, other.first_head), end)

    def overlaps(self, other: "Holding") -> bool:
        some_block = (self.dcp_rank - other.dcp_rank) % np.gcd(self.dcp_size, other.dcp_size) == 0
        return bool(some_block and self.shared_heads(other))


Layout = tuple[Holding, ...]
"""An engine's holdings, by rank."""


@lru_cache(maxsize=256)
def pair_ranks(prefill: Layout, decode: Layout) -> dict[tuple[int, int], bool]:
    """Map each `(P rank, D rank)` pair that communicates to whether it transfers data.

    D's ranks are spread round-robin over P's replicas. A rank of P that sends nothing is still
    paired, so that it learns when to free its blocks.
    """
    replicas: dict[Holding, list[int]] = {}
    for rank, holding in enumerate(prefill):
        replicas.setdefault(holding, []).append(rank)
    pairs = {
        (ranks[receiver % len(ranks)], receiver): True
        for receiver, wanted in enumerate(decode)
        for held, ranks in replicas.items()
        if held.overlaps(wanted)
    }
    idle = set(range(len(prefill))) - {sender for sender, _ in pairs}
    return pairs | {(rank, rank % len(decode)): False for rank in idle}


def pair_blocks(
    missing: range,
    source: Holding,
    source_table: Sequence[int],
    target: Holding,
    target_table: Sequence[int],
) -> tuple[np.ndarray, np.ndarray]:
    """The ids, on each side, of the `missing` blocks that both ranks hold.

    D's table starts at its first missing block.
    """
    blocks = np.array(missing, dtype=np.int64)
    blocks = blocks[source.blocks.owns(blocks) & target.blocks.owns(blocks)]
    return (
        np.array(source_table, dtype=np.int64)[blocks // source.dcp_size],
        np.array(target_table, dtype=np.int64)[(blocks - missing.start) // target.dcp_size],
    )


def spans(
    source: Holding,
    source_blocks: np.ndarray,
    target: Holding,
    target_blocks: np.ndarray,
    block_size: int,
) -> np.ndarray:
    """Rows of source offsets, target offsets and lengths, in units of one head of one token.

    Spans that are adjacent on both sides are merged. A block's layout is `[tokens, heads]`, so
    ranks that split the heads differently need a span for each token.
    """
    heads = source.shared_heads(target)
    tokens = 1 if source.heads == target.heads == len(heads) else block_size
    length = len(heads) * block_size // tokens
    order = np.argsort(source_blocks)

    def offsets(holding: Holding, blocks: np.ndarray) -> np.ndarray:
        slots = (blocks[order, None] * block_size + np.arange(tokens)).ravel()
        return slots * holding.heads + heads.start - holding.first_head

    starts = np.stack([offsets(source, source_blocks), offsets(target, target_blocks)])
    apart = np.diff(starts, prepend=-length - 1) != length
    firsts = np.flatnonzero(apart.any(axis=0))
    return np.vstack([starts[:, firsts], np.diff(firsts, append=starts.shape[1]) * length])
