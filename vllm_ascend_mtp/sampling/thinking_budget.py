"""Force the end of a reasoning section that has used up its budget."""

import torch
from torch import Tensor
from typing_extensions import override
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.worker.gpu.sample.logits_processor import LogitsContext
from vllm.v1.worker.gpu.sample.thinking_budget import ThinkingBudgetState

from vllm_ascend_mtp.config.limits import MAX_DRAFT_TOKENS
from vllm_ascend_mtp.sampling.history import NO_TOKEN, History, scan_ranges
from vllm_ascend_mtp.sampling.indexing import arange, read_clamped

FORCED_LOGIT = 1e9
NOT_FOUND = -1


class TensorThinkingBudgetState(ThinkingBudgetState):
    """Scans a prompt once, on arrival, when the host knows its length.

    After that a step looks only at what one step can add, so `apply` must see every step
    of a request that has a budget.
    """

    @override
    def apply_staged_writes(self) -> None:
        arrivals = list(self._reset_reqs) if self.enabled else []
        super().apply_staged_writes()
        if not arrivals:
            return
        requests = async_tensor_h2d(arrivals, device=self.device, dtype=torch.int64)
        longest = int(self.req_states.prefill_len.np[arrivals].max())
        for start, stop in scan_ranges(len(arrivals), longest):
            self._remember_markers(requests, torch.full_like(requests, start), stop - start)

    @override
    def apply(self, logits: Tensor, ctx: LogitsContext) -> None:
        if not self.enabled or not self.use_thinking_budget[ctx.idx_mapping_np].any():
            return
        total_len = self.req_states.total_len.gpu
        window = MAX_DRAFT_TOKENS + max(len(marker) for marker, _ in self._markers())
        self._remember_markers(ctx.idx_mapping, total_len[ctx.idx_mapping] - window, window)

        requests = ctx.expanded_idx_mapping
        all_token_ids = self.req_states.all_token_ids.gpu
        history = History(all_token_ids, total_len, requests, ctx.input_ids, ctx.expanded_local_pos)
        lengths = history.lengths
        width = max(window, len(self.reasoning_end_token_ids))
        tail = history.last(width - arange(width, logits))
        opened, closed = (
            torch.maximum(latest[requests], _find_last(marker, tail, lengths - width))
            for marker, latest in self._markers()
        )
        budget = self.thinking_token_budget.gpu[requests]
        spent = lengths - opened - len(self.reasoning_start_token_ids)
        exhausted = (budget >= 0) & (opened > closed) & (spent >= budget)

        forced = _next_token_of(self.reasoning_end_token_ids, tail)[:, None]
        values = logits.gather(1, forced).masked_fill_(exhausted[:, None], FORCED_LOGIT)
        logits.scatter_(1, forced, values)

    def _markers(self) -> tuple[tuple[Tensor, Tensor], ...]:
        """The opening and closing markers, each with where it last began in every request."""
        return (
            (self.reasoning_start_token_ids, self.cached_last_start),
            (self.natural_reasoning_end_token_ids, self.cached_last_end),
        )

    def _remember_markers(self, requests: Tensor, starts: Tensor, count: int) -> None:
        """Note the committed markers that begin within `count` positions of `starts`."""
        rows = requests[:, None]
        overhang = max(len(marker) for marker, _ in self._markers()) - 1
        positions = starts[:, None] + arange(count + overhang, starts)
        outside = (positions < 0) | (positions >= self.req_states.total_len.gpu[rows])
        tokens = read_clamped(self.req_states.all_token_ids.gpu, rows, positions)
        tokens.masked_fill_(outside, NO_TOKEN)
        for marker, latest in self._markers():
            found = torch.maximum(latest[requests], _find_last(marker, tokens, starts))
            latest.index_put_((requests,), found)


def _find_last(marker: Tensor, tokens: Tensor, starts: Tensor) -> Tensor:
    """Where `marker` last begins in each row of `tokens`, whose first column is at `starts`."""
    count = tokens.shape[1] - len(marker) + 1
    positions = (starts[:, None] + arange(count, tokens)).int()
    for offset in range(len(marker)):
        positions.masked_fill_(tokens[:, offset : offset + count] != marker[offset], NOT_FOUND)
    return positions.amax(-1)


def _next_token_of(marker: Tensor, tail: Tensor) -> Tensor:
    """The token after the longest unfinished part of `marker` that each row ends with."""
    emitted = tail.new_zeros(len(tail), dtype=torch.int32)
    for length in range(1, len(marker)):
        emitted.masked_fill_((tail[:, -length:] == marker[:length]).all(-1), length)
    return marker[emitted].long()
