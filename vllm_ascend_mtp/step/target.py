"""From the request state to logits: the rows' inputs, and the target's forward pass."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from vllm.distributed import get_pcp_group
from vllm.forward_context import DPMetadata

from vllm_ascend_mtp.attention.fused import join
from vllm_ascend_mtp.attention.plan import AttentionPlan
from vllm_ascend_mtp.graphs.acl import HostLengths
from vllm_ascend_mtp.sampling.indexing import read_clamped
from vllm_ascend_mtp.sharding.vocabulary import head_on_demand
from vllm_ascend_mtp.step.buffers import StepBuffers
from vllm_ascend_mtp.step.context import StepContext
from vllm_ascend_mtp.step.drafters.base import Drafter
from vllm_ascend_mtp.step.forward import Forward
from vllm_ascend_mtp.step.packed import Packed
from vllm_ascend_mtp.step.prefill_halves import run_in_halves
from vllm_ascend_mtp.step.prompts import InOrder


@dataclass
class EagerWork:
    """The parts of a step that no graph can hold, and that make the target run eagerly."""

    packed: Packed
    across_dp: DPMetadata | None = None
    halves: tuple[DPMetadata, DPMetadata] | None = None
    """The same for each micro-batch, if the pass runs as two."""
    images: dict[str, list[int]] | None = None
    """The images still to be encoded. It is None if the step has no image tokens."""
    scores_prompts: bool = False
    samples: bool = True
    """False if every DP rank is idle or in mid-prompt. The step then has no logits or drafts."""
    prompt_logprobs: dict[str, Any] = field(default_factory=dict)


class Target:
    def __init__(self, context: StepContext, forward: Forward) -> None:
        self._context = context
        self._forward = forward
        self._never_sampled = None
        model = context.config.model_config
        if model.masked_token_ids:
            never = torch.zeros(model.get_vocab_size(), dtype=torch.bool)
            never[list(model.masked_token_ids)] = True
            self._never_sampled = never.to(context.device)

    def run(self, rows: StepBuffers, lengths: HostLengths | None) -> None:
        """Device work only, so that it can be captured."""
        plan = self._prepare(rows, lengths)
        if (hidden := self._pass(plan, rows.input_ids, rows.positions)) is not None:
            self._gather(rows, hidden)

    def run_in_halves(self, rows: StepBuffers, lengths: HostLengths | None) -> None:
        model, plan = self._context.model, self._prepare(rows, lengths)
        assert plan is not None
        self._gather(rows, self._forward.in_halves(model, plan, rows.input_ids, rows.positions))

    def run_eagerly(
        self, rows: StepBuffers, lengths: HostLengths | None, work: EagerWork, drafter: Drafter
    ) -> None:
        """The same rows, with the packed tokens behind them in the one pass."""
        context, packed, cache = self._context, work.packed, self._forward.cache
        plan = self._prepare(rows, lengths)
        input_ids, next_ids, positions, owners = packed.upload(context)
        if in_rows := 0 if packed.is_alone else rows.positions.numel():
            following = rows.input_ids  # Placeholders, since the first draft pass redoes the rows.
            if not work.samples:
                history, indices = context.states.all_token_ids.gpu, rows.inputs.indices[:, None]
                following = read_clamped(history, indices, rows.positions + 1) * rows.in_query
            input_ids = torch.cat([rows.input_ids.flatten(), input_ids])
            next_ids = torch.cat([following.flatten(), next_ids])
            positions = torch.cat([rows.positions.flatten(), positions])
        elif plan is not None:
            plan = AttentionPlan(plan.slot_mapping[:0])
        if plan is not None and cache is not None:
            packed.add_to(plan, context, cache)
        embeddings = {}
        if work.images is not None:
            in_order = InOrder(context, packed, len(rows.positions))
            embeddings["inputs_embeds"] = in_order.embed(input_ids, work.images)
        if work.halves is None:
            hidden = self._pass(plan, input_ids, positions, work.across_dp, **embeddings)
        else:
            inputs = input_ids, positions, work.halves
            hidden = run_in_halves(context, self._forward, plan, packed, *inputs)
        if hidden is None:
            return
        states = hidden[:in_rows]
        if packed.is_alone:
            states = torch.zeros_like(rows.hidden_states)
            states[: len(packed.batch), 0] = packed.last_states(hidden)
        self._gather(rows, states.flatten(0, -2), work.samples)

        nans = torch.zeros_like(rows.nans)
        if len(owners):
            nans.index_add_(0, owners, _has_nan(hidden[in_rows : in_rows + len(owners)]).int())
        rows.nans += get_pcp_group().all_reduce(nans)
        with head_on_demand(context.model.compute_logits, hidden) as head:
            if work.scores_prompts:
                in_order = InOrder(context, packed, len(rows.positions))
                work.prompt_logprobs = in_order.logprobs(head, hidden)
        drafter.fill_cache(plan, next_ids, positions, hidden, work.across_dp)

    def _pass(self, plan: AttentionPlan | None, *args: Any, **inputs: Any) -> torch.Tensor | None:
        """None on a pipeline's stages before the last, which send their states on."""
        model, link = self._context.model, self._context.link
        if link is None:
            return self._forward(model, plan, *args, **inputs)
        layers = partial(self._forward.__call__, model, plan, *args, **inputs)
        return link.relay(layers, plan, tokens=args[0].numel())

    def _prepare(self, rows: StepBuffers, lengths: HostLengths | None) -> AttentionPlan | None:
        states, inputs, in_query = self._context.states, rows.inputs, rows.in_query
        computed = states.num_computed_tokens.gpu.index_select(0, inputs.indices)
        starts = (computed + inputs.offsets) * in_query[:, 0]
        rows.positions.copy_(starts[:, None] + rows.columns)
        tokens = read_clamped(states.all_token_ids.gpu, inputs.indices[:, None], rows.positions)
        if rows.width > 1:
            drafts = states.draft_tokens.index_select(0, inputs.indices)[:, : rows.width - 1]
            drafted = torch.cat([tokens[:, :1], drafts], dim=1)
            tokens = torch.where(inputs.samples[:, None], drafted, tokens)
        rows.input_ids.copy_(tokens * in_query)
        plan = self._forward.plan(inputs, lengths, rows.positions, in_query)
        cache = self._forward.cache
        if plan is not None and cache is not None and cache.recurrent is not None:
            plan.recurrent = cache.recurrent.plan_rows(rows)
        return plan

    def _gather(self, rows: StepBuffers, hidden: torch.Tensor, samples: bool = True) -> None:
        """Only the requests' last rows get logits."""
        rows.hidden_states.flatten(0, 1).copy_(hidden)
        logits, spoiled = rows.logits.flatten(0, 1), []
        if last := len(logits) * samples:
            logits.copy_(self._context.model.compute_logits(hidden[:last]))
            spoiled.append(_has_nan(hidden[:last]) | _has_nan(logits))
        # A NaN earlier in a prompt spoils the cache, even if no logit shows it.
        if len(hidden) > last:
            spoiled.append(_has_nan(hidden[last:]))
        by_row = join(spoiled, len(hidden)).view_as(rows.positions) & rows.in_query
        rows.nans.zero_().index_add_(0, rows.inputs.owners, by_row.sum(1, dtype=torch.int32))
        if self._never_sampled is not None:
            rows.logits.masked_fill_(self._never_sampled, float("-inf"))


def _has_nan(vectors: torch.Tensor) -> torch.Tensor:
    # Only fp16 needs the cast. Its partial sums could reach both +inf and -inf, which gives NaN.
    sums = (vectors.float() if vectors.dtype == torch.float16 else vectors).sum(dim=-1)
    return sums != sums  # torchair does not convert `isnan`.
