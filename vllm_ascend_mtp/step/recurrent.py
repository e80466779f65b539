"""Tracks the slot of each request's recurrent state, and builds the recurrent layers' plans.

vLLM gives a request one column of state blocks for its current block of tokens, and one more for
each draft. A row of W tokens uses the first W columns as a ring buffer that is indexed by position.
The next step starts after the last accepted token, so it finds its state without knowing how many
drafts were accepted. The ring is rotated so that the state at a block's end lands in that block's
own column, where the prefix cache expects it.
"""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.kv_cache_interface import KVCacheConfig

from vllm_ascend_mtp.attention.shard import Integers
from vllm_ascend_mtp.compat.block_table import HybridBlockTables
from vllm_ascend_mtp.config.limits import COPIED_STATE_BYTES
from vllm_ascend_mtp.config.model_traits import steps_in_flight
from vllm_ascend_mtp.graphs.sizes import graph_widths
from vllm_ascend_mtp.recurrent.layout import ZEROS, Layout
from vllm_ascend_mtp.recurrent.plan import RecurrentPlan, Sequences, convolution_inputs
from vllm_ascend_mtp.recurrent.store import Store
from vllm_ascend_mtp.step.batch import Batch
from vllm_ascend_mtp.step.buffers import StepBuffers
from vllm_ascend_mtp.step.context import StepContext


class RecurrentStates:
    def __init__(
        self, context: StepContext, cache: KVCacheConfig, memory: Tensor, tables: HybridBlockTables
    ) -> None:
        self._context, self._tables = context, tables
        self._block_size = cache.kv_cache_groups[-1].block_size
        layout = Layout(context.config, cache.kv_cache_groups, cache.num_blocks)
        self.states, self.windows = map(Store, layout.arrays(memory))
        names, self._groups, self._firsts = layout.layers()
        self._layers, self._stride = {name: at for at, name in enumerate(names)}, layout.stride
        self._on_device = self._upload(self._groups), self._upload(self._firsts[:, None])
        self._for_rows = {
            (size, width): self._describe(np.full(size, width), every_token=True)
            for size, widths in graph_widths(context.config).items()
            for width in widths
        }
        requests = context.states.max_num_reqs
        self._rings = self._upload(np.zeros(requests))
        """For each request, the first column of the ring that its last step used."""
        self._earliest, self._widths = np.zeros((2, requests), np.int64)
        """The host's lower bound on where that step's row began, and the row's width."""
        self._unverified = (steps_in_flight(context.config) - 1) * (context.width - 1)
        """The drafts of the earlier steps in flight, which the host counts as accepted."""

    def before_step(self, batch: Batch, width: int) -> None:
        """Moves a state to its new ring when a request enters a block, or its rows change width."""
        indices, is_prompt, size = batch.indices, batch.is_prefilling, self._block_size
        starts = batch.computed + batch.leading
        if is_prompt.any():
            self._begin_prompts(batch, starts // size)
        earliest = self._earliest[indices]
        may_move = (starts // size > earliest // size) | (self._widths[indices] != width)
        if (moving := indices[may_move & ~is_prompt]).size:
            self._follow(moving, width)
        earliest = np.maximum(earliest + 1, starts - self._unverified)
        self._earliest[indices] = np.where(is_prompt, starts, earliest)
        self._widths[indices] = width

    def plan_rows(self, rows: StepBuffers) -> RecurrentPlan:
        """Device work only, so that it can be captured."""
        positions, (count, width) = rows.positions, rows.positions.shape
        columns = self._column(positions + 1, positions[:, :1] // self._block_size, width)
        blocks = self._tables.states_on_device(rows.inputs.indices[:, None].int(), columns)
        slots = self._slots((blocks * rows.in_query[:, :1, None]).flatten(0, 1))
        lengths, taps, kept = self._for_rows[count, width]
        sources, places = slots[:, width - 1 :: width].contiguous(), self.windows.places(slots)
        part = Sequences(slice(count * width), lengths, sources, slots, places, taps, kept)
        return RecurrentPlan(self.states, self.windows, self._layers, rows=part)

    def plan_prompts(self, batch: Batch, rows: Sequences | None) -> RecurrentPlan:
        """Without `rows`, the packed tokens include each prompt's last."""
        plan = RecurrentPlan(self.states, self.windows, self._layers, rows)
        if batch.is_packed.any() and batch.leading.any():
            indices, starts, leading = (
                each[batch.is_packed] for each in (batch.indices, batch.computed, batch.leading)
            )
            counts, first = leading + (rows is None), rows.tokens.stop if rows else 0
            sources = self._upload(self._after_chunk(indices, starts))
            targets = self._upload(self._known(indices, starts + counts, starts + leading))
            lengths, taps, kept = self._describe(counts, every_token=False)
            tokens, places = slice(first, first + int(counts.sum())), self.windows.places(targets)
            plan.prompts = Sequences(tokens, lengths, sources, targets, places, taps, kept)
        return plan

    def _column(self, tokens: Integers, ring: Integers, width: int | Integers) -> Integers:
        """The column of the state after `tokens` tokens, in the ring that starts at `ring`."""
        return ring + (tokens - (ring + 1) * self._block_size) % width

    def _begin_prompts(self, batch: Batch, rings: np.ndarray) -> None:
        is_prompt = batch.is_prefilling
        indices = async_tensor_h2d(batch.indices[is_prompt], device=self._context.device)
        self._rings.index_copy_(0, indices, self._upload(rings[is_prompt]))
        # A single token at a block's start has no packed tokens to move its state to the new ring.
        lone = is_prompt & (batch.leading == 0) & (batch.computed % self._block_size == 0)
        if lone.any():
            indices, starts = batch.indices[lone], batch.computed[lone]
            slots = self._after_chunk(indices, starts), self._known(indices, starts, starts)
            self._copy(*self._upload(np.stack(slots).reshape(2, -1)))

    def _follow(self, moving: np.ndarray, width: int) -> None:
        """Moves states to their new rings. One whose ring has not changed is copied onto itself."""
        given = self._upload(np.stack([moving, self._widths[moving], np.full(len(moving), width)]))
        indices, widths = given[0], given[1:]
        starts = self._context.states.num_computed_tokens.gpu.index_select(0, indices)
        rings = torch.stack([self._rings.index_select(0, indices), starts // self._block_size])
        self._rings.index_copy_(0, indices.long(), rings[1])
        blocks = self._tables.states_on_device(indices, self._column(starts, rings, widths))
        self._copy(*(self._slots(each).flatten() for each in blocks))

    def _copy(self, sources: Tensor, targets: Tensor) -> None:
        most = max(COPIED_STATE_BYTES // self.states.array[0].nbytes, 1)
        for some, others in zip(sources.split(most), targets.split(most), strict=True):
            for store in self.states, self.windows:
                store.write(store.places(others), store.read(some))

    def _slots(self, blocks: Tensor) -> Tensor:
        """Maps `[states, groups]` blocks to `[layers, states]` slots. Block 0 maps to `SCRATCH`."""
        groups, firsts = self._on_device
        blocks = blocks.t().contiguous().index_select(0, groups)
        return (firsts + blocks * self._stride) * (blocks > 0)

    def _known(self, indices: np.ndarray, tokens: np.ndarray, last: np.ndarray) -> np.ndarray:
        """Like `_slots` on the host, for the states after `tokens` in position `last`'s ring."""
        columns = self._column(tokens, last // self._block_size, self._context.width)
        blocks = self._tables.states_on_host[indices, columns].T[self._groups]
        return (self._firsts[:, None] + blocks * self._stride) * (blocks > 0)

    def _after_chunk(self, indices: np.ndarray, tokens: np.ndarray) -> np.ndarray:
        """Where an earlier chunk, or the prefix cache, has left a prompt's state."""
        return np.where(tokens > 0, self._known(indices, tokens, (tokens - 1).clip(min=0)), ZEROS)

    def _describe(self, lengths: np.ndarray, every_token: bool) -> tuple[Tensor, ...]:
        inputs = convolution_inputs(lengths, self.windows.array.shape[1], every_token)
        return tuple(map(self._upload, (lengths, *inputs)))

    def _upload(self, values: np.ndarray) -> Tensor:
        integers = np.ascontiguousarray(values, np.int32)
        return async_tensor_h2d(integers, device=self._context.device)
