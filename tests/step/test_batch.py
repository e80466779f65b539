"""How the host cuts a step's tokens into rows, and deals the rest to PCP's ranks."""

from collections import Counter

import numpy as np
import pytest
import torch

from vllm_ascend_mtp.step.batch import cut
from vllm_ascend_mtp.step.commit import count_accepted
from vllm_ascend_mtp.step.packed import Share


@pytest.mark.parametrize("seed", range(40))
def test_every_token_is_in_one_row_or_is_packed(seed):
    rng = np.random.default_rng(seed)
    requests, width = rng.integers(1, 9), rng.choice([1, 2, 4, 16])
    leading = rng.integers(0, 70, requests) * rng.integers(0, 2, requests)
    query_lens = np.where(leading, 1, rng.integers(1, width + 1, requests))
    max_rows = requests + rng.integers(0, 30)
    rows, is_packed = cut(leading, query_lens, width, max_rows)

    assert len(rows.owners) <= max_rows
    assert rows.owners[:requests].tolist() == list(range(requests))
    assert ((rows.query_lens >= 1) & (rows.query_lens <= width)).all()
    for request in range(requests):
        own = rows.owners == request
        spans = zip(rows.offsets[own], rows.query_lens[own], strict=True)
        tokens = sorted(offset + column for offset, count in spans for column in range(count))
        first = leading[request] if is_packed[request] else 0
        assert tokens == list(range(first, leading[request] + query_lens[request]))
    needed = requests + sum(-(-count // width) for count in leading)
    assert is_packed.any() == (needed > max_rows)
    assert not is_packed[leading == 0].any()


@pytest.mark.parametrize("ranks", [1, 2, 4])
def test_pcp_ranks_share_a_prompt_or_each_take_all_of_it(ranks):
    counts = np.array([*range(1, 70), 4095])
    shares = [Share.of(counts, rank, ranks) for rank in range(ranks)]
    taken = Counter(token for share in shares for token in zip(*share.tokens(), strict=True))
    is_split = dict(zip(shares[0].owners, shares[0].is_split, strict=True))
    assert taken == {
        (request, offset): 1 if is_split[request] else ranks
        for request, count in enumerate(counts)
        for offset in range(count)
    }
    # The same runs on every rank, and so the same collectives under DCP.
    assert all(share.owners.tolist() == shares[0].owners.tolist() for share in shares)
    assert all(share.counts.all() for share in shares)
    assert is_split[len(counts) - 1] == (ranks > 1)


def test_only_leading_matches_of_real_drafts_are_accepted():
    sampled = torch.tensor([[5, 6, 7, 8]] * 5)
    drafts = torch.tensor([[5, 6, 7], [5, 0, 7], [0, 6, 7], [5, 6, 7], [5, 6, 7]])
    real = torch.arange(3) < torch.tensor([3, 3, 3, 2, 0])[:, None]
    assert count_accepted(sampled, drafts, real).tolist() == [3, 1, 0, 2, 0]
