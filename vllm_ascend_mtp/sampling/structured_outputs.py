"""Mask the tokens that a grammar forbids."""

import math

from torch import Tensor

from vllm_ascend_mtp.sampling.bitmask import unpack_bits
from vllm_ascend_mtp.sampling.indexing import arange, put_where_

NO_MASK = -1
ALL_ALLOWED = -1


def apply_grammar_bitmask(
    logits: Tensor,
    logits_stride: int,
    logits_indices: Tensor,
    cu_num_logits: Tensor,
    bitmask: Tensor,
    bitmask_stride: int,
    vocab_size: int,
    MASK_STRIDE: int,
) -> None:
    """Mask `i` is for row `j` of request `r`, where `logits_indices[i] = r * MASK_STRIDE + j`."""
    owners = logits_indices // MASK_STRIDE
    rows = cu_num_logits[owners] + logits_indices % MASK_STRIDE
    scheduled = rows < cu_num_logits[owners + 1]
    mask_of_row = bitmask.new_full((len(logits),), NO_MASK)
    put_where_(mask_of_row, (rows * scheduled,), scheduled, arange(len(rows), rows))
    words = bitmask[mask_of_row.clamp(min=0)]
    words.masked_fill_((mask_of_row == NO_MASK)[:, None], ALL_ALLOWED)
    logits.masked_fill_(~unpack_bits(words, vocab_size), -math.inf)
