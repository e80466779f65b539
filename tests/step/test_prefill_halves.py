"""How an eager pass is cut in two, and when a shared prefix forbids that."""

from types import SimpleNamespace

import numpy as np
import pytest

from vllm_ascend_mtp.step import packed
from vllm_ascend_mtp.step.batch import Batch, cut
from vllm_ascend_mtp.step.prefill_halves import halve, reads_ahead

BLOCK = 16


@pytest.fixture(autouse=True)
def without_pcp(monkeypatch):
    group = SimpleNamespace(rank_in_group=0, world_size=1)
    monkeypatch.setattr(packed, "get_pcp_group", lambda: group)


def prompts(computed, tokens):
    """Rows have room for about 20 of their tokens."""
    leading, ones = np.array(tokens) - 1, np.ones(len(tokens), int)
    rows, is_packed = cut(leading, ones, 4, len(tokens) + 5)
    yes, names = ones > 0, [""] * len(tokens)
    indices, computed = np.arange(len(tokens)), np.array(computed)
    return packed.Packed(
        Batch(names, indices, computed, yes, leading, ones, yes, is_packed, rows, False)
    )


def positions(batch, counts):
    spans = enumerate(zip(batch.computed, counts, strict=True))
    return [(owner, start + offset) for owner, (start, count) in spans for offset in range(count)]


@pytest.mark.parametrize("seed", range(20))
def test_the_halves_hold_every_packed_token_once_and_in_order(seed):
    rng = np.random.default_rng(seed)
    requests = rng.integers(1, 6)
    whole = prompts(rng.integers(0, 50, requests), rng.integers(1, 90, requests))
    first, second = (positions(half, half.leading) for half in halve(whole))
    counts = (whole.batch.leading + whole.is_alone) * whole.batch.is_packed
    assert first + second == positions(whole.batch, counts)
    assert len(first) == whole.size // 2


@pytest.mark.parametrize(
    ("computed", "tokens", "expected"),
    [
        pytest.param([16, 32], [16, 100], True, id="rows fill the shared block"),
        pytest.param([32, 32], [16, 100], False, id="it is full already"),
        pytest.param([0, 32], [32, 100], False, id="the first half fills it"),
        pytest.param([0, 32, 0], [32, 100, 1], True, id="its last token is in a row"),
        pytest.param([0, 32, 0], [32, 25, 1], False, id="its reader is in the second half"),
    ],
)
def test_the_first_half_never_reads_what_the_second_writes(computed, tokens, expected):
    blocks = 1 + np.arange(10 * len(tokens)).reshape(-1, 10)
    blocks[1, :2] = blocks[0, :2]
    assert reads_ahead(prompts(computed, tokens), blocks, BLOCK) == expected
