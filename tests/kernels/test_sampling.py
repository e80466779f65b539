"""Properties of the draw that vLLM's kernels are too slow, or too different, to vouch for."""

import math

import numpy as np
import pytest
import torch
from scipy import stats

from vllm_ascend_mtp.attention.shard import Shard
from vllm_ascend_mtp.sampling import draw as drawing
from vllm_ascend_mtp.sampling import min_p, penalties, topk_topp
from vllm_ascend_mtp.sampling.indexing import put_where_, read_clamped
from vllm_ascend_mtp.worker import probe

SIGNIFICANCE = 1e-3
DRAWS = 100_000


def draw(npu, logits, seeds, positions, greedy=False):
    greedy = torch.full((len(logits),), greedy)
    return drawing.sample_rows(*(x.to(npu) for x in (logits, greedy, seeds, positions))).cpu()


def fit(tokens, odds):
    counts = np.bincount(tokens, minlength=len(odds))
    return stats.chisquare(counts, odds / odds.sum() * len(tokens)).pvalue


@pytest.mark.parametrize("varied", ["seed", "position", "both"])
def test_draws_follow_the_softmax(npu, varied):
    logits = torch.randn(24, generator=torch.Generator().manual_seed(0))
    seeds = torch.arange(DRAWS) * (varied != "position")
    positions = torch.arange(DRAWS) * (varied != "seed")
    odds = logits.double().exp().numpy()
    assert fit(draw(npu, logits.repeat(DRAWS, 1), seeds, positions), odds) > SIGNIFICANCE
    too_cold = logits.repeat(DRAWS, 1) * 1.05
    assert fit(draw(npu, too_cold, seeds, positions), odds) < SIGNIFICANCE


@pytest.mark.parametrize(("seed_gap", "position_gap"), [(1, 0), (0, 1), (1, -1), (2**32, 0)])
def test_neighbouring_draws_are_independent(npu, seed_gap, position_gap):
    logits, items = torch.zeros(DRAWS, 8), torch.arange(DRAWS)
    seeds, positions = 2 * (items // 500), 2 * (items % 500) + 1
    first = draw(npu, logits, seeds, positions)
    second = draw(npu, logits, seeds + seed_gap, positions + position_gap)
    assert fit(first * 8 + second, np.ones(64)) > SIGNIFICANCE


@pytest.mark.parametrize("share", [2.0**-24, 0.25, 0.5, 1.0])
def test_a_ragged_cumsum_never_yields_a_masked_token(npu, monkeypatch, share):
    logits = torch.tensor([[-math.inf, 0, -math.inf, 0, math.nan, 0, 0, -math.inf]])
    # Errors that lift every masked token above the token before it.
    errors = torch.tensor([1e-6, -1e-6] * 2 + [1e-6, -1e-6, -1e-6, 1e-6]).to(npu)
    monkeypatch.setattr(torch.Tensor, "cumsum", lambda x, dim: torch.cumsum(x, dim) + errors)
    monkeypatch.setattr(drawing, "uniform", lambda *_: torch.full((1,), share, device=npu))
    token = draw(npu, logits, torch.arange(1), torch.arange(1))
    assert logits[0, token] == 0


@pytest.mark.parametrize("greedy", [False, True])
def test_degenerate_rows_give_a_token(npu, greedy):
    inf, nan = math.inf, math.nan
    logits = torch.tensor([[-inf] * 3, [nan] * 3, [nan, 0, -inf], [0, 1e30, inf]])
    tokens = draw(npu, logits, torch.arange(4), torch.arange(4), greedy).tolist()
    assert set(tokens[:2]) <= {0, 1, 2}
    assert tokens[2:] == [1, 2]


def test_top_k_takes_any_k_and_neutral_values_leave_the_row(npu, monkeypatch):
    vocab_size = 3000
    monkeypatch.setattr(topk_topp, "SORT_LOGITS", 2 * vocab_size)
    # So wide a range that most probabilities underflow.
    row = torch.randperm(vocab_size, generator=torch.Generator().manual_seed(2)).float()
    k = torch.tensor([1, 1025, vocab_size])
    expected = row.repeat(3, 1).masked_fill(row < vocab_size - k[:, None], -math.inf)
    for p in (None, torch.ones(3, device=npu)):
        logits = row.repeat(3, 1).to(npu)
        topk_topp.mask_rows_(logits, k.to(npu), p)
        assert torch.equal(logits.cpu(), expected)


@pytest.mark.simulated
def test_a_step_at_deepseeks_vocabulary_stays_on_the_ai_cores(npu):
    rows, vocab_size = 17, 129280
    requests = torch.arange(rows, device=npu)
    ones = torch.ones(rows, device=npu)
    logits = torch.zeros(rows, vocab_size, device=npu)
    counts = torch.zeros(rows, vocab_size, dtype=torch.int32, device=npu)
    drafts = torch.zeros(rows, 8, dtype=torch.int64, device=npu)
    before = probe.attached.ai_cpu_kernels()

    seen = counts[:, : vocab_size // 32]
    penalties.apply_penalties(
        logits, requests, requests.int(), requests.int() % 2, ones, ones, ones, seen, counts
    )
    drawing.scale_rows_(logits, ones)
    min_p.mask_rows_(logits, ones / 9)
    topk_topp.mask_rows_(logits, requests + 1, ones / 2)
    tokens = drawing.sample_rows(logits, ones == 0, requests, requests)[:, None].repeat(1, 8)
    columns = torch.arange(8, device=npu)
    live = columns < requests[:, None]
    penalties.count_tokens_(counts, requests, tokens, live)
    put_where_(drafts, (requests[:, None], columns), live, tokens)
    counted = read_clamped(counts, requests[:, None], tokens)
    Shard(size=2, rank=1, interleave=3).slots(tokens, live, counts, 128)

    assert probe.attached.ai_cpu_kernels() == before
    assert counted[:, 0].tolist() == [min(row, 8) for row in range(rows)]
    assert torch.equal(drafts, tokens * live)
