"""The vocabulary as `[rows, groups, GROUP]`, so that most work needs only one sum a group."""

import torch
from torch import Tensor

GROUP = 256


def in_groups(chances: Tensor) -> Tensor:
    if missing := -chances.shape[1] % GROUP:
        chances = torch.cat([chances, chances.new_zeros(len(chances), missing)], dim=1)
    return chances.view(len(chances), -1, GROUP)


def pick_group(grouped: Tensor, group: Tensor) -> Tensor:
    """`[rows, GROUP]` for a `[rows, 1]` choice."""
    rows, groups, _ = grouped.shape
    firsts = torch.arange(0, rows * groups, groups, dtype=group.dtype, device=group.device)
    return grouped.flatten(0, 1).index_select(0, firsts + group[:, 0])
