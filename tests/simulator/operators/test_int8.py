"""The int8 operators against integer arithmetic, their contracts, and the NZ format."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_map_only

from tests.simulator.operators.support import (
    BF16,
    assert_refused,
    assert_rounds_to,
    int32,
    moved,
    operator,
    rand,
    run,
    zeros,
)
from vllm_ascend_mtp.simulator.operators.contract import Contract
from vllm_ascend_mtp.simulator.operators.formats import ND, NZ, require_nz
from vllm_ascend_mtp.simulator.rules import ContractError

FP16, FP32, INT8 = torch.float16, torch.float32, torch.int8
NORM = "npu_add_rms_norm_dynamic_quant"


def int8(*shape):
    return torch.randint(-128, 128, shape, dtype=INT8)


def scales(*shape, dtype=FP32):
    return (torch.rand(shape) / 100 + 0.001).to(dtype)


LEGAL = {
    "npu_quantize": {
        "input": zeros(2, 8),
        "scales": zeros(8),
        "zero_points": zeros(8),
        "dtype": torch.qint8,
        "axis": -1,
        "div_mode": False,
    },
    "npu_dynamic_quant": {"input": zeros(2, 8)},
    NORM: {"x1": zeros(2, 8), "x2": zeros(2, 8), "gamma": zeros(8), "output_mask": [True, False]},
    "npu_quant_matmul": {
        "x1": int8(2, 8),
        "x2": int8(8, 4),
        "scale": scales(4),
        "pertoken_scale": scales(2),
        "output_dtype": BF16,
    },
    "npu_dequant_swiglu_quant": {
        "x": zeros(4, 128, dtype=torch.int32),
        "weight_scale": scales(2, 128),
        "activation_scale": scales(4, 1),
        "group_index": torch.tensor([1, 2]),
        "quant_mode": 1,
    },
    "npu_grouped_matmul": {
        "x": [int8(4, 8)],
        "weight": [int8(2, 8, 6)],
        "scale": [scales(2, 6, dtype=BF16)],
        "per_token_scale": [scales(4)],
        "group_list": torch.tensor([1, 4]),
        "split_item": 2,
        "group_type": 0,
        "output_dtype": BF16,
    },
    "npu_moe_init_routing_v2": {
        "x": zeros(2, 8),
        "expert_idx": int32([[0, 1], [3, 1]]),
        "expert_num": 4,
        "quant_mode": 1,
    },
}


@pytest.fixture
def nz(monkeypatch):
    cast = operator("npu_format_cast")
    monkeypatch.setattr(torch.npu.config, "allow_internal_format", True)
    return lambda tensor: cast(tensor.to("npu"), NZ)


def assert_within_half_a_step(rows, row_scales, exact):
    torch.testing.assert_close(row_scales.double(), exact.abs().amax(1) / 127, rtol=1e-5, atol=0)
    assert (rows - exact / row_scales[:, None]).abs().max() <= 0.5001


@pytest.mark.parametrize("name", LEGAL)
def test_meta_kernel_predicts_the_results(name):
    def metadata(results):
        return tree_map_only(torch.Tensor, lambda t: (t.shape, t.dtype, t.stride()), results)

    predicted = operator(name)(**moved(LEGAL[name], "meta"))
    assert metadata(predicted) == metadata(run(name, **LEGAL[name]))


def test_static_quantization_rounds_to_even_and_saturates():
    change = {
        "input": torch.tensor([[0.25, 0.75, -1.0, 70.0, -70.0]], dtype=BF16),
        "scales": torch.tensor([2.0], dtype=BF16),
        "zero_points": torch.tensor([4.0], dtype=BF16),
    }
    assert run("npu_quantize", **LEGAL["npu_quantize"] | change).tolist() == [[4, 6, 2, 127, -128]]


def test_dynamic_quantization_scales_each_row():
    x = rand(5, 64)
    x[3], x[4, 0] = 0, torch.nan
    rows, row_scales = run("npu_dynamic_quant", input=x)
    assert_within_half_a_step(rows[:3], row_scales[:3], x[:3].double())
    assert row_scales[3] == 0
    assert row_scales[4].isnan()


@pytest.mark.parametrize("biased", [False, True])
def test_a_sum_is_normed_and_quantized_without_being_rounded(biased):
    x1, x2, gamma, beta = rand(5, 64), rand(5, 64), rand(64), rand(64) if biased else None
    rows, _, residual, row_scales, _ = run(NORM, x1=x1, x2=x2, gamma=gamma, beta=beta, epsilon=0.1)
    total = x1.double() + x2
    normed = F.rms_norm(total, (64,), gamma.double(), 0.1)
    assert_within_half_a_step(rows, row_scales, normed + beta if biased else normed)
    assert torch.equal(residual, x1 + x2)


def test_int8_product_is_exact_beyond_the_integers_of_fp32():
    x, weight = int8(3, 7168).clamp(min=100), int8(7168, 4).clamp(min=100)
    bias = int32([1, -2, 3, 0])
    out = run(
        "npu_quant_matmul", x1=x, x2=weight, scale=scales(4), bias=bias, output_dtype=torch.int32
    )
    assert out.min() > 2**24
    assert torch.equal(out.long(), x.long() @ weight.long() + bias)


def test_integer_bias_comes_before_the_scales_and_float_bias_after():
    x, weight, scale, per_token = int8(3, 32), int8(32, 4), scales(4), scales(3)
    product = (x.long() @ weight.long()).double()
    bias = int32([9000, -7000, 0, 50000])
    packed = scale.view(torch.int32).long()
    for given, dtype in ((scale, BF16), (packed, FP16)):
        out = run("npu_quant_matmul", x1=x, x2=weight, scale=given, bias=bias, output_dtype=dtype)
        assert_rounds_to(out, (product + bias) * scale)
    bias = rand(4, dtype=FP32)
    call = {"x1": x, "x2": weight, "scale": scale, "pertoken_scale": per_token, "bias": bias}
    out = run("npu_quant_matmul", **call, output_dtype=BF16)
    assert_rounds_to(out, product * scale * per_token[:, None] + bias)


def test_grouped_int8_product_uses_each_group_s_scales():
    call = LEGAL["npu_grouped_matmul"] | {"group_list": torch.tensor([1, 3])}
    (x,), (weight,), (scale,) = call["x"], call["weight"], call["scale"]
    owners = [0, 1, 1]
    product = (x[:3, None].long() @ weight[owners].long())[:, 0]
    (out,) = run("npu_grouped_matmul", **call)
    per_token = call["per_token_scale"][0][:3, None]
    assert_rounds_to(out[:3], product * scale[owners].double() * per_token)
    assert out[3].isnan().all()
    raw = {"scale": None, "per_token_scale": None, "output_dtype": torch.int32}
    assert torch.equal(run("npu_grouped_matmul", **call | raw)[0][:3].long(), product)


@pytest.mark.parametrize("left", [True, False])
def test_swiglu_between_dequantizing_and_quantizing(left):
    call = LEGAL["npu_dequant_swiglu_quant"] | {"x": int8(4, 128).int() * 300}
    rows, row_scales = run("npu_dequant_swiglu_quant", **call, activate_left=left)
    x = call["x"][:3].double() * call["weight_scale"][[0, 1, 1]] * call["activation_scale"][:3]
    gate, up = x.chunk(2, 1)[:: 1 if left else -1]
    assert_within_half_a_step(rows[:3], row_scales[:3], F.silu(gate) * up)
    assert row_scales[3].isnan()


def test_routing_quantizes_the_rows_that_it_sorts():
    x = rand(2, 8)
    call = LEGAL["npu_moe_init_routing_v2"] | {"x": x}
    rows, _, _, row_scales = run("npu_moe_init_routing_v2", **call)
    assert_within_half_a_step(rows, row_scales, x[[0, 0, 1, 1]].double())


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("npu_quantize", {"scales": scales(8)}, "scales must have dtype torch.bfloat16"),
        ("npu_quantize", {"scales": zeros(2)}, "the length of scales"),
        ("npu_quantize", {"zero_points": zeros(1)}, "zero_points must have shape [8]"),
        ("npu_dynamic_quant", {"input": zeros(8)}, "the rank of input"),
        ("npu_dynamic_quant", {"input": scales(2, 8)}, "input must have dtype"),
        (NORM, {"epsilon": 0.0}, "epsilon must be positive"),
        (NORM, {"gamma": scales(8)}, "gamma must have dtype torch.bfloat16"),
        (NORM, {"x1": zeros(8), "x2": zeros(8)}, "the rank of x1"),
        ("npu_quant_matmul", {"output_dtype": None}, "output_dtype=None"),
        ("npu_quant_matmul", {"x2": int8(8, 65536)}, "N must be in 1..65535"),
        ("npu_quant_matmul", {"x1": int8(0, 8)}, "must not be empty"),
        ("npu_quant_matmul", {"scale": scales(4, 1)}, "scale must have shape"),
        ("npu_quant_matmul", {"pertoken_scale": scales(2, 1)}, "pertoken_scale must have shape"),
        ("npu_quant_matmul", {"output_dtype": torch.int32}, "takes no pertoken_scale"),
        ("npu_quant_matmul", {"output_dtype": FP16, "pertoken_scale": None}, "torch.int64"),
        ("npu_dequant_swiglu_quant", {"x": zeros(4, 192).int()}, "a multiple of 64"),
        ("npu_dequant_swiglu_quant", {"weight_scale": zeros(2, 128)}, "torch.float32"),
        ("npu_dequant_swiglu_quant", {"activation_scale": scales(4)}, "shape [4, 1]"),
        ("npu_dequant_swiglu_quant", {"group_index": torch.tensor([3, 2])}, "the total"),
        ("npu_grouped_matmul", {"scale": [scales(2, 6)]}, "scale must have dtype torch.bfloat16"),
        ("npu_grouped_matmul", {"output_dtype": FP16}, "scale must have dtype torch.float32"),
        ("npu_grouped_matmul", {"output_dtype": torch.int32}, "takes no scales"),
        ("npu_moe_init_routing_v2", {"x": int8(2, 8)}, "x must have dtype"),
    ],
)
def test_broken_rule_is_refused(name, change, message):
    assert_refused(name, LEGAL[name] | change, message)


def test_nz_needs_internal_formats(monkeypatch):
    cast = operator("npu_format_cast")
    monkeypatch.setattr(torch.npu.config, "allow_internal_format", False)
    with pytest.raises(ContractError, match="allow_internal_format"):
        cast(int8(32, 32).to("npu"), NZ)


def test_format_stays_with_the_memory(nz):
    format_of, values = operator("get_npu_format"), int8(32, 64)
    weight = torch.nn.Parameter(nz(values), requires_grad=False)
    assert format_of(weight) == format_of(weight.data) == NZ
    plain = operator("npu_format_cast")(weight, ND)
    assert format_of(plain) == ND
    assert torch.equal(plain.cpu(), values)
    check = Contract("an operator", "its page", shapes_only=False)
    require_nz(check, "weight", weight)
    with pytest.raises(ContractError, match="must be in the NZ format"):
        require_nz(check, "weight", plain)
    del weight
    assert {format_of(values.to("npu")) for _ in range(8)} == {ND}


def test_operator_takes_an_nz_weight_only_whole(nz):
    call, multiply = moved(LEGAL["npu_quant_matmul"], "npu"), operator("npu_quant_matmul")
    assert torch.equal(multiply(**call | {"x2": nz(call["x2"])}), multiply(**call))
    for view in (nz(int8(4, 8)).T, nz(int8(16, 4))[:8], nz(int8(4, 8)).view(8, 4)):
        with pytest.raises(ContractError, match="the whole NZ tensor"):
            multiply(**call | {"x2": view})
    with pytest.raises(ContractError, match="x1 must be in the ND format"):
        multiply(**call | {"x1": nz(call["x1"])})


def test_only_a_whole_half_or_int8_tensor_is_cast(nz):
    whole = int8(32, 64).to("npu")
    for tensor, message in ((whole.T, "contiguous"), (whole[:16], "part"), (scales(4, 4), "dtype")):
        with pytest.raises(ContractError, match=message):
            nz(tensor)


def int4_call(depth, groups):
    levels, factors = torch.randint(-8, 8, (2, depth, 64), dtype=INT8), scales(2, groups, 64)
    weight = levels * factors.repeat_interleave(depth // groups, 1).double()
    return weight, LEGAL["npu_grouped_matmul"] | {
        "x": [int8(4, depth)],
        "weight": [(levels[..., ::2] & 15 | levels[..., 1::2] << 4).view(torch.int32)],
        "scale": [factors.view(torch.int32).long()],
        "bias": [8 * weight.sum(1).float()],
        "group_list": torch.tensor([1, 3]),
        "group_list_type": 1,
    }


@pytest.mark.parametrize(("depth", "groups"), [(192, 1), (512, 2)])
def test_int4_weights_are_tiled_as_bytes_and_scaled_by_channel_or_group(nz, depth, groups):
    weight, call = int4_call(depth, groups)
    tiled = nz(call["weight"][0].view(INT8)).view(torch.int32)
    (out,) = operator("npu_grouped_matmul")(**moved(call, "npu") | {"weight": [tiled]})
    product = (call["x"][0][:, None].double() @ weight[[0, 1, 1, 1]])[:, 0]
    assert_rounds_to(out.cpu(), product * call["per_token_scale"][0][:, None])


@pytest.mark.parametrize(("sizes", "message"), [((96, 1), "of 64"), ((256, 2), "for each 256")])
def test_int4_weights_take_no_other_sizes(sizes, message):
    assert_refused("npu_grouped_matmul", int4_call(*sizes)[1], message)
