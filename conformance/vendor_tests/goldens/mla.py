"""What comes before MLA's attention: the prolog, the cache write and the rope."""

from types import ModuleType
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from conformance.vendor_tests.checkouts import OPS_TRANSFORMER, Source, custom_op_test, suite_of
from conformance.vendor_tests.goldens.case import (
    BF16_STEP,
    angles,
    assert_near,
    assert_same,
    bf16,
    golden,
    int8,
    scales,
    simulate,
    tiled,
)

_PROLOG = "npu_mla_prolog_v3"
_CACHE_WRITE = custom_op_test("npu_kv_rms_norm_rope_cache")
_FLOAT_PROLOG = Source(
    OPS_TRANSFORMER, "attention/mla_prolog_v2/tests/pytest/prologv2_no_quant_pa_bsnd.py"
)
_TOKENS, _HIDDEN, _RANK, _HEADS, _BLOCKS, _BLOCK = 5, 1024, 1536, 2, 2, 128
_WEIGHTS = ((_HIDDEN, _RANK), (_RANK, _HEADS * 192), (_HIDDEN, 576))
# Large enough to show in the result, and unequal, so that they cannot be swapped unseen.
_EPSILONS = (0.1, 0.3)
# The golden functions round to bf16 between the stages.
_STAGED = 2 * BF16_STEP


def _slots() -> Tensor:
    return torch.randperm(_BLOCKS * _BLOCK)[:_TOKENS]


def _cache(width: int) -> Tensor:
    return torch.zeros(_BLOCKS, _BLOCK, 1, width, dtype=torch.bfloat16)


def _assert_written(
    ours: Tensor, expected: Tensor, slots: Tensor, tolerance: float = BF16_STEP
) -> None:
    ours, expected = ours.cpu().flatten(0, 1), expected.flatten(0, 1)
    assert_near(ours[slots], expected[slots], tolerance)
    assert_same(ours.index_fill(0, slots, 0), expected.index_fill(0, slots, 0))


@golden("npu_kv_rmsnorm_rope_cache_v2", _CACHE_WRITE)
def cache_write(vendor: ModuleType) -> None:
    """The golden function is v1's, which reaches the same kernel. One token has no slot."""
    slots = _slots().index_fill(0, torch.tensor(2), -1)
    inputs = bf16(_TOKENS, 1, 1, 576), bf16(512), *angles(_TOKENS, 1, 1, 64), slots
    options = {"epsilon": _EPSILONS[0], "cache_mode": "PA", "is_output_kv": True}
    expected = suite_of(vendor).supported_op_exec(0, *inputs, _cache(64), _cache(512), **options)
    caches = _cache(64).npu(), _cache(512).npu()
    ours = simulate("npu_kv_rmsnorm_rope_cache_v2", *inputs, *caches, **options)
    for part in 0, 1:
        _assert_written(caches[part], expected[part], slots[slots >= 0])
        assert_near(ours[part][slots >= 0], expected[2 + part][slots >= 0])


@golden("npu_interleave_rope", _CACHE_WRITE)
def rope_of_the_cache_write(vendor: ModuleType) -> None:
    """The vendor has no golden function for this operator. Queries must turn as keys do."""
    heads, (cos, sin), suite = bf16(_TOKENS, 4, 1, 576), angles(_TOKENS, 1, 1, 64), suite_of(vendor)
    unused = _slots(), _cache(64), _cache(512)
    keys = [
        suite.supported_op_exec(0, h, bf16(512), cos, sin, *unused)[2] for h in heads.split(1, 1)
    ]
    ours = simulate("npu_interleave_rope", heads[..., 512:].contiguous(), cos, sin)
    assert_near(ours, torch.cat(keys, 1))


def _prolog_inputs(x: Tensor, down: Tensor, up: Tensor, entry: Tensor) -> list[Tensor]:
    key_up = bf16(_HEADS, 128, 512, spread=128**-0.5)
    return [
        x,
        down,
        up,
        key_up,
        entry,
        1 + bf16(_RANK) / 4,
        1 + bf16(512) / 4,
        *angles(_TOKENS, 64),
    ]


def _simulate_prolog(
    inputs: list[Tensor], slots: Tensor, latents: Tensor, **options: Any
) -> list[Tensor]:
    """The two parts of the queries, then the two caches."""
    inputs = [tiled(tensor) if at in (1, 2, 4) else tensor for at, tensor in enumerate(inputs)]
    caches = latents.npu(), _cache(64).npu()
    options |= {"rmsnorm_epsilon_cq": _EPSILONS[0], "rmsnorm_epsilon_ckv": _EPSILONS[1]}
    return [*simulate(_PROLOG, *inputs, *caches, cache_index=slots, **options)[:2], *caches]


@golden(_PROLOG, _FLOAT_PROLOG)
def prolog_in_bf16(cann: ModuleType) -> None:
    """The golden function is v2's, which takes the tokens as a batch of sequences of one."""
    weights = (bf16(*shape, spread=shape[0] ** -0.5) for shape in _WEIGHTS)
    inputs, slots = _prolog_inputs(bf16(_TOKENS, _HIDDEN), *weights), _slots()
    sizes = _TOKENS, _HIDDEN, _RANK, 512, _HEADS, 1, 128, 64, 1, _BLOCK, _BLOCK
    prolog = cann.GeneralizedPrologV2((*sizes, "BSH", "PA_BSND", *_EPSILONS, torch.bfloat16))
    by_request = (angle[:, None] for angle in inputs[7:])
    expected = prolog.forward([*inputs[:7], *by_request, slots, _cache(512), _cache(64)])
    ours = _simulate_prolog(inputs, slots, _cache(512))
    for part in 0, 1:
        assert_near(ours[part], expected[part].squeeze(1), _STAGED)
        _assert_written(ours[2 + part], expected[2 + part], slots, _STAGED)


def _int8_prolog(
    vendor: ModuleType, latents: Tensor, cache_scale: Tensor | None
) -> tuple[list[Tensor], Tensor, dict[str, Any], Any]:
    """Inputs, slots and options, and what the golden function makes of them."""
    weights = (int8(*shape) for shape in _WEIGHTS)
    inputs, slots = _prolog_inputs(int8(_TOKENS, _HIDDEN), *weights), _slots()
    names = "x", "w_dq", "w_uq_qr", "w_dkv_kr"
    steps = [scales(_TOKENS, 1, around=1 / 73)]
    steps += [scales(1, columns, around=rows**-0.5 / 73) for rows, columns in _WEIGHTS]
    sizes = {"B": _TOKENS, "T": _TOKENS, "S1": 1, "S2": _BLOCK, "N1": _HEADS, "N2": 1}
    sizes |= {"He": _HIDDEN, "Hcq": _RANK, "Hckv": 512, "D": 128, "Dr": 64}
    sizes |= {"BlockNum": _BLOCKS, "BlockSize": _BLOCK, "t_flag": True}
    sizes_and_shape = sizes | {"out_deqq_shape_shape": (_TOKENS, _HEADS, 1)}
    caching = latents, _cache(64), slots, *_EPSILONS, "PA_BSND"
    no_smoothing, unread = torch.ones(1, _RANK), [None] * 8
    expected = suite_of(vendor).baseline(
        *inputs, *caching, *steps, cache_scale, no_smoothing, *unread, mla_param=sizes_and_shape
    )
    scaling = {f"dequant_scale_{name}": step for name, step in zip(names, steps, strict=True)}
    return inputs, slots, scaling | {"weight_quant_mode": 2}, expected


@golden(_PROLOG, custom_op_test("mla_prolog_v3"))
def prolog_into_an_int8_cache(vendor: ModuleType) -> None:
    latents, scale = torch.zeros_like(_cache(512), dtype=torch.int8), torch.tensor([24.0])
    inputs, slots, options, expected = _int8_prolog(vendor, latents, scale)
    options |= {"kv_cache_quant_mode": 1, "query_quant_mode": 1, "quant_scale_ckv": scale}
    query, query_rope, written, _ = _simulate_prolog(inputs, slots, latents, **options)
    assert_same(query, expected[0], within=1)
    assert_near(query_rope, expected[1], _STAGED)
    assert_same(written, expected[2], within=1)


@golden(_PROLOG, custom_op_test("mla_prolog_v3"))
def prolog_in_int8(vendor: ModuleType) -> None:
    """The golden function ends by quantising queries and cache. Those steps are taken out of it."""
    with mock.patch.multiple(
        vendor,
        quant=lambda latents, scale: latents,
        dequant=lambda rope, *scales: rope,
        dynamic_quant_without_smooth_scale=lambda queries, shape: (queries, None),
    ):
        inputs, slots, options, expected = _int8_prolog(vendor, _cache(512), None)
    ours = _simulate_prolog(inputs, slots, _cache(512), **options)
    for part in 0, 1:
        _assert_written(ours[2 + part], expected[2 + part], slots, _STAGED)
        assert_near(ours[part], expected[part], _STAGED)
