"""Supplies the experts' token counts, because a router has no output when run on shapes alone."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from unittest.mock import patch

import numpy as np
from torch import Tensor
from vllm.utils.math_utils import cdiv

from vllm_ascend_mtp.moe.all_to_all import AllToAll
from vllm_ascend_mtp.moe.gather import Gather


@contextmanager
def even_loads(skew: float = 1.0) -> Iterator[None]:
    """Give this rank `skew` times the mean load, and spread the rest. The host still waits."""
    read_counts, start_count = AllToAll.read_counts, Gather.start_count

    def every_ranks(exchange: AllToAll, ids: Tensor, rounds: int, own: Tensor | None) -> np.ndarray:
        table, ranks = read_counts(exchange, ids, rounds, own), exchange.group.world_size
        table[:] = 0
        for counts, part in zip(table, ids.split(cdiv(len(ids), rounds)), strict=False):
            here = min(round(skew * part.numel() / ranks), part.numel())
            by_rank = [here, *_even_split(part.numel() - here, ranks - 1)]
            counts[:] = np.concatenate(list(map(_even_split, by_rank, np.diff(exchange.firsts))))
        return table

    def this_ranks(gather: Gather, ids: Tensor) -> Callable[[], int]:
        read, (first, end) = start_count(gather, ids), gather.local

        def count() -> int:
            read()
            return round(ids.numel() * min(skew * (end - first) / gather.experts, 1))

        return count

    with (
        patch.object(AllToAll, "read_counts", every_ranks),
        patch.object(Gather, "start_count", this_ranks),
    ):
        yield


def _even_split(rows: int, parts: int) -> np.ndarray:
    return np.diff(np.arange(parts + 1) * rows // parts)
