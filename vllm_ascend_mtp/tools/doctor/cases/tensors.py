"""The plugin's own tensor code, where it leans on ATen kernels that an NPU may do differently."""

from collections import Counter
from typing import Any

import torch
from torch import Tensor

from vllm_ascend_mtp.attention.shard import Shard
from vllm_ascend_mtp.sampling.bitmask import pack_bits, unpack_bits
from vllm_ascend_mtp.sampling.draw import Draw
from vllm_ascend_mtp.sampling.filters import Filters
from vllm_ascend_mtp.sampling.groups import GROUP
from vllm_ascend_mtp.sampling.indexing import read_clamped
from vllm_ascend_mtp.sampling.noise import Noise
from vllm_ascend_mtp.sampling.penalties import count_tokens_
from vllm_ascend_mtp.tools.doctor.case import Case, Inputs, Outputs, Weights

_ROWS, _VOCABULARY = 4, 4096
# Over 2**24 cells, beyond which arithmetic that goes through float32 misses.
_COUNT_TABLE = (160, 129280)


def _draws(_: int, rows: int = 256) -> Inputs:
    return {
        "draw": Weights((), lambda: Draw(_VOCABULARY, torch.device("npu"), in_place=True)),
        "seeds": torch.randint(-(2**63), 2**63 - 1, (rows,)),
        "positions": torch.randint(2**21, (rows,)),
    }


def _random_bits(draw: Draw, seeds: Tensor, positions: Tensor) -> Outputs:
    return (draw.noise.uniform(seeds, positions) * 2**24).int()


def _random_bits_on_the_host(draw: object, seeds: Tensor, positions: Tensor) -> Outputs:
    return _random_bits(Draw(_VOCABULARY, seeds.device), seeds, positions)


def _logits_to_sample(trial: int) -> Inputs:
    logits, temperature = 3 * torch.randn(_ROWS, _VOCABULARY), torch.tensor([0, 0.6, 1, 2])
    return {"logits": logits, "temperature": temperature, **_draws(trial, _ROWS)}


def _sampled(draw: Draw, logits: Tensor, **inputs: Any) -> Outputs:
    return draw(logits.clone(), **inputs)


def _sampled_in_float64(
    draw: object, logits: Tensor, temperature: Tensor, seeds: Tensor, positions: Tensor
) -> Outputs:
    groups, tokens = _VOCABULARY // GROUP, logits.argmax(-1)
    times = -Noise(groups + GROUP, seeds.device).uniform(seeds, positions).double().log()
    for row in temperature.nonzero()[:, 0]:
        probs = (logits[row].double() / temperature[row]).exp().view(groups, GROUP)
        group = (times[row, :groups] / probs.sum(-1)).argmin()
        tokens[row] = group * GROUP + (times[row, groups:] / probs[group]).argmin()
    return tokens


def _logits_to_cut(trial: int) -> Inputs:
    k, p = torch.tensor([1, 20, 2000, _VOCABULARY]), torch.tensor([1.0, 0.5, 1.0, 0.8])
    limits = {"k": k.int()[:, None], "p": p[:, None]}
    # Halves, so that top-p ends among equal logits.
    logits = (4 * torch.randn(_ROWS, _VOCABULARY)).round() / 2
    return {"logits": logits, **limits, **_draws(trial, _ROWS)}


def _kept(draw: Draw, logits: Tensor, k: Tensor, p: Tensor, **inputs: Tensor) -> Outputs:
    logits = logits.clone()
    drawn = draw(logits, torch.ones_like(p[:, 0]), filters=Filters(0 * p, k, p), **inputs)
    return logits > -1e30, drawn


def _kept_on_the_host(draw: object, **inputs: Tensor) -> Outputs:
    return _kept(Draw(_VOCABULARY, torch.device("cpu"), in_place=True), **inputs)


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
    Case("random numbers", _draws, _random_bits, _random_bits_on_the_host),
    Case("sampling", _logits_to_sample, _sampled, _sampled_in_float64),
    Case("token counts", _new_tokens, _counted, _counted_in_python),
    Case("token sets as bits", _token_sets, _unpacked, _unpacked_in_python, graphs=("acl",)),
    Case("top-k above 1024, and top-p", _logits_to_cut, _kept, _kept_on_the_host),
    Case("cache slots of a shard", _positions, _slots, _slots),
]
