"""Top-k and top-p by sorting, since the vendor's operator takes no k above 1024."""

import math

import torch
from torch import Tensor

# Sorting takes about 20 bytes a logit, so a large batch goes in pieces of this many logits.
SORT_LOGITS = 1 << 26


def mask_rows_(logits: Tensor, k: Tensor | None, p: Tensor | None) -> None:
    """Keep each row's best k and their ties, then the fewest of those that hold mass p.

    k = vocabulary size and p = 1 leave the row. Capturable.
    """
    step = max(SORT_LOGITS // logits.shape[1], 1)
    for start in range(0, len(logits), step):
        rows = slice(start, start + step)
        if p is not None:
            _keep_nucleus_(logits[rows], None if k is None else k[rows], p[rows])
        elif k is not None:
            _drop_below_kth_(logits[rows], logits[rows].sort().values, k[rows])


def _drop_below_kth_(logits: Tensor, ascending: Tensor, k: Tensor) -> None:
    vocab_size = logits.shape[1]
    column = (vocab_size - k.long()).clamp_(0, vocab_size - 1)
    logits.masked_fill_(logits < ascending.gather(1, column[:, None]), -math.inf)


def _keep_nucleus_(logits: Tensor, k: Tensor | None, p: Tensor) -> None:
    ascending = logits.sort().values
    if k is not None:
        _drop_below_kth_(logits, ascending, k)
        _drop_below_kth_(ascending, ascending, k)
    # At p = 1 even a token whose probability underflows must stay.
    spare_mass = (1 - p).masked_fill_(p >= 1, -1.0)
    in_tail = ascending.softmax(-1).cumsum(-1) <= spare_mass[:, None]
    tail = in_tail[:, :-1].sum(-1, keepdim=True)
    cut = ascending.gather(1, tail)
    below, tied = logits < cut, logits == cut
    # Of equal logits the lowest ids go, in every batch. torchair has no stable sort to see to it.
    rank = below.sum(-1, keepdim=True, dtype=torch.int32) + tied.cumsum(-1, dtype=torch.int32)
    logits.masked_fill_(below | (tied & (rank <= tail)), -math.inf)
