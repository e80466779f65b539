"""Shards `o_proj` along its inputs, and the dense MLP along its intermediate size."""

from __future__ import annotations

from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from typing_extensions import override
from vllm.distributed.parallel_state import GroupCoordinator
from vllm.model_executor.layers.linear import MergedColumnParallelLinear, RowParallelLinear

from vllm_ascend_mtp.compat.process_groups import as_tp_group
from vllm_ascend_mtp.config.refusals import refuse
from vllm_ascend_mtp.sharding.group import groups, sum_of_shards, swap

_PARTS = {".self_attn.o_proj": "oproj", ".mlp.gate_up_proj": "mlp", ".mlp.down_proj": "mlp"}


def _sharded_part(prefix: str) -> str | None:
    found = (part for end, part in _PARTS.items() if prefix.endswith(end) and part in groups)
    return next(found, None)


class ShardedColumns(MergedColumnParallelLinear):
    def __init__(self, *args: Any, prefix: str = "", **kwargs: Any) -> None:
        with as_tp_group(groups[part] if (part := _sharded_part(prefix)) else None):
            super().__init__(*args, prefix=prefix, **kwargs)


class ShardedRows(RowParallelLinear):
    def __init__(self, *args: Any, prefix: str = "", **kwargs: Any) -> None:
        part = _sharded_part(prefix)
        with as_tp_group(groups[part] if part else None):
            super().__init__(*args, prefix=prefix, **kwargs)
        self.sharded_part = part
        if part:
            self.reduce_results = False

    @override
    def forward(self, input_: Tensor) -> Any:
        if self.sharded_part != "oproj":
            return super().forward(input_)
        return sum_of_shards(groups["oproj"], self._for_every_rank, input_), None

    def _for_every_rank(self, rows: Tensor) -> Tensor:
        by_shard = rows.unflatten(1, (self.tp_size, -1)).transpose(0, 1).flatten(0, 1)
        return super().forward(swap(groups["oproj"], by_shard).flatten(0, 1))[0]


def connect_mlps(models: Iterable[torch.nn.Module]) -> None:
    """vLLM has no hook for a whole MLP, so each gets its collectives once it is built."""
    if (group := groups.get("mlp")) is None:
        return
    mlps = [
        module
        for model in models
        for module in model.modules()
        if getattr(getattr(module, "down_proj", None), "sharded_part", None)
    ]
    if not mlps:
        refuse("this model has no dense MLP to shard", "Remove mlp_tensor_parallel_size")
    for mlp in mlps:
        mlp.forward = partial(sum_of_shards, group, partial(_on_all_rows, group, mlp))


def _on_all_rows(group: GroupCoordinator, mlp: Any, rows: Tensor) -> Tensor:
    return type(mlp).forward(mlp, group.all_gather(rows, dim=0))
