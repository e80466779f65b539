"""Which tokens of a step with prefills each PCP rank takes."""

from __future__ import annotations

from typing import Any

import numpy as np
from vllm.config import VllmConfig
from vllm.v1.worker.gpu.block_table import BlockTables
from vllm.v1.worker.gpu.pcp_manager import PCPManager

from vllm_ascend_mtp.config.limits import MAX_DRAFT_TOKENS


class AscendPcpManager(PCPManager):
    """Every rank gets the same rows: all of a short request, a head and a tail of a long one.

    With the same rows, the ranks issue the same collectives, which is what DCP needs beside PCP.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs | {"shard_decode_requests": False})

    @staticmethod
    def validate_config(vllm_config: VllmConfig, supports_mm_inputs: bool) -> None:
        """The platform has checked the layout. vLLM's own rule would refuse DCP for dense MLA."""

    def set_block_tables(self, block_tables: BlockTables | None) -> None:
        """vLLM's own would also put a table of raw uint64 pointers on the device."""
        super().set_block_tables(None)
        if block_tables is None:
            return
        self._block_tables = block_tables
        self.cp_interleave = block_tables.cp_interleave
        (table,) = block_tables.input_block_tables
        self._local_block_tables = (table.new_zeros(self._max_num_local_reqs, table.shape[1]),)
        self._local_block_table_ptrs = table.new_empty(0)
        slots = block_tables.slot_mappings
        self._global_batch_slot_mappings = slots.new_empty(slots.shape)
        self._gathered_kv_slot_mappings = slots.new_empty(1, self.pcp_world_size * slots.shape[1])

    def replicated_requests(
        self, num_scheduled_tokens: np.ndarray, is_prefilling: np.ndarray
    ) -> np.ndarray:
        tokens, chunks = np.asarray(num_scheduled_tokens), 2 * self.pcp_world_size
        last_chunk_is_empty = (chunks - 1) * -(-tokens // chunks) >= tokens
        return (tokens <= 1 + MAX_DRAFT_TOKENS) | last_chunk_is_empty
