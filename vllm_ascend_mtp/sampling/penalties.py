"""Repetition, frequency and presence penalties, and the token counts behind them."""

import torch
from torch import Tensor

from vllm_ascend_mtp.config.limits import MAX_DRAFT_TOKENS
from vllm_ascend_mtp.sampling.bitmask import pack_bits, unpack_bits
from vllm_ascend_mtp.sampling.history import drafts_before, scan_ranges
from vllm_ascend_mtp.sampling.indexing import add_at_, add_at_tokens_, arange


def apply_penalties(
    logits: Tensor,
    expanded_idx_mapping: Tensor,
    token_ids: Tensor,
    expanded_local_pos: Tensor,
    repetition_penalty: Tensor,
    frequency_penalty: Tensor,
    presence_penalty: Tensor,
    prompt_bin_mask: Tensor,
    output_bin_counts: Tensor,
) -> None:
    requests, vocab_size = expanded_idx_mapping, logits.shape[1]
    counts = output_bin_counts[requests][:, :vocab_size]
    # A row matters only if the drafts before it are accepted, so they count as output.
    distances = arange(MAX_DRAFT_TOKENS, logits) + 1
    drafted = distances <= expanded_local_pos[:, None]
    add_at_tokens_(counts, drafts_before(token_ids, distances), drafted, drafted)

    in_output = counts > 0
    seen = in_output | unpack_bits(prompt_bin_mask[requests], vocab_size)
    repetition = repetition_penalty[requests][:, None]
    logits.mul_(torch.where(logits > 0, 1 / repetition, repetition).masked_fill_(~seen, 1.0))
    logits.sub_(frequency_penalty[requests][:, None] * counts)
    logits.sub_(presence_penalty[requests][:, None] * in_output)


def count_tokens_(counts: Tensor, requests: Tensor, token_ids: Tensor, live: Tensor) -> None:
    """Count the live ones of `[rows, n]` new tokens in their requests' rows of `counts`.

    Eagerly and in an ACL graph it touches only those cells. torchair copies the whole table.
    """
    add_at_(counts, (requests[:, None], token_ids * live), live)


def bincount(
    expanded_idx_mapping: Tensor,
    all_token_ids: Tensor,
    prompt_len: Tensor,
    prefill_len: Tensor,
    prompt_bin_mask: Tensor,
    output_bin_counts: Tensor,
    max_prefill_len: int,
) -> None:
    requests, num_reqs = expanded_idx_mapping[:, None], len(expanded_idx_mapping)
    prompt_counts = output_bin_counts.new_zeros(num_reqs, prompt_bin_mask.shape[1] * 32)
    output_counts = output_bin_counts.new_zeros(num_reqs, output_bin_counts.shape[1])
    for start, stop in scan_ranges(num_reqs, max_prefill_len):
        positions = torch.arange(start, stop, device=all_token_ids.device)
        tokens = all_token_ids[torch.broadcast_tensors(requests, positions)]
        in_prompt = positions < prompt_len[requests]
        in_output = ~in_prompt & (positions < prefill_len[requests])
        add_at_tokens_(prompt_counts, tokens, in_prompt, in_prompt)
        add_at_tokens_(output_counts, tokens, in_output, in_output)
    prompt_bin_mask.index_put_((expanded_idx_mapping,), pack_bits(prompt_counts > 0))
    output_bin_counts.index_put_((expanded_idx_mapping,), output_counts)
