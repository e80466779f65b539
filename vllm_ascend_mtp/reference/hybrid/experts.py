"""Routed experts are stored either one matrix at a time, or stacked into two tensors a layer."""

import torch
from torch import Tensor

_FIRST = "0.down_proj.weight"


def stacked(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    result = dict(tensors)
    for prefix in [n.removesuffix(_FIRST) for n in tensors if n.endswith(f".experts.{_FIRST}")]:
        count = sum(name.startswith(prefix) for name in tensors) // 3
        gate, up, down = (
            torch.stack([result.pop(f"{prefix}{i}.{part}_proj.weight") for i in range(count)])
            for part in ("gate", "up", "down")
        )
        result[f"{prefix}gate_up_proj"] = torch.cat([gate, up], dim=1)
        result[f"{prefix}down_proj"] = down
    return result


def unstacked(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    result = dict(tensors)
    for name in [name for name in tensors if name.endswith(".experts.gate_up_proj")]:
        prefix = name.removesuffix("gate_up_proj")
        stacks = *result.pop(name).chunk(2, dim=1), result.pop(f"{prefix}down_proj")
        for part, stack in zip(("gate", "up", "down"), stacks, strict=True):
            result |= {f"{prefix}{i}.{part}_proj.weight": w.clone() for i, w in enumerate(stack)}
    return result
