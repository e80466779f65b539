"""What takes a prompt's tokens in their own order, and so an eager pass: images and logprobs."""

from __future__ import annotations

from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from vllm.distributed import get_pcp_group
from vllm.multimodal.utils import get_mm_features_in_window
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.core.sched.output import SchedulerOutput

from vllm_ascend_mtp.attention.context import ranges
from vllm_ascend_mtp.sharding.vocabulary import Head
from vllm_ascend_mtp.step.batch import Batch
from vllm_ascend_mtp.step.context import StepContext
from vllm_ascend_mtp.step.packed import Packed


def has_images(context: StepContext, batch: Batch, scheduled: SchedulerOutput) -> bool:
    if not context.model_state.supports_mm_inputs:
        return False
    features = context.model_state.encoder_cache.mm_features
    windows = (
        get_mm_features_in_window(
            features[batch.req_ids[at]], batch.computed[at], batch.computed[at] + count + 1
        )
        for at, count in enumerate(batch.leading.tolist())
        if batch.is_prefilling[at]
    )
    return bool(scheduled.scheduled_encoder_inputs) or any(low < high for low, high in windows)


def scores_prompts(context: StepContext, batch: Batch) -> bool:
    if (scorer := context.prompt_logprobs) is None:
        return False
    asks = scorer.uses_prompt_logprobs[batch.indices]
    if scorer.token_id_scores:
        asks |= np.isin(batch.req_ids, list(scorer.token_id_scores))
    return bool((asks & batch.is_prefilling).any())


class InOrder:
    """A pass's tokens request by request, as vLLM's helpers expect them."""

    def __init__(self, context: StepContext, packed: Packed, size: int) -> None:
        batch, rows, width = packed.batch, packed.batch.rows, context.width
        counts = batch.leading + batch.query_lens
        firsts = np.concatenate([[0], np.cumsum(counts)])
        self._context, self._is_split = context, packed.is_split
        self._pass_tokens = size * width + packed.size
        # Where each token lies in the pass or, under PCP, in the ranks' passes end to end.
        self._places = np.zeros(firsts[-1], np.int64)
        in_rows = ranges(firsts[rows.owners] + rows.offsets, rows.query_lens)
        self._places[in_rows] = ranges(np.arange(len(rows.owners)) * width, rows.query_lens)
        for rank, share in enumerate(packed.shares):
            owners, offsets = share.tokens()
            first = rank * self._pass_tokens + size * width
            self._places[firsts[owners] + offsets] = first + np.arange(len(owners))
        self._input_batch = SimpleNamespace(
            req_ids=batch.req_ids,
            idx_mapping=self._upload(batch.indices),
            idx_mapping_np=batch.indices,
            num_tokens=len(self._places),
            num_tokens_after_padding=len(self._places),
            num_scheduled_tokens=counts,
            query_start_loc=self._upload(firsts),
            query_start_loc_np=firsts,
            prefill_len_np=context.states.prefill_len.np[batch.indices],
            num_computed_tokens_np=batch.computed,
            num_computed_prefill_tokens_np=context.states.num_computed_prefill_tokens[
                batch.indices
            ],
        )

    def embed(self, input_ids: torch.Tensor, images: dict[str, list[int]]) -> torch.Tensor:
        self._input_batch.input_ids = input_ids.index_select(0, self._upload(self._places))
        embeddings = self._context.model_state.prepare_inputs_embeds(
            images, self._input_batch, self._context.states
        )
        sources = np.zeros(self._pass_tokens, np.int64)
        sources[self._places] = np.arange(len(self._places))
        return embeddings.index_select(0, self._upload(sources))

    def logprobs(self, head: Head, hidden_states: torch.Tensor) -> dict[str, Any]:
        """As fields of vLLM's `ModelRunnerOutput`."""
        scorer, states = self._context.prompt_logprobs, self._context.states
        if self._is_split:
            hidden_states = get_pcp_group().all_gather(hidden_states, dim=0)
        hidden_states = hidden_states.index_select(0, self._upload(self._places))
        given = head, hidden_states, self._input_batch
        return {
            "prompt_logprobs_dict": scorer.compute_prompt_logprobs(
                *given,
                states.all_token_ids.gpu,
                states.num_computed_tokens.gpu,
                states.prompt_len.np,
            ),
            "prompt_token_id_logprobs_dict": scorer.compute_prompt_token_id_logprobs(
                *given, states.prompt_len.np
            ),
        }

    def _upload(self, values: np.ndarray) -> torch.Tensor:
        return async_tensor_h2d(values, device=self._context.device)
