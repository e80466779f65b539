"""Block mapping between random layouts, against caches whose entries name themselves."""

import random

import numpy as np
import pytest

from vllm_ascend_mtp.transfer.mapping import Holding, pair_blocks, pair_ranks, spans

BLOCK = 4
POOL = 40


def random_layout(rng, heads):
    tp, pcp = rng.choice([1, 2, 3, 4, 6, 8] if heads == 1 else [1, 2, 4, 8]), rng.choice([1, 2])
    replicas = max(1, tp // heads)
    dcp = rng.choice([size for size in range(1, replicas + 1) if replicas % size == 0])
    return pcp * tuple(
        Holding(rank * heads // tp, max(1, heads // tp), dcp, rank % dcp) for rank in range(tp)
    )


def random_table(rng, entries):
    first = rng.randrange(POOL - entries)
    in_order = list(range(first, first + entries))
    return rng.choice([in_order, in_order[::-1], rng.sample(range(POOL), entries)])


def cache_of(holding, table, blocks):
    """Each entry is its position and head. Slots that hold none of `blocks` are -1."""
    cache = np.full((POOL, BLOCK, holding.heads), -1)
    heads = holding.first_head + np.arange(holding.heads)
    for block in blocks:
        if block % holding.dcp_size == holding.dcp_rank:
            positions = block * BLOCK + np.arange(BLOCK)
            cache[table[block // holding.dcp_size]] = 100 * positions[:, None] + heads
    return cache.ravel()


@pytest.mark.parametrize("seed", range(8))
def test_each_rank_gets_what_it_lacks_once_and_nothing_else(seed):
    rng = random.Random(seed)
    for _ in range(100):
        heads, blocks = rng.choice([1, 1, 2, 8]), rng.randint(1, 20)
        prefill, decode = random_layout(rng, heads), random_layout(rng, heads)
        source_table = random_table(rng, -(-blocks // prefill[0].dcp_size))
        target_table = random_table(rng, -(-blocks // decode[0].dcp_size))
        at_hand = rng.randrange(len(target_table))
        missing = range(at_hand * decode[0].dcp_size, blocks)

        pairs = pair_ranks(prefill, decode)
        assert {sender for sender, _ in pairs} == set(range(len(prefill)))
        for receiver, target in enumerate(decode):
            cache = cache_of(target, target_table, [])
            for sender, source in enumerate(prefill):
                if not pairs.get((sender, receiver)):
                    continue
                held = cache_of(source, source_table, range(blocks))
                ours, theirs = pair_blocks(
                    missing, source, source_table, target, target_table[at_hand:]
                )
                for start, to, length in spans(source, ours, target, theirs, BLOCK).T:
                    assert (cache[to : to + length] == -1).all()
                    cache[to : to + length] = held[start : start + length]
            assert (cache == cache_of(target, target_table, missing)).all()


@pytest.mark.parametrize(
    ("sources", "targets", "lengths"),
    [
        ([3, 4, 5], [7, 8, 9], [3]),
        ([5, 4, 3], [9, 8, 7], [3]),
        ([3, 4, 5, 6], [7, 8, 1, 2], [2, 2]),
        ([3, 4], [8, 7], [1, 1]),
    ],
)
def test_blocks_that_are_adjacent_on_both_sides_make_one_span(sources, targets, lengths):
    found = spans(Holding(), np.array(sources), Holding(), np.array(targets), BLOCK)
    assert found[2].tolist() == [BLOCK * length for length in lengths]


def test_under_pcp_alone_one_rank_sends():
    assert pair_ranks((Holding(), Holding()), (Holding(),)) == {(0, 0): True, (1, 0): False}


def test_replicas_share_the_sending():
    four = (Holding(),) * 4
    assert pair_ranks(four, four) == {(rank, rank): True for rank in range(4)}


def test_each_stage_sends_to_each_receiver():
    stages = Holding(), Holding(), Holding(stage=1), Holding(stage=1)
    pairs = pair_ranks(stages, (Holding(),))
    assert pairs == {(0, 0): True, (1, 0): False, (2, 0): True, (3, 0): False}
