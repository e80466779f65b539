"""What the pipeline asks of a drafter, and what all drafters share."""

from __future__ import annotations

import torch
from vllm.forward_context import DPMetadata

from vllm_ascend_mtp.attention.plan import AttentionPlan
from vllm_ascend_mtp.sampling.indexing import put_where_
from vllm_ascend_mtp.step.buffers import StepBuffers
from vllm_ascend_mtp.step.context import StepContext
from vllm_ascend_mtp.step.forward import as_on_first_pcp_rank
from vllm_ascend_mtp.step.lengths import DeviceLengths


class Drafter:
    """The base class does nothing, and is used as it is when speculative decoding is off."""

    def __init__(self, context: StepContext) -> None:
        self._context = context

    def draft(self, rows: StepBuffers, lengths: DeviceLengths) -> None:
        """Runs after the commit. Device work only, so that it can be captured."""

    def fill_cache(
        self,
        plan: AttentionPlan | None,
        next_ids: torch.Tensor,
        positions: torch.Tensor,
        hidden_states: torch.Tensor,
        across_dp: DPMetadata | None,
    ) -> None:
        """Writes the drafter's KV cache for the tokens of an eager pass.

        `draft` covers only the rows, and runs only in a step that samples.
        """

    def _store(self, last_rows: StepBuffers, drafts: torch.Tensor) -> None:
        inputs, limit = last_rows.inputs, self._context.states.vocab_size - 1
        # The argmax of NaN logits may be out of range, and the embedding does not check ids.
        drafts = as_on_first_pcp_rank(drafts.int()).clamp(0, limit)
        index = inputs.indices[:, None], last_rows.columns[:-1]
        put_where_(self._context.states.draft_tokens, index, inputs.samples[:, None], drafts)


def last_accepted(last_rows: StepBuffers) -> torch.Tensor:
    """The query that produced each request's newest token, as an index into all queries."""
    requests, width = last_rows.positions.shape
    last = (last_rows.num_sampled - 1).clamp(min=0)
    return torch.arange(0, requests * width, width, dtype=last.dtype, device=last.device) + last
