"""Sets of tokens packed 32 to an int32, lowest bit first."""

import torch
from torch import Tensor


def unpack_bits(words: Tensor, count: int) -> Tensor:
    # By bytes, so that the intermediate is no larger than the result.
    bits = words.view(torch.uint8)[:, :, None] & _bit_values(words).to(torch.uint8)
    return bits.flatten(1)[:, :count] != 0


def pack_bits(flags: Tensor) -> Tensor:
    """The inverse of `unpack_bits`, for rows of a multiple of 32 flags."""
    bits = flags.reshape(len(flags), -1, 8) * _bit_values(flags)
    return bits.sum(-1, dtype=torch.int32).to(torch.uint8).view(torch.int32)


def _bit_values(like: Tensor) -> Tensor:
    shifts = torch.arange(8, dtype=torch.int32, device=like.device)
    return torch.ones_like(shifts) << shifts
