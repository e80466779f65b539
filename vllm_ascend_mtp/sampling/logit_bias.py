"""Allowed tokens, logit bias, and the ban on stopping before `min_tokens`."""

import math

from torch import Tensor

from vllm_ascend_mtp.sampling.indexing import add_at_tokens_, arange, mark_tokens


def apply_logit_bias(
    logits: Tensor,
    expanded_idx_mapping: Tensor,
    pos: Tensor,
    num_allowed_token_ids: Tensor,
    allowed_token_ids: Tensor,
    num_logit_bias: Tensor,
    logit_bias_token_ids: Tensor,
    logit_bias: Tensor,
    min_lens: Tensor,
    num_stop_token_ids: Tensor,
    restore_when_all_masked: Tensor,
    stop_token_ids: Tensor,
    check_all_masked_rows: bool = False,
) -> None:
    requests, vocab_size = expanded_idx_mapping, logits.shape[1]

    def listed(token_ids: Tensor, counts: Tensor) -> tuple[Tensor, Tensor]:
        return token_ids[requests], arange(token_ids.shape[1], logits) < counts[requests][:, None]

    token_ids, live = listed(allowed_token_ids, num_allowed_token_ids)
    restricted = live[:, :1]
    logits.masked_fill_(restricted & ~mark_tokens(token_ids, live, vocab_size), -math.inf)

    token_ids, live = listed(logit_bias_token_ids, num_logit_bias)
    add_at_tokens_(logits, token_ids, live, logit_bias[requests])

    token_ids, live = listed(stop_token_ids, num_stop_token_ids)
    too_short = pos + 1 < min_lens[requests]
    banned = mark_tokens(token_ids, live & too_short[:, None], vocab_size)
    if check_all_masked_rows:
        # A grammar that leaves nothing but stop tokens overrules `min_tokens`.
        all_masked = logits.masked_fill(banned, -math.inf).amax(-1) == -math.inf
        restores = all_masked & (restore_when_all_masked[requests] != 0)
        banned = banned & ~(restores[:, None] & logits.isfinite())
    logits.masked_fill_(banned, -math.inf)
