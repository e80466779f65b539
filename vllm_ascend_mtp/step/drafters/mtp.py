"""All K passes of the MTP layer, with no step back to the host between them."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from vllm_ascend_mtp.attention.plan import AttentionPlan
from vllm_ascend_mtp.attention.visibility import Visibility
from vllm_ascend_mtp.graphs.acl import HostLengths
from vllm_ascend_mtp.step.buffers import StepBuffers
from vllm_ascend_mtp.step.drafters.common import last_accepted, store_drafts
from vllm_ascend_mtp.step.forward import RowsForward


class MtpDrafter:
    def __init__(self, model: Any, forward: RowsForward, draft_tokens: torch.Tensor) -> None:
        self._model = model
        (layer,) = model.model.layers.values()
        self._head = layer.shared_head.head
        self._forward = forward
        self._draft_tokens = draft_tokens
        self._lengths = [HostLengths() for _ in range(draft_tokens.shape[1])]

    def set_lengths(self, visibility: Visibility, verified: list[int], ends: np.ndarray) -> None:
        self._lengths[0].values = verified
        for step, lengths in enumerate(self._lengths[1:]):
            lengths.values = visibility.lengths(ends + step, 1) if visibility.exact else verified

    def draft(self, rows: StepBuffers) -> None:
        # The first pass redoes every verified position from the target's states, so that the
        # drafter's cache keeps nothing that it guessed.
        first = self._forward.plan(rows, self._lengths[0], rows.positions)
        states = self._pass(first, rows.sampled, rows.positions, rows.hidden_states.flatten(0, 1))
        picked = last_accepted(rows)
        states = states.index_select(0, picked)
        positions = rows.positions.flatten().index_select(0, picked)[:, None]
        selection = self._shared_selection(first, picked)

        drafts = [self._best_token(states)]
        for step in range(1, len(self._lengths)):
            ahead = self._positions(positions, step)
            plan = self._forward.plan(rows, self._lengths[step], ahead)
            if selection is not None and plan is not None and plan.sparse is not None:
                plan.sparse.selection, plan.sparse.keeps_selection = selection, True
            states = self._pass(plan, drafts[-1], ahead, states)
            drafts.append(self._best_token(states))
        store_drafts(self._draft_tokens, rows, torch.cat(drafts, dim=1))

    def _positions(self, accepted: torch.Tensor, step: int) -> torch.Tensor:
        return accepted + step

    def _shared_selection(
        self, first: AttentionPlan | None, picked: torch.Tensor
    ) -> torch.Tensor | None:
        if first is None or first.sparse is None or not self._forward.drafts_share_selection:
            return None
        assert first.sparse.selection is not None
        return first.sparse.selection.index_select(0, picked)

    def _pass(
        self,
        plan: AttentionPlan | None,
        next_tokens: torch.Tensor,
        positions: torch.Tensor,
        states: torch.Tensor,
    ) -> torch.Tensor:
        """The normed states, which both the head and the next pass take."""
        return self._forward(self._model, plan, next_tokens, positions, hidden_states=states)[1]

    def _best_token(self, states: torch.Tensor) -> torch.Tensor:
        """Under TP the ranks exchange their best logits, not the vocabulary."""
        return self._model.model.logits_processor.get_top_tokens(self._head, states)[:, None]
