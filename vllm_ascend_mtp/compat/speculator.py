"""The drafter's inputs: its pass over the target's tokens, then one token a step."""

import torch
from torch import Tensor
from vllm.v1.worker.gpu.input_batch import InputBatch, InputBuffers

from vllm_ascend_mtp.sampling.indexing import arange, copy_where_, locate, span_lengths


def prepare_prefill_inputs(
    last_token_indices: Tensor,
    current_draft_step: Tensor,
    input_buffers: InputBuffers,
    input_batch: InputBatch,
    num_sampled: Tensor,
    num_rejected: Tensor,
    last_sampled: Tensor,
    next_prefill_tokens: Tensor,
    max_num_reqs: int,
) -> Tensor:
    """Shift each request's kept tokens left by one, and end them with the token that follows."""
    num_reqs, num_tokens = input_batch.num_reqs, input_batch.num_tokens
    requests = input_batch.idx_mapping[:num_reqs]
    boundaries = input_batch.query_start_loc[: num_reqs + 1]
    num_kept = span_lengths(boundaries) - num_rejected[:num_reqs]
    following = torch.where(
        num_sampled[:num_reqs] > 0,
        last_sampled.view(-1)[requests],
        next_prefill_tokens.view(-1)[requests],
    )

    owners, offsets = locate(boundaries, num_tokens)
    remaining = num_kept[owners] - offsets
    shifted = input_batch.input_ids[:num_tokens].roll(-1)
    tokens = torch.where(remaining == 1, following[owners], shifted)
    kept = remaining > 0
    copy_where_(input_buffers.input_ids[:num_tokens], kept, tokens)
    copy_where_(input_buffers.positions[:num_tokens], kept, input_batch.positions[:num_tokens])

    last_token_indices[:num_reqs] = boundaries[:-1] + num_kept - 1
    last_token_indices[num_reqs:max_num_reqs].zero_()
    input_buffers.query_start_loc[:num_reqs] = boundaries[:-1]
    input_buffers.query_start_loc[num_reqs : max_num_reqs + 1] = boundaries[-1:]
    input_buffers.seq_lens[:num_reqs] = input_batch.seq_lens[:num_reqs]
    input_buffers.seq_lens[num_reqs:max_num_reqs].zero_()
    current_draft_step.zero_()
    return last_token_indices


def prepare_decode_inputs(
    draft_tokens: Tensor,
    draft_tokens_stride: int,
    target_seq_lens: Tensor,
    num_rejected: Tensor,
    input_ids: Tensor,
    positions: Tensor,
    sample_src_positions: Tensor,
    query_start_loc: Tensor,
    seq_lens: Tensor,
    max_model_len: int,
    max_num_reqs: int,
    BLOCK_SIZE: int,
    ADVANCE_DRAFT_POSITIONS: bool,
) -> None:
    num_reqs = len(draft_tokens)
    input_ids[:num_reqs] = draft_tokens
    sample_src_positions[:num_reqs].add_(1)
    query_start_loc[: max_num_reqs + 1] = arange(max_num_reqs + 1, seq_lens).clamp_(max=num_reqs)
    seq_lens[:num_reqs] = target_seq_lens[:num_reqs] - num_rejected[:num_reqs]
    seq_lens[num_reqs:max_num_reqs].zero_()
    if ADVANCE_DRAFT_POSITIONS:
        positions[:num_reqs].add_(1).clamp_(max=max_model_len - 1)
        seq_lens[:num_reqs].add_(1).clamp_(max=max_model_len)


def update_draft_inputs(
    draft_tokens: Tensor,
    current_draft_step: Tensor,
    hidden_states: Tensor,
    output_draft_tokens: Tensor,
    next_input_hidden_states: Tensor,
    input_buffers: InputBuffers,
    sample_src_positions: Tensor,
    num_reqs: int,
    max_model_len: Tensor,
    num_speculative_steps: int,
    advance_draft_positions: bool = True,
) -> None:
    tokens = draft_tokens[:num_reqs]
    this_step = arange(output_draft_tokens.shape[1], tokens) == current_draft_step
    copy_where_(output_draft_tokens[:num_reqs], this_step, tokens[:, None])

    continues = current_draft_step < num_speculative_steps - 1
    sample_src_positions[:num_reqs].add_(continues.long())
    copy_where_(input_buffers.input_ids[:num_reqs], continues, tokens)
    next_hidden = next_input_hidden_states[:num_reqs, : hidden_states.shape[1]]
    copy_where_(next_hidden, continues, hidden_states[:num_reqs])
    if advance_draft_positions:
        positions, seq_lens = input_buffers.positions[:num_reqs], input_buffers.seq_lens[:num_reqs]
        copy_where_(positions, continues, torch.minimum(positions + 1, max_model_len - 1))
        copy_where_(seq_lens, continues, torch.minimum(seq_lens + 1, max_model_len))
