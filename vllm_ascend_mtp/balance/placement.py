"""Which expert each slot holds, and how evenly that spreads a load.

A placement is `[layers, slots]` of expert ids, and a load is `[layers, experts]` of token counts.
Each rank has an equal, contiguous range of the slots. The MTP layer comes last.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np


class Layout(NamedTuple):
    experts: int
    slots: int
    ranks: int
    target_layers: int
    """The number of the target's layers that have experts."""
    draft_layers: int

    @property
    def layers(self) -> int:
        return self.target_layers + self.draft_layers

    def in_order(self) -> np.ndarray:
        """vLLM's own placement. The redundant slots begin again with expert 0."""
        return np.tile(np.arange(self.slots) % self.experts, (self.layers, 1))

    def check(self) -> None:
        redundant = self.slots - self.experts
        if self.slots % self.ranks:
            raise ValueError(
                f"{self.experts} experts and {redundant} redundant ones do not divide among "
                f"{self.ranks} ranks. Use {redundant + -self.slots % self.ranks} redundant experts."
            )
        if self.slots > self.experts * self.ranks:
            raise ValueError(
                f"With {redundant} redundant experts a rank would have more slots than there are "
                f"experts. Use at most {self.experts * (self.ranks - 1)}."
            )


def by_rank(load: np.ndarray, placement: np.ndarray, ranks: int) -> np.ndarray:
    """`[layers, ranks]`, when an expert's tokens spread evenly over its copies."""
    shares = [
        (tokens / np.bincount(held))[held] for tokens, held in zip(load, placement, strict=True)
    ]
    return np.reshape(shares, (len(load), ranks, -1)).sum(-1)


def imbalance(ranks_loads: np.ndarray) -> float:
    """The busiest rank's load over the mean, taking the busiest rank of each layer separately."""
    mean = ranks_loads.mean(-1).sum()
    return float(ranks_loads.max(-1).sum() / mean) if mean else 1.0


def balanced(load: np.ndarray, old: np.ndarray, ranks: int) -> np.ndarray:
    """A new placement from vLLM's policy. An expert that stays on its rank keeps its slot."""
    import torch
    from vllm.distributed.eplb.policy import EplbStats
    from vllm.distributed.eplb.policy.default import DefaultEplbPolicy

    policy = DefaultEplbPolicy()
    # Treat all ranks as one node, since no exchange here gains from keeping a routing group
    # together.
    new = policy.rebalance_experts(EplbStats(torch.tensor(load), old.shape[1], 1, 1, ranks)).numpy()
    parted = [
        _separate_copies(tokens, held.reshape(ranks, -1))
        for tokens, held in zip(load, new, strict=True)
    ]
    return policy.preserve_intragpu_slots(np.reshape(parted, new.shape), ranks, old)


def _separate_copies(tokens: np.ndarray, held: np.ndarray) -> np.ndarray:
    """Separate copies of an expert that share a rank.

    They balance nothing, and vllm-ascend refuses a placement file that has them.
    """
    for rank, own in enumerate(held):
        for slot in range(1, len(own)):
            if (expert := own[slot]) not in own[:slot]:
                continue
            shares = tokens / np.bincount(held.ravel())
            can_swap = ~np.isin(held, own) & (held != expert).all(1, keepdims=True)
            if not can_swap.any():
                absent = np.setdiff1d(np.arange(len(tokens)), own)
                own[slot] = absent[shares[absent].argmax()]
                continue
            loads, gained = shares[held].sum(1), shares[held] - shares[expert]
            busier = np.maximum(loads[rank] + gained, loads[:, None] - gained)
            other = np.unravel_index(np.where(can_swap, busier, np.inf).argmin(), held.shape)
            own[slot], held[other] = held[other], expert
    return held
