"""Seeded properties of slots, visibility, context chunks and PCP's split, up to 16 ranks and 1M."""

import random

import numpy as np
import pytest
import torch

from vllm_ascend_mtp.attention.context import plan_chunks
from vllm_ascend_mtp.attention.shard import NO_SLOT, Shard
from vllm_ascend_mtp.attention.visibility import Visibility
from vllm_ascend_mtp.graphs.acl import HostLengths
from vllm_ascend_mtp.step.packed import Share

MILLION = 1 << 20
pytestmark = pytest.mark.parametrize("seed", range(24))


def deal(length, ranks, interleave):
    """The oracle: each rank's positions, dealt like cards."""
    runs = np.arange(-(-length // interleave) * interleave).reshape(-1, interleave)
    hands = [runs[rank::ranks].ravel() for rank in range(ranks)]
    return [hand[hand < length] for hand in hands]


def layout(seed):
    rng = random.Random(seed)
    ranks = [1, 2, 3, 4, 8, 16][seed % 6]
    block_size = rng.choice([16, 128])
    interleave = rng.choice([1, 4, block_size])
    longest = MILLION if seed % 4 == 3 else rng.choice([40, 700, 5000])
    shards = [Shard(ranks, rank, interleave) for rank in range(ranks)]
    return rng, shards, block_size, longest, deal(longest, ranks, interleave)


def test_a_rank_holds_its_share_in_order_within_a_block_of_even(seed):
    _, shards, block_size, longest, hands = layout(seed)
    for shard, hand in zip(shards, hands, strict=True):
        assert np.array_equal(np.flatnonzero(shard.owns(np.arange(longest))), hand)
        assert np.array_equal(shard.position(np.arange(len(hand))), hand)
        assert np.array_equal(shard.count(hand), np.arange(len(hand)))
        assert shard.count(np.array([longest])) == len(hand)
        assert abs(len(hand) - longest / shard.size) <= block_size


def test_each_position_gets_one_slot_on_one_rank(seed):
    rng, shards, block_size, longest, hands = layout(seed)
    table = torch.randperm(longest // block_size + 2, generator=torch.Generator().manual_seed(seed))
    positions = torch.arange(16)[None] + rng.choice([0, rng.randrange(longest), longest - 8])
    written = positions < longest
    owners = torch.zeros_like(positions)
    for shard, hand in zip(shards, hands, strict=True):
        slots = shard.slots(positions, written, table[None].int(), block_size)
        owners += slots != NO_SLOT
        for position, slot in zip(
            positions[slots != NO_SLOT], slots[slots != NO_SLOT], strict=True
        ):
            block, offset = divmod(int(np.searchsorted(hand, int(position))), block_size)
            assert slot == table[block] * block_size + offset
    assert torch.equal(owners, written.long())


def test_a_query_sees_exactly_its_past_however_loose_the_bound(seed):
    rng, shards, block_size, longest, hands = layout(seed)
    width = rng.randint(1, 16)
    starts = np.array([0, rng.randrange(longest - width), longest - width])
    positions = torch.from_numpy(starts)[:, None] + torch.arange(width)
    for shard, hand in zip(shards, hands, strict=True):
        visibility = Visibility(shard, block_size, longest, 3 * width, False, torch.device("cpu"))
        bounds = visibility.lengths(starts + rng.randint(0, 30), width)
        table = torch.zeros(3, visibility.table_width, dtype=torch.int32)
        rows = visibility.rows(positions, table, HostLengths(bounds))
        for request, bound in enumerate(bounds):
            assert 0 < bound <= rows.mask.shape[-1]
            for query, position in enumerate(positions[request].tolist()):
                seen = np.flatnonzero(~rows.mask[request, 0, query, :bound].numpy())
                assert np.array_equal(seen, np.flatnonzero(hand <= position))
                if shard.size > 1:
                    assert rows.sees_nothing[request, query] == (len(seen) == 0)


def test_context_chunks_cover_each_context_once_within_the_workspace(seed):
    rng, shards, block_size, longest, _ = layout(seed)
    contexts = np.array([0, 1, longest, *(rng.randint(0, longest) for _ in range(3))])
    rng.shuffle(contexts)
    queries = np.array([rng.randint(1, 9) for _ in contexts])
    workspace = block_size * len(shards) * rng.randint(1, 3) * (1 + longest // 5000)
    seen = [[] for _ in contexts]
    request_of_query = np.repeat(np.arange(len(contexts)), queries)
    for chunk in plan_chunks(contexts, queries, shards[-1], block_size, workspace):
        assert not (chunk.offsets % block_size).any()
        pieces = list(zip(chunk.offsets, chunk.counts, strict=True))
        gathered = np.concatenate(
            [shard.position(np.arange(at, at + n)) for shard in shards for at, n in pieces]
        )
        assert len(gathered) <= workspace
        keys = gathered if chunk.keep is None else gathered[chunk.keep]
        for asking, part in zip(
            np.split(np.r_[chunk.queries], chunk.query_ends)[:-1],
            np.split(keys, chunk.key_ends)[:-1],
            strict=True,
        ):
            request = request_of_query[asking[0]]
            assert np.array_equal(asking, np.flatnonzero(request_of_query == request))
            seen[request].append(part)
    for context, parts in zip(contexts, seen, strict=True):
        assert np.array_equal(np.sort(np.concatenate([[], *parts])), np.arange(context))


def test_pcp_ranks_do_nearly_equal_attention_work_on_a_long_prompt(seed):
    ranks = [2, 4, 8, 16][seed % 4]
    length = random.Random(seed).randint(100 * ranks**2, MILLION)
    shares = [Share.of(np.array([length]), rank, ranks) for rank in range(ranks)]
    work = [int((share.tokens()[1] + 1).sum()) for share in shares]
    assert sum(work) == length * (length + 1) // 2
    assert max(work) <= 1.05 * min(work)
