"""Inputs on which vLLM's kernels would reach outside their buffers, and graph capture."""

import numpy as np
import pytest
import torch
from vllm.v1.worker.gpu import buffer_utils

from tests.kernels.bench import keep_buffers_on
from vllm_ascend_mtp.compat.block_table import MirroredBlockTables
from vllm_ascend_mtp.compat.staged_writes import apply_write
from vllm_ascend_mtp.compat.zeroer import BlockZeroer
from vllm_ascend_mtp.sampling import history, penalties
from vllm_ascend_mtp.sampling.indexing import mark_tokens


@pytest.fixture
def ints(npu):
    return lambda values, dtype=torch.int32: torch.tensor(values, dtype=dtype).to(npu)


def test_ids_outside_the_vocabulary_mark_nothing(ints):
    marks = mark_tokens(ints([[-1, 1, 3, 99]]), ints([[1] * 4], torch.bool), 3)
    assert marks.tolist() == [[False, True, False]]


def test_a_prompt_counted_in_pieces(ints, monkeypatch):
    monkeypatch.setattr(history, "SCAN_TOKENS", 2)
    mask, counts = ints([[-1]]), ints([[9] * 4])
    tokens = ints([[0, 0, 3, 1, 2, 1, 1, 0]])
    penalties.bincount(ints([0], torch.int64), tokens, ints([3]), ints([7]), mask, counts, 7)
    assert (mask.tolist(), counts.tolist()) == ([[0b1001]], [[0, 3, 1, 0]])


@pytest.fixture
def make_tables(npu, monkeypatch):
    keep_buffers_on("npu", monkeypatch.setattr)
    monkeypatch.setattr(buffer_utils.StagedWriteTensor, "apply_write", apply_write)
    return lambda **options: MirroredBlockTables([2], 2, 4, [4], npu, **options)


def test_a_new_request_sees_no_block_of_the_last(make_tables):
    tables = make_tables()
    for blocks, overwrite in (([5, 6, 7], True), ([8], True), ([9], False)):
        tables.append_block_ids(1, (blocks,), overwrite)
        tables.apply_staged_writes()
    assert tables.on_device.tolist() == tables.on_host.tolist() == [[0] * 4, [8, 9, 0, 0]]


@pytest.mark.parametrize(
    ("shard", "computed", "prefilled", "zeroed"),
    [
        ({}, 0, 0, [5, 6, 7]),
        ({}, 2, 0, [6, 7]),
        ({}, 3, 0, [7]),
        ({}, 0, 3, [6, 7]),
        ({}, 0, 6, []),
        # An arrival whose prompt ends on the other rank, so that nothing was sent to block 6.
        ({"cp_size": 2, "cp_rank": 1, "cp_interleave": 2}, 5, 0, [6, 7]),
        ({"cp_size": 2, "cp_rank": 0, "cp_interleave": 2}, 5, 0, [7]),
    ],
)
def test_new_blocks_are_zeroed_unless_they_are_filled(
    make_tables, shard, computed, prefilled, zeroed
):
    tables, step = make_tables(**shard), np.array([[1], [computed], [prefilled]])
    tables.append_block_ids(1, ([5, 6, 7],), overwrite=True)
    assert tables.take_blocks_to_zero(*step) == zeroed
    assert tables.take_blocks_to_zero(*step) == []


def test_zeroing_reaches_every_part_of_its_blocks_and_nothing_else(npu):
    pool = torch.ones(6 * (64 + 16 + 2 * 32), dtype=torch.bfloat16, device=npu)
    wide, narrow, parts = pool.split([6 * 64, 6 * 16, 6 * 64])
    caches = (
        wide.view(6, 1, 2, 32),
        narrow.view(6, 1, 2, 8),
        parts.view(2, 6, 2, 16).transpose(0, 1),
    )
    BlockZeroer(caches, pool.new_zeros(64)).zero([4, 1])
    for cache in caches:
        assert cache.cpu().flatten(1).float().mean(1).tolist() == [1, 0, 1, 1, 0, 1]
