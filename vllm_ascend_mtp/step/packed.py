"""The prompt tokens that do not fit into rows, and PCP's split of them."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import torch
from vllm.distributed import get_pcp_group
from vllm.utils.torch_utils import async_tensor_h2d

from vllm_ascend_mtp.attention.builder import Spans, add_spans
from vllm_ascend_mtp.attention.context import ranges
from vllm_ascend_mtp.attention.plan import AttentionPlan
from vllm_ascend_mtp.attention.shard import NO_SLOT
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
    def of(cls, batch: Batch, rank: int, ranks: int) -> Share:
        """An early and a late part of each prompt, so that all ranks attend equally long.

        Every rank takes the whole of a prompt that is too short to give each two parts.
        """
        runs = []
        for owner in np.flatnonzero(batch.is_packed).tolist():
            count = int(batch.leading[owner])
            part = -(-count // (2 * ranks))
            if ranks == 1 or (2 * ranks - 1) * part >= count:
                runs.append((owner, 0, count, False))
                continue
            for offset in (rank * part, (2 * ranks - 1 - rank) * part):
                runs.append((owner, offset, min(part, count - offset), True))
        owners, offsets, counts, is_split = np.array(runs, np.int64).reshape(-1, 4).T
        return cls(owners, offsets, counts, is_split > 0)

    def tokens(self) -> tuple[np.ndarray, np.ndarray]:
        """Each token's request, and how many of the request's tokens in this step precede it."""
        return np.repeat(self.owners, self.counts), ranges(self.offsets, self.counts)


class Packed:
    """They follow the rows' tokens in an eager pass, padded alike on every PCP rank."""

    def __init__(self, batch: Batch, at_least: int = 0) -> None:
        pcp = get_pcp_group()
        self.batch = batch
        self.shares = [Share.of(batch, rank, pcp.world_size) for rank in range(pcp.world_size)]
        self.own = self.shares[pcp.rank_in_group]
        self.size = max(at_least, *(int(share.counts.sum()) for share in self.shares))
        self.is_split = pcp.world_size > 1 and self.size > 0

    def upload(self, context: StepContext) -> tuple[torch.Tensor, ...]:
        """The token ids, the ids that follow them, their positions, and their requests."""
        owners, offsets = self.own.tokens()
        history = context.states.all_token_ids.gpu
        positions = self.batch.computed[owners] + offsets
        places = self.batch.indices[owners] * history.shape[1] + positions
        host = np.zeros((4, self.size), np.int64)
        host[:, : len(owners)] = places, places + 1, positions, owners
        device = async_tensor_h2d(host, device=context.device)
        input_ids, next_ids = history.view(-1).index_select(0, device[:2].flatten()).view(2, -1)
        return input_ids, next_ids, device[2].int(), device[3, : len(owners)]

    def add_to(self, plan: AttentionPlan, context: StepContext, cache: PagedCache) -> None:
        """Under PCP every rank caches the tokens of all, so the slots cover all."""
        batch, own, row_slots = self.batch, self.own, plan.slot_mapping[None]
        if self.is_split:
            copies = row_slots.new_full((len(self.shares) - 1, len(plan.slot_mapping)), NO_SLOT)
            row_slots = torch.cat([row_slots, copies])
        slots = torch.stack([self._slots(rank, cache) for rank in range(len(self.shares))])
        if len(own.owners):
            starts = batch.computed[own.owners] + own.offsets
            prompt_ends = (batch.computed + batch.leading)[own.owners]
            # Under DCP all ranks must gather the same context, though PCP's need different ones.
            gathered = np.where(
                own.is_split & (cache.visibility.shard.size > 1), prompt_ends, starts
            )
            tables = cache.tables.on_host[batch.indices[own.owners]]
            spans = Spans(starts, own.counts, gathered, tables)
            add_spans(plan, spans, cache.visibility, context.config)
        slots_on_device = async_tensor_h2d(slots, device=context.device)
        plan.slot_mapping = torch.cat([row_slots, slots_on_device], dim=1).flatten()
        plan.split = self.is_split

    def _slots(self, rank: int, cache: PagedCache) -> torch.Tensor:
        (visibility, tables, _), runs = cache, []
        for owner, offset, count, is_split in zip(*self.shares[rank], strict=True):
            index = self.batch.indices[owner : owner + 1]
            positions = torch.arange(count)[None] + int(self.batch.computed[owner] + offset)
            written = (positions < tables.capacity(index).item()) & bool(is_split or rank == 0)
            table = torch.from_numpy(tables.on_host[index])
            runs.append(visibility.shard.slots(positions, written, table, tables.block_size)[0])
        padding = torch.full([self.size - sum(map(len, runs))], NO_SLOT)
        return torch.cat([*runs, padding])
