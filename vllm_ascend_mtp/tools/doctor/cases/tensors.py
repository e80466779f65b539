"""The plugin's own tensor code, where it leans on ATen kernels that an NPU may do differently."""

import torch
from torch import Tensor

from vllm_ascend_mtp.attention.shard import Shard
from vllm_ascend_mtp.sampling.draw import sample_rows, uniform
from vllm_ascend_mtp.sampling.topk_topp import apply_top_k_top_p
from vllm_ascend_mtp.tools.doctor.case import Case, Inputs, Outputs

_ROWS, _VOCABULARY = 4, 4096


def _draws(_: int) -> Inputs:
    return {"seeds": torch.randint(2**62, (_ROWS,)), "positions": torch.randint(2**17, (_ROWS,))}


def _random_bits(seeds: Tensor, positions: Tensor) -> Outputs:
    return (uniform(seeds, positions) * 2**24).int()


def _logits_to_sample(trial: int) -> Inputs:
    """A few tokens hold nearly all the mass, so that rounding does not move the draw."""
    logits = 12 * torch.randn(_ROWS, _VOCABULARY)
    return {"logits": logits, "greedy": torch.arange(_ROWS) == 0, **_draws(trial)}


def _logits_to_cut(_: int) -> Inputs:
    k, p = torch.tensor([1, 20, 2000, _VOCABULARY]), torch.tensor([1.0, 0.5, 1.0, 0.8])
    return {"logits": 6 * torch.randn(_ROWS, _VOCABULARY), "k": k.int(), "p": p}


def _kept(logits: Tensor, k: Tensor, p: Tensor) -> Outputs:
    return apply_top_k_top_p(logits.clone(), k, p) > -1e30


def _positions(_: int) -> Inputs:
    table = torch.randint(30_000, (_ROWS, 512), dtype=torch.int32)
    return {"positions": torch.randint(2**17, (_ROWS, 4)), "table": table}


def _slots(positions: Tensor, table: Tensor) -> Outputs:
    return Shard(size=2, rank=1, interleave=3).slots(positions, positions % 5 > 0, table, 128)


CASES = [
    Case("random numbers from int64 arithmetic", _draws, _random_bits, _random_bits),
    Case("sampling", _logits_to_sample, sample_rows, sample_rows),
    Case("top-k above 1024, and top-p", _logits_to_cut, _kept, _kept),
    Case("cache slots of a shard", _positions, _slots, _slots),
]
