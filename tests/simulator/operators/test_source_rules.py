"""Limits of the MoE, product and norm operators that CANN's source sets and its pages do not."""

import pytest
import torch

from tests.simulator.operators.legal_calls import LEGAL
from tests.simulator.operators.support import BF16, assert_refused, int32, moved, operator, zeros
from vllm_ascend_mtp.simulator.operators.formats import NZ
from vllm_ascend_mtp.simulator.rules import ContractError

INT8, FP32 = torch.int8, torch.float32
FINALIZE = "npu_moe_finalize_routing"
GAP = {"expanded_src_to_dst_row": int32([0, -1, 1, 2])}


def swiglu_of(width):
    return {
        "x": zeros(1, 2 * width, dtype=torch.int32),
        "weight_scale": zeros(1, 2 * width, dtype=FP32),
        "activation_scale": zeros(1, 1, dtype=FP32),
        "group_index": torch.tensor([1]),
        "quant_mode": 1,
    }


def product_of(depth, width):
    matrices = {"x1": zeros(2, depth, dtype=INT8), "x2": zeros(depth, width, dtype=INT8)}
    return matrices | {"scale": torch.ones(width), "pertoken_scale": torch.ones(2)}


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        (FINALIZE, GAP | {"drop_pad_mode": 0}, "a row of -1 is not skipped"),
        (FINALIZE, GAP | {"drop_pad_mode": 2}, "a row of -1 is not skipped"),
        (FINALIZE, {"drop_pad_mode": 3}, "must have shape [*, *, *]"),
        (FINALIZE, {"expanded_permuted_rows": zeros(4, 9760)}, "must be in 1..9728"),
        ("npu_moe_gating_top_k", {"x": zeros(0, 16)}, "must not be empty"),
        ("npu_dequant_swiglu_quant", swiglu_of(5312), "must be in 64..5248"),
        ("npu_rms_norm", {"epsilon": -1e-6}, "must not be negative"),
        ("npu_add_rms_norm", {"epsilon": -1e-6}, "must not be negative"),
        (
            "npu_quant_matmul",
            product_of(8, 4) | {"bias": zeros(4), "output_dtype": torch.float16},
            "bias must have dtype",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_rule(name, arguments, message):
    assert_refused(name, LEGAL.get(name, {}) | arguments, message)


@pytest.fixture
def tiled(monkeypatch):
    cast = operator("npu_format_cast")
    monkeypatch.setattr(torch.npu.config, "allow_internal_format", True)
    return lambda weight: cast(weight.to("npu"), NZ)


@pytest.mark.parametrize(
    ("dtype", "depth", "width"), [(BF16, 24, 16), (BF16, 16, 24), (INT8, 24, 32), (INT8, 16, 48)]
)
def test_grouped_nz_weights_fill_whole_tiles(tiled, dtype, depth, width):
    call = moved(LEGAL["npu_grouped_matmul"] | {"x": [zeros(4, depth, dtype=dtype)]}, "npu")
    call["weight"] = [tiled(zeros(2, depth, width, dtype=dtype))]
    with pytest.raises(ContractError, match="whole tiles"):
        operator("npu_grouped_matmul")(**call, output_dtype=torch.int32 if dtype == INT8 else None)


def test_an_nz_weight_has_no_axis_of_one(tiled):
    call = moved(product_of(32, 1), "npu")
    with pytest.raises(ContractError, match="no axis of size 1"):
        operator("npu_quant_matmul")(**call | {"x2": tiled(call["x2"])}, output_dtype=BF16)


def test_the_int4_product_spoils_the_rows_that_it_reads():
    call = LEGAL["npu_grouped_matmul"] | {
        "x": [zeros(4, 256, dtype=INT8)],
        "weight": [zeros(2, 256, 1, dtype=torch.int32)],
        "bias": [zeros(2, 8, dtype=FP32)],
        "scale": [zeros(2, 1, 8, dtype=torch.int64)],
        "per_token_scale": [torch.ones(4)],
        "group_list": torch.tensor([1, 2]),
    }
    call = moved(call, "npu")
    operator("npu_grouped_matmul")(**call, group_list_type=1, output_dtype=BF16)
    assert call["x"][0].cpu().any(1).tolist() == [True, True, True, False]
