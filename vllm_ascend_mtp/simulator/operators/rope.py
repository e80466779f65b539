"""Rotary position embeddings."""

import torch
from torch import Tensor

from vllm_ascend_mtp.simulator.operators.contract import FLOAT, HALF, Contract
from vllm_ascend_mtp.simulator.operators.registry import operator, page

ROPE_DIM = 64

# Per mode and layout of the input, the shapes of cos and sin that npu_rotary_mul broadcasts.
_ROTARY_MUL_SHAPES: dict[str, dict[str, tuple[str, ...]]] = {
    "half": {
        "BNSD": ("11SD", "B1SD", "BNSD"),
        "BSND": ("1S1D", "BS1D", "BSND"),
        "SBND": ("S11D", "SB1D", "SBND"),
        "TND": ("T1D", "TND"),
    },
    "interleave": {"BNSD": ("11SD",), "BSND": ("1S1D",), "SBND": ("S11D",), "TND": ("T1D",)},
}


def _rotate(first: Tensor, second: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Turn each pair of fp32 channels; the result holds all the firsts, then all the seconds."""
    return torch.cat((first, second), -1).mul_(cos).addcmul_(torch.cat((-second, first), -1), sin)


def _rotate_halves(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.float().chunk(2, -1)
    return _rotate(first, second, cos, sin)


def deinterleave_and_rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """MLA's rope, in fp32: adjacent channels pair up, and stay de-interleaved in the result."""
    x = x.float()
    return _rotate(x[..., 0::2], x[..., 1::2], cos, sin)


@operator("npu_interleave_rope(Tensor x, Tensor cos, Tensor sin) -> Tensor")
def interleave_rope(check: Contract, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    # interleave_rope_tiling.cpp refuses an empty axis.
    check.tensor("x", x, HALF, (None, None, None, ROPE_DIM), contiguous=True, nonempty=True)
    check.tensor("cos", cos, (x.dtype,), (x.shape[0], 1, None, ROPE_DIM), contiguous=True)
    check.one_of("the S axis of cos", cos.shape[2], (x.shape[2], 1))
    check.tensor("sin", sin, (x.dtype,), cos.shape, contiguous=True)
    out = x.new_empty(x.shape)
    return out if check.shapes_only else out.copy_(deinterleave_and_rotate(x, cos, sin))


@operator(
    "npu_rotary_mul(Tensor input, Tensor r1, Tensor r2, str rotary_mode='half',"
    " Tensor? rotate=None) -> Tensor"
)
def rotary_mul(check: Contract, input: Tensor, r1: Tensor, r2: Tensor, rotary_mode: str) -> Tensor:
    check.one_of("rotary_mode", rotary_mode, _ROTARY_MUL_SHAPES)
    check.tensor("input", input, FLOAT)
    check.between("the rank of input", input.dim(), 3, 4)
    width = input.shape[-1]
    check.require(width < 896 and width % 2 == 0, "D must be even and below 896, got {}", width)
    check.tensor("r1", r1, (input.dtype,))
    check.tensor("r2", r2, (input.dtype,), r1.shape)
    _check_rotary_mul_broadcast(check, input, r1, rotary_mode)
    out = input.new_empty(input.shape)
    if check.shapes_only:
        return out
    for name, factors in (("r1", r1), ("r2", r2)):
        peak = factors.abs().max().item() if factors.numel() else 0
        check.require(not peak > 1, "{} must lie in [-1, 1], got magnitude {}", name, peak)
    if rotary_mode == "half":
        return out.copy_(_rotate_halves(input, r1, r2))
    x = input.float()
    turned = torch.stack((-x[..., 1::2], x[..., 0::2]), -1).flatten(-2)
    return out.copy_((x * r1).addcmul_(turned, r2))


def _check_rotary_mul_broadcast(check: Contract, x: Tensor, cos: Tensor, mode: str) -> None:
    """The call names no layout, so it is legal if any reading of the shapes is."""
    broadcasts = False
    for layout, patterns in _ROTARY_MUL_SHAPES[mode].items():
        if len(layout) != x.dim():
            continue
        sizes = dict(zip(layout, x.shape, strict=True))
        if any(cos.shape == tuple(sizes.get(axis, 1) for axis in axes) for axes in patterns):
            broadcasts = True
            batch, heads = sizes.get("B", 1), sizes["N"]
            if (max(batch, heads) if mode == "half" else batch * heads) < 1000:
                return
    check.require(broadcasts, "{} mode cannot broadcast r1 {} over {}", mode, cos.shape, x.shape)
    limited = "B and N" if mode == "half" else "B * N"
    raise check.error(f"{limited} must be below 1000, got input {list(x.shape)}")


@operator(
    "npu_apply_rotary_pos_emb(Tensor query, Tensor key, Tensor cos, Tensor sin,"
    " str layout='BSND', str rotary_mode='half') -> (Tensor, Tensor)",
    source=page("apply_rotary_pos_emb"),
)
def apply_rotary_pos_emb(
    check: Contract,
    query: Tensor,
    key: Tensor,
    cos: Tensor,
    sin: Tensor,
    layout: str,
    rotary_mode: str,
) -> tuple[Tensor, Tensor]:
    """Rotates in place and returns its inputs, although the schema declares neither."""
    check.one_of("layout", layout, ("BSND", "TND"))
    check.one_of("rotary_mode", rotary_mode, ("half",))
    check.tensor("query", query, FLOAT, (None,) * len(layout), nonempty=True)
    *tokens, _, width = query.shape
    check.one_of("the head size", width, (64, 128))
    check.tensor("key", key, (query.dtype,), (*tokens, None, width), nonempty=True)
    check.tensor("cos", cos, (query.dtype,), (*tokens, 1, width))
    check.tensor("sin", sin, (query.dtype,), cos.shape)
    if not check.shapes_only:
        query.copy_(_rotate_halves(query, cos, sin))
        key.copy_(_rotate_halves(key, cos, sin))
    return query, key
