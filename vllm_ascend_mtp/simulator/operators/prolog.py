"""All of absorbed MLA that comes before attention, as one operator."""

import torch
from torch import Tensor

from vllm_ascend_mtp.simulator.operators.cache import LATENT_DIM, by_strips, write_slots
from vllm_ascend_mtp.simulator.operators.contract import BF16, FP32, INT8, INT64, Contract
from vllm_ascend_mtp.simulator.operators.formats import require_nd, require_nz
from vllm_ascend_mtp.simulator.operators.matmul import int8_product
from vllm_ascend_mtp.simulator.operators.norms import normalize
from vllm_ascend_mtp.simulator.operators.packed_rows import PACKED_BYTES, pack
from vllm_ascend_mtp.simulator.operators.quantization import quantize_rows, saturate
from vllm_ascend_mtp.simulator.operators.registry import operator
from vllm_ascend_mtp.simulator.operators.rope import ROPE_DIM, deinterleave_and_rotate

_HIDDEN_SIZES = (1024, 2048, 3072, 4096, 5120, 6144, 7168, 7680, 8192)
_PER_TENSOR, _PER_TILE = 1, 3
# The values of `weight_quant_mode` that each `kv_cache_quant_mode` allows.
_WEIGHT_MODES = {0: (0, 1, 2), _PER_TENSOR: (2,), _PER_TILE: (1, 2)}
_TILING = "CANN ops-transformer after 9.1.0, attention/mla_prolog/op_host/mla_prolog_tiling.cpp"


@operator(
    "npu_mla_prolog_v3(Tensor token_x, Tensor weight_dq, Tensor weight_uq_qr, Tensor weight_uk,"
    " Tensor weight_dkv_kr, Tensor rmsnorm_gamma_cq, Tensor rmsnorm_gamma_ckv, Tensor rope_sin,"
    " Tensor rope_cos, Tensor(a!) kv_cache, Tensor(b!) kr_cache, *, Tensor? cache_index=None,"
    " Tensor? dequant_scale_x=None, Tensor? dequant_scale_w_dq=None,"
    " Tensor? dequant_scale_w_uq_qr=None, Tensor? dequant_scale_w_dkv_kr=None,"
    " Tensor? quant_scale_ckv=None, Tensor? quant_scale_ckr=None, Tensor? smooth_scales_cq=None,"
    " Tensor? actual_seq_len=None, Tensor? k_nope_clip_alpha=None, float rmsnorm_epsilon_cq=1e-05,"
    ' float rmsnorm_epsilon_ckv=1e-05, str cache_mode="PA_BSND", bool query_norm_flag=False,'
    " int weight_quant_mode=0, int kv_cache_quant_mode=0, int query_quant_mode=0,"
    " int ckvkr_repo_mode=0, int quant_scale_repo_mode=0, int tile_size=128,"
    " float qc_qr_scale=1.0, float kc_scale=1.0, int? token_x_dtype=None,"
    " int? weight_dq_dtype=None, int? weight_uq_qr_dtype=None, int? weight_dkv_kr_dtype=None,"
    " int? kv_cache_dtype=None) -> (Tensor, Tensor, Tensor, Tensor, Tensor)"
)
def mla_prolog_v3(
    check: Contract,
    token_x: Tensor,
    weight_dq: Tensor,
    weight_uq_qr: Tensor,
    weight_uk: Tensor,
    weight_dkv_kr: Tensor,
    rmsnorm_gamma_cq: Tensor,
    rmsnorm_gamma_ckv: Tensor,
    rope_sin: Tensor,
    rope_cos: Tensor,
    kv_cache: Tensor,
    kr_cache: Tensor,
    cache_index: Tensor | None,
    dequant_scale_x: Tensor | None,
    dequant_scale_w_dq: Tensor | None,
    dequant_scale_w_uq_qr: Tensor | None,
    dequant_scale_w_dkv_kr: Tensor | None,
    quant_scale_ckv: Tensor | None,
    k_nope_clip_alpha: Tensor | None,
    rmsnorm_epsilon_cq: float,
    rmsnorm_epsilon_ckv: float,
    cache_mode: str,
    query_norm_flag: bool,
    weight_quant_mode: int,
    kv_cache_quant_mode: int,
    query_quant_mode: int,
    ckvkr_repo_mode: int,
    quant_scale_repo_mode: int,
) -> tuple[Tensor, ...]:
    check.one_of("weight_quant_mode", weight_quant_mode, (0, 1, 2))
    all_int8, up_int8 = weight_quant_mode == 2, weight_quant_mode > 0
    check.tensor("token_x", token_x, INT8 if all_int8 else BF16, (None, None), contiguous=True)
    check.tensor("weight_uk", weight_uk, BF16, (None, None, LATENT_DIM), contiguous=True)
    require_nd(check, "weight_uk", weight_uk)
    (tokens, hidden), (heads, nope, _), rank = token_x.shape, weight_uk.shape, weight_dq.shape[-1]
    check.one_of("He", hidden, _HIDDEN_SIZES)
    check.one_of("Hcq", rank, (1536, 2048))
    check.one_of("N", heads, (1, 2, 4, 8, 16, 32, 64, 128))
    check.one_of("D", nope, (128, 192))
    _check_scale(check, "dequant_scale_x", dequant_scale_x, all_int8, (tokens, 1))
    for name, weight, scale, is_int8, shape in (
        ("dq", weight_dq, dequant_scale_w_dq, all_int8, (hidden, rank)),
        ("uq_qr", weight_uq_qr, dequant_scale_w_uq_qr, up_int8, (rank, heads * (nope + ROPE_DIM))),
        (
            "dkv_kr",
            weight_dkv_kr,
            dequant_scale_w_dkv_kr,
            all_int8,
            (hidden, LATENT_DIM + ROPE_DIM),
        ),
    ):
        check.tensor(f"weight_{name}", weight, INT8 if is_int8 else BF16, shape, contiguous=True)
        require_nz(check, f"weight_{name}", weight)
        _check_scale(check, f"dequant_scale_w_{name}", scale, is_int8, (1, shape[1]))
    check.tensor("rmsnorm_gamma_cq", rmsnorm_gamma_cq, BF16, (rank,), contiguous=True)
    check.tensor("rmsnorm_gamma_ckv", rmsnorm_gamma_ckv, BF16, (LATENT_DIM,), contiguous=True)
    check.tensor("rope_sin", rope_sin, BF16, (tokens, ROPE_DIM), contiguous=True)
    check.tensor("rope_cos", rope_cos, BF16, (tokens, ROPE_DIM), contiguous=True)
    check.simulated("kv_cache_quant_mode", kv_cache_quant_mode, _WEIGHT_MODES)
    check.one_of(
        "weight_quant_mode for this cache", weight_quant_mode, _WEIGHT_MODES[kv_cache_quant_mode]
    )
    per_tensor, packed = kv_cache_quant_mode == _PER_TENSOR, kv_cache_quant_mode == _PER_TILE
    check.one_of("query_quant_mode for this cache", query_quant_mode, (int(per_tensor),))
    check.one_of("ckvkr_repo_mode for this cache", ckvkr_repo_mode, (int(packed),))
    check.one_of("quant_scale_repo_mode for this cache", quant_scale_repo_mode, (int(packed),))
    check.simulated("cache_mode", cache_mode, ("PA_BSND",) if packed else ("PA_BSND", "PA_NZ"))
    _check_scale(check, "quant_scale_ckv", quant_scale_ckv, per_tensor, (1,))
    _check_scale(check, "k_nope_clip_alpha", k_nope_clip_alpha, packed, (1,))
    _check_caches(check, kv_cache, kr_cache, kv_cache_quant_mode)
    if cache_index is None:
        raise check.error("a paged cache needs cache_index")
    check.tensor("cache_index", cache_index, INT64, (tokens,), contiguous=True)

    query = (token_x if per_tensor else weight_uk).new_empty(tokens, heads, LATENT_DIM)
    query_rope = weight_uk.new_empty(tokens, heads, ROPE_DIM)
    query_scales = token_x.new_empty((tokens, heads, 1) if per_tensor else 0, dtype=torch.float32)
    latent_out = weight_uq_qr.new_empty((tokens, rank) if query_norm_flag else 0)
    scales_shape = (tokens, 1) if query_norm_flag and up_int8 else 0
    scales_out = token_x.new_empty(scales_shape, dtype=torch.float32)
    results = query, query_rope, query_scales, latent_out, scales_out
    if check.shapes_only:
        return results

    entry = _project(token_x, dequant_scale_x, weight_dkv_kr, dequant_scale_w_dkv_kr)
    latents = normalize(entry[:, :LATENT_DIM], rmsnorm_gamma_ckv, rmsnorm_epsilon_ckv)[0]
    ropes = deinterleave_and_rotate(entry[:, LATENT_DIM:], rope_cos, rope_sin).bfloat16()
    if k_nope_clip_alpha is not None:
        writes = [(kv_cache, pack(latents, ropes, k_nope_clip_alpha))]
    elif quant_scale_ckv is not None:
        writes = [(kv_cache, saturate(latents * quant_scale_ckv)), (kr_cache, ropes)]
    else:
        writes = [(kv_cache, latents.bfloat16()), (kr_cache, ropes)]
    if cache_mode == "PA_NZ":
        writes = [(by_strips(cache), rows) for cache, rows in writes]
    # The docs forbid -1, but CANN's kernel (service_scatter_cache.h) skips it.
    write_slots(check, "cache_index", cache_index, *writes)

    latent = _project(token_x, dequant_scale_x, weight_dq, dequant_scale_w_dq)
    latent, scales = normalize(latent, rmsnorm_gamma_cq, rmsnorm_epsilon_cq)[0], None
    if up_int8:  # From fp32, as in CANN's service_rms_norm.h.
        latent, scales = quantize_rows(latent)
        scales = scales[:, None]
    else:
        latent = latent.bfloat16()
    by_head = _project(latent, scales, weight_uq_qr, dequant_scale_w_uq_qr).view(tokens, heads, -1)
    absorbed = torch.bmm(by_head[..., :nope].transpose(0, 1), weight_uk.float()).transpose(0, 1)
    angles = rope_cos[:, None], rope_sin[:, None]
    query_rope.copy_(deinterleave_and_rotate(by_head[..., nope:], *angles))
    if quant_scale_ckv is None:
        query.copy_(absorbed)
    else:  # Attention scales the sum of both products, so the rope is divided by both scales.
        query[:], query_scales[..., 0] = quantize_rows(absorbed.bfloat16())
        query_rope.copy_(query_rope * (quant_scale_ckv / query_scales))
    if query_norm_flag:
        latent_out.copy_(latent)
        if scales is not None:
            scales_out.copy_(scales)
    return results


def _check_caches(check: Contract, kv_cache: Tensor, kr_cache: Tensor, mode: int) -> None:
    width = PACKED_BYTES if mode == _PER_TILE else LATENT_DIM
    dtype = INT8 if mode else BF16
    check.tensor("kv_cache", kv_cache, dtype, (None, None, 1, width), contiguous=True)
    blocks, block_size = kv_cache.shape[:2]
    check.one_of("the block size", block_size, range(16, 1025, 16))
    rope_shape = None if mode == _PER_TILE else (blocks, block_size, 1, ROPE_DIM)
    check.tensor("kr_cache", kr_cache, BF16, rope_shape, contiguous=True)
    check.require(
        rope_shape or not kr_cache.numel(),
        "kr_cache must be empty beside packed rows",
        source=_TILING,
    )
    for name, cache in (("kv_cache", kv_cache), ("kr_cache", kr_cache)):
        width = cache.shape[-1]
        check.require(
            not cache.numel() or cache.stride()[1:] == (width, width, 1),
            "{} must have dense strides, on its axis of size 1 too, got {}",
            name,
            cache.stride(),
            source=_TILING,
        )


def _check_scale(
    check: Contract, name: str, scale: Tensor | None, needed: bool, shape: tuple[int, ...]
) -> None:
    check.require(
        (scale is not None) == needed,
        "{} must come with the quantization mode that uses it, and must be None otherwise",
        name,
    )
    if scale is not None:
        check.tensor(name, scale, FP32, shape, contiguous=True)


def _project(x: Tensor, x_scale: Tensor | None, weight: Tensor, scale: Tensor | None) -> Tensor:
    if x_scale is None or scale is None:
        return torch.mm(x.float(), weight.float())
    return (int8_product(x, weight) * scale).mul_(x_scale)
