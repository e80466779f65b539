"""Properties of the draw that vLLM's kernels are too slow, or too different, to vouch for."""

import math
from itertools import product

import numpy as np
import pytest
import torch
from scipy import stats

from vllm_ascend_mtp.attention.shard import Shard
from vllm_ascend_mtp.sampling import filters, penalties
from vllm_ascend_mtp.sampling.draw import Draw
from vllm_ascend_mtp.sampling.filters import Filters
from vllm_ascend_mtp.sampling.indexing import put_where_, read_clamped
from vllm_ascend_mtp.worker import probe

SIGNIFICANCE = 1e-3
DRAWS = 30_000
HOST = torch.device("cpu")
# Two whole groups and a part of one.
VOCAB = 600


def limits(rows, device, vocab_size=VOCAB, min_p=0.0, top_k=None, top_p=1.0):
    values = min_p, top_k or vocab_size, top_p
    return Filters(*(torch.full((rows, 1), value, device=device) for value in values))


def draw(device, logits, seeds, positions, temperature=1.0, **filtering):
    """One row of logits serves every seed."""
    vocab_size, tokens = logits.shape[-1], []
    drawing, logits = Draw(vocab_size, device), logits.expand(len(seeds), -1)
    for piece in zip(logits.split(1000), seeds.split(1000), positions.split(1000), strict=True):
        rows, *key = (each.to(device) for each in piece)
        cut = limits(len(rows), device, vocab_size, **filtering) if filtering else None
        tokens.append(drawing(rows, torch.full_like(rows[:, 0], temperature), *key, cut).cpu())
    return torch.cat(tokens)


def expected_odds(logits, temperature=1.0, min_p=0.0, top_k=None, top_p=1.0):
    """By the definitions, in float64. Of equal logits, top-p keeps the lowest ids."""
    odds = np.exp(logits.double().numpy() / temperature)
    odds[odds < min_p * odds.max()] = 0
    odds[odds < np.sort(odds)[-(top_k or len(odds))]] = 0
    order = np.argsort(-odds, kind="stable")
    if top_p < 1:
        odds[order[np.cumsum(odds[order]) - odds[order] >= top_p * odds.sum()]] = 0
    return odds


def fit(tokens, odds):
    counts, possible = np.bincount(tokens, minlength=len(odds)), odds > 0
    assert not counts[~possible].any()
    return stats.chisquare(counts[possible], odds[possible] / odds.sum() * len(tokens)).pvalue


def tied_logits(size=VOCAB, seed=0):
    return (4 * torch.randn(size, generator=torch.Generator().manual_seed(seed))).round() / 4


@pytest.mark.parametrize(
    ("varied", "options"),
    [
        ("seed", {}),
        ("position", {"temperature": 1.5}),
        ("both", {"temperature": 0.6, "top_p": 0.95}),
        ("position", {"top_p": 0.3}),
        ("seed", {"min_p": 0.03, "top_k": 300, "top_p": 0.8}),
    ],
)
def test_draws_follow_the_filtered_softmax(npu, varied, options):
    logits = tied_logits()
    seeds = torch.arange(DRAWS) * (varied != "position")
    positions = torch.arange(DRAWS) * (varied != "seed")
    tokens, odds = draw(npu, logits, seeds, positions, **options), expected_odds(logits, **options)
    assert fit(tokens, odds) > SIGNIFICANCE
    assert fit(tokens, odds**1.15) < SIGNIFICANCE


@pytest.mark.parametrize(("seed_gap", "position_gap"), [(1, 0), (0, 1), (1, -1), (2**32, 0)])
def test_neighbouring_draws_are_independent(seed_gap, position_gap):
    logits, items = torch.full((VOCAB,), -math.inf), torch.arange(DRAWS)
    logits[::75] = 0
    seeds, positions = 2 * (items // 500), 2 * (items % 500) + 1
    first = draw(HOST, logits, seeds, positions) // 75
    second = draw(HOST, logits, seeds + seed_gap, positions + position_gap) // 75
    assert fit(first * 8 + second, np.ones(64)) > SIGNIFICANCE


@pytest.mark.parametrize("options", [{}, {"temperature": 0.6, "top_p": 0.95}], ids=str)
@pytest.mark.parametrize("spread", [1, 4])
def test_rounding_changes_at_most_twice_the_draws_that_gumbel_noise_lets_it(spread, options):
    """As between a prefill and a decode step, whose bf16 logits differ in their last bits."""
    random, rows = torch.Generator().manual_seed(0), torch.arange(3000)
    exact = 10 + spread * torch.randn(len(rows), 1024, generator=random)
    gumbel = -torch.empty_like(exact).exponential_(generator=random).log()
    ours, theirs = [], []
    for _ in range(2):
        logits = (exact + 0.04 * torch.randn(exact.shape, generator=random)).bfloat16().float()
        odds = torch.tensor(np.array([expected_odds(row, **options) for row in logits]))
        ours.append(draw(HOST, logits, rows, rows, **options))
        theirs.append((odds.log() + gumbel).argmax(-1))
    changed, by_gumbel = ((one != other).sum() for one, other in (ours, theirs))
    print(f"{changed} draws changed, and {by_gumbel} with Gumbel noise")
    assert 0 < changed <= 2 * by_gumbel


def test_a_row_without_filters_draws_the_same_beside_rows_with_them(npu):
    logits, rows = tied_logits(), torch.arange(2000)
    assert torch.equal(draw(npu, logits, rows, rows), draw(npu, logits, rows, rows, top_p=1.0))


@pytest.mark.parametrize("options", [{}, {"top_p": 0.5}, {"temperature": 0.0}], ids=str)
def test_degenerate_rows_give_a_token(npu, options):
    inf, nan = math.inf, math.nan
    logits = torch.tensor([[-inf] * 3, [nan] * 3, [nan, 0, -inf], [0, 1e30, inf], [-inf, 0, -inf]])
    tokens = draw(npu, logits, torch.arange(5), torch.arange(5), **options).tolist()
    assert set(tokens[:3]) <= {0, 1, 2}
    assert tokens[3:] == [2, 1]


def filtered(npu, logits, cut):
    logits, ones = logits.to(npu), torch.ones(len(logits), device=npu)
    Draw(logits.shape[1], npu, in_place=True)(logits, ones, ones.long(), ones.long(), cut)
    return logits.cpu()


@pytest.mark.parametrize("vocab_size", [77, 512, 3000])
def test_filters_keep_just_the_tokens_of_their_definitions(npu, monkeypatch, vocab_size):
    monkeypatch.setattr(filters, "SORT_LOGITS", 7 * vocab_size)
    grid = list(product([0.0, 0.02, 1.0], [1, 50, 256, 1025, None], [1e-9, 0.3137, 0.9513, 1.0]))
    grid = [(min_p, min(k or vocab_size, vocab_size), p) for min_p, k, p in grid]
    logits = torch.stack([tied_logits(vocab_size, seed) for seed in range(len(grid))])
    cut = Filters(*(torch.tensor(column)[:, None].to(npu) for column in zip(*grid, strict=True)))
    for row, found, own in zip(logits, filtered(npu, logits, cut), grid, strict=True):
        assert (found.isfinite().numpy() == (expected_odds(row, 1.0, *own) > 0)).all(), own


@pytest.mark.parametrize("k", [1, 1025, 3000])
def test_top_k_tells_apart_tokens_whose_chances_underflow(npu, k):
    row = torch.randperm(3000, generator=torch.Generator().manual_seed(2)).float()[None]
    found = filtered(npu, row, limits(1, npu, top_k=k))
    assert torch.equal(found, row.masked_fill(row < 3000 - k, -math.inf))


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
    cut = limits(rows, npu, min_p=0.1, top_k=9, top_p=0.5)
    tokens = Draw(vocab_size, npu)(logits, ones, requests, requests, cut)[:, None].repeat(1, 8)
    columns = torch.arange(8, device=npu)
    live = columns < requests[:, None]
    penalties.count_tokens_(counts, requests, tokens, live)
    put_where_(drafts, (requests[:, None], columns), live, tokens)
    counted = read_clamped(counts, requests[:, None], tokens)
    Shard(size=2, rank=1, interleave=3).slots(tokens, live, counts, 128)

    assert probe.attached.ai_cpu_kernels() == before
    assert counted[:, 0].tolist() == [min(row, 8) for row in range(rows)]
    assert torch.equal(drafts, tokens * live)
