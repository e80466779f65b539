"""Routing, and the experts' products."""

from types import ModuleType, SimpleNamespace

import torch
from torch import Tensor

from conformance.vendor_tests.checkouts import OPS_TRANSFORMER, Source, custom_op_test, suite_of
from conformance.vendor_tests.goldens.case import (
    assert_near,
    assert_same,
    bf16,
    golden,
    int8,
    scales,
    simulate,
    tiled,
)

_GATING = Source(
    OPS_TRANSFORMER,
    "moe/moe_gating_top_k/tests/st/aclnnMoeGatingTopK/executor_aclnnMoeGatingTopK.py",
)
INT8_PRODUCTS = Source(
    OPS_TRANSFORMER,
    "gmm/grouped_matmul/tests/st/aclnnGroupedMatmulV5_A8W8O16/"
    "executor_aclnnGroupedMatmulV5_A8W8O16.py",
)
_TOKENS, _CHOICES, _EXPERTS, _HIDDEN = 9, 4, 32, 128
# One expert gets no row.
_COUNTS = torch.tensor([5, 0, 14, 1])
_GROUPED = {"group_list": _COUNTS, "group_list_type": 1, "group_type": 0, "split_item": 2}


def _choices() -> Tensor:
    return torch.rand(_TOKENS, _EXPERTS).topk(_CHOICES).indices.int()


@golden(
    "npu_moe_gating_top_k",
    _GATING,
    sigmoid_in_groups={"norm_type": 1, "groups": (2, 4), "biased": True},
    sigmoid={"norm_type": 1, "groups": (1, 1), "biased": True},
    softmax_in_groups={"norm_type": 0, "groups": (2, 4), "biased": False},
    softmax={"norm_type": 0, "groups": (1, 1), "biased": False},
)
def gating(cann: ModuleType, norm_type: int, groups: tuple[int, int], biased: bool) -> None:
    logits = torch.randn(_TOKENS, _EXPERTS)
    options = {
        "bias": torch.randn(_EXPERTS) / 4 if biased else None,
        "k_group": groups[0],
        "group_count": groups[1],
        "group_select_mode": int(biased),
        "norm_type": norm_type,
        "routed_scaling_factor": 2.5,
    }
    method = object.__new__(cann.MoeGatingTopKMethod)
    expected = method.single_golden(logits, _CHOICES, renorm=0, y2_flag=True, eps=1e-20, **options)
    weights, ids, _ = simulate("npu_moe_gating_top_k", logits, _CHOICES, **options)
    assert_same(ids, expected[1])
    assert_near(weights, expected[0], 1e-5)


@golden(
    "npu_moe_init_routing_v2",
    custom_op_test("npu_moe_init_routing_v2"),
    all_experts={"local": [0, _EXPERTS], "quant_mode": -1},
    some_experts={"local": [8, 16], "quant_mode": -1},
    to_int8={"local": [8, 16], "quant_mode": 1},
    counted_int8={"local": [8, 16], "quant_mode": -1, "gathered": True},
)
def init_routing(
    vendor: ModuleType, local: list[int], quant_mode: int, gathered: bool = False
) -> None:
    """Tokens that were `gathered` are int8 with scales, and their rows have been counted."""
    x, ids = (int8 if gathered else bf16)(_TOKENS, _HIDDEN), _choices()
    scale = torch.rand(_TOKENS) if gathered else None
    here = (local[0] <= ids) & (ids < local[1])
    options = {
        "active_num": int(here.sum()) if gathered else ids.numel(),
        "expert_tokens_num_type": 1,
        "expert_tokens_num_flag": True,
        "quant_mode": quant_mode,
    }
    defaults = {"row_idx_type": 0, "drop_pad_mode": 0, "expert_capacity": -1}
    rows, places, counts, row_scales = suite_of(vendor).cpu_op_exec(
        x.float().numpy(),
        ids.numpy(),
        None if scale is None else scale.numpy(),
        None,
        local,
        **options,
        **defaults,
    )
    ours = simulate(
        "npu_moe_init_routing_v2",
        x,
        ids,
        scale=scale,
        expert_num=_EXPERTS,
        active_expert_range=local,
        **options,
    )
    assert_same(ours[0][: len(rows)], rows, within=int(quant_mode == 1))
    assert_same(ours[1], places)
    assert_same(ours[2], counts)
    if quant_mode == 1:
        assert_near(ours[3][: len(rows)], row_scales[:, 0], 1e-5)
    if gathered:
        assert_same(ours[3], row_scales)


@golden("npu_moe_finalize_routing", custom_op_test("npu_moe_finalize_routing_v2"))
def finalize_routing(vendor: ModuleType) -> None:
    """The golden function lists the rows choice by choice, and mode 3 token by token.

    A choice whose expert is on another rank has the row -1.
    """
    rows, weights, ids = bf16(1, _TOKENS * _CHOICES, _HIDDEN), bf16(_TOKENS, _CHOICES), _choices()
    places = torch.randperm(ids.numel()).int().masked_fill(ids.flatten() < _EXPERTS // 2, -1)
    by_choice = places.view(_TOKENS, _CHOICES).T.flatten()
    inputs = rows.float().numpy(), None, None, None, weights.float().numpy(), by_choice.numpy()
    data = vendor.MoeFinalizeRoutingData(*inputs, ids.numpy(), 1)
    ours = simulate("npu_moe_finalize_routing", rows, None, None, None, weights, places, None, 3)
    assert_near(ours, suite_of(vendor).moe_finalize_routing_np(data))


@golden("npu_grouped_matmul", custom_op_test("npu_grouped_matmul"), bf16={}, int32={"exact": True})
def grouped_matmul(vendor: ModuleType, exact: bool = False) -> None:
    """The golden function takes running sums, and calls one input and one output `split_item=3`."""
    draw, wide = (int8, torch.int32) if exact else (bf16, torch.float32)
    x, weight = draw(20, _HIDDEN), draw(4, _HIDDEN, 64)
    (expected,) = suite_of(vendor).supported_op_exec(
        [x.to(wide)], list(weight.to(wide)), group_list=_COUNTS.cumsum(0), split_item=3
    )
    options = _GROUPED | ({"output_dtype": torch.int32} if exact else {})
    (ours,) = simulate("npu_grouped_matmul", [x], [tiled(weight)], **options)
    (assert_same if exact else assert_near)(ours, expected)


def scaled_products(
    cann: ModuleType,
    factors: tuple[Tensor, Tensor],
    counts: Tensor,
    scale: Tensor,
    row_scales: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    method = object.__new__(cann.MethodTorchGroupedMatmulApi)
    method.outType = torch.float32
    lists = {"x": factors[0], "weight": factors[1], "scaleOptional": scale}
    lists |= {"perTokenScaleOptional": row_scales, "biasOptional": bias}
    arguments = {name: [] if tensor is None else [tensor] for name, tensor in lists.items()}
    arguments |= {"groupList": counts.cumsum(0), "wformat": "ND"}
    return method.cpu(SimpleNamespace(kwargs=arguments))[0]


@golden("npu_grouped_matmul", INT8_PRODUCTS)
def grouped_matmul_with_scales(cann: ModuleType) -> None:
    x, weight = int8(20, _HIDDEN), int8(4, _HIDDEN, 64)
    scale, row_scales = scales(4, 64, around=0.01).bfloat16(), scales(20, around=0.01)
    scaling = {"scale": [scale], "per_token_scale": [row_scales], "output_dtype": torch.bfloat16}
    (ours,) = simulate("npu_grouped_matmul", [x], [tiled(weight)], **_GROUPED, **scaling)
    assert_near(ours, scaled_products(cann, (x, weight), _COUNTS, scale, row_scales))


@golden(
    "npu_dequant_swiglu_quant",
    custom_op_test("npu_dequant_swiglu_quant"),
    grouped={"counts": _COUNTS},
    shared={"counts": None},
)
def swiglu_to_int8(vendor: ModuleType, counts: Tensor | None) -> None:
    suite = suite_of(vendor)
    # It would import a package for 4-bit floats, whatever the result's type.
    suite.numpy_float4_e2m1 = suite.numpy_float4_e1m2 = lambda: None
    products = torch.randint(-9000, 9000, (20, 256), dtype=torch.int32)
    scale = scales(1 if counts is None else len(counts), 256, around=0.02)
    row_scales = scales(20, 1, around=0.02)
    options = {"group_index": counts, "activate_left": True, "quant_mode": 1}
    expected = suite.golden_dequant_swiglu_quant_torch(
        products, scale, row_scales, None, None, None, **options
    )
    options |= {"weight_scale": scale, "activation_scale": row_scales}
    ours = simulate("npu_dequant_swiglu_quant", products, **options)
    assert_same(ours[0], expected[0], within=1)
    assert_near(ours[1], expected[1], 1e-5)
