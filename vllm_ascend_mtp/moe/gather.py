"""Every rank takes all tokens, runs its own experts on them, and reduce-scatters the results."""

from __future__ import annotations

import math
from collections.abc import Callable

import torch
import torch_npu
from torch import Tensor
from vllm.config import VllmConfig
from vllm.distributed.parallel_state import GroupCoordinator
from vllm.model_executor.layers.fused_moe.config import FusedMoEConfig

from vllm_ascend_mtp.config.forms import Form, withdrawn
from vllm_ascend_mtp.moe.exchange import ROOM_FOR_SKEW
from vllm_ascend_mtp.moe.experts import Experts
from vllm_ascend_mtp.moe.routing import first_experts, sort_by_expert, sum_by_token

MOST_GATHERED_TOKENS = 16384
"""Over all ranks in one run.

It bounds the workspace, and still gives an expert hundreds of rows.
"""
SMALL_MESSAGE = 1 << 23
"""In gathered elements. Up to this size, one collective is faster than several smaller ones."""
SMALL_WORKSPACE = 1 << 28
"""In elements of sorted rows. Up to this size, the host does not wait to count the rows."""


class Gather:
    """All ranks of `groups` bring equally many tokens. With no group, this rank has them all."""

    def __init__(
        self, groups: list[GroupCoordinator], moe: FusedMoEConfig, config: VllmConfig
    ) -> None:
        self.groups, self.experts = groups, moe.num_experts
        self.ranks = math.prod(group.world_size for group in groups)
        self.place = 0
        """The position of this rank's tokens among the gathered ones."""
        for group in reversed(groups):
            self.place = self.place * group.world_size + group.rank_in_group
        self.local = first_experts(moe.num_experts, moe.ep_size)[moe.ep_rank : moe.ep_rank + 2]
        self.run_tokens = max(_gathered_at_once(config) // self.ranks, 1)
        """The most tokens that each rank contributes to one run."""
        self.is_lean = bool(groups) and Form.LEAN_GATHER not in withdrawn
        """Whether it may quantize tokens before gathering them, and count the rows."""
        self.most_unrouted = min(SMALL_MESSAGE // (moe.hidden_dim * self.ranks), self.run_tokens)
        choices = self.ranks * moe.experts_per_token
        self.most_uncounted = SMALL_WORKSPACE // (moe.hidden_dim * choices)
        """Up to this many tokens per rank, every expert choice gets a row without counting."""
        even = self.run_tokens * choices / moe.ep_size
        self.most_rows = max(int(ROOM_FOR_SKEW * even), (self.most_uncounted + 1) * choices)

    def run(self, run_experts: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
        """Gathers first, so that every rank routes all tokens."""
        return self._scattered(run_experts(*map(self._gathered, inputs)))

    def run_routed(
        self, experts: Experts, *routed: Tensor, counted: bool = False, fullest: bool = False
    ) -> Tensor:
        """Gathers tokens that are already routed.

        `routed` is this rank's weights, ids and tokens.
        """
        # The runs are not evened out, so that no step has a longer run than the memory profile's.
        runs = zip(*(part.split(self.run_tokens) for part in routed), strict=True)
        results = [self._run_once(experts, parts, counted, fullest) for parts in runs]
        return torch.cat(results) if len(results) > 1 else results[0]

    def _run_once(
        self, experts: Experts, own: tuple[Tensor, ...], counted: bool, fullest: bool
    ) -> Tensor:
        """If `counted`, the host reads the number of local rows while the tokens are gathered.

        `fullest` then allocates the most memory that any routing can need.
        """
        weights, ids, tokens = own
        ids = self._gathered(ids)
        count = self.start_count(ids) if counted else None
        quantizes = self.is_lean and experts.up.takes_int8
        payload = torch_npu.npu_dynamic_quant(tokens) if quantizes else (tokens,)
        routed = [self._gathered(weights), ids, *map(self._gathered, payload)]
        del payload
        if count is None:
            return self._scattered(self.run_local(experts, *routed))
        if (rows := count()) <= self.most_rows and not fullest:
            return self._scattered(self.run_local(experts, *routed, rows=max(rows, 1)))
        # The load is too skewed for one pass. Parts of `step` tokens fit under any routing.
        out, step = tokens.new_empty(len(ids), tokens.shape[1]), self.most_rows // ids.shape[1]
        for part, *inputs in zip(*(each.split(step) for each in (out, *routed)), strict=True):
            part.copy_(self.run_local(experts, *inputs))
        return self._scattered(out)

    def run_local(self, experts: Experts, *routed: Tensor, rows: int | None = None) -> Tensor:
        """This rank's experts' part of each token's result.

        `routed` is weights, ids and tokens, and then the scales of int8 tokens.
        """
        weights, ids, tokens = routed[:3]
        scales = routed[3] if len(routed) > 3 else None
        by_expert, row_of_choice, counts, scales = sort_by_expert(
            tokens, ids, self.experts, self.local, experts.up.takes_int8, scales, rows
        )
        by_expert = experts(by_expert, scales, counts, full=rows is not None)
        return sum_by_token(by_expert, row_of_choice, weights)

    def start_count(self, ids: Tensor) -> Callable[[], int]:
        """Starts counting this rank's rows, and returns a call that waits for the count."""
        first, end = self.local
        total = ((ids >= first) & (ids < end)).sum(dtype=torch.int32)
        on_host = total.to("cpu", non_blocking=True)
        arrival = torch_npu.npu.current_stream().record_event()

        def read() -> int:
            arrival.synchronize()
            return int(on_host)

        return read

    def _gathered(self, own: Tensor) -> Tensor:
        for group in self.groups:
            own = group.all_gather(own, dim=0)
        return own

    def _scattered(self, out: Tensor) -> Tensor:
        for group in reversed(self.groups):
            out = group.reduce_scatter(out, dim=0)
        return out


def _gathered_at_once(config: VllmConfig) -> int:
    """If a step needs several runs anyway, shorter ones leave more memory for the KV cache."""
    ranks = config.parallel_config.data_parallel_size
    tokens = config.scheduler_config.max_num_batched_tokens
    run = MOST_GATHERED_TOKENS // (1 if ranks * tokens <= MOST_GATHERED_TOKENS else 2)
    return run + run // 8  # A step's rows come on top of its prompts' tokens.
