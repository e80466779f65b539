"""The prompt tokens that do not fit into rows, and PCP's split of them."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import torch
from vllm.distributed import get_pcp_group
from vllm.utils.torch_utils import async_tensor_h2d

from vllm_ascend_mtp.attention.budget import Budget
from vllm_ascend_mtp.attention.builder import Spans, plan_absorbed, plan_context
from vllm_ascend_mtp.attention.context import ranges
from vllm_ascend_mtp.attention.plan import AttentionPlan, PrefillMetadata
from vllm_ascend_mtp.attention.shard import NO_SLOT
from vllm_ascend_mtp.attention.sparse_prefill import SparsePlanner
from vllm_ascend_mtp.step.batch import Batch
from vllm_ascend_mtp.step.context import StepContext
from vllm_ascend_mtp.step.forward import PagedCache


class Share(NamedTuple):
    """The runs of tokens that one PCP rank takes."""

    owners: np.ndarray
    offsets: np.ndarray
    counts: np.ndarray
    is_split: np.ndarray

    @classmethod
    def of(cls, counts: np.ndarray, rank: int = 0, ranks: int = 1) -> Share:
        """Takes an early and a late part of each prompt, which balances the attention work.

        If a prompt is too short to give each rank two parts, every rank takes all of it.
        """
        runs = []
        for owner in np.flatnonzero(counts).tolist():
            count = int(counts[owner])
            part = -(-count // (2 * ranks))
            if ranks == 1 or (2 * ranks - 1) * part >= count:
                runs.append((owner, 0, count, False))
                continue
            for offset in (rank * part, (2 * ranks - 1 - rank) * part):
                runs.append((owner, offset, min(part, count - offset), True))
        owners, offsets, lengths, is_split = np.array(runs, np.int64).reshape(-1, 4).T
        return cls(owners, offsets, lengths, is_split > 0)

    @property
    def size(self) -> int:
        return int(self.counts.sum())

    def tokens(self) -> tuple[np.ndarray, np.ndarray]:
        """Each token's request, and how many of the request's tokens in this step precede it."""
        return np.repeat(self.owners, self.counts), ranges(self.offsets, self.counts)


class Packed:
    """The packed tokens of an eager pass. They follow the rows, padded alike on every PCP rank.

    The absorbed prompts come first. Like the rows, they run whole on every rank.
    """

    def __init__(self, batch: Batch, budget: Budget | None = None, at_least: int = 0) -> None:
        self.is_alone = bool(len(batch) and batch.is_packed.all() and not at_least)
        """True if the rows would hold only the prompts' last tokens, which are then packed too."""
        pcp, counts = get_pcp_group(), (batch.leading + self.is_alone) * batch.is_packed
        self._ends = batch.computed + counts
        absorbs = budget is not None and budget.absorbs(counts, batch.computed)
        self.batch, self._rank, ranks = batch, pcp.rank_in_group, pcp.world_size
        self._absorbed, self._counts = Share.of(counts * absorbs), np.where(absorbs, 0, counts)
        self._dealt = [Share.of(self._counts, rank, ranks) for rank in range(ranks)]
        self.shares = [
            Share(*map(np.concatenate, zip(self._absorbed, dealt, strict=True)))
            for dealt in self._dealt
        ]
        self.own = self.shares[self._rank]
        self.size = max(at_least, *(share.size for share in self.shares))
        self.is_split = ranks > 1 and bool(self._counts.any())
        self._filling = 0

    def fill_up(self, ranks: int, most: int) -> None:
        """Pads to a multiple of `ranks` with a dummy prompt, so that no layer has to pad."""
        if self.is_alone and self._counts.any() and not self.is_split:
            self._filling = min(-self.size % ranks, most - self.size)
            self.size += self._filling

    def upload(self, context: StepContext) -> tuple[torch.Tensor, ...]:
        """The token ids, the ids that follow them, their positions, and their requests."""
        owners, offsets = self.own.tokens()
        history = context.states.all_token_ids.gpu
        positions = self.batch.computed[owners] + offsets
        places = self.batch.indices[owners] * history.shape[1] + positions
        # Nothing follows a prompt's last token yet. The first draft pass will redo its entry.
        follows = positions + 1 < context.states.prefill_len.np[self.batch.indices[owners]]
        host = np.zeros((4, self.size), np.int64)
        host[:, : len(owners)] = places, places + follows, positions, owners
        device = async_tensor_h2d(host, device=context.device)
        input_ids, next_ids = history.view(-1).index_select(0, device[:2].flatten()).view(2, -1)
        return input_ids, next_ids, device[2].int(), device[3, : len(owners)]

    def last_states(self, hidden: torch.Tensor) -> torch.Tensor:
        """The hidden state of each request's last token, from a pass without rows."""
        computed, requests = self.batch.computed, len(self.batch)
        places = np.zeros((2, requests), np.int64)
        for rank, (owners, offsets, counts, _) in enumerate(self.shares):
            last = (computed - self._ends)[owners] + offsets + counts == 0
            places[1, owners[last]] = rank * requests + owners[last]
            if rank == self._rank:
                places[0, owners[last]] = np.cumsum(counts)[last] - 1
        own, among_all = async_tensor_h2d(places, device=hidden.device)
        states = hidden.index_select(0, own)
        if not self.is_split:
            return states
        return get_pcp_group().all_gather(states, dim=0).index_select(0, among_all)

    def add_to(self, plan: AttentionPlan, context: StepContext, cache: PagedCache) -> None:
        first, absorbed = len(plan.slot_mapping), self._absorbed
        middle, end = first + absorbed.size, first + self.size
        plan.real_packed = self.own.size
        if cache.recurrent is not None:
            rows = plan.recurrent and plan.recurrent.rows
            plan.recurrent = cache.recurrent.plan_prompts(self.batch, rows)
        if absorbed.size:
            slots = self._slots([absorbed], absorbed.size, cache)
            spans = self._spans(absorbed, cache)
            part = plan_absorbed(slots, spans, cache.visibility, context.device)
            plan.packed += ((slice(first, middle), part),)
        if self._counts.any():
            plan.packed += ((slice(middle, end), self._plan_dealt(end - middle, context, cache)),)

    def _plan_dealt(self, size: int, context: StepContext, cache: PagedCache) -> AttentionPlan:
        """Under PCP every rank caches the tokens of all, so the slots cover all."""
        own, visibility, device = self._dealt[self._rank], cache.visibility, context.device
        slots, kept = self._slots(self._dealt, size, cache), None
        if visibility.sparse and visibility.shard.size > 1:
            places = np.union1d(np.flatnonzero(slots != NO_SLOT), 0)  # No write may be empty.
            slots, kept = slots[places], async_tensor_h2d(places, device=device)
        plan = AttentionPlan(async_tensor_h2d(slots, device=device), split=self.is_split, kept=kept)
        spans = self._spans(own, cache)
        if visibility.sparse:
            planner = SparsePlanner(context.config, visibility.shard)
            plan.sparse_prefill = planner.plan(0, spans, device)
            return plan
        # A prompt's two parts have the same context, and so read it once.
        firsts = np.unique(own.owners, return_index=True)[1]
        starts = self.batch.computed[own.owners[firsts]]
        counts = np.add.reduceat(own.counts, firsts)
        prompts = Spans(starts, counts, starts, spans.block_table[firsts])
        filling = np.array([self._filling] * (self._filling > 0), int)
        plan.prefill = PrefillMetadata(
            np.cumsum(np.append(own.counts, filling)).tolist(),
            np.cumsum(np.append(own.offsets + own.counts, filling)).tolist(),
            plan_context(prompts, visibility, context.config, device),
        )
        if self.is_split:
            plan.prefill.key_places = async_tensor_h2d(self._key_places(size), device=device)
        return plan

    def _key_places(self, size: int) -> np.ndarray:
        """For each of this rank's runs, where its prompt's keys so far are in all ranks' tokens."""
        firsts, places = np.cumsum(self._counts) - self._counts, np.zeros(self._counts.sum(), int)
        for rank, share in enumerate(self._dealt):
            owners, offsets = share.tokens()
            places[firsts[owners] + offsets] = rank * size + np.arange(share.size)
        own = self._dealt[self._rank]
        return places[ranges(firsts[own.owners], own.offsets + own.counts)]

    def _spans(self, share: Share, cache: PagedCache) -> Spans:
        batch, owners = self.batch, share.owners
        starts = batch.computed[owners] + share.offsets
        # Under DCP all ranks must gather the same context, though PCP's need different ones.
        gathers_all = share.is_split & (cache.visibility.shard.size > 1)
        gathered = np.where(gathers_all, self._ends[owners], starts)
        return Spans(starts, share.counts, gathered, cache.tables.on_host[batch.indices[owners]])

    def _slots(self, shares: list[Share], size: int, cache: PagedCache) -> np.ndarray:
        """Returns `size` slots per share. Only rank 0's copy of an unsplit prompt is written."""
        (visibility, tables, *_), slots = cache, torch.full([len(shares), size], NO_SLOT)
        for rank, share in enumerate(shares):
            runs = slots[rank, : share.size].split(share.counts.tolist())
            for run, owner, offset, count, is_split in zip(runs, *share, strict=True):
                index = self.batch.indices[owner : owner + 1]
                positions = torch.arange(count)[None] + int(self.batch.computed[owner] + offset)
                written = (positions < tables.capacity(index).item()) & bool(is_split or rank == 0)
                table = torch.from_numpy(tables.on_host[index])
                run.copy_(visibility.shard.slots(positions, written, table, tables.block_size)[0])
        return slots.flatten().numpy()
