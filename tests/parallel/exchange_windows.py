"""A worker's extension that brings a prefill's exchanges down to the demo model's sizes."""

from collections import Counter

import numpy as np

from vllm_ascend_mtp.moe import all_to_all, exchange, gather

# Graphs quantize before they gather. Of the passes beyond them, the shortest gather too.
exchange.Dispatch.most_gathered = lambda dispatch: 1.8 * dispatch.graph_tokens
gather.SMALL_MESSAGE, gather.SMALL_WORKSPACE, gather.ROOM_FOR_SKEW = 1 << 13, 0, 0.02
all_to_all.ROUND_TOKENS, all_to_all.ROOM_FOR_SKEW = 40, 0.7

seen = Counter()
_read_counts, _start_count = all_to_all.AllToAll.read_counts, gather.Gather.start_count


def read_counts(self, ids, rounds, own):
    table, rank = _read_counts(self, ids, rounds, own), self.group.rank_in_group
    here = table[..., self.firsts[rank] : self.firsts[rank + 1]].sum(1)
    cases = {
        "several rounds": rounds > 1,
        "a round too full": here.sum(1).max() > self.most_rows,
        "an expert with no row": np.any(here.any(1) & ~here.all(1)),
    }
    seen.update(case for case, holds in cases.items() if holds)
    return table


def start_count(self, ids):
    seen["a counted gather"] += 1
    return _start_count(self, ids)


all_to_all.AllToAll.read_counts, gather.Gather.start_count = read_counts, start_count


class ExchangeWindows:
    def exchanges(self):
        """Since the last call."""
        report = dict(seen)
        seen.clear()
        return report
