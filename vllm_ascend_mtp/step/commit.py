"""Samples tokens, accepts drafts, and commits the result to the request state.

Drafts are greedy. Every query samples from the target just as it would without drafts, and drafts
are accepted for as long as they equal those samples. A draft is thus accepted with its target
probability, and a rejection yields a sample from the remaining tokens. This is exact rejection
sampling, and gives the same tokens as decoding without drafts.
"""

from __future__ import annotations

import torch

from vllm_ascend_mtp.sampling.draw import Draw
from vllm_ascend_mtp.sampling.filters import Filters
from vllm_ascend_mtp.sampling.indexing import put_where_
from vllm_ascend_mtp.step.buffers import StepBuffers
from vllm_ascend_mtp.step.context import StepContext
from vllm_ascend_mtp.step.forward import as_on_first_pcp_rank
from vllm_ascend_mtp.step.sampling import Sampling
from vllm_ascend_mtp.step.synthetic import SyntheticAcceptance


def sample_and_commit(
    context: StepContext,
    rows: StepBuffers,
    sampling: Sampling,
    draw: Draw,
    synthetic: SyntheticAcceptance | None,
) -> None:
    """`rows` are the last rows. Device work only, so that it can be captured."""
    misses = None if synthetic is None or rows.width == 1 else synthetic.misses(rows)
    sampled = as_on_first_pcp_rank(_sample(rows, sampling, draw).int())
    counts = rows.inputs.samples.int()
    drafts = rows.input_ids[:, 1:]
    if misses is not None:
        accepted = _count_before(misses | ~rows.in_query[:, 1:])
        # The KV cache holds the drafts, so accepted ones replace whatever the target sampled.
        drafted = torch.cat([drafts, sampled[:, -1:]], dim=1)
        sampled = torch.where(rows.columns < accepted[:, None], drafted, sampled)
        counts = counts * (1 + accepted)
    elif rows.width > 1:
        counts = counts * (1 + count_accepted(sampled, drafts, rows.in_query[:, 1:]))
    rows.results.copy_(torch.cat([sampled, counts[:, None], rows.nans[:, None]], dim=1))

    states, indices = context.states, rows.inputs.indices
    is_committed, places = rows.columns < counts[:, None], rows.positions + 1
    history = states.all_token_ids.gpu
    index = indices[:, None], places.clamp(max=history.shape[1] - 1)
    put_where_(history, index, is_committed & (places < history.shape[1]), sampled)
    states.total_len.gpu.index_add_(0, indices, counts)
    states.num_computed_tokens.gpu.index_add_(0, indices, rows.inputs.advance + counts)


def count_accepted(sampled: torch.Tensor, drafts: torch.Tensor, real: torch.Tensor) -> torch.Tensor:
    """Counts the leading `real` drafts in `[rows, K]` that equal the `[rows, 1 + K]` samples."""
    return _count_before((sampled[:, :-1] != drafts) | ~real)


def _count_before(misses: torch.Tensor) -> torch.Tensor:
    return (misses.cumsum(1, dtype=torch.int32) == 0).sum(1, dtype=torch.int32)


def _sample(rows: StepBuffers, sampling: Sampling, draw: Draw) -> torch.Tensor:
    if not sampling.random:
        return rows.logits.argmax(dim=-1)
    inputs, filters = rows.inputs, None
    if sampling.filters:
        limits = inputs.min_p, inputs.top_k, inputs.top_p
        filters = Filters(*(rows.by_query(limit)[:, None] for limit in limits))
    temperature, seeds = rows.by_query(inputs.temperature), rows.by_query(inputs.seeds)
    drawn = draw(rows.logits.flatten(0, 1), temperature, seeds, rows.positions.flatten(), filters)
    return drawn.view_as(rows.positions)
