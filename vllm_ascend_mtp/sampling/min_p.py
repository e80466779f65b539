"""Min-p: drop tokens far less likely than the best."""

import math

from torch import Tensor


def mask_rows_(logits: Tensor, min_p: Tensor) -> None:
    """0 leaves the row, as its log is -inf. Capturable."""
    floor = logits.max(-1).values + min_p.log()
    logits.masked_fill_(logits < floor[:, None], -math.inf)
