"""A call for each class of kernel, at DeepSeek's widths, in the forms that `doctor` checks.

A file of times names these by class and size. Changing what one runs needs a new `times.VERSION`.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import torch_npu
from torch import Tensor
from torch.nn import Parameter

from vllm_ascend_mtp.attention.fused import CAUSAL, FULL_MASK, causal_mask
from vllm_ascend_mtp.graphs.acl import HostLengths, paged_attention
from vllm_ascend_mtp.moe.experts import matrices, swiglu_to_int8
from vllm_ascend_mtp.moe.routing import sort_by_expert
from vllm_ascend_mtp.quantization.formats import to_nz

Launch = Callable[[], Any]

_HIDDEN, _WIDE, _VOCABULARY, _HEADS, _EXPERTS = 7168, 4096, 129280, 128, 8
_BLOCK, _CONTEXT, _TOP_K = 128, 4096, 2048


class Sample(NamedTuple):
    make: Callable[[int], Launch]
    """Puts inputs of a size on the device."""
    sizes: tuple[int, int] = (16, 2048)
    """Tokens or requests: a few, which show the fixed cost, and many, which show the rate."""
    in_graphs: bool = True


def _floats(*shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    return torch.empty(shape, dtype=dtype, device="npu").uniform_(0.01, 1)


def _fp32(*shape: int) -> Tensor:
    return _floats(*shape, dtype=torch.float32)


def _int8(*shape: int) -> Tensor:
    return (100 * _floats(*shape, dtype=torch.float16)).to(torch.int8)


def _int32(values: Tensor) -> Tensor:
    return values.int().to("npu")


def _pages(blocks: int, width: int) -> Tensor:
    return _floats(blocks, _BLOCK, 1, width)


def _quant_matmul(lay_out: Callable[[Tensor], Tensor], tokens: int) -> Launch:
    operands = _int8(tokens, _HIDDEN), lay_out(_int8(_HIDDEN, _WIDE)), _fp32(_WIDE)
    options = {"pertoken_scale": _fp32(tokens), "output_dtype": torch.bfloat16}
    return partial(torch_npu.npu_quant_matmul, *operands, **options)


def _grouped(bits: int, tokens: int, nz_mode: int = 1) -> Launch:
    make = _floats if bits == 16 else _int8
    weight = Parameter(make(_EXPERTS, _WIDE // (2 if bits == 4 else 1), _HIDDEN), False)
    scale = None if bits == 16 else Parameter(_fp32(_EXPERTS, _WIDE), False)
    counts = torch.full((_EXPERTS,), tokens // _EXPERTS).to("npu")
    layer = matrices(weight, scale, torch.bfloat16, nz_mode)
    return partial(layer, make(tokens, _HIDDEN), _fp32(tokens), counts)


def latent_attention(requests: int, lengths: HostLengths | None = None) -> Launch:
    blocks = requests * _CONTEXT // _BLOCK
    latents = _floats(blocks, _BLOCK, 512)
    return partial(
        paged_attention,
        lengths or HostLengths([_CONTEXT] * requests),
        query=_floats(requests, 2, _HEADS, 512),
        query_rope=_floats(requests, 2, _HEADS, 64),
        key=latents,
        value=latents,
        key_rope=_floats(blocks, _BLOCK, 64),
        atten_mask=torch.zeros(requests, 1, 2, _CONTEXT, dtype=torch.bool, device="npu"),
        block_table=_int32(torch.arange(blocks).view(requests, -1)),
        block_size=_BLOCK,
        num_query_heads=_HEADS,
        num_key_value_heads=1,
        softmax_scale=0.1,
        input_layout="BSND",
        sparse_mode=FULL_MASK,
        return_softmax_lse=False,
    )


def _prompt_attention(tokens: int) -> Launch:
    return partial(
        torch_npu.npu_fused_infer_attention_score_v2,
        **{name: _floats(tokens, _HEADS, 128) for name in ("query", "key", "value")},
        **{name: _floats(tokens, _HEADS, 64) for name in ("query_rope", "key_rope")},
        atten_mask=causal_mask(torch.device("npu")),
        actual_seq_qlen=[tokens],
        actual_seq_kvlen=[tokens],
        num_query_heads=_HEADS,
        num_key_value_heads=_HEADS,
        softmax_scale=0.1,
        input_layout="TND",
        sparse_mode=CAUSAL,
    )


def _one_request(tokens: int, context: int, lengths_name: str) -> dict[str, Any]:
    return {
        "block_table": _int32(torch.arange(context // _BLOCK)[None]),
        "actual_seq_lengths_query": _int32(torch.tensor([tokens])),
        lengths_name: _int32(torch.tensor([context])),
        "layout_query": "TND",
    }


def _indexer(context: int, tokens: int) -> Launch:
    return partial(
        torch_npu.npu_lightning_indexer,
        *(_floats(tokens, 64, 128), _pages(context // _BLOCK, 128), _floats(tokens, 64)),
        **_one_request(tokens, context, "actual_seq_lengths_key"),
        layout_key="PA_BSND",
        sparse_count=_TOP_K,
    )


def _sparse_attention(tokens: int) -> Launch:
    context = 8 * _CONTEXT
    latents = _pages(context // _BLOCK, 512)
    chosen = _int32(torch.randperm(context - tokens)[:_TOP_K]).repeat(tokens, 1, 1)
    return partial(
        torch_npu.npu_sparse_flash_attention,
        *(_floats(tokens, _HEADS, 512), latents, latents, chosen, 0.1),
        **_one_request(tokens, context, "actual_seq_lengths_kv"),
        query_rope=_floats(tokens, _HEADS, 64),
        key_rope=_pages(context // _BLOCK, 64),
        layout_kv="PA_BSND",
        attention_mode=2,
    )


def _prolog(int8: bool, tokens: int) -> Launch:
    make, shapes = (
        _int8 if int8 else _floats,
        ((_HIDDEN, 1536), (1536, _HEADS * 192), (_HIDDEN, 576)),
    )
    down, up, entry = (to_nz(make(*shape)) for shape in shapes)
    weights = down, up, _floats(_HEADS, 128, 512), entry, _floats(1536), _floats(512)
    rest = _floats(tokens, 64), _floats(tokens, 64), _pages(16, 512), _pages(16, 64)
    options: dict[str, Any] = {"cache_index": torch.arange(tokens).to("npu")}
    if int8:
        for name, (_, outputs) in zip(("dq", "uq_qr", "dkv_kr"), shapes, strict=True):
            options[f"dequant_scale_w_{name}"] = _fp32(1, outputs)
        options |= {"dequant_scale_x": _fp32(tokens, 1), "weight_quant_mode": 2}
    return partial(torch_npu.npu_mla_prolog_v3, make(tokens, _HIDDEN), *weights, *rest, **options)


def _routing(tokens: int) -> Launch:
    ids = _int32(torch.rand(tokens, 256).topk(8).indices)
    return partial(sort_by_expert, _floats(tokens, _HIDDEN), ids, 256, [0, 256], True)


def _norm_rope_cache(tokens: int) -> Launch:
    rows = _floats(tokens, 1, 1, 576), _floats(512), *(_floats(tokens, 1, 1, 64) for _ in "cs")
    cache = torch.arange(tokens).to("npu"), _pages(16, 64), _pages(16, 512)
    options = {"epsilon": 1e-6, "cache_mode": "PA", "is_output_kv": True}
    return partial(torch_npu.npu_kv_rmsnorm_rope_cache_v2, *rows, *cache, **options)


def _swiglu_quant(tokens: int) -> Launch:
    return partial(swiglu_to_int8, _int8(tokens, _WIDE).int(), _fp32(1, _WIDE), _fp32(tokens))


def _gating(tokens: int) -> Launch:
    options = {"k_group": 4, "group_count": 8, "group_select_mode": 1, "norm_type": 1}
    logits, bias = _fp32(tokens, 256), _fp32(256)
    return partial(torch_npu.npu_moe_gating_top_k, logits, 8, bias=bias, **options)


def _rope(tokens: int) -> Launch:
    angles = (_floats(tokens, 1, 1, 64) for _ in "cs")
    return partial(torch_npu.npu_interleave_rope, _floats(tokens, 16, 1, 64), *angles)


def _on_rows(function: Callable[..., Any], *others: Callable[[int], Any], **named: Any) -> Sample:
    def make(tokens: int) -> Launch:
        rest = (other(tokens) for other in others)
        return partial(function, _floats(tokens, _HIDDEN), *rest, **named)

    return Sample(make)


def _on_logits(function: Callable[..., Any], **named: Any) -> Sample:
    return Sample(lambda rows: partial(function, _fp32(rows, _VOCABULARY), dim=1, **named), (4, 96))


def _same(tokens: int) -> Tensor:
    return _floats(tokens, _HIDDEN)


def _gain(tokens: int) -> Tensor:
    return _floats(_HIDDEN)


SAMPLES = {
    "matmul_bf16": _on_rows(torch.nn.functional.linear, lambda _: _floats(_WIDE, _HIDDEN)),
    "matmul_fp32": Sample(
        lambda rows: partial(torch.mm, _fp32(rows, _HIDDEN), _fp32(_HIDDEN, 256))
    ),
    "matmul_int8": Sample(partial(_quant_matmul, to_nz)),
    "grouped_bf16": Sample(partial(_grouped, 16), (64, 4096)),
    "grouped_int8": Sample(partial(_grouped, 8), (64, 4096)),
    "grouped_int4": Sample(partial(_grouped, 4), (64, 4096)),
    "grouped_int4_untiled": Sample(partial(_grouped, 4, nz_mode=0), (64, 4096)),
    "latent_attention": Sample(latent_attention, (2, 48)),
    "attention": Sample(_prompt_attention, (1024, 4096), in_graphs=False),
    "sparse_attention": Sample(_sparse_attention, (16, 1024)),
    "indexer": Sample(partial(_indexer, 4 * _CONTEXT), (4, 40)),
    "indexer_long": Sample(partial(_indexer, 16 * _CONTEXT), (16, 1024)),
    "prolog": Sample(partial(_prolog, False), (16, 256)),
    "prolog_int8": Sample(partial(_prolog, True), (16, 256)),
    "routing": Sample(_routing),
    "gating": Sample(_gating),
    "swiglu_quant": Sample(_swiglu_quant),
    "norm_rope_cache": Sample(_norm_rope_cache),
    "rope": Sample(_rope),
    "reduce_wide": _on_logits(torch.sum),
    "argmax": _on_logits(torch.argmax),
    "softmax": _on_logits(torch.softmax),
    "cumsum": _on_logits(torch.cumsum),
    "sort": _on_logits(torch.sort),
    "top_k": _on_logits(torch.topk, k=64),
    "rms_norm": _on_rows(torch_npu.npu_rms_norm, _gain),
    "add_rms_norm": _on_rows(torch_npu.npu_add_rms_norm, _same, _gain),
    "swiglu": _on_rows(torch_npu.npu_swiglu),
    "dynamic_quant": _on_rows(torch_npu.npu_dynamic_quant),
    "static_quant": _on_rows(
        torch_npu.npu_quantize, _gain, _gain, lambda _: torch.qint8, axis=-1, div_mode=False
    ),
    "copy": _on_rows(Tensor.copy_, _same),
    "arithmetic": _on_rows(torch.mul, _same),
    "compare": _on_rows(torch.maximum, _same),
    "concat": _on_rows(lambda *rows: torch.cat(rows), _same),
    "slice": _on_rows(lambda rows: rows[:, :_WIDE].contiguous()),
    "transpose": _on_rows(lambda rows: rows.unflatten(1, (-1, 128)).transpose(0, 1).contiguous()),
    "gather_rows": _on_rows(torch.index_select, lambda _: 0, lambda n: _int32(torch.randperm(n))),
}
"""By the cost table's entry."""
