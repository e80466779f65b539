"""An eager pass as two micro-batches, so that one's all-to-all overlaps the other's computation.

The first takes the earlier half of the packed tokens. The second takes the later half and the rows,
and attends in each layer after the first has written that layer's cache. Both use the step's
stream, and each gives way to the other while its rows are in transit on HCCL's stream.
"""

from __future__ import annotations

import math
from collections import deque
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from vllm.forward_context import DPMetadata, ForwardContext, override_forward_context
from vllm.logger import init_logger
from vllm.utils.torch_utils import async_tensor_h2d

from vllm_ascend_mtp.attention.budget import Budget
from vllm_ascend_mtp.attention.plan import AttentionPlan
from vllm_ascend_mtp.attention.shard import NO_SLOT
from vllm_ascend_mtp.config.settings import Settings
from vllm_ascend_mtp.layers.decoder import States
from vllm_ascend_mtp.moe.all_to_all import Stages
from vllm_ascend_mtp.moe.layer import AscendMoERunner
from vllm_ascend_mtp.step.batch import Batch
from vllm_ascend_mtp.step.context import StepContext
from vllm_ascend_mtp.step.forward import Forward, PagedCache
from vllm_ascend_mtp.step.halves import final_states, plan_of
from vllm_ascend_mtp.step.packed import Packed
from vllm_ascend_mtp.step.vote import Vote

logger = init_logger("vllm.ascend_mtp")


class Halving:
    """Which eager passes run in halves. Only an all-to-all can be hidden that way."""

    def __init__(self, context: StepContext, cache: PagedCache | None) -> None:
        self._width, self._cache, self._fewest = context.width, cache, math.inf
        asked = Settings.of(context.config).micro_batch_prefill_tokens
        if not asked or cache is None:
            return
        experts = (each for each in context.model.modules() if isinstance(each, AscendMoERunner))
        self._fewest = max(asked, 2 * next(experts).fewest_sent_tokens)
        if self._fewest <= context.states.max_num_batched_tokens:
            logger.info_once("A prefill of %d tokens or more runs in two halves.", self._fewest)
        else:
            logger.warning_once(
                "No prefill runs as micro-batches: --max-num-batched-tokens is below "
                "--dbo-prefill-token-threshold, or too small for two halves that each send their "
                "tokens by all-to-all. To use all-to-all for smaller prefills, set "
                '"prefill_exchange": "all_to_all" in --additional-config.'
            )

    def suits(self, packed: Packed) -> bool:
        if self._cache is None or self._fewest == math.inf:
            return False
        tables = self._cache.tables
        return not reads_ahead(packed, tables.on_host[packed.batch.indices], tables.block_size)

    def tokens(self, vote: Vote, in_rows: Tensor) -> tuple[DPMetadata, DPMetadata] | None:
        """Each DP rank's token count in each half, or None if the pass is not split."""
        if vote.stays_whole or max(vote.packed_tokens) < self._fewest:
            return None
        packed = torch.tensor(vote.packed_tokens)
        first = in_rows.clamp(max=self._width) + packed // 2
        return DPMetadata(first), DPMetadata(in_rows + packed - packed // 2)


def halve(whole: Packed) -> tuple[Batch, Batch]:
    """Splits in the scheduler's order, in which a request follows those whose blocks it shares."""
    batch, counts = whole.batch, np.bincount(whole.own.tokens()[0], minlength=len(whole.batch))
    earlier = np.diff(np.cumsum(counts).clip(max=whole.size // 2), prepend=0)
    later = replace(batch, computed=batch.computed + earlier, leading=counts - earlier)
    return replace(batch, leading=earlier), later


def reads_ahead(whole: Packed, blocks: np.ndarray, block_size: int) -> bool:
    """Whether the first half would read a shared block that the second has yet to fill."""
    batch, (first, second), columns = whole.batch, halve(whole), np.arange(blocks.shape[1])

    def full_at(positions: np.ndarray) -> np.ndarray:
        return columns < (positions // block_size)[:, None]

    read = full_at(first.computed * (first.leading > 0))
    filled = full_at(batch.computed + batch.leading + batch.query_lens) & ~full_at(second.computed)
    return bool(np.isin(blocks[read], blocks[filled]).any())


@dataclass
class _Half:
    context: ForwardContext
    input_ids: Tensor
    positions: Tensor
    attended: int = 0
    """The number of layers in which this half has run attention."""


def run_in_halves(
    context: StepContext,
    forward: Forward,
    rows: AttentionPlan | None,
    whole: Packed,
    input_ids: Tensor,
    positions: Tensor,
    across_dp: tuple[DPMetadata, DPMetadata],
) -> Tensor:
    """Returns the final hidden states of the rows (planned in `rows`) and of the packed tokens.

    A copy of the first row, which writes no cache, keeps an idle rank's first half from being
    empty.
    """
    assert rows is not None
    assert forward.cache is not None
    width, in_rows, cut = context.width, len(input_ids) - whole.size, whole.size // 2
    budget, (earlier, later), copied = Budget.of(context.config), halve(whole), min(width, in_rows)
    packed = Packed(earlier, budget, cut), Packed(later, budget, whole.size - cut)
    plans = [plan_of(slice(0, count // width), rows, width) for count in (copied, in_rows)]
    plans[0].slot_mapping = torch.full_like(plans[0].slot_mapping, NO_SLOT)
    plans[0].real_rows = plans[0].slot_mapping != NO_SLOT
    halves = []
    for own, plan, across in zip(packed, plans, across_dp, strict=True):
        own.add_to(plan, context, forward.cache)
        own_ids, _, own_positions, _ = own.upload(context)
        if leading := len(plan.slot_mapping):
            own_ids = torch.cat([input_ids[:leading], own_ids])
            own_positions = torch.cat([positions[:leading], own_positions])
        own_positions = forward.within_rope(own_positions)
        halves.append(_Half(forward.context(plan, across), own_ids, own_positions))
    hidden = torch.cat(_take_turns(context.model.model, *halves))
    for half in halves:
        forward.add_load(half.context, half.positions)
    places = _places(whole, packed, (copied, copied + cut + in_rows))
    sources = np.concatenate([copied + cut + np.arange(in_rows), places])
    return hidden.index_select(0, async_tensor_h2d(sources, device=context.device))


def _places(whole: Packed, halves: tuple[Packed, Packed], firsts: tuple[int, int]) -> np.ndarray:
    """Each packed token's index in the halves' output. All three order their tokens differently."""

    def names(packed: Packed) -> np.ndarray:
        owners, offsets = packed.own.tokens()
        return (owners << 32) + packed.batch.computed[owners] + offsets

    held = np.concatenate([names(half) for half in halves])
    at = [first + np.arange(half.own.size) for first, half in zip(firsts, halves, strict=True)]
    places = np.zeros(whole.size, np.int64)
    places[np.argsort(names(whole))] = np.concatenate(at)[np.argsort(held)]
    return places


def _take_turns(model: Any, first: _Half, second: _Half) -> list[Tensor]:
    results: dict[int, Tensor] = {}
    turns = deque([(0, _layers(model, first, None)), (1, _layers(model, second, first))])
    while turns:
        index, work = turn = turns.popleft()
        try:
            with override_forward_context((first, second)[index].context):
                next(work)
        except StopIteration as end:
            results[index] = end.value
        else:
            turns.append(turn)
    return [results[0], results[1]]


def _layers(model: Any, half: _Half, leader: _Half | None) -> Stages[Tensor]:
    states, tokens = States(model.embed_input_ids(half.input_ids)), len(half.positions)
    for layer in model.layers:
        while leader is not None and leader.attended == half.attended:
            yield
        states = layer.attend(layer.before_attention(states, tokens), half.positions)
        half.attended += 1
        states = yield from layer.after_attention_in_stages(states)
    return final_states(model.norm, states, tokens).hidden
