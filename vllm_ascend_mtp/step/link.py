"""Sends hidden states between pipeline stages, from each rank to its counterpart in the next.

Both ends derive every shape from the step, so neither host waits for the other.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from vllm.config import VllmConfig
from vllm.distributed import get_pp_group, get_tp_group
from vllm.sequence import IntermediateTensors

from vllm_ascend_mtp.attention.mla import AscendLatentAttention
from vllm_ascend_mtp.attention.plan import AttentionPlan, SparseMetadata, SparsePrefill


class StageLink:
    """Every pass of the target goes through the link, including idle and warm-up passes."""

    def __init__(self, config: VllmConfig, model: Any) -> None:
        self._stages = stages = get_pp_group()
        self._states = model.make_empty_intermediate_tensors(0, config.model_config.dtype, "cpu")
        self._top_k = getattr(config.model_config.hf_text_config, "index_topk", 0)
        layers = (each for each in model.modules() if isinstance(each, AscendLatentAttention))
        # A stage that starts without an indexer needs the latest selection of those before it.
        self._takes_selection = getattr(next(layers, None), "skip_topk", False)
        takers = [False] * stages.world_size
        torch.distributed.all_gather_object(takers, self._takes_selection, stages.cpu_group)
        self._gives_selection = not stages.is_last_rank and takers[stages.rank_in_group + 1]

    def relay(
        self, layers: Callable[..., Any], plan: AttentionPlan | None, tokens: int
    ) -> torch.Tensor | None:
        """Runs this stage's `layers`. Only the last stage has a result."""
        received = None
        if not self._stages.is_first_rank:
            received = IntermediateTensors(
                {name: self._receive(tokens, like) for name, like in self._states.items()}
            )
        for part, count in _selecting(plan) if self._takes_selection else ():
            part.selection = self._stages.recv((count, 1, self._top_k), torch.int32)
        result = layers(intermediate_tensors=received)
        if self._stages.is_last_rank:
            return result
        for name, like in self._states.items():
            shares = result[name].reshape(_shares(like), -1)
            self._stages.send(shares[get_tp_group().rank_in_group % len(shares)])
        for part, count in _selecting(plan) if self._gives_selection else ():
            assert part.selection is not None
            self._stages.send(part.selection.contiguous().view(count, 1, self._top_k))
        return None

    def warm_up(self, tokens: int, device: torch.device) -> None:
        """Sends a selection of `tokens` tokens, which the warm-up's prompts may not reach."""
        shape = tokens, 1, self._top_k
        if self._takes_selection:
            self._stages.recv(shape, torch.int32)
        if self._gives_selection:
            self._stages.send(torch.zeros(shape, dtype=torch.int32, device=device))

    def _receive(self, tokens: int, like: torch.Tensor) -> torch.Tensor:
        shares = _shares(like)
        share = self._stages.recv((tokens * like.shape[1] // shares,), like.dtype)
        return (get_tp_group().all_gather(share, dim=0) if shares > 1 else share).view(tokens, -1)


def _shares(states: torch.Tensor) -> int:
    """TP ranks hold the same states, so each sends a part over what may be a slow link."""
    ranks = get_tp_group().world_size
    return 1 if states.shape[1] % ranks else ranks


def _selecting(plan: AttentionPlan | None) -> list[tuple[SparseMetadata | SparsePrefill, int]]:
    """The rows and this rank's share of the packed tokens, each with its count of tokens."""
    parts: list[tuple[SparseMetadata | SparsePrefill, int]] = []
    for _, part in plan.parts if plan else ():
        if packed := part.sparse_prefill:
            parts.append((packed, sum(run.num_tokens for run in packed.runs)))
        elif part.sparse:
            parts.append((part.sparse, part.sparse.num_tokens))
    return parts
