"""A layer's slots: what is loaded into them, and the table that sends tokens there."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor
from typing_extensions import override
from vllm.config import VllmConfig, get_current_vllm_config
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.models.utils import extract_layer_index
from vllm.utils.torch_utils import async_tensor_h2d

from vllm_ascend_mtp.balance.config import (
    BalanceSettings,
    layout_of,
    moe_layers,
    starting_placement,
)

_LONGEST_CYCLE = 240


class Slots:
    """Maps expert ids to slots, spreading tokens round-robin over an expert's copies.

    The table has one row of slots for each turn of the round-robin.
    """

    def __init__(self, config: VllmConfig, layer: int | None, device: torch.device) -> None:
        """`layer` is an index among the MoE layers, or None for the kernel check's test layer."""
        layout, settings = layout_of(config), BalanceSettings.of(config)
        self.layer, self._experts = layer, layout.experts
        most_copies = 1 + layout.slots - layout.experts
        self._cycle = min(math.lcm(*range(1, most_copies + 1)), _LONGEST_CYCLE)
        stays = settings.mode == "static" and settings.expert_placement_path is None
        self._is_identity = stays and most_copies == 1
        self._table = torch.empty(self._cycle * self._experts, dtype=torch.int32, device=device)
        self.assign(layout.in_order()[0] if layer is None else starting_placement(config)[layer])

    def reserve(self, tokens: int) -> None:
        """Allocate the table offsets that `choose` needs for this many tokens."""
        starts = np.arange(tokens, dtype=np.int32)[:, None] % self._cycle * self._experts
        self._row_starts = torch.from_numpy(starts).to(self._table.device)

    def assign(self, held: np.ndarray) -> None:
        """Update the table in place, in stream order, so graphs use it from the next step on."""
        self.held = held
        copies, by_expert = np.bincount(held), np.argsort(held, kind="stable")
        turns = np.arange(self._cycle)[:, None] % copies
        table = by_expert[np.cumsum(copies) - copies + turns].astype(np.int32)
        async_tensor_h2d(torch.from_numpy(table.ravel()), out=self._table)

    def choose(self, ids: Tensor, first_turn: int) -> Tensor:
        """Map `[tokens, top k]` expert ids to slots. Ranks must agree on a shared token's turn."""
        if self._is_identity:
            return ids
        if self._cycle > 1:
            ids = ids + self._row_starts[first_turn : first_turn + len(ids)]
        return self._table.index_select(0, ids.flatten()).view_as(ids)


class PlacedExperts(RoutedExperts):
    """Loads experts by a placement. vLLM assumes the default order, and one copy per rank."""

    slots: Slots | None = None

    @override
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        config, moe = get_current_vllm_config(), self.moe_config
        if moe.moe_parallel_config.enable_eplb:
            layers, number = moe_layers(config), extract_layer_index(self.layer_name)
            layer = layers.index(number) if number in layers else None
            self.slots = Slots(config, layer, self.w2_weight.device)
            self.load_as(self.slots.held)

    def load_as(self, held: np.ndarray) -> None:
        """Set which experts this rank loads, given the layer's placement across all ranks."""
        self._loaded = held.reshape(self.moe_config.ep_size, -1)[self.moe_config.ep_rank].tolist()

    @override
    def _map_global_expert_id_to_local_expert_id(self, expert_id: int) -> int:
        if self.slots is None:
            return super()._map_global_expert_id_to_local_expert_id(expert_id)
        return self._loaded.index(expert_id) if expert_id in self._loaded else -1

    def fill_further_copies(self) -> None:
        """Copy each expert to its other slots on this rank, after loading and before tiling."""
        stacks = [each for name, each in self.named_parameters() if name.startswith(("w13", "w2"))]
        for slot, expert in enumerate(self._loaded if self.slots else ()):
            if (first := self._loaded.index(expert)) != slot:
                for stack in stacks:
                    stack.data[slot].copy_(stack.data[first])
