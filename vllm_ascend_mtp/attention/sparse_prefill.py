"""Plans a sparse model's packed tokens: which rank takes them, and where their context is read."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
import torch
from vllm.config import VllmConfig
from vllm.distributed import get_dcp_group, get_tp_group
from vllm.utils.math_utils import cdiv
from vllm.utils.torch_utils import async_tensor_h2d

from vllm_ascend_mtp.attention import sparse_context
from vllm_ascend_mtp.attention.plan import SparseMetadata, SparsePrefill
from vllm_ascend_mtp.attention.shard import Shard
from vllm_ascend_mtp.attention.sparse_shards import TOKENS_AT_A_TIME
from vllm_ascend_mtp.attention.token_split import Deal, TokenSplit, all_to_all
from vllm_ascend_mtp.config.limits import MLA_SIZES
from vllm_ascend_mtp.config.model_traits import is_sparse
from vllm_ascend_mtp.config.settings import Settings

if TYPE_CHECKING:
    from vllm_ascend_mtp.attention.builder import Spans


def token_shares(config: VllmConfig) -> int:
    """How many TP ranks split the packed tokens between them."""
    splits = is_sparse(config.model_config) and Settings.of(config).enable_dsa_cp
    return config.parallel_config.tensor_parallel_size if splits else 1


class SparsePlanner:
    def __init__(self, config: VllmConfig, shard: Shard) -> None:
        parallel, requests = config.parallel_config, config.scheduler_config.max_num_seqs
        self._config, self._shard = config, shard
        self._has_pcp = parallel.prefill_context_parallel_size > 1
        self.shares = token_shares(config)
        self.most_repeated = (self.shares > 1) * 2 * self.shares * requests * (1 + self._has_pcp)
        """The most tokens that a `Deal` can add by giving some tokens to several ranks."""
        self._block_size = block_size = config.cache_config.block_size
        self._block_positions = block_size * shard.size
        longest = cdiv(config.model_config.max_model_len, self._block_positions)
        message = min(sparse_context.blocks_at_a_time(block_size, shard), requests * longest)
        self._room = max(longest, message)
        self.most_gathered = self._room * self._block_positions
        self.most_sent = message * self._block_positions

    def plan(self, first: int, spans: Spans, device: torch.device) -> SparsePrefill:
        """Plans spans whose tokens are contiguous, starting at token `first`."""

        def upload(values: np.ndarray, dtype: torch.dtype = torch.int32) -> torch.Tensor:
            return async_tensor_h2d(values, device=device, dtype=dtype)

        starts, counts, table = spans.starts, spans.query_lens, spans.block_table
        prefill = SparsePrefill(slice(first, first + int(counts.sum())), [])
        groups = self._groups_to_gather(spans)
        reads_shards = self._shard.size > 1 and not groups
        pieces = 1
        if self.shares > 1 and not reads_shards:
            deal, pieces = Deal.of(counts, self.shares), 2
            prefill.split = TokenSplit(upload(deal.tokens), upload(deal.places))
            starts = starts.repeat(pieces) + deal.offsets[get_tp_group().rank_in_group]
            counts, table = deal.counts, table.repeat(pieces, axis=0)
        in_place = [(slice(0, len(spans.starts)), None)]
        for rows, blocks in groups or in_place:
            run = slice(pieces * rows.start, pieces * rows.stop)
            ends, pages = np.cumsum(counts[run]), table[run]
            if blocks is not None:
                pages = sparse_context.table_of_copy(pages, blocks, self._block_size, self._shard)
            prefill.runs.append(
                SparseMetadata(
                    int(ends[-1]),
                    upload(pages),
                    upload(ends),
                    upload(starts[run] + counts[run]),
                    owners=upload(np.arange(len(ends)).repeat(counts)) if reads_shards else None,
                    gathered=None if blocks is None else upload(blocks),
                )
            )
        return prefill

    def warm_up(self, device: torch.device) -> None:
        """Runs each collective with the largest message that a plan can need."""
        config, model = self._config, self._config.model_config
        heads = model.get_num_attention_heads(config.parallel_config)
        entry = sum(MLA_SIZES.values())

        def zeros(*shape: int) -> torch.Tensor:
            return torch.zeros(*shape, dtype=model.dtype, device=device)

        if self.shares > 1:
            tokens = config.scheduler_config.max_num_batched_tokens + self.most_repeated
            all_to_all(zeros(self.shares, cdiv(tokens, self.shares), heads * entry))
        if self._shard.size > 1:
            # A token that reads the shards sends its queries, or its candidates' fp32 scores.
            copied = TOKENS_AT_A_TIME * max(heads * entry, 2 * model.hf_text_config.index_topk)
            gathered = self.most_sent // self._shard.size * entry
            get_dcp_group().all_gather(zeros(max(copied, gathered)), dim=0)

    def _groups_to_gather(self, spans: Spans) -> list[tuple[slice, np.ndarray]]:
        """Returns no groups if copying out each token's selected entries moves less data.

        That alternative needs the same queries on all ranks of a DCP group, which rules out PCP.
        """
        if self._shard.size == 1:
            return []
        ends = np.maximum(spans.gathered, spans.starts + spans.query_lens)
        counts = -(-ends // self._block_positions)
        groups = list(sparse_context.groups(spans.block_table, counts, self._room))
        entries = sum(len(blocks) for _, blocks in groups) * self._block_positions
        selected = spans.query_lens.sum() * self._config.model_config.hf_text_config.index_topk
        return groups if self._has_pcp or entries <= selected else []
