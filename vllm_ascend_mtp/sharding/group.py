"""The neighbouring DP ranks that share a weight. Every one of them must join every call."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor
from vllm.distributed import get_dp_group, get_world_group, init_model_parallel_group
from vllm.distributed.parallel_state import GroupCoordinator
from vllm.forward_context import get_forward_context

T = TypeVar("T")

MOST_TOKENS = 8192
"""Over all ranks of a group in one run. Without it, a long prompt would use up the memory saved."""

groups: dict[str, GroupCoordinator] = {}
"""Maps the name of each sharded part of the model to its group."""


def make_groups(sizes: dict[str, int]) -> None:
    """Parts of one size share a group, since each communicator keeps buffers of its own."""
    world = get_world_group()
    by_size = {world.world_size: get_dp_group()}
    for part, size in sizes.items():
        if size not in by_size:
            ranks = torch.arange(world.world_size).view(-1, size).tolist()
            by_size[size] = init_model_parallel_group(
                ranks, world.local_rank, world.torch_distributed_backend, group_name="shards"
            )
        groups[part] = by_size[size]


def sum_of_shards(
    group: GroupCoordinator, partial_result: Callable[[Tensor], Tensor], rows: Tensor
) -> Tensor:
    """`partial_result` takes this rank's rows, and gives its shard's part for all ranks' rows."""
    own = most = len(rows)
    if (across := get_forward_context().dp_metadata) is not None:
        most = int(across.num_tokens_across_dp_cpu[group.ranks].max())
    # The runs are not evened out, so that no step has a longer run than the warm-up's.
    runs = padded(rows, most).split(max(MOST_TOKENS // group.world_size, 1))
    sums = [group.reduce_scatter(partial_result(run), dim=0) for run in runs]
    return (torch.cat(sums) if len(sums) > 1 else sums[0])[:own]


def padded(rows: Tensor, count: int) -> Tensor:
    if count == len(rows):
        return rows
    return F.pad(rows, (0, 0) * (rows.dim() - 1) + (0, count - len(rows)))


def swap(group: GroupCoordinator, rows: Tensor) -> Tensor:
    """Sends an equal part of `rows` to each rank, and returns the `[ranks, part, ...]` received."""
    return group.device_communicator.all_to_all_single(rows).unflatten(0, (group.world_size, -1))


def as_on_first_shards(value: T) -> T:
    """Broadcasts DP rank 0's value, because only that rank holds every weight's first row."""
    return get_dp_group().broadcast_object(value) if groups else value
