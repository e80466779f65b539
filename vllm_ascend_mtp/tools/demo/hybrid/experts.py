"""Turns each of the hybrid demo's MLPs into a mixture of experts that computes the same function.

The MLP's units are cut into four slices. There are four groups of experts, each of which holds all
four slices in an order of its own, and a token's id chooses the group. An expert gives noise for a
token of another group, so the output is right only if exactly the chosen experts run.

The shared expert repeats the last slice. Its gate is half open for two of the groups, whose own
copy of that slice is halved, and is shut for the other two.
"""

from typing import Any

import torch
from torch import Tensor

from vllm_ascend_mtp.tools.demo.hybrid.channels import EXPERT_GROUP, reading
from vllm_ascend_mtp.tools.demo.hybrid.model import CONFIG

SLICES = 4
WIDTH = CONFIG["intermediate_size"] // SLICES
MOE_CONFIG: dict[str, Any] = {
    "num_experts": SLICES * len(EXPERT_GROUP),
    "num_experts_per_tok": SLICES,
    "moe_intermediate_size": WIDTH,
    "shared_expert_intermediate_size": WIDTH,
}
_WITHOUT_SHARED = EXPERT_GROUP[::2]


def split_into_experts(tensors: dict[str, Tensor]) -> None:
    suffix = "gate_proj.weight"
    for prefix in [name.removesuffix(suffix) for name in tensors if name.endswith(suffix)]:
        mlp = [tensors.pop(f"{prefix}{part}_proj.weight") for part in ("gate", "up", "down")]
        tensors |= {prefix + name: tensor for name, tensor in _mixture(*mlp).items()}


def _mixture(gate: Tensor, up: Tensor, down: Tensor) -> dict[str, Tensor]:
    def expert(name: str, index: int, scale: float, foreign: list[int]) -> dict[str, Tensor]:
        units = index * WIDTH + torch.randperm(WIDTH)
        parts = {"gate": gate[units], "up": up[units], "down": scale * down[:, units]}
        for weight in parts["gate"], parts["up"]:
            # No larger than the row's own weights, which keeps its int8 scale as it is.
            weight[:, foreign] = (
                weight.abs().amax(1, True) * torch.randn(WIDTH, len(foreign)).sign()
            )
        return {f"{name}.{part}_proj.weight": weight for part, weight in parts.items()}

    tensors = expert("shared_expert", SLICES - 1, 1.0, foreign=[])
    tensors["shared_expert_gate.weight"] = -30 * reading(*_WITHOUT_SHARED)[None]
    router = []
    for number, place in enumerate(torch.randperm(MOE_CONFIG["num_experts"]).tolist()):
        group, index = EXPERT_GROUP[place // SLICES], place % SLICES
        halved = index == SLICES - 1 and group not in _WITHOUT_SHARED
        foreign = [other for other in EXPERT_GROUP if other != group]
        tensors |= expert(f"experts.{number}", index, SLICES / (1 + halved), foreign)
        # A lead of 1 leaves half of the softmax to the others, so it matters that it is rescaled.
        router.append(reading(group))
    return tensors | {"gate.weight": torch.stack(router)}
