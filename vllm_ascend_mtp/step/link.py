"""What passes between the stages of a pipeline. Each rank talks to its like in the next stage."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from vllm.distributed import get_pp_group, get_tp_group
from vllm.sequence import IntermediateTensors

from vllm_ascend_mtp.attention.mla import AscendLatentAttention
from vllm_ascend_mtp.attention.plan import AttentionPlan

_SELECTION = "selection"


class StageLink:
    """Every pass of the target crosses it, an idle rank's and warm-up's too."""

    def __init__(self, model: torch.nn.Module) -> None:
        self._stages = stages = get_pp_group()
        layers = (each for each in model.modules() if isinstance(each, AscendLatentAttention))
        starts_without_indexer = getattr(next(layers, None), "skip_topk", False)
        by_stage = [False] * stages.world_size
        torch.distributed.all_gather_object(by_stage, starts_without_indexer, stages.cpu_group)
        self._sends_selection = not stages.is_last_rank and by_stage[stages.rank_in_group + 1]
        # TP ranks hold the same states, so each sends a slice. Their selections may differ.
        self._slicing = {
            "all_gather_group": get_tp_group(),
            "all_gather_tensors": {_SELECTION: False},
        }

    def relay(self, layers: Callable[..., Any], plan: AttentionPlan | None) -> torch.Tensor | None:
        """Runs this stage's `layers`. Only the last stage has a result."""
        received, sparse = self._receive(), plan.sparse if plan else None
        if sparse is not None:
            sparse.selection = received.pop(_SELECTION, None)
        result = layers(intermediate_tensors=IntermediateTensors(received) if received else None)
        if self._stages.is_last_rank:
            return result
        self._send(result.tensors, sparse.selection if sparse else None)
        return None

    def warm_up(self, selection: torch.Tensor) -> None:
        """With the largest selection, which warm-up's prompts need not reach."""
        self._receive()
        if not self._stages.is_last_rank:
            self._send({}, selection)

    def _receive(self) -> dict[str, torch.Tensor]:
        return {} if self._stages.is_first_rank else self._stages.recv_tensor_dict(**self._slicing)

    def _send(self, states: dict[str, torch.Tensor], selection: torch.Tensor | None) -> None:
        if self._sends_selection and selection is not None:
            states = states | {_SELECTION: selection.contiguous()}
        self._stages.send_tensor_dict(states, **self._slicing)
