"""Sets of tokens packed 32 to an int32, lowest bit first."""

import torch
from torch import Tensor
from vllm.utils.torch_utils import async_tensor_h2d

# Dynamo would trace through `functools.cache`, and so upload in a graph. torchair's cache cannot
# store a device as a key.
_BIT_VALUES: dict[str, Tensor] = {}


def unpack_bits(words: Tensor, count: int) -> Tensor:
    return (words[:, :, None] & _bit_values(words.device)).bool().flatten(1)[:, :count]


def pack_bits(flags: Tensor) -> Tensor:
    """The inverse of `unpack_bits`, for rows of a multiple of 32 flags."""
    bits = flags.reshape(len(flags), -1, 8) * _bit_values(flags.device)[:8]
    return bits.sum(-1, dtype=torch.int32).to(torch.uint8).view(torch.int32)


def _bit_values(device: torch.device) -> Tensor:
    """Uploaded, because the device shifts only on its AI CPU."""
    if (name := f"{device.type}:{device.index}") not in _BIT_VALUES:
        values = [*(1 << bit for bit in range(31)), -(1 << 31)]
        _BIT_VALUES[name] = async_tensor_h2d(values, dtype=torch.int32, device=device)
    return _BIT_VALUES[name]
