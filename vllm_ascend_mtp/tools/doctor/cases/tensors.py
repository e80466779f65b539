"""The plugin's own tensor code, where it leans on ATen kernels that an NPU may do differently."""

import struct
from collections import Counter

import torch
from torch import Tensor

from vllm_ascend_mtp.attention.shard import Shard
from vllm_ascend_mtp.sampling import topk_topp
from vllm_ascend_mtp.sampling.bitmask import pack_bits, unpack_bits
from vllm_ascend_mtp.sampling.draw import WEIGHT_BOUNDS, WEIGHT_SOURCE, sample_rows, uniform
from vllm_ascend_mtp.sampling.indexing import read_clamped
from vllm_ascend_mtp.sampling.penalties import count_tokens_
from vllm_ascend_mtp.tools.doctor.case import Case, Inputs, Outputs

_ROWS, _VOCABULARY = 4, 4096
# Over 2**24 cells, beyond which arithmetic that goes through float32 misses.
_COUNT_TABLE = (160, 129280)


def _draws(_: int, rows: int = 256) -> Inputs:
    seeds = torch.randint(-(2**63), 2**63 - 1, (rows,))
    return {"seeds": seeds, "positions": torch.randint(2**21, (rows,))}


def _random_bits(seeds: Tensor, positions: Tensor) -> Outputs:
    return (uniform(seeds, positions) * 2**24).int()


def _random_bits_in_python(seeds: Tensor, positions: Tensor) -> Tensor:
    weights = [WEIGHT_SOURCE % bound for bound in range(*WEIGHT_BOUNDS)]
    results = []
    for seed, position in zip(seeds.tolist(), positions.tolist(), strict=True):
        data = struct.pack("<qq", seed, position + 1)
        for num_lanes in (8, 4, 2):
            unused = iter(weights)
            lanes = [sum(byte * next(unused) for byte in data) % 4096 for _ in range(num_lanes)]
            data = struct.pack(f"<{num_lanes}i", *(lane**2 for lane in lanes))
        results.append(lanes[0] * 4096 + lanes[1] + 1)
    return torch.tensor(results)


def _logits_to_sample(trial: int) -> Inputs:
    """A few tokens hold nearly all the mass, so that rounding does not move the draw."""
    logits = 12 * torch.randn(_ROWS, _VOCABULARY)
    return {"logits": logits, "greedy": torch.arange(_ROWS) == 0, **_draws(trial, _ROWS)}


def _sampled_in_float64(
    logits: Tensor, greedy: Tensor, seeds: Tensor, positions: Tensor
) -> Outputs:
    shares = _random_bits_in_python(seeds, positions).double() / 2**24
    drawn = torch.searchsorted(logits.double().softmax(-1).cumsum(-1), shares[:, None])
    return torch.where(greedy, logits.argmax(-1), drawn[:, 0])


def _logits_to_cut(_: int) -> Inputs:
    k, p = torch.tensor([1, 20, 2000, _VOCABULARY]), torch.tensor([1.0, 0.5, 1.0, 0.8])
    return {"logits": 6 * torch.randn(_ROWS, _VOCABULARY), "k": k.int(), "p": p}


def _kept(logits: Tensor, k: Tensor, p: Tensor) -> Outputs:
    logits = logits.clone()
    topk_topp.mask_rows_(logits, k, p)
    return logits > -1e30


def _new_tokens(_: int) -> Inputs:
    num_requests, vocabulary = _COUNT_TABLE
    tokens = torch.randint(3, (num_requests, 4)) + vocabulary // 2
    return {"requests": torch.randperm(num_requests), "tokens": tokens}


def _counted(requests: Tensor, tokens: Tensor) -> Outputs:
    counts = tokens.new_zeros(_COUNT_TABLE, dtype=torch.int32)
    count_tokens_(counts, requests, tokens, tokens >= 0)
    return read_clamped(counts, requests[:, None], tokens)


def _counted_in_python(requests: Tensor, tokens: Tensor) -> Outputs:
    return torch.tensor([[Counter(row)[token] for token in row] for row in tokens.tolist()])


def _token_sets(_: int) -> Inputs:
    return {"words": torch.randint(-(2**31), 2**31, (_ROWS, 8), dtype=torch.int32)}


def _unpacked(words: Tensor) -> Outputs:
    flags = unpack_bits(words, 32 * words.shape[1])
    return flags, pack_bits(flags)


def _unpacked_in_python(words: Tensor) -> Outputs:
    rows = [[word >> bit & 1 for word in row for bit in range(32)] for row in words.tolist()]
    return torch.tensor(rows), words


def _positions(_: int) -> Inputs:
    table = torch.randint(30_000, (_ROWS, 512), dtype=torch.int32)
    return {"positions": torch.randint(2**17, (_ROWS, 4)), "table": table}


def _slots(positions: Tensor, table: Tensor) -> Outputs:
    return Shard(size=2, rank=1, interleave=3).slots(positions, positions % 5 > 0, table, 128)


CASES = [
    Case("random numbers", _draws, _random_bits, _random_bits_in_python),
    Case("sampling", _logits_to_sample, sample_rows, _sampled_in_float64),
    Case("token counts", _new_tokens, _counted, _counted_in_python, graphs=("acl",)),
    Case("token sets as bits", _token_sets, _unpacked, _unpacked_in_python, graphs=()),
    Case("top-k above 1024, and top-p", _logits_to_cut, _kept, _kept),
    Case("cache slots of a shard", _positions, _slots, _slots),
]
