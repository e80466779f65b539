"""What the host knows of a decode step."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import torch
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.worker.gpu.states import RequestState


def holds_prefill(scheduled: SchedulerOutput, states: RequestState, takes_arrivals: bool) -> bool:
    """An arrival, whose cache came from a prefill server, lacks only its prompt's last token."""
    if scheduled.scheduled_encoder_inputs:
        return True
    for new in scheduled.scheduled_new_reqs:
        params = new.sampling_params
        scores_prompt = not (params.prompt_logprobs is params.prompt_logprob_token_ids is None)
        arrived = takes_arrivals and new.num_computed_tokens == len(new.prefill_token_ids) - 1
        if scores_prompt or not arrived:
            return True
    cached = scheduled.scheduled_cached_reqs
    indices = np.fromiter(map(states.req_id_to_index.get, cached.req_ids), np.int64)
    computed = np.fromiter(cached.num_computed_tokens, np.int64)
    return bool((states.prefill_len.np.take(indices) > computed).any())


@dataclass
class DecodeBatch:
    """Stands in for vLLM's `InputBatch` where its helpers need only these names."""

    req_ids: list[str]
    indices: np.ndarray
    """Each row's index in the runner's request state. Padding rows come last."""
    query_lens: np.ndarray
    """0 for padding."""
    has_structured_output_reqs: bool
    cu_num_logits: torch.Tensor

    @property
    def size(self) -> int:
        return len(self.indices)

    @property
    def live_indices(self) -> np.ndarray:
        return self.indices[: len(self.req_ids)]

    @classmethod
    def of(
        cls, scheduled: SchedulerOutput, states: RequestState, size: int, row_starts: torch.Tensor
    ) -> DecodeBatch:
        tokens = scheduled.num_scheduled_tokens
        count = len(tokens)
        indices = live = np.fromiter(map(states.req_id_to_index.get, tokens), np.int64, count)
        if count < size:
            # Padding borrows indices from outside the batch, so no two rows write to one place.
            spare = np.setdiff1d(np.arange(size), live, assume_unique=True)
            indices = np.concatenate([live, spare[: size - count]])
        query_lens = np.zeros(size, dtype=np.int64)
        query_lens[:count] = np.fromiter(tokens.values(), np.int64, count)
        # What the scheduler adds to a prompt's last token are placeholders, not drafts.
        arrived = states.num_computed_tokens_np.take(live) < states.prefill_len.np.take(live)
        query_lens[:count][arrived] = 1
        return cls(
            list(tokens),
            indices,
            query_lens,
            scheduled.has_structured_output_requests,
            row_starts[: count + 1],
        )
