"""How DP ranks agree on a step, since each takes part in the others' MoE layers."""

from __future__ import annotations

from typing import NamedTuple

import torch
from vllm.config import ParallelConfig
from vllm.distributed import get_dp_group


class Vote(NamedTuple):
    rows: int
    is_eager: bool
    holds_prefill: bool
    samples: bool
    stays_whole: bool
    packed_tokens: list[int]
    """This and the next have one entry per DP rank."""
    packed_alone: list[int]


def agree(own: Vote, parallel: ParallelConfig) -> Vote:
    """Takes the maximum of each field over the DP ranks, in a CPU collective."""
    if parallel.data_parallel_size == 1:
        return own
    *flags, packed_tokens, packed_alone = own
    votes = torch.tensor([*flags, *packed_tokens, *packed_alone], dtype=torch.int32)
    torch.distributed.all_reduce(votes, torch.distributed.ReduceOp.MAX, get_dp_group().cpu_group)
    rows, *agreed = votes[: len(flags)].tolist()
    is_eager, holds_prefill, samples, stays_whole = map(bool, agreed)
    by_rank = votes[len(flags) :].view(2, -1).tolist()
    return Vote(rows, is_eager, holds_prefill, samples, stays_whole, *by_rank)
