"""Each rule of the operators other than attention, tripped by a change to a legal call."""

import pytest
import torch

from tests.simulator.operators.legal_calls import FP32, LEGAL
from tests.simulator.operators.support import assert_refused, int32, strided, zeros

FP16 = torch.float16

LATENT_WRITE_RULES = [
    ({"cache_mode": "Norm"}, "cache_mode='Norm' is not simulated"),
    ({"k_rope_scale": zeros(64, dtype=FP32)}, "k_rope_scale is not simulated"),
    ({"kv": zeros(2, 1, 1, 576, dtype=FP32)}, "kv must have dtype"),
    ({"kv": zeros(2, 576)}, "kv must have shape"),
    ({"kv": zeros(0, 1, 1, 576)}, "kv must not be empty"),
    ({"gamma": zeros(512, dtype=FP32)}, "gamma must have dtype"),
    ({"cos": zeros(2, 1, 1, 32)}, "cos must have shape"),
    ({"sin": zeros(2, 1, 1, 64, dtype=FP32)}, "sin must have dtype"),
    ({"index": int32([0, 1])}, "index must have dtype torch.int64"),
    ({"index": torch.tensor([0, 32])}, "index must be in -1..31, got 32"),
    ({"index": torch.tensor([0, -2])}, "got -2"),
    ({"index": torch.tensor([7, 7])}, "must not repeat a slot, got 7"),
    ({"k_cache": zeros(2, 16, 1, 512)}, "k_cache must have shape"),
    ({"k_cache": strided(2, 16, 1, 64)}, "k_cache must be contiguous"),
    ({"ckv_cache": strided(2, 16, 1, 512)}, "ckv_cache must be contiguous"),
    ({"k_cache": zeros(4, 8, 1, 64), "ckv_cache": zeros(4, 8, 1, 512)}, "multiple of 16, got 8"),
]
RULES = {
    "npu_rms_norm": [
        ({"input": zeros(8)}, "rank of input must be in 2..8"),
        ({"input": zeros(2, 8, dtype=torch.int32)}, "input must have dtype"),
        ({"gamma": zeros(8, dtype=FP16)}, "gamma must have dtype"),
        ({"gamma": zeros(4)}, "trailing shape"),
    ],
    "npu_add_rms_norm": [
        ({"x1": zeros(0, 8)}, "x1 must not be empty"),
        ({"x2": zeros(1, 8)}, "x2 must have shape"),
        ({"x2": zeros(2, 8, dtype=FP32)}, "x2 must have dtype"),
        ({"gamma": zeros(8, dtype=FP32)}, "gamma must have dtype"),
        ({"gamma": zeros(4)}, "trailing shape"),
    ],
    "npu_swiglu": [
        ({"input": zeros(2, 7)}, "must be even, got 7"),
        ({"input": strided(2, 8)}, "must be contiguous"),
        ({"input": zeros(0, 8)}, "must not be empty"),
        ({"dim": 2}, "dim must be in -2..1"),
    ],
    "npu_interleave_rope": [
        ({"x": zeros(2, 4, 3, 128)}, "x must have shape [*, *, *, 64]"),
        ({"x": zeros(2, 4, 3, 64, dtype=FP32)}, "x must have dtype"),
        ({"x": strided(2, 4, 3, 64)}, "x must be contiguous"),
        ({"x": zeros(2, 0, 3, 64)}, "x must not be empty"),
        ({"cos": zeros(2, 4, 3, 64)}, "cos must have shape"),
        ({"cos": zeros(2, 1, 2, 64)}, "the S axis of cos"),
        ({"sin": strided(2, 1, 3, 64)}, "sin must be contiguous"),
    ],
    "npu_rotary_mul": [
        ({"rotary_mode": "quarter"}, "rotary_mode must be one of"),
        ({"rotate": zeros(8, 8)}, "rotate is not simulated"),
        ({"input": zeros(2, 8)}, "rank of input"),
        ({"input": zeros(2, 4, 7)}, "even and below 896"),
        ({"input": zeros(2, 4, 896)}, "even and below 896"),
        ({"input": zeros(2, 1000, 8)}, "B and N must be below 1000"),
        ({"r1": zeros(2, 1, 8, dtype=FP32)}, "r1 must have dtype"),
        ({"r1": zeros(1, 4, 8), "r2": zeros(1, 4, 8)}, "cannot broadcast"),
        ({"r2": zeros(2, 1, 8) - 1.5}, "r2 must lie in [-1, 1]"),
    ],
    "npu_apply_rotary_pos_emb": [
        ({"layout": "BNSD"}, "layout must be one of"),
        ({"layout": "BSND"}, "query must have shape"),
        ({"rotary_mode": "interleave"}, "rotary_mode must be one of"),
        ({"query": zeros(2, 4, 32)}, "head size must be one of (64, 128)"),
        ({"query": zeros(0, 4, 64)}, "query must not be empty"),
        ({"key": zeros(3, 2, 64)}, "key must have shape"),
        ({"cos": zeros(2, 1, 32)}, "cos must have shape"),
        ({"sin": zeros(2, 1, 64, dtype=FP32)}, "sin must have dtype"),
    ],
    "npu_kv_rmsnorm_rope_cache": LATENT_WRITE_RULES,
    "npu_kv_rmsnorm_rope_cache_v2": LATENT_WRITE_RULES,
    "npu_scatter_pa_kv_cache": [
        ({"cache_mode": "PA_NZ"}, "cache_mode='PA_NZ' is not simulated"),
        ({"key": strided(3, 2, 8)}, "key must be contiguous"),
        ({"key": zeros(3, 2, 8, dtype=FP32)}, "key must have dtype"),
        (
            {"key": zeros(33, 2, 8), "value": zeros(33, 2, 16), "slot_mapping": int32([-1] * 33)},
            "must not outnumber the 32 slots, got 33",
        ),
        ({"value": zeros(3, 1, 4)}, "value must have shape"),
        ({"key_cache": zeros(2, 16, 16)}, "key_cache must have shape"),
        ({"value_cache": zeros(2, 16, 2, 4, dtype=FP16)}, "value_cache must have dtype"),
        ({"slot_mapping": int32([0, 1])}, "slot_mapping must have shape"),
        ({"slot_mapping": int32([0, 1, 32])}, "must be in -1..31, got 32"),
        ({"slot_mapping": int32([4, -1, 4])}, "must not repeat a slot, got 4"),
    ],
    "npu_gather_pa_kv_cache": [
        ({"value": zeros(3, 2, 4), "value_cache": zeros(2, 16, 2, 4)}, "multiple of 32 bytes"),
        ({"seq_lens": torch.tensor([1, 2])}, "seq_lens must have dtype"),
        ({"seq_lens": int32([1, 1])}, "must add up to 3 rows, got 2"),
        ({"seq_lens": int32([-1, 4])}, "length must be in 0..3, got -1"),
        ({"is_seq_lens_cumsum": True}, "seq_lens must have shape [3]"),
        ({"is_seq_lens_cumsum": True, "seq_lens": int32([1, 2, 4])}, "must start at 0"),
        ({"seq_offset": torch.tensor([0, 0])}, "seq_offset must have dtype"),
        ({"seq_offset": int32([0, 3])}, "must be the start of a block"),
        ({"seq_offset": int32([0, 16])}, "must be 2 wide"),
        ({"block_tables": int32([[0], [2]])}, "block ids below the length"),
        ({"block_tables": torch.tensor([[0], [1]])}, "block_tables must have dtype"),
    ],
    "npu_attention_update": [
        ({"update_type": 2}, "update_type must be one of"),
        ({"local_out": [zeros(0, 8)] * 2}, "local_out must not be empty"),
        ({"lse": [zeros(3, dtype=FP32)] * 17}, "parts must be in 1..16"),
        ({"lse": [zeros(3, dtype=FP32)]}, "equally long"),
        ({"lse": [zeros(3)] * 2}, "lse must have dtype"),
        ({"lse": [zeros(3, 1, dtype=FP32)] * 2}, "lse must have shape"),
        ({"local_out": [zeros(3, 8), zeros(3, 8, dtype=FP32)]}, "local_out must have dtype"),
        ({"local_out": [zeros(3, 12)] * 2}, "multiple of 8 in 8..512, got 12"),
        ({"local_out": [zeros(3, 520)] * 2}, "multiple of 8 in 8..512, got 520"),
    ],
    "npu_transpose_batchmatmul": [
        ({"perm_x1": [0, 2, 1]}, "perm_x1 must be one of"),
        ({"perm_x2": [0, 2, 1]}, "perm_x2 must be one of"),
        ({"perm_y": [0, 1, 2]}, "perm_y must be one of"),
        ({"bias": zeros(32)}, "bias is not simulated"),
        ({"weight": zeros(3, 16, 32)}, "weight must have shape"),
        ({"weight": zeros(2, 16, 24)}, "N must be a multiple of 16"),
        ({"input": zeros(2, 3, 8), "weight": zeros(2, 8, 32)}, "K must be a multiple of 16"),
        (
            {"input": zeros(1, 128, 512), "weight": zeros(128, 512, 16), "perm_x1": [1, 0, 2]},
            "batch * K of a transposed input",
        ),
    ],
    "npu_grouped_matmul": [
        ({"x": [zeros(2, 8)] * 2}, "len(x)=2 is not simulated"),
        ({"group_type": None}, "group_type=None is not simulated"),
        ({"scale": [zeros(2, 6)]}, "only int8 inputs take scales"),
        ({"split_item": 0}, "split_item must be one of"),
        ({"group_list_type": 2}, "group_list_type must be one of"),
        ({"output_dtype": FP16}, "output_dtype must be one of"),
        ({"x": [zeros(8, 4).T]}, "x must be contiguous"),
        ({"weight": [zeros(2, 6, 8)]}, "weight must have shape"),
        ({"weight": [zeros(2, 8, 6, dtype=FP16)]}, "weight must have dtype"),
        ({"weight": [strided(2, 8, 6)]}, "contiguous or a transposed view"),
        ({"weight": [zeros(1025, 8, 6)]}, "groups must be in 1..1024"),
        ({"weight": [zeros(1, 8, 6)], "group_list_type": 1}, "groups must be in 2..1024"),
        ({"weight": [zeros(2, 8, 65536)]}, "N must be in 1..65535"),
        ({"group_list": None}, "group_list is required"),
        ({"group_list": int32([1, 4])}, "group_list must have dtype"),
        ({"group_list": torch.tensor([1, 2, 4])}, "group_list must have shape"),
        ({"group_list": torch.tensor([3, 1])}, "negative size"),
        ({"group_list_type": 1}, "at most 4 rows, got 5"),
    ],
    "npu_top_k_top_p": [
        ({"p": None, "k": None}, "must not both be None"),
        ({"p": zeros(2, dtype=FP32)}, "p must have dtype"),
        ({"p": zeros(2) + 2}, "p must lie in [0, 1]"),
        ({"k": torch.tensor([1, 1])}, "k must have dtype"),
        ({"k": int32([0, 1])}, "k must be in 1..8, got 0"),
        ({"k": int32([9, 1])}, "k must be in 1..8, got 9"),
        ({"logits": zeros(2, 2000), "k": int32([1025, 1])}, "k must be in 1..1024"),
    ],
    "npu_moe_gating_top_k": [
        ({"bias": zeros(16, dtype=FP32)}, "bias must have dtype"),
        ({"renorm": 1}, "renorm must be one of"),
        ({"norm_type": 2}, "norm_type must be one of"),
        ({"group_select_mode": 2}, "group_select_mode must be one of"),
        ({"group_count": 3}, "must divide the 16 experts"),
        ({"group_count": 8}, "more than 2 experts"),
        ({"x": zeros(2, 195), "group_count": 65}, "must be in 1..2048, got 2080"),
        ({"k_group": 5}, "k_group must be in 1..4"),
        ({"k": 5}, "k must be in 1..4"),
    ],
    "npu_moe_init_routing_v2": [
        ({"expert_idx": torch.tensor([[0, 1], [3, 1]])}, "expert_idx must have dtype"),
        ({"expert_idx": int32([[0, 1], [4, 1]])}, "expert_idx must be in 0..3, got 4"),
        ({"expert_idx": int32([[0, 1], [-1, 1]])}, "got -1"),
        ({"expert_num": -1}, "expert_num must be in 1..10240"),
        ({"active_expert_range": [2, 5]}, "active_expert_range must be"),
        ({"active_expert_range": torch.tensor([0, 2])}, "must be a host list"),
        ({"active_num": 3}, "active_num=3 is not simulated"),
        ({"scale": zeros(2)}, "scale must have dtype"),
        ({"quant_mode": 0}, "quant_mode=0 is not simulated"),
        ({"expert_tokens_num_type": 2}, "expert_tokens_num_type=2 is not simulated"),
        ({"row_idx_type": 2}, "row_idx_type must be one of"),
    ],
    "npu_moe_finalize_routing": [
        ({"scales": zeros(2, 2, dtype=FP32)}, "scales must have dtype"),
        ({"scales": zeros(3, 2)}, "scales must weigh 4 rows"),
        ({"skip2": zeros(2, 8)}, "skip2 needs skip1"),
        ({"skip1": zeros(4, 8)}, "skip1 and skip2 must have shape"),
        ({"bias": zeros(4, 8)}, "bias is not simulated"),
        ({"drop_pad_mode": 1}, "drop_pad_mode=1 is not simulated"),
        ({"expanded_src_to_dst_row": torch.arange(4)}, "must have dtype torch.int32"),
        ({"expanded_src_to_dst_row": int32([0, 1, 2, 4])}, "must be in -1..3, got 4"),
        ({"export_for_source_row": int32([0, 1])}, "export_for_source_row must have shape"),
    ],
}


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        pytest.param(name, change, message, id=f"{name}: {message}")
        for name, rules in RULES.items()
        for change, message in rules
    ],
)
def test_rule(name, change, message):
    assert_refused(name, LEGAL[name] | change, message)
