"""The token that each prompt position is scored on."""

from torch import Tensor

from vllm_ascend_mtp.sampling.indexing import locate, read_clamped


def get_prompt_logprobs_token_ids(
    num_tokens: int,
    query_start_loc: Tensor,
    idx_mapping: Tensor,
    num_computed_tokens: Tensor,
    all_token_ids: Tensor,
) -> Tensor:
    owners, offsets = locate(query_start_loc[: len(idx_mapping) + 1], num_tokens)
    requests = idx_mapping[owners]
    following = num_computed_tokens[requests] + offsets + 1
    return read_clamped(all_token_ids, requests, following).long()
