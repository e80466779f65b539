"""Runs a model once over a decode step's rows."""

from __future__ import annotations

from typing import Any

import torch
from vllm.config import VllmConfig
from vllm.forward_context import set_forward_context

from vllm_ascend_mtp.attention.plan import AttentionPlan
from vllm_ascend_mtp.attention.visibility import Visibility
from vllm_ascend_mtp.decoding.buffers import StepBuffers
from vllm_ascend_mtp.graphs.acl import HostLengths


class RowsForward:
    """Attends to nothing until it has a cache, which is how memory is profiled."""

    def __init__(self, config: VllmConfig) -> None:
        self._config = config
        self._cache: tuple[Visibility, torch.Tensor] | None = None

    def use_cache(self, visibility: Visibility, block_table: torch.Tensor) -> None:
        self._cache = visibility, block_table

    def __call__(
        self,
        model: torch.nn.Module,
        rows: StepBuffers,
        lengths: HostLengths,
        input_ids: torch.Tensor,
        positions: torch.Tensor,
        **inputs: torch.Tensor,
    ) -> Any:
        """`input_ids` and `positions` are `[requests, width]`.

        Queries past a request's own write to slots that it will fill again before any real query
        sees them, or, past its capacity, nowhere.
        """
        config, tokens = self._config, positions.numel()
        plans = None
        if self._cache is not None:
            visibility, block_table = self._cache
            table = block_table.index_select(0, rows.indices)
            has_slot = positions < rows.capacity[:, None]
            slots = visibility.shard.slots(positions, has_slot, table, visibility.block_size)
            plan = AttentionPlan(slots.flatten(), visibility.rows(positions, table, lengths))
            plans = dict.fromkeys(config.compilation_config.static_forward_context, plan)
        ranks = config.parallel_config.data_parallel_size
        across_ranks = torch.full((ranks,), tokens, dtype=torch.int32)
        with set_forward_context(plans, config, tokens, across_ranks):
            return model(
                input_ids=input_ids.flatten(),
                positions=positions.flatten().clamp(max=config.model_config.max_model_len - 1),
                **inputs,
            )
