"""Runs the target or the MTP layer once."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from vllm.config import VllmConfig
from vllm.distributed import get_pcp_group
from vllm.forward_context import (
    DPMetadata,
    ForwardContext,
    create_forward_context,
    override_forward_context,
)

from vllm_ascend_mtp.attention.plan import AttentionPlan
from vllm_ascend_mtp.attention.visibility import Visibility
from vllm_ascend_mtp.balance.tally import Tally
from vllm_ascend_mtp.compat.block_table import MirroredBlockTables
from vllm_ascend_mtp.compat.zeroer import BlockZeroer
from vllm_ascend_mtp.graphs.acl import HostLengths
from vllm_ascend_mtp.layers.decoder import States
from vllm_ascend_mtp.step.buffers import RowInputs
from vllm_ascend_mtp.step.halves import Half, plan_of, run_halves
from vllm_ascend_mtp.step.recurrent import RecurrentStates


class PagedCache(NamedTuple):
    visibility: Visibility
    tables: MirroredBlockTables
    zeroer: BlockZeroer
    recurrent: RecurrentStates | None = None


class Forward(NamedTuple):
    config: VllmConfig
    cache: PagedCache | None
    """None while memory is profiled. The layers then attend to nothing."""
    tally: Tally | None

    def plan(
        self,
        inputs: RowInputs,
        lengths: HostLengths | None,
        positions: torch.Tensor,
        written: torch.Tensor,
    ) -> AttentionPlan | None:
        """For `[rows, width]` positions, of which the `written` ones enter the cache.

        Each layer writes the cache before it attends, so a prompt's rows see those before them.
        """
        if self.cache is None:
            return None
        visibility, tables, *_ = self.cache
        table = tables.on_device.index_select(0, inputs.indices)
        written = written & (positions < inputs.capacity[:, None])
        slots = visibility.shard.slots(positions, written, table, visibility.block_size).flatten()
        if visibility.sparse:
            sparse = visibility.sparse_metadata(positions, table)
            return AttentionPlan(slots, sparse=sparse, real_rows=written)
        return AttentionPlan(slots, visibility.rows(positions, table, lengths), real_rows=written)

    def __call__(
        self,
        model: torch.nn.Module,
        plan: AttentionPlan | None,
        input_ids: torch.Tensor,
        positions: torch.Tensor,
        across_dp: DPMetadata | None = None,
        **inputs: torch.Tensor,
    ) -> Any:
        """Without `across_dp`, every DP rank has as many tokens as this one."""
        positions, context = self.within_rope(positions).flatten(), self.context(plan, across_dp)
        with override_forward_context(context):
            states = model(input_ids=input_ids.flatten(), positions=positions, **inputs)
        self.add_load(context, positions)
        return states

    def in_halves(
        self, model: Any, plan: AttentionPlan, input_ids: torch.Tensor, positions: torch.Tensor
    ) -> torch.Tensor:
        """The target on `[rows, width]` tokens, as two micro-batches."""
        (count, width), positions = positions.shape, self.within_rope(positions)
        with override_forward_context(self.context(plan)):
            embeddings = model.embed_input_ids(input_ids.flatten()).unflatten(0, (count, width))
        halves = [
            Half(
                self.context(plan_of(rows, plan, width)),
                positions[rows].flatten(),
                States(embeddings[rows].flatten(0, 1)),
            )
            for rows in (slice(0, count // 2), slice(count // 2, count))
        ]
        states = run_halves(model.model, halves)
        for half in halves:
            self.add_load(half.context, half.positions)
        return states

    def add_load(self, context: ForwardContext, positions: torch.Tensor) -> None:
        """Add a finished pass to the experts' load."""
        if self.tally is None:
            return
        plan = next(iter(context.attn_metadata.values())) if context.attn_metadata else None
        if plan is None or plan.real_rows is None:
            rows = positions.new_zeros(0, dtype=torch.bool)
        else:
            rows = plan.real_rows.flatten()
        if packed := len(positions) - len(rows):
            real = plan.real_packed if plan else 0
            rows = torch.cat([rows, torch.arange(packed, device=rows.device) < real])
        self.tally.add(context, rows)

    def within_rope(self, positions: torch.Tensor) -> torch.Tensor:
        return positions.clamp(max=self.config.model_config.max_model_len - 1).long()

    def context(
        self, plan: AttentionPlan | None, across_dp: DPMetadata | None = None
    ) -> ForwardContext:
        plans = plan and dict.fromkeys(self.config.compilation_config.static_forward_context, plan)
        return create_forward_context(plans, self.config, across_dp)


def as_on_first_pcp_rank(tokens: torch.Tensor) -> torch.Tensor:
    """Takes PCP rank 0's tokens, so that rounding cannot make the ranks diverge.

    It uses an all-gather, because Dynamo by itself does not trace a broadcast.
    """
    return get_pcp_group().all_gather(tokens, dim=0)[: len(tokens)]
