"""Images and prompt logprobs, which need a prompt's tokens in order and so force an eager pass."""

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
        in_rows = 0 if packed.is_alone else size * width
        # For each PCP rank's pass, the place of each of its tokens in that order, or -1.
        shares = packed.shares if packed.is_split else [packed.own]
        passes = np.full((len(shares), in_rows + packed.size), -1)
        if in_rows:
            ordered = ranges(firsts[rows.owners] + rows.offsets, rows.query_lens)
            passes[:, ranges(np.arange(len(rows.owners)) * width, rows.query_lens)] = ordered
        for tokens, share in zip(passes, shares, strict=True):
            owners, offsets = share.tokens()
            tokens[in_rows : in_rows + share.size] = firsts[owners] + offsets
        self._sources = passes[get_pcp_group().rank_in_group * packed.is_split].clip(min=0)
        self._places = np.zeros(firsts[-1], np.int64)
        self._places[passes[passes >= 0]] = np.flatnonzero(passes >= 0)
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
        self._input_batch.input_ids = self._ordered(input_ids)
        embeddings = self._context.model_state.prepare_inputs_embeds(
            images, self._input_batch, self._context.states
        )
        return embeddings.index_select(0, self._upload(self._sources))

    def logprobs(self, head: Head, hidden_states: torch.Tensor) -> dict[str, Any]:
        """As fields of vLLM's `ModelRunnerOutput`."""
        scorer, states = self._context.prompt_logprobs, self._context.states
        given = head, self._ordered(hidden_states), self._input_batch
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

    def _ordered(self, tokens: torch.Tensor) -> torch.Tensor:
        if self._is_split:
            tokens = get_pcp_group().all_gather(tokens, dim=0)
        return tokens.index_select(0, self._upload(self._places))

    def _upload(self, values: np.ndarray) -> torch.Tensor:
        return async_tensor_h2d(values, device=self._context.device)
