"""A decode step as two micro-batches, so that one's experts run beside the other's attention.

Attention stays on the step's stream. All else, and so every collective, takes one other stream, in
the same order on every rank. The rows must hold no prompt, whose tokens would attend across halves.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cache
from itertools import zip_longest
from typing import Any

import torch
import torch_npu
from torch import Tensor
from vllm.forward_context import ForwardContext, override_forward_context

from vllm_ascend_mtp.attention.plan import AttentionPlan
from vllm_ascend_mtp.graphs.acl import HostLengths
from vllm_ascend_mtp.layers.decoder import States, gathered


class _SomeLengths(HostLengths):
    def __init__(self, whole: HostLengths, rows: slice) -> None:
        self._whole, self._rows = whole, rows

    @property
    def values(self) -> list[int]:  # type: ignore[override]
        return self._whole.values[self._rows]


def plan_of(rows: slice, whole: AttentionPlan, width: int) -> AttentionPlan:
    plan = AttentionPlan(whole.slot_mapping[rows.start * width : rows.stop * width])
    plan.real_rows = None if whole.real_rows is None else whole.real_rows[rows]
    if (paged := whole.paged) is not None:
        assert isinstance(paged.lengths, HostLengths)
        plan.paged = replace(
            paged,
            block_table=paged.block_table[rows],
            lengths=_SomeLengths(paged.lengths, rows),
            mask=None if paged.mask is None else paged.mask[rows],
            window_mask=None if paged.window_mask is None else paged.window_mask[rows],
        )
    if (sparse := whole.sparse) is not None:
        plan.sparse = replace(
            sparse,
            num_tokens=len(plan.slot_mapping),
            block_table=sparse.block_table[rows],
            query_ends=sparse.query_ends[: rows.stop - rows.start],
            lengths=sparse.lengths[rows],
        )
    return plan


@dataclass
class Half:
    """Keeps tensors that the other stream may still read, as freed memory is reused at once."""

    context: ForwardContext
    positions: Tensor
    states: States
    attended: States | None = None
    ready: torch_npu.npu.Event | None = None


def run_halves(model: Any, halves: list[Half]) -> Tensor:
    """The final states, from halves that begin with their embeddings."""
    main, aside = torch_npu.npu.current_stream(), _experts_stream()
    for half in halves:
        half.states = model.layers[0].before_attention(half.states, len(half.positions))
    for layer, following in zip_longest(model.layers, model.layers[1:]):
        for half in halves:
            with override_forward_context(half.context):
                if half.ready is not None:
                    main.wait_event(half.ready)
                half.attended = layer.attend(half.states, half.positions)
                aside.wait_stream(main)
                with torch_npu.npu.stream(aside):
                    states, tokens = layer.after_attention(half.attended), len(half.positions)
                    if following is None:
                        half.states = final_states(model.norm, states, tokens)
                    else:
                        half.states = following.before_attention(states, tokens)
                half.ready = aside.record_event()
    main.wait_stream(aside)
    return torch.cat([half.states.hidden for half in halves])


def final_states(norm: torch.nn.Module, states: States, tokens: int) -> States:
    normed = norm(states.hidden, states.residual)[0]
    return States(gathered(normed, tokens) if states.is_scattered else normed)


@cache
def _experts_stream() -> torch_npu.npu.Stream:
    return torch_npu.npu.Stream()
