"""Which prompts take the absorbed form, and the rows that they are cut into."""

import numpy as np
import pytest
import torch

from vllm_ascend_mtp.attention.budget import ABSORBED_WIDTH, Budget
from vllm_ascend_mtp.attention.builder import Spans, plan_absorbed
from vllm_ascend_mtp.attention.shard import NO_SLOT, Shard
from vllm_ascend_mtp.attention.visibility import Visibility


def absorbed(budget, *prompts):
    return budget.absorbs(*np.array(prompts).T).tolist()


def test_few_queries_are_absorbed_and_the_longest_contexts_get_room_first():
    budget = Budget(0, 0, absorbed_tokens=384, longest_absorbed=256)
    prompts = (256, 9000), (257, 9000), (100, 50), (0, 9000), (0, 0)
    assert absorbed(budget, *prompts) == [True, False, False, False, False]
    assert absorbed(budget, (200, 1000), (200, 3000), (161, 2000)) == [False, True, True]


def test_under_dcp_a_short_context_does_not_pay_for_the_exchange():
    budget = Budget(0, 0, absorbed_tokens=1024, longest_absorbed=256, shards=8)
    assert absorbed(budget, (200, 4000), (20, 4000), (200, 400_000)) == [False, True, True]


@pytest.mark.parametrize("shard", [Shard(), Shard(4, 0, 1), Shard(4, 3, 16)], ids=str)
def test_each_absorbed_token_is_written_once_and_sees_exactly_its_past(shard):
    starts, counts, device = np.array([16, 700, 33]), np.array([1, 32, 21]), torch.device("npu")
    positions = np.concatenate(
        [np.arange(at, at + n) for at, n in zip(starts, counts, strict=True)]
    )
    spans = Spans(starts, counts, starts, np.arange(3, dtype=np.int32)[:, None])
    plan = plan_absorbed(positions, spans, Visibility(shard, 16, 800, 1, True, device), device)
    slots, (sources, places) = plan.slot_mapping.cpu(), (at.cpu() for at in plan.padding)
    assert slots[slots != NO_SLOT].tolist() == slots[places].tolist() == positions.tolist()
    assert sources[places].tolist() == list(range(len(positions)))

    rows, columns = np.divmod(places.numpy(), ABSORBED_WIDTH)
    assert plan.paged.block_table.cpu()[rows, 0].tolist() == np.arange(3).repeat(counts).tolist()
    lengths = np.array(plan.paged.lengths.values)[rows]
    if shard.size == 1:  # Causal mode lines the last query up with the last key.
        assert np.array_equal(lengths - ABSORBED_WIDTH + columns, positions)
    else:  # The shards give what precedes the row, and the row's own keys the rest.
        assert np.array_equal(lengths, shard.count(positions - columns))
        assert np.array_equal(plan.paged.sees_nothing.cpu()[rows, 0], lengths == 0)
