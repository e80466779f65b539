"""Temperature, and the draw itself.

vLLM adds Gumbel noise to every logit. One uniform number a row and the inverse CDF give the
same distribution for far less hashing.
"""

import math

import torch
from torch import Tensor


def _signed(constant: int) -> int:
    return constant - (1 << 64) if constant >> 63 else constant


# SplitMix64's increment and mixing rounds; int64 products wrap just as unsigned ones do.
_POSITION_STEP = _signed(0x9E3779B97F4A7C15)
_SEED_STEP = _signed(0xD1342543DE82EF95)
_ROUNDS = ((30, _signed(0xBF58476D1CE4E5B9)), (27, _signed(0x94D049BB133111EB)))
_UNIFORM_BITS = 24  # all that float32 holds exactly


def uniform(seeds: Tensor, positions: Tensor) -> Tensor:
    """A float32 in (0, 1] that depends on the seed and the position alone."""
    state = seeds * _SEED_STEP + (positions + 1) * _POSITION_STEP
    for shift, multiplier in _ROUNDS:
        state = _xor(state, _high_bits(state, 64 - shift)) * multiplier
    return (_high_bits(state, _UNIFORM_BITS) + 1).float() * 2.0**-_UNIFORM_BITS


# torchair converts neither shifts nor exclusive or.
def _high_bits(state: Tensor, count: int) -> Tensor:
    return state // (1 << (64 - count)) % (1 << count)


def _xor(left: Tensor, right: Tensor) -> Tensor:
    return (left | right) - (left & right)


def sample_rows(logits: Tensor, greedy: Tensor, seeds: Tensor, positions: Tensor) -> Tensor:
    """One token for each row of tempered float32 logits; NaN counts as masked. Capturable."""
    logits = logits.nan_to_num(-math.inf, torch.finfo(logits.dtype).max, -math.inf)
    probs = logits.softmax(-1)
    # A parallel cumsum need not be flat across a masked token, nor end at 1. So masked tokens
    # are struck out, and the target is a share of the highest value that remains.
    cdf = probs.cumsum(-1).masked_fill_(probs == 0, -1.0)
    target = cdf.max(-1, keepdim=True).values * uniform(seeds, positions)[:, None]
    drawn = cdf.masked_fill_(cdf < target, math.inf).argmin(-1)
    return torch.where(greedy, logits.argmax(-1), drawn)


def scale_rows_(logits: Tensor, temperature: Tensor) -> None:
    """Divide each row by its temperature; 0 leaves the row. Capturable."""
    logits.div_(temperature.masked_fill(temperature == 0, 1.0)[:, None])


def apply_temperature(logits: Tensor, expanded_idx_mapping: Tensor, temperature: Tensor) -> None:
    scale_rows_(logits, temperature[expanded_idx_mapping])


def gumbel_sample(
    logits: Tensor,
    expanded_idx_mapping: Tensor,
    temperature: Tensor,
    seed: Tensor,
    pos: Tensor,
    apply_temperature: bool,
    is_drafting: bool,
    logits_cache: Tensor | None = None,
    logits_cache_col: Tensor | None = None,
    use_fp64: bool = False,
    logits_cache_source: Tensor | None = None,
    logits_cache_row_mapping: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    if is_drafting or use_fp64 or logits_cache is not None or bias is not None:
        raise ValueError("Random drafts and float64 sampling are not supported on Ascend.")
    temperature = temperature[expanded_idx_mapping]
    logits = logits.to(torch.float32, copy=apply_temperature)
    if apply_temperature:
        scale_rows_(logits, temperature)
    return sample_rows(logits, temperature == 0, seed[expanded_idx_mapping], pos)
