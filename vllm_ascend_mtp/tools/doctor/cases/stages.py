"""What the stages of a pipeline exchange: states and a selection, and the sampled tokens."""

import torch
import torch.distributed as dist
from torch import Tensor

from vllm_ascend_mtp.tools.doctor.case import Case, Inputs, Outputs, half


def _inputs(_: int) -> Inputs:
    return {
        "states": half(16 * 256),
        "selection": torch.randint(-1, 1 << 20, (16, 1, 64), dtype=torch.int32),
        "tokens": torch.randint(1 << 17, (4, 2)),
    }


def _relay(states: Tensor, selection: Tensor, tokens: Tensor) -> Outputs:
    """Both ranks drew the same inputs, so the one that receives starts from zeros."""
    if dist.get_rank() == 0:
        dist.send(states, 1)
        dist.send(selection, 1)
        tokens = torch.zeros_like(tokens)
    else:
        states, selection = torch.zeros_like(states), torch.zeros_like(selection)
        dist.recv(states, 0)
        dist.recv(selection, 0)
    dist.broadcast(tokens, 1)
    return states, selection, tokens


PAIR_CASES = [
    Case(
        "two NPUs: send and receive",
        _inputs,
        _relay,
        lambda **inputs: tuple(inputs.values()),
        graphs=(),
        remedy="Remove --pipeline-parallel-size, or check the links with `hccn_tool`.",
    )
]
