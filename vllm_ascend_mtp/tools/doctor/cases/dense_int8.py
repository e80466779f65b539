"""Writing to dense MLA's int8 cache, which has the PA_NZ layout, and attending to it."""

from functools import partial
from typing import Any

import torch
import torch_npu
from torch import Tensor

from vllm_ascend_mtp.attention.fused import CAUSAL, FULL_MASK, causal_mask
from vllm_ascend_mtp.tools.doctor.case import Case, Inputs, KeyLengths, Mode, Outputs, half
from vllm_ascend_mtp.tools.doctor.cases.decode import Attention
from vllm_ascend_mtp.tools.doctor.cases.formulas import (
    angles,
    attend,
    from_strips,
    joined,
    rms_norm,
    rotate_interleaved,
)

_REQUESTS, _HEADS, _BLOCK_SIZE, _TABLE_WIDTH, _TOKENS = 2, 8, 128, 5, 6
_BLOCKS, _STEP, _SCALE, _TREE = _REQUESTS * _TABLE_WIDTH, 1 / 24, 0.1, 9
# The key lengths of each trial. The kernel quantizes its softmax weights in tiles of 512 keys.
_LENGTHS = (600, 8), (515, 130), (9, 300)
_USE_BF16 = "Serve with a bf16 cache, or upgrade CANN."


def _levels(*shape: int) -> Tensor:
    return (torch.randn(shape) / _STEP).clamp(-127, 127).to(torch.int8)


def _write_inputs(_: int) -> Inputs:
    return {
        "kv": half(_TOKENS, 1, 1, 576),
        "gain": (0.5 + torch.rand(512) / 2).bfloat16(),
        **angles(_TOKENS, 1, 1, 64),
        "slots": torch.randperm(2 * _BLOCK_SIZE)[:_TOKENS].index_fill(0, torch.tensor(1), -1),
        "ropes": half(2, _BLOCK_SIZE, 1, 64),
        "latents": _levels(2, _BLOCK_SIZE, 1, 512),
        "scale": torch.full((512,), 1 / _STEP),
    }


def _read(ropes: Tensor, latents: Tensor) -> tuple[Tensor, Tensor]:
    return from_strips(ropes, 16), from_strips(latents, 32).float() * _STEP


def _write(kv: Tensor, gain: Tensor, cos: Tensor, sin: Tensor, **more: Tensor) -> Outputs:
    caches = more["ropes"], more["latents"]
    options = {"epsilon": 1e-6, "cache_mode": "PA_NZ", "is_output_kv": True}
    rope, latent = torch_npu.npu_kv_rmsnorm_rope_cache_v2(
        kv, gain, cos, sin, more["slots"], *caches, c_kv_scale=more["scale"], **options
    )
    return *_read(*caches), rope, latent


def _expect_write(kv: Tensor, gain: Tensor, cos: Tensor, sin: Tensor, **more: Tensor) -> Outputs:
    entries = rotate_interleaved(kv[..., 512:], cos, sin), rms_norm(kv[..., :512], gain)
    caches, kept = _read(more["ropes"], more["latents"]), more["slots"] >= 0
    for cache, rows in zip(caches, entries, strict=True):
        cache.flatten(0, 1)[more["slots"][kept]] = rows[kept, 0]
    return *caches, *entries


def _attention_inputs(width: int, mode: int, trial: int) -> Inputs:
    """A tree mask hides any number of the last keys, short of all that it covers."""
    lengths = torch.tensor(_LENGTHS[trial]).clamp(min=width)[:, None]
    rows = _REQUESTS, width, _HEADS
    unseen = torch.randint(width, rows[:2]) if mode == _TREE else torch.arange(width).flip(0)
    steps = (0.5 + torch.rand(rows)) * _STEP
    masks = {
        FULL_MASK: {},
        CAUSAL: {"atten_mask": causal_mask(torch.device("cpu"))},
        _TREE: {"atten_mask": torch.arange(width) >= width - unseen[..., None]},
    }
    return {
        "query": _levels(*rows, 512),
        "query_rope": (half(*rows, 64) / (steps[..., None] * _STEP)).bfloat16(),
        "dequant_scale_query": steps,
        "key": _levels(_BLOCKS, 1, 16, _BLOCK_SIZE, 32),
        "key_rope": half(_BLOCKS, 1, 4, _BLOCK_SIZE, 16),
        "dequant_scale_key": torch.tensor([_STEP]),
        "block_table": torch.randperm(_BLOCKS, dtype=torch.int32).view(_REQUESTS, -1),
        "seen": lengths - unseen,
        "paged": KeyLengths(lengths.flatten().tolist()),
        **masks[mode],
    }


def _attend(mode: int, paged: Attention, seen: Tensor, **tensors: Tensor) -> Outputs:
    return paged(
        **tensors,
        value=tensors["key"],
        dequant_scale_value=tensors["dequant_scale_key"],
        query_quant_mode=3,
        num_query_heads=_HEADS,
        num_key_value_heads=1,
        softmax_scale=_SCALE,
        input_layout="BSND",
        sparse_mode=mode,
        block_size=_BLOCK_SIZE,
        return_softmax_lse=False,
    )[0]


def _expect_attention(query: Tensor, seen: Tensor, **more: Any) -> Outputs:
    steps = more["dequant_scale_query"][..., None]
    queries = joined(query * steps, more["query_rope"] * steps * _STEP)
    ropes, latents = _read(more["key_rope"], more["key"])
    entries = joined(latents, ropes)[more["block_table"]].flatten(1, 2)
    requests = zip(queries, entries, entries[..., :512], seen, strict=True)
    return torch.stack([attend(*request, _SCALE)[0] for request in requests])


def _attention(name: str, width: int, mode: int) -> Case:
    graphs: tuple[Mode, ...] = ("acl",) if mode == _TREE else ("acl", "torchair")
    return Case(
        f"int8 MLA decode, {name}, {_REQUESTS} x {width}",
        partial(_attention_inputs, width, mode),
        partial(_attend, mode),
        _expect_attention,
        graphs,
        _USE_BF16,
        rounds_to_int8=True,
    )


CASES = [
    Case(
        "int8 MLA cache write, with slot -1",
        _write_inputs,
        _write,
        _expect_write,
        remedy=_USE_BF16,
        rounds_to_int8=True,
    ),
    _attention("causal", 1, FULL_MASK),
    _attention("causal", 4, CAUSAL),
    _attention("causal", 16, CAUSAL),
    _attention("last keys masked", 8, _TREE),
]
