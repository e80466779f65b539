"""Ban the token that would complete a bad word."""

import math

import torch
from torch import Tensor

from vllm_ascend_mtp.sampling.history import History
from vllm_ascend_mtp.sampling.indexing import arange, mark_tokens


def apply_bad_words(
    logits: Tensor,
    expanded_idx_mapping: Tensor,
    bad_word_token_ids: Tensor,
    bad_word_offsets: Tensor,
    num_bad_words: Tensor,
    all_token_ids: Tensor,
    prompt_len: Tensor,
    total_len: Tensor,
    input_ids: Tensor,
    expanded_local_pos: Tensor,
    max_num_bad_words: int,
) -> None:
    requests = expanded_idx_mapping
    history = History(all_token_ids, total_len, requests, input_ids, expanded_local_pos)
    # A request's words lie end to end, so one pass over the slots checks them all.
    spelling = bad_word_token_ids[requests]
    num_slots = spelling.shape[1]
    slots = arange(num_slots, logits)
    live = arange(max_num_bad_words, logits) < num_bad_words[requests][:, None]
    ends = bad_word_offsets[requests][:, 1 : max_num_bad_words + 1].long()
    ends = torch.where(live, ends, num_slots)
    words = (ends[:, None, :-1] <= slots[:, None]).sum(-1)

    distances = ends.gather(1, words) - 1 - slots
    output_lens = history.lengths - prompt_len[requests]
    differs = (history.last(distances) != spelling) | (distances > output_lens[:, None])
    mismatches = torch.zeros_like(ends, dtype=torch.int32)
    mismatches.scatter_add_(1, words, (differs & (distances > 0)).int())

    final_tokens = spelling.gather(1, (ends - 1).clamp_(min=0))
    banned = mark_tokens(final_tokens, live & (mismatches == 0), logits.shape[1])
    logits.masked_fill_(banned, -math.inf)
