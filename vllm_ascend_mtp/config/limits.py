"""Sizes that the vendor's operators fix."""

MAX_DRAFT_TOKENS = 15
GQA_HEAD_SIZES = 128, 256
BLOCK_SIZES = range(16, 1025, 16)
WIDE_HEAD_BLOCK_SIZE = 128
"""With a head size of 256, the block size must be a multiple of this, and at most 512."""
# Two rows must fit in a vector core's buffer (scatter_nd_update_no_sort.h).
LARGEST_SCATTERED_ROW = 8192
# CANN 9.1.0's gather computes its offsets in int32.
MAX_CACHE_ELEMENTS = 2**31 - 1
# Fused attention needs up to 132 MB, and its binding gives a graph twice that.
ATTENTION_WORKSPACE_BYTES = 256 << 20
MLA_SIZES = {"kv_lora_rank": 512, "qk_rope_head_dim": 64}
# `qk_nope_head_dim` and `v_head_dim`: DeepSeek's, and GLM's.
MLA_HEAD_SIZES = (128, 128), (192, 256)
INDEXER_LIMITS = {
    "index_head_dim": ((128,), "128"),
    "index_n_heads": (range(1, 65), "at most 64"),
    "index_topk": (
        (*range(1, 2049), *range(3072, 8193, 1024)),
        "at most 2048, or a multiple of 1024 up to 8192",
    ),
}
MAX_RECURRENT_TOKENS = 8
DELTA_RULE_LIMITS = {
    "value heads per rank": 64,
    "dimensions per value head": 128,
    "dimensions per key head": 128,
}
CHUNKED_WORKSPACE_BYTES, CHUNKED_WORKSPACE_BYTES_PER_HEAD = 36 << 20, 9 << 20
COPIED_STATE_BYTES = 128 << 20
"""The most bytes of recurrent state that are copied between slots at a time."""
