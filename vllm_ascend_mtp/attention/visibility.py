"""The visibility rule: which KV cache entries the queries of a row attend to.

A query sees an entry if the entry's position is not after its own. The device applies the rule,
because only the device knows how many drafts were accepted. The host passes an upper bound on each
length, and so never waits.
"""

from __future__ import annotations

import numpy as np
import torch

from vllm_ascend_mtp.attention.fused import causal_mask
from vllm_ascend_mtp.attention.plan import PagedMetadata, SparseMetadata
from vllm_ascend_mtp.attention.shard import Integers, Shard
from vllm_ascend_mtp.attention.window import Window
from vllm_ascend_mtp.graphs.acl import HostLengths


class Visibility:
    def __init__(
        self,
        shard: Shard,
        block_size: int,
        max_model_len: int,
        max_queries: int,
        exact: bool,
        device: torch.device,
        sparse: bool = False,
    ) -> None:
        self.shard = shard
        self.block_size = block_size
        self.exact = exact
        self.sparse = sparse
        self.table_width = -(-max_model_len // (block_size * shard.size))
        self.max_entries = self.table_width * block_size
        entries = 0 if exact or sparse else self.max_entries
        self._held = shard.position(torch.arange(entries, dtype=torch.int32, device=device))
        self.mask_buffer = torch.empty(max_queries * entries, dtype=torch.bool, device=device)
        self._causal = causal_mask(device)

    def lengths(self, starts: np.ndarray, width: int) -> list[int]:
        """The key lengths for the operator, for requests with `width` queries from `starts` on.

        `starts` may be upper bounds, unless lengths are exact.
        """
        if self.exact:
            return self._exact_lengths(starts, width).tolist()
        return self.shard.count(starts + width).clip(1, self.max_entries).tolist()

    def rows(
        self, positions: torch.Tensor, block_table: torch.Tensor, lengths: HostLengths | None
    ) -> PagedMetadata:
        """For `[requests, width]` query positions. The next call overwrites the mask.

        Without the host's `lengths` the device computes exact ones, as torchair's operator allows.
        """
        requests, width = positions.shape
        first_held = self.shard.rank * self.shard.interleave
        sharded = self.shard.size > 1
        if self.exact or lengths is None:
            exact = lengths or self._exact_lengths(positions[:, 0], width).long()
            sees_nothing = (positions[:, :1] <= first_held).expand(-1, width) if sharded else None
            return PagedMetadata(
                width, _with_spare_block(block_table), exact, None, sees_nothing, self._causal
            )
        mask = self.mask_buffer[: requests * width * len(self._held)].view(requests, 1, width, -1)
        torch.gt(self._held, positions.int().view(requests, 1, width, 1), out=mask)
        table = block_table[:, : self.table_width].contiguous()
        sees_nothing = positions < first_held if sharded else None
        window = lengths.mask(positions) if isinstance(lengths, Window) else None
        return PagedMetadata(width, table, lengths, mask, sees_nothing, self._causal, window)

    def sparse_metadata(self, positions: torch.Tensor, block_table: torch.Tensor) -> SparseMetadata:
        """The sparse operators take lengths from the device, and need no mask."""
        requests, width = positions.shape
        tokens = torch.arange(requests * width, dtype=torch.int32, device=positions.device)
        return SparseMetadata(
            requests * width,
            _with_spare_block(block_table),
            tokens[width - 1 :: width] + 1,
            positions[:, 0].int() + width,
            tokens // width if self.shard.size > 1 else None,
        )

    def _exact_lengths(self, starts: Integers, width: int) -> Integers:
        # Causal mode is wrong on a shard, so there the cache supplies only what came before.
        return starts + width if self.shard.size == 1 else self.shard.count(starts)


def _with_spare_block(table: torch.Tensor) -> torch.Tensor:
    """Adds a column, since the padding that aligns the causal diagonal may pass the last block.

    It uses `cat` because CANN's pad takes several times as long.
    """
    return torch.cat([table, table.new_zeros(len(table), 1)], dim=1)
