"""What all drafters share."""

from __future__ import annotations

from typing import Protocol

import numpy as np
import torch

from vllm_ascend_mtp.attention.visibility import Visibility
from vllm_ascend_mtp.step.buffers import StepBuffers
from vllm_ascend_mtp.step.forward import as_on_first_pcp_rank


class Drafter(Protocol):
    def set_lengths(self, visibility: Visibility, verified: list[int], ends: np.ndarray) -> None:
        """Bounds in `verified` cover the drafts too. Exact ones go on from `ends`."""

    def draft(self, rows: StepBuffers) -> None:
        """Device work only, so that it can be captured."""


def last_accepted(rows: StepBuffers) -> torch.Tensor:
    """The query that produced each request's newest token, as an index into all queries."""
    requests, width = rows.positions.shape
    last = (rows.num_sampled - 1).clamp(min=0).long()
    return torch.arange(0, requests * width, width, device=last.device) + last


def store_drafts(draft_tokens: torch.Tensor, rows: StepBuffers, drafts: torch.Tensor) -> None:
    """Put `[requests, K]` drafts in the request state. Padding rows change nothing."""
    drafts = as_on_first_pcp_rank(drafts)
    untouched = draft_tokens.index_select(0, rows.indices)
    live = rows.query_lens[:, None] > 0
    owners = rows.indices[:, None].expand_as(drafts)
    draft_tokens.scatter_(0, owners, torch.where(live, drafts, untouched))
