"""Runs a model once over a decode step's rows."""

from __future__ import annotations

from typing import Any

import torch
from vllm.config import VllmConfig
from vllm.distributed import get_pcp_group
from vllm.forward_context import create_forward_context, override_forward_context

from vllm_ascend_mtp.attention.plan import AttentionPlan
from vllm_ascend_mtp.attention.sparse import drafts_share_selection
from vllm_ascend_mtp.attention.visibility import Visibility
from vllm_ascend_mtp.graphs.acl import HostLengths
from vllm_ascend_mtp.step.buffers import StepBuffers


class RowsForward:
    """Attends to nothing until it has a cache, which is how memory is profiled."""

    def __init__(self, config: VllmConfig, device_lengths: bool) -> None:
        self._config = config
        self._device_lengths = device_lengths
        self.drafts_share_selection = drafts_share_selection(config)
        self._cache: tuple[Visibility, torch.Tensor] | None = None

    def use_cache(self, visibility: Visibility, block_table: torch.Tensor) -> None:
        self._cache = visibility, block_table

    def plan(
        self, rows: StepBuffers, lengths: HostLengths, positions: torch.Tensor
    ) -> AttentionPlan | None:
        """For `[requests, width]` positions.

        Queries past a request's own write to slots that it will fill again before any real query
        sees them, or, past its capacity, nowhere.
        """
        if self._cache is None:
            return None
        visibility, block_table = self._cache
        table = block_table.index_select(0, rows.indices)
        has_slot = positions < rows.capacity[:, None]
        slots = visibility.shard.slots(positions, has_slot, table, visibility.block_size).flatten()
        if visibility.sparse:
            return AttentionPlan(slots, sparse=visibility.sparse_rows(positions, table))
        paged = visibility.rows(positions, table, None if self._device_lengths else lengths)
        return AttentionPlan(slots, paged)

    def __call__(
        self,
        model: torch.nn.Module,
        plan: AttentionPlan | None,
        input_ids: torch.Tensor,
        positions: torch.Tensor,
        **inputs: torch.Tensor,
    ) -> Any:
        config = self._config
        plans = plan and dict.fromkeys(config.compilation_config.static_forward_context, plan)
        # Every DP rank has the same rows, so the context needs no token counts.
        with override_forward_context(create_forward_context(plans, config)):
            return model(
                input_ids=input_ids.flatten(),
                positions=positions.flatten().clamp(max=config.model_config.max_model_len - 1),
                **inputs,
            )


def as_on_first_pcp_rank(tokens: torch.Tensor) -> torch.Tensor:
    """PCP's ranks each run the whole step, and rounding must not part them.

    A gather, because Dynamo by itself does not trace a broadcast.
    """
    return get_pcp_group().all_gather(tokens, dim=0)[: len(tokens)]
