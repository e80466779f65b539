"""Verification of greedy drafts.

Every row draws the target's token just as plain sampling would, and drafts stand while they
equal those draws. A draft is thus accepted with its target probability, and a miss is a draw
from the rest: exact rejection sampling, with the same tokens for a seed as without drafts.
"""

import torch
from torch import Tensor

from vllm_ascend_mtp.config.limits import MAX_DRAFT_TOKENS
from vllm_ascend_mtp.sampling.draw import sample_rows
from vllm_ascend_mtp.sampling.history import NO_TOKEN
from vllm_ascend_mtp.sampling.indexing import arange, copy_where_, locate


def count_accepted(sampled: Tensor, drafts: Tensor) -> Tensor:
    """How many leading `drafts` [B, K] equal `sampled` [B, 1 + K], as int32. Capturable."""
    misses = (sampled[:, :-1] != drafts).cumsum(1, dtype=torch.int32)
    return (misses == 0).sum(1, dtype=torch.int32)


def rejection_sample(
    target_logits: Tensor,
    draft_logits_cache: object | None,
    draft_sampled: Tensor,
    cu_num_logits: Tensor,
    pos: Tensor,
    idx_mapping: Tensor,
    expanded_idx_mapping: Tensor,
    expanded_local_pos: Tensor,
    temperature: Tensor,
    seed: Tensor,
    num_speculative_steps: int,
    synthetic_conditional_rates: Tensor | None = None,
    use_fp64: bool = False,
    use_block_verification: bool = False,
    contexts: Tensor | None = None,
    watermarking: Tensor | None = None,
    watermarking_skip_mask: Tensor | None = None,
    watermark_key: int | None = None,
    fly_window_size: int = 0,
    fly_entropy_threshold: float = 0.3,
    fly_entropy_top_k: int = 3,
    skip_masked_vocab_blocks: bool = False,
) -> tuple[Tensor, Tensor]:
    extras = (draft_logits_cache, synthetic_conditional_rates, contexts)
    if any(x is not None for x in extras) or use_fp64 or use_block_verification or fly_window_size:
        raise ValueError("Only standard rejection of greedy drafts is supported on Ascend.")
    if num_speculative_steps > MAX_DRAFT_TOKENS:
        raise ValueError(f"At most {MAX_DRAFT_TOKENS} draft tokens are supported on Ascend.")

    greedy = temperature[expanded_idx_mapping] == 0
    drawn = sample_rows(target_logits.float(), greedy, seed[expanded_idx_mapping], pos)
    rows = cu_num_logits[:-1, None] + arange(1 + num_speculative_steps, drawn)
    unscheduled = rows >= cu_num_logits[1:, None]
    rows.masked_fill_(unscheduled, 0)
    sampled = drawn[rows]
    drafts = draft_sampled[rows].masked_fill_(unscheduled, NO_TOKEN)[:, 1:]
    return sampled, count_accepted(sampled, drafts) + 1


def gather_draft_sampled(
    input_ids: Tensor,
    positions: Tensor,
    logits_indices: Tensor,
    expanded_idx_mapping: Tensor,
    expanded_local_pos: Tensor,
    prefill_len: Tensor,
) -> tuple[Tensor, Tensor]:
    pos = positions[logits_indices]
    # Nothing has been drafted yet for a request whose step begins inside its prompt.
    undrafted = pos - expanded_local_pos < prefill_len[expanded_idx_mapping]
    placeholder = undrafted & (expanded_local_pos > 0)
    return input_ids[logits_indices].masked_fill_(placeholder, NO_TOKEN), pos


def flatten_sampled(
    flat_sampled: Tensor,
    sampled: Tensor,
    sampled_stride: int,
    num_sampled: Tensor,
    cu_num_logits: Tensor,
    num_warps: int = 1,
) -> None:
    owners, offsets = locate(cu_num_logits, len(flat_sampled))
    copy_where_(flat_sampled, offsets < num_sampled[owners], sampled[owners, offsets])
