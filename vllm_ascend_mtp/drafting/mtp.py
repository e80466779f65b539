"""All K passes of the MTP layer, with no step back to the host between them."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from vllm_ascend_mtp.attention.visibility import Visibility
from vllm_ascend_mtp.decoding.buffers import StepBuffers
from vllm_ascend_mtp.decoding.forward import RowsForward, as_on_first_pcp_rank
from vllm_ascend_mtp.graphs.acl import HostLengths


class MtpDrafter:
    def __init__(self, model: Any, forward: RowsForward, draft_tokens: torch.Tensor) -> None:
        self._model = model
        self._forward = forward
        self._draft_tokens = draft_tokens
        self._lengths = [HostLengths() for _ in range(draft_tokens.shape[1])]

    def set_lengths(self, visibility: Visibility, verified: list[int], ends: np.ndarray) -> None:
        """`ends` are the requests' lengths once this step's tokens are accepted, or bounds."""
        self._lengths[0].values = verified
        for step, lengths in enumerate(self._lengths[1:]):
            lengths.values = visibility.lengths(ends + step, 1)

    def draft(self, rows: StepBuffers) -> None:
        # The first pass redoes every verified position from the target's states, so that the
        # drafter's cache keeps nothing that it guessed.
        for_logits, recycled = self._pass(
            0, rows, rows.sampled, rows.positions, rows.hidden_states.flatten(0, 1)
        )
        requests, width = rows.positions.shape
        last = (rows.num_sampled - 1).clamp(min=0).long()
        picked = torch.arange(0, requests * width, width, device=last.device) + last
        for_logits, recycled = for_logits.index_select(0, picked), recycled.index_select(0, picked)
        positions = rows.positions.gather(1, last[:, None])

        drafts = [self._best_token(for_logits)]
        for step in range(1, len(self._lengths)):
            positions = positions + 1
            for_logits, recycled = self._pass(step, rows, drafts[-1], positions, recycled)
            drafts.append(self._best_token(for_logits))

        proposed = as_on_first_pcp_rank(torch.cat(drafts, dim=1))
        untouched = self._draft_tokens.index_select(0, rows.indices)
        live = rows.query_lens[:, None] > 0
        owners = rows.indices[:, None].expand_as(proposed)
        self._draft_tokens.scatter_(0, owners, torch.where(live, proposed, untouched))

    def _pass(
        self,
        step: int,
        rows: StepBuffers,
        next_tokens: torch.Tensor,
        positions: torch.Tensor,
        hidden_states: torch.Tensor,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """The states that the head reads, and those that the next pass takes."""
        out = self._forward(
            self._model,
            rows,
            self._lengths[step],
            next_tokens,
            positions,
            hidden_states=hidden_states,
        )
        return out if isinstance(out, tuple) else (out, out)

    def _best_token(self, hidden_states: torch.Tensor) -> torch.Tensor:
        return self._model.compute_logits(hidden_states).argmax(dim=-1, keepdim=True)
