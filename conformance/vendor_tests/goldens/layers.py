"""Norms, the activation, the plain rope and int8 linear layers, at small sizes."""

from types import ModuleType

import torch

from conformance.vendor_tests.checkouts import custom_op_test, suite_of
from conformance.vendor_tests.goldens.case import (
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
from conformance.vendor_tests.goldens.experts import INT8_PRODUCTS, scaled_products

# So small that the golden functions' fixed epsilon of 1e-6 shows.
_SMALL = 0.002
_NORM_TO_INT8 = "npu_add_rms_norm_dynamic_quant"


@golden("npu_rms_norm", custom_op_test("npu_rms_norm"))
def rms_norm(vendor: ModuleType) -> None:
    inputs = bf16(7, 256, spread=_SMALL), bf16(256)
    expected = suite_of(vendor).supported_op_exec(*(each.float().numpy() for each in inputs))
    for pair in zip(simulate("npu_rms_norm", *inputs, 1e-6), expected, strict=True):
        assert_near(*pair)


@golden("npu_add_rms_norm", custom_op_test("npu_add_rms_norm"))
def add_rms_norm(vendor: ModuleType) -> None:
    inputs = *bf16(2, 7, 256, spread=_SMALL), bf16(256)
    expected = suite_of(vendor).supported_op_exec(*(each.float().numpy() for each in inputs))
    for pair in zip(simulate("npu_add_rms_norm", *inputs, 1e-6), expected, strict=True):
        assert_near(*pair)


@golden("npu_swiglu", custom_op_test("npu_swi_glu"))
def swiglu(vendor: ModuleType) -> None:
    x = bf16(7, 256, spread=2)
    assert_near(simulate("npu_swiglu", x), suite_of(vendor).get_golden(x, -1).cpu())


@golden("npu_rotary_mul", custom_op_test("npu_rotary_mul"))
def rope_by_halves(vendor: ModuleType) -> None:
    inputs = bf16(1, 7, 4, 64), *angles(1, 7, 1, 64)
    expected = suite_of(vendor).rotary_mul(*(each.float() for each in inputs))
    assert_near(simulate("npu_rotary_mul", *inputs), expected)


@golden("npu_quant_matmul", custom_op_test("npu_grouped_matmul"), static={}, int32={"exact": True})
def one_group(vendor: ModuleType, exact: bool = False) -> None:
    """The operator's own tests have their formula inline, so this borrows the grouped one's."""
    x, weight, scale = int8(7, 128), int8(128, 64), scales(64, around=0.01)
    bias = torch.randint(-50000, 50000, (64,), dtype=torch.int32)
    options = (
        {"output_dtype": torch.int32} if exact else {"output_dtype": torch.bfloat16, "bias": bias}
    )
    scaling = (
        {} if exact else {"b": bias.numpy(), "scale": scale.numpy(), "out_dtype": torch.float32}
    )
    expected = suite_of(vendor).single_matmul(x.int().numpy(), weight.int().numpy(), **scaling)
    ours = simulate("npu_quant_matmul", x, tiled(weight), scale, **options)
    (assert_same if exact else assert_near)(ours, expected)


@golden("npu_quant_matmul", INT8_PRODUCTS)
def one_group_with_row_scales(cann: ModuleType) -> None:
    x, weight = int8(7, 128), int8(128, 64)
    scale, row_scales = scales(64, around=0.01), scales(7, around=0.01)
    expected = scaled_products(cann, (x, weight[None]), torch.tensor([7]), scale[None], row_scales)
    options = {"pertoken_scale": row_scales, "output_dtype": torch.bfloat16}
    assert_near(simulate("npu_quant_matmul", x, tiled(weight), scale, **options), expected)


@golden(_NORM_TO_INT8, custom_op_test(_NORM_TO_INT8))
def add_rms_norm_to_int8(vendor: ModuleType) -> None:
    inputs, wanted = (bf16(6, 256), bf16(6, 256), bf16(256)), {"output_mask": [True, False]}
    expected = suite_of(vendor).npu_add_rms_norm_dynamic_quant_golden(*inputs, **wanted)
    rows, _, residual, steps, _ = simulate(_NORM_TO_INT8, *inputs, **wanted)
    assert_same(rows, expected[0], within=1)
    assert_near(residual, expected[2])
    assert_near(steps, expected[3])
