"""Block tables that the device reaches as tensors instead of through raw pointers."""

from itertools import chain
from typing import Any

import torch
from torch import Tensor
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.worker.gpu.block_table import BlockTables
from vllm.v1.worker.gpu.buffer_utils import StagedWriteTensor

from vllm_ascend_mtp.attention.shard import NO_SLOT, Shard
from vllm_ascend_mtp.sampling.indexing import locate, read_clamped, span_lengths


class TensorBlockTables(BlockTables):
    """Past a request's own blocks, its row holds the null block 0.

    Attention reads a row up to a bound on its length, so a former owner's ids must not remain.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if self.has_sliding_window_groups:
            raise ValueError("Sliding-window cache groups are not supported on Ascend.")
        shard = Shard(self.cp_size, self.cp_rank, self.cp_interleave)
        self.shards = [shard if sharded else Shard() for sharded in self.dcp_sharded.tolist()]
        self._reassigned_rows: list[int] = []

    def init_block_table_layout_tensors(self) -> None:
        """Skip the pointer tables: they are uint64, and only the Triton kernels read them."""

    def append_block_ids(
        self, req_index: int, new_block_ids: tuple[list[int], ...], overwrite: bool
    ) -> None:
        super().append_block_ids(req_index, new_block_ids, overwrite)
        if overwrite:
            self._reassigned_rows.append(req_index)

    def apply_staged_writes(self) -> None:
        if self._reassigned_rows:
            rows = async_tensor_h2d(self._reassigned_rows, device=self.device, dtype=torch.int64)
            for table in self.block_tables:
                table.gpu.index_fill_(0, rows, 0)
            self._reassigned_rows.clear()
        for table in self.block_tables:
            if table._staged_write_indices:
                _write_staged(table)

    def gather_block_tables(
        self,
        idx_mapping: Tensor,
        num_reqs_padded: int,
        out: tuple[Tensor, ...] | None = None,
        out_ptrs: Tensor | None = None,
        num_computed_tokens: Tensor | None = None,
    ) -> tuple[Tensor, ...]:
        num_reqs, num_rows = len(idx_mapping), num_reqs_padded
        if out is None:
            out = tuple(self.input_block_tables)
            num_rows = max(num_rows, self._num_dirty_rows)
            self._num_dirty_rows: int = num_reqs
        for table, gathered in zip(self.block_tables, out, strict=True):
            gathered[:num_reqs] = table.gpu.index_select(0, idx_mapping)
            gathered[num_reqs:num_rows].zero_()
        return tuple(gathered[:num_reqs_padded] for gathered in out)

    def compute_slot_mappings(
        self,
        idx_mapping: Tensor,
        query_start_loc: Tensor,
        positions: Tensor,
        num_tokens_padded: int,
        out: Tensor | None = None,
    ) -> Tensor:
        """Capturable. A request index of -1, or a position beyond the table, gets no slot."""
        out = self.slot_mappings if out is None else out
        positions = positions[: out.shape[1]]
        boundaries = query_start_loc[: len(idx_mapping) + 1]
        owners, offsets = locate(boundaries, len(positions))
        requests = idx_mapping[owners]
        live = (offsets < span_lengths(boundaries)[owners]) & (requests >= 0)
        requests = requests.clamp(min=0)

        out.fill_(NO_SLOT)
        for group, shard in enumerate(self.shards):
            if not self._slot_mapping_enabled[group]:
                continue
            table, block_size = self.block_tables[group].gpu, self.block_sizes[group]
            entries = shard.count(positions)
            columns = entries // block_size
            stored = live & (columns < table.shape[1])
            if shard.size > 1:
                stored &= shard.owns(positions)
            blocks = read_clamped(table, requests, columns).long()
            slots = blocks * block_size + entries % block_size
            out[group, : len(positions)] = slots.masked_fill_(~stored, NO_SLOT)
        return out[:, :num_tokens_padded]


def _write_staged(table: StagedWriteTensor) -> None:
    """In two launches, since in a large batch some request gains a block at nearly every step."""
    width, ends = table.gpu.shape[1], table._staged_write_cu_lens
    places = [
        row * width + start + offset
        for row, start, begin, end in zip(
            table._staged_write_indices, table._staged_write_starts, [0, *ends], ends, strict=False
        )
        for offset in range(end - begin)
    ]
    blocks = list(chain.from_iterable(table._staged_chunks()))
    both = async_tensor_h2d([places, blocks], device=table.device, dtype=torch.int32)
    table.gpu.view(-1).index_put_((both[0],), both[1])
    table.clear_staged_writes()
