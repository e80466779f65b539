"""Counts each slot's tokens on the device: once a pass, for all of its layers together."""

from __future__ import annotations

import torch
from torch import Tensor
from vllm.config import VllmConfig
from vllm.distributed import get_tp_group
from vllm.forward_context import ForwardContext, get_forward_context, is_forward_context_available

from vllm_ascend_mtp.balance.config import layout_of
from vllm_ascend_mtp.config.model_traits import splits_tokens_for_experts

_CHOICES = "chosen_slots"


def note(layer: int | None, slots: Tensor) -> None:
    """Remember which slots this rank's tokens chose, for `Tally.add`. This launches nothing."""
    if layer is not None and is_forward_context_available():
        get_forward_context().additional_kwargs.setdefault(_CHOICES, {})[layer] = slots


class Tally:
    def __init__(self, config: VllmConfig, device: torch.device) -> None:
        layout, ranks = layout_of(config), get_tp_group()
        models = {0: layout.target_layers, layout.target_layers: layout.draft_layers}
        self._counts = {
            first: torch.zeros(layers, layout.slots, dtype=torch.int32, device=device)
            for first, layers in models.items()
            if layers
        }
        """The target's and the drafter's counts, each keyed by the index of its first layer."""
        self._weight = torch.zeros(1, dtype=torch.int32, device=device)
        self._is_on = False
        is_split = splits_tokens_for_experts(config)
        self._share: int = ranks.rank_in_group if is_split else 0
        self._shares: int = ranks.world_size if is_split else 1
        self._has_own_tokens = is_split or ranks.rank_in_group == 0

    def switch(self, on: bool) -> None:
        """Turn counting on or off.

        It is off until the first step, so that warm-up is not counted.
        """
        if on != self._is_on:
            self._weight.fill_(int(on and self._has_own_tokens))
            self._is_on = on

    def add(self, context: ForwardContext, is_real: Tensor) -> None:
        """Count the pass that has just run in `context`. `is_real` is false for padding tokens."""
        if (by_layer := context.additional_kwargs.pop(_CHOICES, None)) is None:
            return
        weights = is_real.int() * self._weight
        if self._shares > 1:
            if missing := -len(weights) % self._shares:
                weights = torch.cat([weights, weights.new_zeros(missing)])
            weights = weights.view(self._shares, -1)[self._share]
        slots = torch.stack([chosen[: len(weights)] for chosen in by_layer.values()])
        weights = weights[None, :, None].expand_as(slots).contiguous()
        self._counts[min(by_layer)].scatter_add_(1, slots.flatten(1).long(), weights.flatten(1))

    def take(self) -> Tensor:
        """Return the `[layers, slots]` counts since the last call, and reset them."""
        taken = torch.cat(list(self._counts.values()))
        for counts in self._counts.values():
            counts.zero_()
        return taken
