"""What cannot be checked without CANN. A check that meets anything else it cannot check fails."""

UNCHECKED = {
    ("torch_npu._C._distributed_c10d.ProcessGroupHCCL.get_hccl_comm_name", "arguments"): (
        "it is compiled, and has no signature that Python can read"
    ),
    ("torch_npu._npu_fused_infer_attention_score_v2_get_max_workspace", "shapes"): (
        "only CANN knows the size"
    ),
    ("torch_npu._C._distributed_c10d.ProcessGroupHCCL.Options", "arguments"): "it is compiled",
    ("torch_npu._C._weak_ref_tensor", "arguments"): "it is compiled too",
    ("torch_npu.npu_format_cast", "shapes"): "the wheel has no shape function for it",
    ("torch_npu.npu_gather_pa_kv_cache", "shapes"): "the wheel has no shape function for it",
}

OUT_OF_REACH = (
    "any operator's numbers, and the limits on sizes and dtypes that CANN enforces",
    "what streams, events, ACL graphs and HCCL do when they are called",
    "whether GE knows a converted graph's operators, and compiles and runs it",
)
