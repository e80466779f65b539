"""Block tables with a copy on the host. vLLM's own are written through raw pointers, by Triton."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from typing_extensions import override
from vllm.v1.worker.gpu.block_table import BlockTables
from vllm.v1.worker.gpu.buffer_utils import StagedWriteTensor

from vllm_ascend_mtp.attention.shard import Shard
from vllm_ascend_mtp.config.limits import WIDE_HEAD_BLOCK_SIZE


class MirroredBlockTables(BlockTables):
    """A block table whose unused entries always point to the null block.

    Attention reads up to a bound on a request's length, and multiplies masked entries by zero. It
    must therefore never reach a block with a previous owner's data, which may hold NaN.
    """

    @override
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        (self.block_size,), (self._table,) = self.block_sizes, self.block_tables
        self.on_device = self._table.gpu
        self.on_host = np.zeros(self.on_device.shape, np.int32)
        self._counts = self.num_blocks.np[0]
        self._shard = Shard(self.cp_size, self.cp_rank, self.cp_interleave)
        self._first_new: dict[int, int] = {}

    @override
    def init_block_table_layout_tensors(self) -> None:
        """Skip the pointer tables: they are uint64, and only Triton's kernels read them."""

    @override
    def append_block_ids(
        self, req_index: int, new_block_ids: tuple[list[int], ...], overwrite: bool
    ) -> None:
        (blocks,), held, row = new_block_ids, int(self._counts[req_index]), self.on_host[req_index]
        start = 0 if overwrite else held
        self._counts[req_index] = end = start + len(blocks)
        row[start:end], row[end:held] = blocks, 0
        self._table.stage_write(req_index, start, row[start : max(end, held)])
        self._first_new[req_index] = start

    @override
    def apply_staged_writes(self) -> None:
        self._table.apply_write()

    def capacity(self, indices: np.ndarray) -> np.ndarray:
        """How many positions these requests have blocks for."""
        return self._counts.take(indices) * (self.block_size * self._shard.size)

    def take_blocks_to_zero(
        self, indices: np.ndarray, computed: np.ndarray, prefilled: np.ndarray
    ) -> list[int]:
        """Return the new blocks that hold no `computed` token, and that this step does not fill.

        vLLM's own list omits blocks that wait for a KV transfer, which may not fill all of them.
        """
        if not self._first_new:
            return []
        entries, size = self._shard.count, self.block_size
        first_unfilled = np.maximum(
            -(-entries(computed) // size), entries(computed + prefilled) // size
        )
        unfilled = dict(zip(indices.tolist(), first_unfilled.tolist(), strict=True))
        new, self._first_new = self._first_new, {}
        return [
            block
            for index, first in new.items()
            for block in self.on_host[index, max(first, unfilled[index]) : self._counts[index]]
        ]


class HybridBlockTables(MirroredBlockTables):
    """A hybrid model's tables: attention's, in the operator's smaller blocks, and the states'."""

    @override
    def __init__(
        self,
        block_sizes: list[int],
        max_num_reqs: int,
        max_num_batched_tokens: int,
        max_num_blocks_per_group: list[int],
        device: torch.device,
        **_: Any,
    ) -> None:
        self._split = block_sizes[0] // WIDE_HEAD_BLOCK_SIZE
        widths = [max_num_blocks_per_group[0] * self._split]
        super().__init__(
            [WIDE_HEAD_BLOCK_SIZE], max_num_reqs, max_num_batched_tokens, widths, device
        )
        shape = max_num_reqs, max_num_blocks_per_group[1], len(block_sizes) - 1
        self.states_on_host = np.zeros(shape, np.int32)
        """`[requests, columns, groups]`. Columns whose blocks vLLM has freed keep their old ids."""
        self._states = StagedWriteTensor((shape[0], shape[1] * shape[2]), torch.int32, device)
        self._columns = np.zeros(max_num_reqs, np.int64)

    @override
    def append_block_ids(
        self, req_index: int, new_block_ids: tuple[list[int], ...], overwrite: bool
    ) -> None:
        keys, *states = new_block_ids
        if keys or overwrite:
            parts = [block * self._split + part for block in keys for part in range(self._split)]
            super().append_block_ids(req_index, (parts,), overwrite)
        held, row = int(self._columns[req_index]), self.states_on_host[req_index]
        start = 0 if overwrite else held
        self._columns[req_index] = end = start + len(states[0])
        row[start:end], row[end:held] = np.transpose(states), 0
        if (changed := row[start : max(end, held)]).size:
            self._states.stage_write(req_index, start * len(states), changed.flatten())

    @override
    def apply_staged_writes(self) -> None:
        super().apply_staged_writes()
        self._states.apply_write()

    def states_on_device(self, indices: torch.Tensor, columns: torch.Tensor) -> torch.Tensor:
        """The blocks of these requests in these columns, with a last dimension of groups."""
        _, width, groups = self.states_on_host.shape
        places = indices * width + columns
        blocks = self._states.gpu.view(-1, groups).index_select(0, places.flatten())
        return blocks.view(*places.shape, groups)


def make_block_tables(block_sizes: list[int], **options: Any) -> MirroredBlockTables:
    kind = MirroredBlockTables if len(block_sizes) == 1 else HybridBlockTables
    return kind(block_sizes, **options)
