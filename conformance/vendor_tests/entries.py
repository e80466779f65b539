"""The operators that the product calls, and where the vendor tests each."""

import functools
import re
from pathlib import Path

import vllm_ascend_mtp
from conformance.checks.uses import uses_in

# Files of op-plugin's test/test_custom_ops, less their `test_`, that are run as they are.
TEST_FILES = {
    "npu_add_rms_norm": "npu_add_rms_norm",
    "npu_attention_update": "npu_attention_update",
    "npu_chunk_gated_delta_rule": "npu_chunk_gated_delta_rule",
    "npu_dequant_swiglu_quant": "npu_dequant_swiglu_quant",
    "npu_dynamic_quant": "npu_dynamic_quant",
    "npu_fused_infer_attention_score_v2": "npu_fused_infer_attention_score_v2",
    "npu_gather_pa_kv_cache": "npu_gather_pa_kv_cache",
    "npu_grouped_matmul": "npu_grouped_matmul",
    "npu_kv_rmsnorm_rope_cache_v2": "npu_kv_rms_norm_rope_cache",
    "npu_lightning_indexer": "npu_lightning_indexer",
    "npu_mla_prolog_v3": "mla_prolog_v3",
    "npu_moe_finalize_routing": "npu_moe_finalize_routing_v2",
    "npu_moe_gating_top_k": "npu_moe_gating_topk",
    "npu_moe_init_routing_v2": "npu_moe_init_routing_v2",
    "npu_quant_matmul": "npu_quant_matmul",
    "npu_quantize": "npu_quantize",
    "npu_recurrent_gated_delta_rule": "npu_recurrent_gated_delta_rule",
    "npu_rms_norm": "npu_rms_norm",
    "npu_rotary_mul": "npu_rotary_mul",
    "npu_scatter_nd_update_": "npu_scatter_nd_update",
    "npu_scatter_pa_kv_cache": "scatter_pa_kv_cache",
    "npu_sparse_flash_attention": "npu_sparse_flash_attention",
    "npu_swiglu": "npu_swi_glu",
    "npu_transpose_batchmatmul": "npu_transpose_batchmatmul",
}

WHY_NONE_CAN_AGREE = {
    "_npu_fused_infer_attention_score_v2_get_max_workspace": (
        "It returns scratch memory, whose size comes from CANN's tiling and has no golden value."
    ),
    "npu_format_cast": (
        "It changes how memory is tiled and no value. The simulator does not lay out tiles."
    ),
}

# Tests that fail for a cause that was traced, and is no fault. They never count as agreeing.
KNOWN_DIFFERENCES = {
    "test_tnd_lightning_indexer_eager": (
        "it wants the very order of scores that differ only in fp32's last digit"
    ),
}

_OPERATOR = re.compile(r"(?:torch_npu|torch\.ops\.npu|torchair\.ops)\.(_?npu_\w+)")


@functools.cache
def called_operators(package: Path = Path(vllm_ascend_mtp.__file__).parent) -> list[str]:
    files = (file for file in package.rglob("*.py") if package / "simulator" not in file.parents)
    matches = (_OPERATOR.match(use.name) for file in files for use in uses_in(file))
    return sorted({match[1] for match in matches if match})
