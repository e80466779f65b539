"""What the host knows of a step's requests, and how it cuts their tokens into rows."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.worker.gpu.states import RequestState

from vllm_ascend_mtp.attention.context import ranges


class Rows(NamedTuple):
    """A step's rows without their padding: each request's last one, then the prompts' others."""

    owners: np.ndarray
    """The place of the row's request in the batch."""
    offsets: np.ndarray
    """How many of the request's tokens in this step come before the row."""
    query_lens: np.ndarray


@dataclass
class Batch:
    """Each array has one entry per request."""

    req_ids: list[str]
    indices: np.ndarray
    """Indices into vLLM's request state."""
    computed: np.ndarray
    """The tokens in the cache: exact within a prompt, and an upper bound after it."""
    is_prefilling: np.ndarray
    leading: np.ndarray
    """The prompt tokens before the last row. A chunk's last row holds just its last token."""
    query_lens: np.ndarray
    """The number of tokens in the last row."""
    samples: np.ndarray
    """Whether the last row samples a token. It is false in the middle of a prompt."""
    is_packed: np.ndarray
    """True where the leading tokens do not fit into rows."""
    rows: Rows
    has_structured_output_reqs: bool

    @classmethod
    def of(cls, scheduled: SchedulerOutput, states: RequestState, max_rows: int) -> Batch:
        tokens, width = scheduled.num_scheduled_tokens, 1 + states.num_speculative_steps
        indices = np.fromiter(map(states.req_id_to_index.get, tokens), np.int64, len(tokens))
        counts = np.fromiter(tokens.values(), np.int64, len(tokens))
        computed = states.num_computed_tokens_np.take(indices)
        left = states.prefill_len.np.take(indices) - computed
        is_prefilling = left > 0
        # Tokens that the scheduler adds after a prompt's last token are placeholders, not drafts.
        leading = (np.minimum(counts, left) - 1).clip(min=0)
        query_lens = np.where(is_prefilling, 1, counts)
        rows, is_packed = cut(leading, query_lens, width, max_rows)
        return cls(
            list(tokens),
            indices,
            computed,
            is_prefilling,
            leading,
            query_lens,
            left <= counts,
            is_packed,
            rows,
            scheduled.has_structured_output_requests,
        )

    @classmethod
    def blank(cls, requests: int = 0, leading: int = 0) -> Batch:
        """Requests in mid-prompt that hold no blocks, and so write to no cache."""
        zeros, indices = np.zeros(requests, np.int64), np.arange(requests)
        no, yes = zeros > 0, zeros == 0
        rows = Rows(indices, zeros, zeros)
        return cls(
            [""] * requests, indices, zeros, yes, zeros + leading, zeros, no, yes, rows, False
        )

    def __len__(self) -> int:
        return len(self.req_ids)


def cut(
    leading: np.ndarray, query_lens: np.ndarray, width: int, max_rows: int
) -> tuple[Rows, np.ndarray]:
    """The rows, and which requests are left to be packed. The shortest prompts get rows first."""
    requests, is_packed = np.arange(len(leading)), np.zeros(len(leading), bool)
    if not leading.any():
        return Rows(requests, leading, query_lens), is_packed
    needed = -(-leading // width)
    order = np.argsort(needed, kind="stable")
    is_packed[order] = np.cumsum(needed[order]) > max(max_rows - len(requests), 0)
    needed[is_packed] = 0
    owners, offsets = np.repeat(requests, needed), width * ranges(np.zeros_like(needed), needed)
    lens = np.minimum(leading[owners] - offsets, width)
    last, others = (requests, leading, query_lens), (owners, offsets, lens)
    return Rows(*map(np.concatenate, zip(last, others, strict=True))), is_packed
