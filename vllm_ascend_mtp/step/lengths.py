"""The sources of attention's sequence lengths: the device, an upper bound, or a read-back."""

from __future__ import annotations

import numpy as np

from vllm_ascend_mtp.attention.bounds import Bounds
from vllm_ascend_mtp.attention.visibility import Visibility
from vllm_ascend_mtp.attention.window import Window
from vllm_ascend_mtp.config.caches import has_int8_latents
from vllm_ascend_mtp.graphs.acl import HostLengths
from vllm_ascend_mtp.step.batch import Batch
from vllm_ascend_mtp.step.context import StepContext


class DeviceLengths:
    """The sparse operators, and attention in a torchair graph, read lengths from the device."""

    waits_before_drafting = False
    reads = 0

    def of_pass(self, ahead: int) -> HostLengths | None:
        """`ahead` is 0 for the target and the first draft pass, and counts the later passes."""
        return None

    def before_target(self, batch: Batch, size: int, width: int) -> None:
        """Sets this step's values in the objects that `of_pass` returns."""

    def before_drafting(self, batch: Batch, size: int) -> None:
        """Called before drafting if that is a separate graph, as with `waits_before_drafting`."""

    def read_back(self, batch: Batch) -> None:
        """Updates the host's lengths after steps that used another source of lengths."""


class BoundedLengths(DeviceLengths):
    """The host gives an upper bound, and a mask made on the device hides the rest."""

    def __init__(self, context: StepContext, visibility: Visibility) -> None:
        self._context = context
        self._visibility = visibility
        self._bounds = Bounds(visibility.max_entries)
        self._passes = [HostLengths() for _ in range(context.width)]
        if has_int8_latents(context.config) and not visibility.exact:
            self._passes[0] = Window.of(context.config, visibility.max_entries, context.device)

    def of_pass(self, ahead: int) -> HostLengths:
        return self._passes[ahead]

    def before_target(self, batch: Batch, size: int, width: int) -> None:
        starts = _row_starts(batch, batch.computed, size)
        ends = starts + 2 * self._context.width
        self._passes[0].values = bounds = self._bounds.covering(self._visibility.shard.count(ends))
        if isinstance(self._passes[0], Window):
            self._passes[0].place(starts)
        for lengths in self._passes[1:]:
            lengths.values = bounds[: self._context.states.max_num_reqs]


class ReadBackLengths(BoundedLengths):
    """Exact lengths. The host waits once per step to read how many drafts were accepted."""

    def __init__(self, context: StepContext, visibility: Visibility) -> None:
        super().__init__(context, visibility)
        self.waits_before_drafting = context.width > 1
        self._computed = context.states.num_computed_tokens_np

    def before_target(self, batch: Batch, size: int, width: int) -> None:
        computed = np.where(batch.is_prefilling, batch.computed, self._computed[batch.indices])
        self._starts = _row_starts(batch, computed, size)
        self._passes[0].values = self._visibility.lengths(self._starts, width)

    def before_drafting(self, batch: Batch, size: int) -> None:
        self.read_back(batch)
        ends = self._starts[: self._context.states.max_num_reqs] + 1
        ends[: len(batch)][batch.samples] = self._computed[batch.indices[batch.samples]]
        for ahead, lengths in enumerate(self._passes[1:]):
            lengths.values = self._visibility.lengths(ends + ahead, 1)

    def read_back(self, batch: Batch) -> None:
        if self.waits_before_drafting and batch.samples.any():
            self.reads += 1
            self._computed = self._context.states.num_computed_tokens.gpu.cpu().numpy()


def _row_starts(batch: Batch, computed: np.ndarray, size: int) -> np.ndarray:
    starts, rows = np.zeros(size, np.int64), batch.rows
    starts[: len(rows.owners)] = computed.take(rows.owners) + rows.offsets
    return starts
