"""The ATen operators that run on the CPU but have no NPU kernel in torch-npu 2.14.0.

They are those that the wheel's `npu_native_functions_by_codegen.yaml` does not support and that
PyTorch cannot build from others. A bare name stands for every overload and the in-place form.
"""

import fnmatch
import re

_PATTERNS = """
    _add_relu.Scalar _add_relu_.Scalar _assert_async _batch_norm_with_update
    _cholesky_solve_helper _compute_linear_combination _convert_* _ctc_loss.Tensor
    _ctc_loss_backward.Tensor _dirichlet_grad _dyn_quant_* _efficientzerotensor
    _embedding_bag_backward _embedding_bag_dense_backward _empty_* _fake_quantize_* _foobar
    _functional_assert_async _fused_adagrad _fused_adamw_.tensor_lr
    _fused_moving_avg_obs_fq_helper _histogramdd_* _int_mm _jagged_to_padded_dense_forward
    _linalg_det _linalg_eigh _linalg_eigvals _linalg_slogdet _linalg_solve_ex _logcumsumexp
    _make_* _masked_softmax_backward _native_batch_norm_legit.no_stats
    _native_batch_norm_legit.no_stats_out _native_batch_norm_legit.out _nested_*
    _padded_dense_to_jagged_forward _pdist_backward _philox_* _sample_dirichlet
    _scaled_dot_product_flash* _scaled_mm.out _scaled_mm_v2.out _segment_reduce_backward
    _slow_conv2d_backward.grad_input _spdiags _standard_gamma* _test_* _to_sparse_*
    _transformer_encoder_layer_fwd _upsample_lanczos* _validate_compressed_sparse_indices
    _weight_int4pack_mm_for_cpu _weight_int8pack_mm _weight_norm_* batch_norm_backward
    batch_norm_update_stats binomial cauchy cholesky_inverse conj_physical copysign dequantize
    digamma fake_quantize_* fmax fmin fractional_max_pool* frexp from_file
    gelu_backward.grad_input geometric geqrf glu_*jvp hardsigmoid_backward.grad_input
    hash_tensor heaviside histogram huber_loss* hypot i0 igamma igammac index.Tensor_out
    index_reduce lcm lgamma linalg_cholesky_ex linalg_eig linalg_eigvals
    linalg_householder_product linalg_inv_ex linalg_l* linalg_matrix_exp linalg_matrix_sqrth
    linalg_polar log_normal lu_unpack max.unary_out min.unary_out mkldnn_* mode multi_margin_*
    multilabel_margin_loss_backward mvlgamma nanmedian.dim_values narrow_copy.out nextafter
    nonzero_static ormqr poisson polygamma quantize_per_tensor.tensor_qparams
    quantize_per_tensor.tensors quantize_per_tensor_dynamic quantized_* scatter.reduce
    scatter.reduce_out scatter.value_reduce scatter.value_reduce_out scatter_.reduce
    scatter_.value_reduce scatter_add.out searchsorted.Scalar_out segment_reduce
    slow_conv_dilated3d slow_conv_transpose3d special_* sspaddmm threshold_backward.grad_input
    to_mkldnn unique_dim_consecutive upsample_linear1d_backward.grad_input
"""
_MISSING = re.compile("|".join(fnmatch.translate(pattern) for pattern in _PATTERNS.split()))


def lacks_kernel(name: str, overload: str) -> bool:
    forms = (name.rstrip("_"), f"{name}.{overload or 'default'}")
    return any(_MISSING.match(form) for form in forms)
