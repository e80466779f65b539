"""Which positions of a sequence one rank's cache holds, and where."""

from dataclasses import dataclass
from typing import TypeVar

import numpy as np
import torch

NO_SLOT = -1

Integers = TypeVar("Integers", torch.Tensor, np.ndarray)


@dataclass(frozen=True)
class Shard:
    """Runs of `interleave` positions are assigned to the `size` DCP ranks in turn.

    A rank stores its positions in order, so its `index`-th entry for a request is in block `index
    // block_size` of that request's table. Without DCP, the one rank holds every position.
    """

    size: int = 1
    rank: int = 0
    interleave: int = 1

    def owns(self, positions: Integers) -> Integers:
        return positions // self.interleave % self.size == self.rank

    def count(self, lengths: Integers) -> Integers:
        """How many of the first `lengths` positions this rank holds.

        For a position that this rank owns, this is also its local index.
        """
        if self.size == 1:
            return lengths
        cycle = self.size * self.interleave
        partial = (lengths % cycle - self.rank * self.interleave).clip(0, self.interleave)
        return lengths // cycle * self.interleave + partial

    def position(self, indices: Integers) -> Integers:
        """The global position that this rank's `indices`-th entries hold."""
        run = indices // self.interleave * self.size + self.rank
        return run * self.interleave + indices % self.interleave

    def slots(
        self,
        positions: torch.Tensor,
        written: torch.Tensor,
        block_table: torch.Tensor,
        block_size: int,
    ) -> torch.Tensor:
        """Flat cache slots for `[requests, width]` positions; `NO_SLOT` where none is written."""
        if self.size > 1:
            written = written & self.owns(positions)
        indices = self.count(positions) * written
        blocks = block_table.gather(1, indices // block_size).long()
        return torch.where(written, blocks * block_size + indices % block_size, NO_SLOT)
