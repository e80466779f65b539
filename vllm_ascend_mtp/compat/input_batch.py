"""A step's inputs, built from request state, and that state's update after sampling."""

import torch
from torch import Tensor

from vllm_ascend_mtp.sampling.indexing import (
    add_at_,
    arange,
    copy_where_,
    locate,
    put_where_,
    read_clamped,
    span_lengths,
)


def prepare_prefill_inputs(
    input_ids: Tensor,
    next_prefill_tokens: Tensor,
    idx_mapping: Tensor,
    query_start_loc: Tensor,
    all_token_ids: Tensor,
    prefill_len: Tensor,
    num_computed_tokens: Tensor,
) -> None:
    boundaries = query_start_loc[: len(idx_mapping) + 1]
    query_lens = span_lengths(boundaries)
    computed = num_computed_tokens[idx_mapping]
    prefill_lens = prefill_len[idx_mapping]
    prefilling = computed < prefill_lens

    owners, offsets = locate(boundaries, len(input_ids))
    tokens = read_clamped(all_token_ids, idx_mapping[owners], computed[owners] + offsets)
    copy_where_(input_ids, offsets < (query_lens * prefilling)[owners], tokens)

    ahead = computed + query_lens + arange(len(next_prefill_tokens), computed)[:, None]
    upcoming = read_clamped(all_token_ids, idx_mapping, ahead) * (ahead < prefill_lens)
    upcoming = torch.where(prefilling, upcoming, next_prefill_tokens.index_select(1, idx_mapping))
    next_prefill_tokens.index_copy_(1, idx_mapping.long(), upcoming)


def prepare_pos_seq_lens(
    idx_mapping: Tensor,
    query_start_loc: Tensor,
    num_computed_tokens: Tensor,
    pos: Tensor,
    seq_lens: Tensor,
) -> None:
    num_reqs = len(idx_mapping)
    boundaries = query_start_loc[: num_reqs + 1]
    query_lens = span_lengths(boundaries)
    computed = num_computed_tokens[idx_mapping]
    seq_lens[:num_reqs] = computed + query_lens
    seq_lens[num_reqs:].zero_()
    owners, offsets = locate(boundaries, len(pos))
    copy_where_(pos, offsets < query_lens[owners], computed[owners] + offsets)


def combine_sampled_and_draft_tokens(
    input_ids: Tensor,
    idx_mapping: Tensor,
    last_sampled_tokens: Tensor,
    query_start_loc: Tensor,
    seq_lens: Tensor,
    prefill_len: Tensor,
    draft_tokens: Tensor,
    cu_num_logits: Tensor,
    num_logits: int,
    num_new_sampled_tokens: int = 1,
) -> Tensor:
    num_reqs = len(idx_mapping)
    boundaries = cu_num_logits[: num_reqs + 1]
    row_counts = span_lengths(boundaries)
    owners, offsets = locate(boundaries, num_logits)
    logits_indices = (query_start_loc[1 : num_reqs + 1] - row_counts)[owners] + offsets

    # These ids go to the embedding, which has no row for a placeholder's -1.
    drafts = draft_tokens[idx_mapping].clamp(min=0)
    candidates = torch.cat((last_sampled_tokens[idx_mapping].view(-1, 1), drafts), dim=1)
    columns = offsets + (1 - num_new_sampled_tokens)
    generated = (seq_lens[:num_reqs] - prefill_len[idx_mapping])[owners]
    # Drafts can follow the last token of a prompt, which then stays in place.
    live = torch.where(columns == 0, generated >= row_counts[owners], generated > 0)
    put_where_(input_ids, (logits_indices,), live, candidates[owners, columns])
    return logits_indices


def get_num_sampled_and_rejected(
    num_sampled: Tensor,
    seq_lens: Tensor,
    cu_num_logits: Tensor,
    idx_mapping: Tensor,
    prefill_len: Tensor,
) -> tuple[Tensor, Tensor]:
    num_reqs = len(idx_mapping)
    mid_prompt = seq_lens[:num_reqs] < prefill_len[idx_mapping]
    num_rejected = span_lengths(cu_num_logits[: num_reqs + 1]) - num_sampled
    return num_sampled.masked_fill_(mid_prompt, 0), num_rejected.masked_fill_(mid_prompt, 0)


def post_update(
    idx_mapping: Tensor,
    num_computed_tokens: Tensor,
    last_sampled_tokens: Tensor,
    output_bin_counts: Tensor | None,
    sampled_tokens: Tensor,
    num_sampled: Tensor,
    num_rejected: Tensor,
    query_start_loc: Tensor | None,
    all_token_ids: Tensor,
    total_len: Tensor,
    draft_tokens: Tensor | None = None,
    draft_tokens_out: Tensor | None = None,
) -> None:
    """Commit each request's first `num_sampled` tokens. Capturable."""
    if draft_tokens is not None and draft_tokens_out is not None:
        draft_tokens_out.index_put_((idx_mapping,), draft_tokens.to(draft_tokens_out.dtype))

    requests, counts = idx_mapping[:, None], num_sampled[:, None]
    lanes = arange(sampled_tokens.shape[1], sampled_tokens)
    live = lanes < counts
    newest = lanes == counts.long() - 1  # torchair compares only equal dtypes.
    put_where_(last_sampled_tokens.view(-1), (requests.expand_as(live),), newest, sampled_tokens)

    columns = total_len[requests] + lanes
    width = all_token_ids.shape[1]
    index = (requests, columns.clamp(max=width - 1))
    put_where_(all_token_ids, index, live & (columns < width), sampled_tokens)
    total_len.index_add_(0, idx_mapping, num_sampled.to(total_len.dtype))

    if output_bin_counts is not None:
        add_at_(output_bin_counts, (requests, sampled_tokens * live), live)

    if query_start_loc is None:
        advance = -num_rejected
    else:
        advance = span_lengths(query_start_loc[: len(idx_mapping) + 1]) - num_rejected
    num_computed_tokens.index_add_(0, idx_mapping, advance.to(num_computed_tokens.dtype))


def post_update_num_computed_tokens(
    idx_mapping: Tensor, num_computed_tokens: Tensor, query_start_loc: Tensor
) -> None:
    query_lens = span_lengths(query_start_loc[: len(idx_mapping) + 1])
    num_computed_tokens.index_add_(0, idx_mapping, query_lens)


def expand_idx_mapping(
    idx_mapping: Tensor, total_num_logits: int, cu_num_logits: Tensor, max_expand_len: int
) -> tuple[Tensor, Tensor]:
    owners, offsets = locate(cu_num_logits[: len(idx_mapping) + 1], total_num_logits)
    return idx_mapping[owners], offsets.int()
