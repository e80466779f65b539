"""Moves a layer's experts between ranks, in the stream's order and with no wait on the host.

Every tensor keeps its address, so the graphs stay as they are.
"""

from __future__ import annotations

from collections import defaultdict
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from vllm.distributed.parallel_state import GroupCoordinator

from vllm_ascend_mtp.quantization.formats import is_nz, to_nd, to_nz


class Place(NamedTuple):
    rank: int
    slot: int
    is_new: bool = False
    """Whether this is the expert that has arrived for the slot, rather than the one leaving it."""


Round = list[tuple[Place, Place]]
"""Pairs of source and target. In one round, a rank sends and receives at most one expert."""


def rounds_between(old: np.ndarray, new: np.ndarray, ranks: int) -> list[Round]:
    """Plan the transfers.

    Ranks forward what they receive, so an expert's copies double per round.
    """
    each, holders = len(old) // ranks, defaultdict(list)
    for slot, expert in enumerate(old.tolist()):
        holders[expert].append(Place(*divmod(slot, each)))
    changed = np.flatnonzero(old != new).tolist()
    wanted = {Place(slot // each, slot % each, is_new=True): int(new[slot]) for slot in changed}
    rounds = []
    while wanted:
        sends, receivers = dict[int, tuple[Place, Place]](), set()
        for target, expert in wanted.items():
            free = [place for place in holders[expert] if place.rank not in sends]
            if free and target.rank not in receivers:
                source = min(free, key=lambda place: abs(place.rank - target.rank))
                sends[source.rank] = source, target
                receivers.add(target.rank)
        for _, target in sends.values():
            holders[wanted.pop(target)].append(target)
        rounds.append(list(sends.values()))
    return rounds


def stacks_of(experts: torch.nn.Module) -> list[Tensor]:
    """The weights, scales and biases, each indexed by slot.

    Int4 is viewed as int8, as when tiled.
    """
    stacks = [parameter.data for parameter in experts.parameters()]
    return [stack.view(torch.int8) if stack.dtype == torch.int32 else stack for stack in stacks]


def move(stack: Tensor, rounds: list[Round], group: GroupCoordinator, keep: bool = True) -> None:
    """Apply `rounds` to a stack, using up to twice its memory. `keep=False` is a dry run."""
    # One expert cannot be sliced from an NZ tensor, and HCCL would copy the whole stack to send it.
    plain = to_nd(stack) if is_nz(stack) else stack
    arrived: dict[int, Tensor] = {}
    for sends in rounds:
        _swap(plain, arrived, sends, group)
    if not arrived:
        return
    for slot in arrived:
        if keep:
            plain[slot].copy_(arrived[slot][0])
        else:
            arrived[slot][0].copy_(plain[slot])
    arrived.clear()
    if plain is not stack:
        stack.copy_(to_nz(plain))  # Between equal formats this copies the bytes.


def _swap(plain: Tensor, arrived: dict[int, Tensor], sends: Round, group: GroupCoordinator) -> None:
    sent, received = [0] * group.world_size, [0] * group.world_size
    leaving = arriving = plain[:0]
    for source, target in sends:
        if source.rank == group.rank_in_group:
            leaving = arrived[source.slot] if source.is_new else plain[source.slot][None]
            sent[target.rank] = 1
        if target.rank == group.rank_in_group:
            arriving = arrived[target.slot] = torch.empty_like(plain[:1])
            received[source.rank] = 1
    torch.distributed.all_to_all_single(arriving, leaving, received, sent, group.device_group)
