"""The tokens that precede a row of logits: the request's committed ones, then its drafts."""

from dataclasses import dataclass

import torch
from torch import Tensor

from vllm_ascend_mtp.sampling.indexing import arange, read_clamped

NO_TOKEN = -1
# Scans of whole prompts go in pieces of this many tokens, summed over their requests.
SCAN_TOKENS = 1 << 22


@dataclass(frozen=True)
class History:
    all_token_ids: Tensor
    total_len: Tensor
    requests: Tensor  # [rows] index into the two above
    input_ids: Tensor  # [rows] a request's last committed token, then its drafts
    num_drafts: Tensor  # [rows] drafts that the row follows

    @property
    def lengths(self) -> Tensor:
        return self.total_len[self.requests] + self.num_drafts

    def last(self, distances: Tensor) -> Tensor:
        """The tokens `distances` (`[rows, n]` or `[n]`) from the end; 1 is the newest."""
        positions = self.lengths[:, None] - distances
        committed = read_clamped(self.all_token_ids, self.requests[:, None], positions)
        drafted = drafts_before(self.input_ids, distances)
        tokens = torch.where(distances <= self.num_drafts[:, None], drafted, committed)
        return tokens.masked_fill(positions < 0, NO_TOKEN)


def drafts_before(input_ids: Tensor, distances: Tensor) -> Tensor:
    """Each row's drafts by distance from the end; meaningless beyond the row's own drafts."""
    rows = arange(len(input_ids), input_ids)[:, None] + 1 - distances
    return input_ids[rows.clamp(0, len(input_ids) - 1)]


def scan_ranges(num_requests: int, length: int) -> list[tuple[int, int]]:
    step = max(SCAN_TOKENS // num_requests, 1)
    return [(start, min(start + step, length)) for start in range(0, length, step)]
