"""Runs all K passes of the MTP layer without a host wait between them."""

from __future__ import annotations

from contextlib import suppress

import torch
from typing_extensions import override
from vllm.forward_context import DPMetadata

from vllm_ascend_mtp.attention.plan import AttentionPlan, CacheFilled
from vllm_ascend_mtp.attention.sparse import drafts_share_selection
from vllm_ascend_mtp.sampling.indexing import read_clamped
from vllm_ascend_mtp.step.buffers import StepBuffers
from vllm_ascend_mtp.step.context import StepContext
from vllm_ascend_mtp.step.drafters.base import Drafter, last_accepted
from vllm_ascend_mtp.step.forward import Forward
from vllm_ascend_mtp.step.lengths import DeviceLengths


class MtpDrafter(Drafter):
    def __init__(self, context: StepContext, forward: Forward) -> None:
        super().__init__(context)
        self._model = context.draft_model
        if hasattr(self._model, "logits_processor"):  # Qwen's.
            self._head, self._logits = self._model.lm_head, self._model.logits_processor
        else:
            (layer,) = self._model.model.layers.values()
            self._head, self._logits = layer.shared_head.head, self._model.model.logits_processor
        self._forward = forward
        self._shares_selection = drafts_share_selection(context.config)

    @override
    def draft(self, rows: StepBuffers, lengths: DeviceLengths) -> None:
        first, states = self._first_pass(rows, lengths)
        if rows.width == 1:
            # No draft is wanted, but later ones need this pass's cache entries. torchair would
            # drop a pass whose result is unused.
            rows.hidden_states.flatten(0, 1).copy_(states)
            return
        last_rows = rows.last_rows
        inputs, picked = last_rows.inputs, last_accepted(last_rows)
        states = states.index_select(0, picked)
        accepted = rows.positions.flatten().index_select(0, picked)[:, None]
        selection = None
        if self._shares_selection and first and first.sparse and first.sparse.selection is not None:
            selection = first.sparse.selection.index_select(0, picked)

        drafts = [self._best_token(states)]
        for ahead in range(1, rows.width - 1):
            # In the middle of a prompt, drafts would overwrite the entries of the tokens that
            # follow.
            positions, written = accepted + ahead, inputs.samples[:, None]
            plan = self._forward.plan(inputs, lengths.of_pass(ahead), positions, written)
            if selection is not None and plan and plan.sparse:
                plan.sparse.selection, plan.sparse.keeps_selection = selection, True
            states = self._pass(plan, drafts[-1], positions, states)
            drafts.append(self._best_token(states))
        self._store(last_rows, torch.cat(drafts, dim=1))

    @override
    def fill_cache(
        self,
        plan: AttentionPlan | None,
        next_ids: torch.Tensor,
        positions: torch.Tensor,
        hidden_states: torch.Tensor,
        across_dp: DPMetadata | None,
    ) -> None:
        """The pass ends at the cache, so it neither attends nor calls an expert."""
        plan = plan or AttentionPlan(next_ids[:0])  # The memory profile has no cache to write.
        plan.only_fills = True
        with suppress(CacheFilled):
            self._pass(plan, next_ids, positions, hidden_states, across_dp)

    def _first_pass(
        self, rows: StepBuffers, lengths: DeviceLengths
    ) -> tuple[AttentionPlan | None, torch.Tensor]:
        """Recomputes each accepted position from the target's state, replacing speculative entries.

        Each position's next token is already in the history, whether it is from the prompt or
        sampled.
        """
        states, inputs, following = self._context.states, rows.inputs, rows.positions + 1
        total = states.total_len.gpu.index_select(0, inputs.indices)
        written = rows.in_query & (following < total[:, None])
        next_ids = read_clamped(states.all_token_ids.gpu, inputs.indices[:, None], following)
        plan = self._forward.plan(inputs, lengths.of_pass(0), rows.positions, written)
        hidden = rows.hidden_states.flatten(0, 1)
        return plan, self._pass(plan, next_ids * written, rows.positions, hidden)

    def _pass(
        self,
        plan: AttentionPlan | None,
        next_ids: torch.Tensor,
        positions: torch.Tensor,
        states: torch.Tensor,
        across_dp: DPMetadata | None = None,
    ) -> torch.Tensor:
        """The normed states, which both the head and the next pass take."""
        out = self._forward(self._model, plan, next_ids, positions, across_dp, hidden_states=states)
        return out if isinstance(out, torch.Tensor) else out[1]

    def _best_token(self, states: torch.Tensor) -> torch.Tensor:
        """Under TP the ranks exchange their best logits, not the vocabulary."""
        return self._logits.get_top_tokens(self._head, states)[:, None]
