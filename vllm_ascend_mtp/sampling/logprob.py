"""Log-probabilities and ranks of sampled, top and requested tokens."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor
from vllm.v1.outputs import LogprobsTensors
from vllm.v1.worker.gpu.sample.logprob import LogprobTokenIdsState

from vllm_ascend_mtp.sampling.indexing import arange, read_clamped


def compute_token_logprobs(logits: Tensor, token_ids: Tensor) -> Tensor:
    return logits.log_softmax(-1, dtype=torch.float32).gather(1, token_ids.long())


def compute_topk_scores(
    logits: Tensor,
    num_logprobs: int,
    sampled_token_ids: Tensor,
    cu_num_logits: list[int] | Tensor | None = None,
    logprob_token_ids_state: LogprobTokenIdsState | None = None,
    expanded_idx_mapping: Tensor | None = None,
    max_per_req_token_ids: int = 0,
    logits_mode: bool = False,
) -> LogprobsTensors:
    sampled = sampled_token_ids.long()[:, None]
    others = logits.topk(num_logprobs).indices if num_logprobs else sampled[:, :0]
    unused = None
    if max_per_req_token_ids:
        assert logprob_token_ids_state is not None
        assert expanded_idx_mapping is not None
        others, unused = _prefer_requested(
            others, logprob_token_ids_state, expanded_idx_mapping, max_per_req_token_ids
        )

    token_ids = torch.cat((sampled, others), dim=1)
    if logits_mode:
        scores = logits.gather(1, token_ids).float()
    else:
        scores = compute_token_logprobs(logits, token_ids)
    if unused is not None:
        scores[:, 1:].masked_fill_(unused, -math.inf)
    ranks = (logits >= logits.gather(1, sampled)).sum(-1, dtype=torch.int32).long()

    if isinstance(cu_num_logits, Tensor):
        return LogprobsTensors(
            token_ids, scores, ranks, cu_num_generated_tokens_tensor=cu_num_logits
        )
    return LogprobsTensors(token_ids, scores, ranks, cu_num_generated_tokens=cu_num_logits)


def _prefer_requested(
    top_ids: Tensor, state: LogprobTokenIdsState, requests: Tensor, max_requested: int
) -> tuple[Tensor, Tensor]:
    """Rows of a request's own ids where it lists any, else of the top ids; and their padding."""
    num_top = top_ids.shape[1]
    columns = arange(max(num_top, max_requested), requests)
    num_requested = state.num_token_ids.gpu[requests][:, None]
    lists_none = num_requested == 0
    token_ids = read_clamped(state.token_ids.gpu, requests[:, None], columns)
    if num_top:
        padded = F.pad(top_ids.int(), (0, len(columns) - num_top))
        token_ids = torch.where(lists_none, padded, token_ids)
    unused = columns >= num_requested.masked_fill(lists_none, num_top)
    return token_ids.masked_fill_(unused, 0).long(), unused
