"""Random numbers that depend only on a request's seed and a position."""

import hashlib

import numpy as np
import torch
from torch import Tensor

# Each operand of a remainder stays below 2**24, up to which CANN promises the result.
_LANES, _LANE, _KEYS, _STEPS = 8, 1 << 12, 1 << 8, 1 << 24
# The byte weights are remainders of this number, chosen so that no two seeds give the same lanes in
# the first round.
_WEIGHT_SOURCE = 16_777_192


class Noise:
    """Tabulation hashing: a seed and a position select eight rows of a table, which are summed.

    Hundreds of random numbers therefore take no more kernels than a single one.
    """

    def __init__(self, columns: int, device: torch.device) -> None:
        weights = _WEIGHT_SOURCE % torch.arange(1501, 3549, 8, dtype=torch.int32, device="cpu")
        self._first_weights = weights[:128].view(_LANES, -1).to(device)
        self._second_weights = (weights.view(_LANES, -1) % _KEYS).to(device)
        # Unlike a library's generator, this stream is the same in every version.
        stream = hashlib.shake_128(b"noise").digest(4 * _LANES * _KEYS * columns)
        table = np.frombuffer(stream, "<i4").reshape(-1, columns) & (_STEPS - 1)
        self._table = torch.from_numpy(table).to(device)
        self._starts = torch.arange(0, len(table), _KEYS, dtype=torch.int32, device=device)
        self._low_bits = torch.full((1,), _STEPS - 1, dtype=torch.int32, device=device)

    def uniform(self, seeds: Tensor, positions: Tensor) -> Tensor:
        """`[rows, columns]` float32 in (0, 1], from int64 seeds. Capturable."""
        # Positions count from 1, because an all-zero input would hash to zeros.
        words = torch.stack((seeds, positions.long() + 1), dim=1)
        lanes = _fold(words, self._first_weights) % _LANE
        keys = _fold(lanes * lanes, self._second_weights) % _KEYS + self._starts
        picked = self._table.index_select(0, keys.flatten()).view(len(seeds), _LANES, -1)
        return ((picked.sum(1, dtype=torch.int32) & self._low_bits) + 1) * (1 / _STEPS)


def _fold(words: Tensor, weights: Tensor) -> Tensor:
    """Weighted sums of each row's bytes."""
    data = words.view(torch.uint8).view(len(words), 1, -1)
    return (data * weights).sum(-1, dtype=torch.int32)
