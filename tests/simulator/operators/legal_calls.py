"""A small legal call to each operator, for tests to break in one place."""

import torch

from tests.simulator.operators.support import FIA, causal_template, int32, zeros

FP32 = torch.float32
TEMPLATE = causal_template()

MLA_DECODE = {
    "query": zeros(2, 3, 4, 512),
    "key": zeros(4, 16, 512),
    "value": zeros(4, 16, 512),
    "query_rope": zeros(2, 3, 4, 64),
    "key_rope": zeros(4, 16, 64),
    "atten_mask": zeros(2, 1, 3, 32, dtype=torch.bool),
    "actual_seq_kvlen": [20, 5],
    "block_table": int32([[0, 1], [2, 3]]),
    "block_size": 16,
    "num_query_heads": 4,
    "num_key_value_heads": 1,
    "input_layout": "BSND",
}
GQA_DECODE = {
    "query": zeros(2, 3, 4, 64),
    "key": zeros(2, 128, 128),
    "value": zeros(2, 128, 128),
    "actual_seq_kvlen": [20, 5],
    "block_table": int32([[0], [1]]),
    "block_size": 128,
    "num_query_heads": 4,
    "num_key_value_heads": 2,
    "input_layout": "BSND",
}
PREFILL = {
    "query": zeros(5, 2, 128),
    "key": zeros(7, 2, 128),
    "value": zeros(7, 2, 128),
    "atten_mask": TEMPLATE,
    "actual_seq_qlen": [2, 5],
    "actual_seq_kvlen": [3, 7],
    "num_query_heads": 2,
    "input_layout": "TND",
    "sparse_mode": 3,
}
_LATENT_WRITE = {
    "kv": zeros(2, 1, 1, 576),
    "gamma": zeros(512),
    "cos": zeros(2, 1, 1, 64),
    "sin": zeros(2, 1, 1, 64),
    "index": torch.tensor([0, 31]),
    "k_cache": zeros(2, 16, 1, 64),
    "ckv_cache": zeros(2, 16, 1, 512),
    "cache_mode": "PA",
}
_ROWS_AND_CACHES = {
    "key": zeros(3, 2, 8),
    "value": zeros(3, 2, 16),
    "key_cache": zeros(2, 16, 2, 8),
    "value_cache": zeros(2, 16, 2, 16),
}

_SPARSE_PAGING = {
    "block_table": int32([[1, 0]]),
    "actual_seq_lengths_query": int32([2]),
    "layout_query": "TND",
}

_DELTA_RULE = {
    "query": zeros(3, 2, 16),
    "key": zeros(3, 2, 16),
    "value": zeros(3, 4, 8),
    "beta": zeros(3, 4),
    "g": zeros(3, 4, dtype=FP32),
    "scale": 0.25,
    "actual_seq_lengths": int32([2, 1]),
}
LEGAL = {
    "npu_recurrent_gated_delta_rule": {
        **_DELTA_RULE,
        "state": zeros(4, 4, 8, 16),
        "ssm_state_indices": int32([0, 1, 3]),
        "num_accepted_tokens": int32([2, 1]),
    },
    "npu_chunk_gated_delta_rule": {**_DELTA_RULE, "initial_state": zeros(2, 4, 8, 16)},
    "npu_lightning_indexer": {
        **_SPARSE_PAGING,
        "query": zeros(2, 4, 128),
        "key": zeros(2, 16, 1, 128),
        "weights": zeros(2, 4),
        "actual_seq_lengths_key": int32([20]),
        "layout_key": "PA_BSND",
        "sparse_count": 3,
    },
    "npu_quant_lightning_indexer": {
        **_SPARSE_PAGING,
        "query": zeros(2, 4, 128, dtype=torch.int8),
        "key": zeros(2, 16, 1, 128, dtype=torch.int8),
        "weights": zeros(2, 4).half(),
        "query_dequant_scale": zeros(2, 4).half(),
        "key_dequant_scale": zeros(2, 16, 1).half(),
        "query_quant_mode": 0,
        "key_quant_mode": 0,
        "actual_seq_lengths_key": int32([20]),
        "layout_key": "PA_BSND",
        "sparse_count": 3,
    },
    "npu_scatter_nd_update_": {
        "input": zeros(2, 16, 8),
        "indices": int32([[0, 3], [1, 15]]),
        "updates": zeros(2, 8),
    },
    FIA: MLA_DECODE,
    f"_{FIA}_get_max_workspace": MLA_DECODE,
    "npu_rms_norm": {"input": zeros(2, 8), "gamma": zeros(8)},
    "npu_add_rms_norm": {"x1": zeros(2, 8), "x2": zeros(2, 8), "gamma": zeros(8)},
    "npu_swiglu": {"input": zeros(2, 8)},
    "npu_interleave_rope": {
        "x": zeros(2, 4, 3, 64),
        "cos": zeros(2, 1, 3, 64),
        "sin": zeros(2, 1, 3, 64),
    },
    "npu_rotary_mul": {"input": zeros(2, 4, 8), "r1": zeros(2, 1, 8), "r2": zeros(2, 1, 8)},
    "npu_apply_rotary_pos_emb": {
        "query": zeros(2, 4, 64),
        "key": zeros(2, 2, 64),
        "cos": zeros(2, 1, 64),
        "sin": zeros(2, 1, 64),
        "layout": "TND",
    },
    "npu_kv_rmsnorm_rope_cache": _LATENT_WRITE,
    "npu_kv_rmsnorm_rope_cache_v2": _LATENT_WRITE,
    "npu_scatter_pa_kv_cache": {
        **_ROWS_AND_CACHES,
        "slot_mapping": int32([0, 5, 31]),
        "cache_mode": "Norm",
    },
    "npu_gather_pa_kv_cache": {
        **_ROWS_AND_CACHES,
        "block_tables": int32([[0], [1]]),
        "seq_lens": int32([1, 2]),
    },
    "npu_attention_update": {
        "lse": [zeros(3, dtype=FP32)] * 2,
        "local_out": [zeros(3, 8)] * 2,
        "update_type": 1,
    },
    "npu_transpose_batchmatmul": {"input": zeros(2, 3, 16), "weight": zeros(2, 16, 32)},
    "npu_grouped_matmul": {
        "x": [zeros(4, 8)],
        "weight": [zeros(2, 8, 6)],
        "group_list": torch.tensor([1, 4]),
        "split_item": 2,
        "group_type": 0,
    },
    "npu_top_k_top_p": {"logits": zeros(2, 8), "p": zeros(2), "k": int32([1, 8])},
    "npu_moe_gating_top_k": {"x": zeros(2, 16), "k": 2, "group_count": 4},
    "npu_moe_init_routing_v2": {
        "x": zeros(2, 8),
        "expert_idx": int32([[0, 1], [3, 1]]),
        "expert_num": 4,
        "expert_tokens_num_flag": True,
    },
    "npu_moe_finalize_routing": {
        "expanded_permuted_rows": zeros(4, 8),
        "skip1": None,
        "skip2": None,
        "bias": None,
        "scales": zeros(2, 2),
        "expanded_src_to_dst_row": int32([0, 1, 2, 3]),
        "export_for_source_row": None,
    },
}
