"""The experts' token counts on the host, summed over ranks, for a window of steps and in total."""

from __future__ import annotations

from collections import deque
from typing import Any, NamedTuple

import numpy as np
import torch
import torch_npu
from torch import Tensor
from vllm.distributed.parallel_state import GroupCoordinator

from vllm_ascend_mtp.balance.files import Load
from vllm_ascend_mtp.balance.placement import Layout


class _Reading(NamedTuple):
    steps: int
    by_expert: np.ndarray
    by_rank: np.ndarray


class History:
    def __init__(self, layout: Layout, window: int, group: GroupCoordinator) -> None:
        self._window, self._group = window, group
        self._on_the_way: deque[tuple[Any, Tensor, np.ndarray, int]] = deque()
        self._readings: deque[_Reading] = deque()
        self.total = Load(layout, np.zeros((layout.layers, layout.experts), np.int64), 0)
        # Within the window:
        self.steps = 0
        self.by_expert = np.zeros_like(self.total.tokens)
        self.by_rank = np.zeros((layout.layers, layout.ranks), np.int64)

    def start_reading(self, counts: Tensor, placement: np.ndarray, steps: int) -> None:
        """Start to sum the counts over ranks and copy them to the host.

        Every rank must call this before the same step. `placement` applied in all of the `steps`.
        """
        torch.distributed.all_reduce(counts, group=self._group.device_group)
        on_host = counts.to("cpu", non_blocking=True)
        arrival = torch_npu.npu.current_stream().record_event()
        self._on_the_way.append((arrival, on_host, placement, steps))

    def collect(self) -> bool:
        """Add the readings that have reached the host, without waiting. Return whether any had."""
        before = len(self._on_the_way)
        while self._on_the_way and self._on_the_way[0][0].query():
            _, counts, placement, steps = self._on_the_way.popleft()
            self._add(counts.numpy(), placement, steps)
        return len(self._on_the_way) < before

    def _add(self, counts: np.ndarray, placement: np.ndarray, steps: int) -> None:
        layout, tokens, all_steps = self.total
        by_expert = np.array(list(map(np.bincount, placement, counts)), np.int64)
        reading = _Reading(steps, by_expert, counts.reshape(*self.by_rank.shape, -1).sum(-1))
        self.total = Load(layout, tokens + by_expert, all_steps + steps)
        self._readings.append(reading)
        self._count(reading, 1)
        while self.steps - self._readings[0].steps >= self._window:
            self._count(self._readings.popleft(), -1)

    def _count(self, reading: _Reading, sign: int) -> None:
        self.steps += sign * reading.steps
        self.by_expert += sign * reading.by_expert
        self.by_rank += sign * reading.by_rank
