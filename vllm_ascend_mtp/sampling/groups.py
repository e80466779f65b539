"""The vocabulary as `[rows, groups, GROUP]`, so that most work needs only one sum a group."""

import torch
from torch import Tensor

GROUP = 256


def in_groups(probs: Tensor) -> Tensor:
    if missing := -probs.shape[1] % GROUP:
        probs = torch.cat([probs, probs.new_zeros(len(probs), missing)], dim=1)
    return probs.view(len(probs), -1, GROUP)


def pick_group(grouped: Tensor, group: Tensor) -> Tensor:
    """`[rows, GROUP]` for a `[rows, 1]` choice."""
    rows, groups, _ = grouped.shape
    firsts = torch.arange(0, rows * groups, groups, dtype=group.dtype, device=group.device)
    return grouped.flatten(0, 1).index_select(0, firsts + group[:, 0])
