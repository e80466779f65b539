"""Temperature, and the draw itself.

vLLM adds Gumbel noise to every logit. One uniform number a row and the inverse CDF give the
same distribution for far less hashing.
"""

import math

import torch
from torch import Tensor

# No integer here passes 2**24, up to which CANN promises remainders and even float32 is exact.
_LANE = 1 << 12
# Its remainders weigh the bytes. With it, no two seeds share the first round's lanes.
WEIGHT_SOURCE = 16_777_192
WEIGHT_BOUNDS = (1501, 2525, 8)


def uniform(seeds: Tensor, positions: Tensor) -> Tensor:
    """A float32 in (0, 1] that depends on the int64 seed and the position alone.

    Each round folds bytes into 12-bit lanes by weighted sums. Their squares are the next bytes.
    """
    bounds = torch.arange(*WEIGHT_BOUNDS, dtype=torch.int32, device=seeds.device)
    weights = torch.remainder(WEIGHT_SOURCE, bounds)

    def fold(words: Tensor, num_lanes: int) -> Tensor:
        data = words.view(torch.uint8).view(len(words), 1, -1)
        by_lane = weights[: num_lanes * data.shape[2]].view(num_lanes, -1)
        return (data * by_lane).sum(-1, dtype=torch.int32) % _LANE

    # Zeros would stay zeros, so positions count from 1.
    lanes = fold(torch.stack((seeds, positions.long() + 1), dim=1), 8)
    lanes = fold(lanes * lanes, 4)
    high, low = fold(lanes * lanes, 2).unbind(1)
    return (high * _LANE + low + 1) * _LANE**-2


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
