"""The operators that torchair, as shipped in torch-npu 2.14.0, can convert from FX to GE.

They are those with a working converter under `_ge_concrete_graph/ge_converter/`, less the ones for
training and the fused ones that we have no use for. A bare name is the default overload.
"""

_CONVERTED = {
    "aten": """
        _embedding_bag _embedding_bag_forward_only _fft_c2c _log_softmax _prelu_kernel _safe_softmax
        _softmax _to_copy _unsafe_index.Tensor _unsafe_view abs acos acosh add.Scalar add.Tensor
        addcdiv addcmul addmm alias all any any.dim arange arange.start arange.start_step argmax
        argmin as_strided as_strided_scatter asin asinh atan atanh baddbmm bernoulli
        bernoulli.Tensor bernoulli.p bitwise_and.Tensor bitwise_not bitwise_or.Tensor
        bitwise_right_shift_.Tensor bmm cat ceil clamp clamp.Tensor clamp_min clone constant_pad_nd
        convolution copy copy_ cos cosh cumsum detach div.Scalar div.Tensor div.Tensor_mode elu
        embedding empty.memory_format empty_like eq.Scalar eq.Tensor erf erfinv erfinv.out exp
        expand expm1 expm1.out fill.Scalar fill.Tensor flip floor floor_divide full full_like gather
        ge.Scalar ge.Tensor gelu glu grid_sampler_2d grid_sampler_3d gt.Scalar gt.Tensor hardsigmoid
        hardswish hardtanh index.Tensor index_add index_select isinf le.Scalar le.Tensor leaky_relu
        lerp.Scalar less.Tensor lift_fresh_copy linalg_vector_norm linspace log log10 log1p log2
        log_sigmoid_forward log_sigmoid_forward.output logical_and logical_not logical_or logsumexp
        lt.Scalar lt.Tensor masked_fill.Scalar masked_fill.Tensor masked_fill_.Scalar matmul max
        max.dim maximum mean mean.dim minimum mish mish.out mm mul.Scalar mul.Tensor multinomial
        nan_to_num nan_to_num.out native_dropout native_group_norm native_layer_norm ne.Scalar
        ne.Tensor neg new_empty new_empty_strided new_full new_ones new_zeros ones ones_like permute
        pow.Scalar pow.Tensor_Scalar pow.Tensor_Tensor prelu rand randint randn randn.generator
        randperm reciprocal reflection_pad2d relu remainder.Scalar remainder.Scalar_Tensor
        remainder.Tensor repeat replication_pad1d reshape round rsqrt rsub.Scalar rsub.Tensor
        scalar_tensor scatter.src scatter.value scatter_add searchsorted.Tensor select.int
        select_scatter sgn sigmoid sign silu sin sinh slice.Tensor slice_scatter sort split.Tensor
        split_with_sizes sqrt squeeze squeeze.dim stack std.correction sub.Tensor sum
        sum.dim_IntList sym_numel sym_numel sym_size sym_size.int t tan tanh threshold topk
        transpose.int tril triu unbind.int uniform unsqueeze upsample_nearest2d view view.dtype
        view_as_complex view_as_real where.self zero zeros zeros_like
    """,
    "prims": "add convert_element_type le lt maximum minimum mul",
    "npu": """
        npu_add_rms_norm npu_apply_rotary_pos_emb npu_attention_update npu_dequant_swiglu_quant
        npu_dynamic_quant npu_fused_infer_attention_score_v2 npu_grouped_matmul npu_interleave_rope
        npu_kv_rmsnorm_rope_cache npu_kv_rmsnorm_rope_cache_v2_functional npu_lightning_indexer
        npu_mla_prolog_v3 npu_mla_prolog_v3_functional npu_moe_distribute_combine_v2
        npu_moe_distribute_dispatch_v2 npu_moe_finalize_routing npu_moe_gating_top_k
        npu_moe_init_routing_v2 npu_quant_matmul npu_rms_norm npu_rotary_mul npu_scatter_nd_update_
        npu_scatter_nd_update npu_scatter_pa_kv_cache_functional npu_sparse_flash_attention
        npu_quantize npu_swiglu npu_transpose_batchmatmul npu_add_rms_norm_dynamic_quant
        npu_kv_quant_sparse_flash_attention npu_quant_lightning_indexer
    """,
    "air": "npu_fused_infer_attention_score_v2",
    # all_to_all_single is decomposed into an operator of torchair's own.
    "_c10d_functional": """
        all_gather_into_tensor all_reduce all_to_all_single broadcast reduce_scatter_tensor
        wait_tensor
    """,
}
CONVERTED = frozenset(
    f"{namespace}.{name}" for namespace, names in _CONVERTED.items() for name in names.split()
)


def has_converter(operator: object) -> bool:
    """One that writes to an argument is converted through its `_functional` twin."""
    name = str(operator).removesuffix(".default")
    return name in CONVERTED or f"{name}_functional" in CONVERTED
