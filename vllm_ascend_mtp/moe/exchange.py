"""How tokens reach experts on other ranks."""

from __future__ import annotations

import os
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from vllm.distributed import get_ep_group
from vllm.utils.math_utils import round_up

_MEGABYTE = 1 << 20
_DEFAULT_HCCL_BUFFER_MB = 200


@dataclass(frozen=True)
class MoeShape:
    ranks: int
    experts: int
    top_k: int
    hidden: int


def is_a3(chip: str) -> bool:
    return chip.startswith("Ascend910_93")


def can_dispatch(chip: str, shape: MoeShape, tokens: int) -> bool:
    """Whether the fused dispatch and combine operators take `tokens` on each rank.

    Otherwise every rank gathers all tokens. The answer is the same on all ranks.
    """
    ranks, hidden = shape.ranks, shape.hidden
    local, uneven = divmod(shape.experts, ranks)
    if uneven or shape.experts > 1024 or shape.top_k > 16:
        return False
    if is_a3(chip):
        legal = 2 <= ranks <= 768 and tokens <= 512 and 1024 <= hidden <= 8192
        sent = round_up(round_up(2 * hidden, 32) + 64, 512)
        returned = round_up(2 * hidden, 512)
        buffer = 2 * tokens * (local * ranks * sent + (shape.top_k + 1) * returned)
    else:
        legal = 2 <= ranks <= 8 or ranks in (16, 32, 64, 128, 256)
        legal = legal and tokens <= 256 and hidden <= 7168 and hidden % 32 == 0
        buffer = 2 * (tokens * ranks * min(local, shape.top_k) * 2 * hidden + 2 * _MEGABYTE)
    return (
        legal
        and buffer <= int(os.environ.get("HCCL_BUFFSIZE", _DEFAULT_HCCL_BUFFER_MB)) * _MEGABYTE
    )


@cache
def dispatch_group_name() -> str:
    """Dispatch and combine need a communicator that no other collective uses."""
    experts = get_ep_group()
    group: Any = torch.distributed.new_group(experts.ranks, backend="hccl")
    return group._get_backend(torch.device("npu")).get_hccl_comm_name(experts.rank_in_group)
