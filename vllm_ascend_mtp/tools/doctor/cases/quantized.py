"""Int8 and int4 products, on weights that are laid out as at load."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
import torch_npu
from torch import Tensor
from torch.nn import Parameter

from vllm_ascend_mtp.moe.experts import Experts, matrices, swiglu_to_int8
from vllm_ascend_mtp.moe.routing import sort_by_expert
from vllm_ascend_mtp.quantization.formats import to_nd, to_nz
from vllm_ascend_mtp.tools.doctor.case import Case, Inputs, Outputs, Weights, half

_TOKENS, _EXPERTS, _WIDTH = 8, 4, 256
_STEP, _OFFSET, _EPSILON = 1 / 32, 3, 1e-6
_USE_ND = """Try --additional-config '{"weight_nz_mode": 0}', or upgrade CANN."""

Pair = tuple[Tensor, Tensor]


def int8_matrix(*shape: int) -> Pair:
    """`[..., out, in]` int8 weights, with `[..., out]` scales that keep an input's magnitude."""
    scale = (1 + torch.rand(shape[:-1])) / (110 * shape[-1] ** 0.5)
    return torch.randint(-127, 128, shape, dtype=torch.int8), scale


def _linear(name: str, run: Callable[..., Outputs], then: Callable[[Tensor], Tensor]) -> Case:
    def inputs(_: int) -> Inputs:
        layer = Weights(int8_matrix(_WIDTH, _WIDTH), lambda w, scale: (to_nz(w.T), scale))
        return {"x": half(_TOKENS, _WIDTH).clamp(-3.5, 3.5), "layer": layer}

    def reference(x: Tensor, layer: Pair) -> Outputs:
        return then(x @ layer[0].float().T * layer[1])

    return Case(
        f"int8 linear layer, {name}", inputs, run, reference, remedy=_USE_ND, rounds_to_int8=True
    )


def _dynamic(x: Tensor, layer: Pair) -> Outputs:
    rows, scales = torch_npu.npu_dynamic_quant(x)
    return torch_npu.npu_quant_matmul(rows, *layer, pertoken_scale=scales, output_dtype=x.dtype)


def _static(x: Tensor, layer: Pair) -> Outputs:
    weight, scale = layer
    reciprocal, offset = (x.new_full((_WIDTH,), each) for each in (1 / _STEP, _OFFSET))
    rows = torch_npu.npu_quantize(x, reciprocal, offset, torch.qint8, axis=-1, div_mode=False)
    offsets = offset.to(torch.int8)[None]
    bias = -torch_npu.npu_quant_matmul(offsets, weight, scale, output_dtype=torch.int32)[0]
    return torch_npu.npu_quant_matmul(rows, weight, scale * _STEP, bias=bias, output_dtype=x.dtype)


def _fused_swiglu(x: Tensor, layer: Pair) -> Outputs:
    rows, scales = torch_npu.npu_dynamic_quant(x)
    products = torch_npu.npu_quant_matmul(rows, *layer, output_dtype=torch.int32)
    rows, scales = swiglu_to_int8(products, layer[1][None], scales)
    return (rows * scales[:, None]).to(x.dtype)


def _swiglu(x: Tensor) -> Tensor:
    gate, up = x.chunk(2, -1)
    return F.silu(gate) * up


def _norm_to_int8(x: Tensor, residual: Tensor, gain: Tensor) -> Outputs:
    rows, _, total, scales, _ = torch_npu.npu_add_rms_norm_dynamic_quant(
        x, residual, gain, epsilon=_EPSILON, output_mask=[True, False]
    )
    return (rows * scales[:, None]).to(x.dtype), total


def _norm(x: Tensor, residual: Tensor, gain: Tensor) -> Outputs:
    return F.rms_norm(x + residual, gain.shape, gain, _EPSILON), x + residual


def _norm_inputs(_: int) -> Inputs:
    return {"x": half(_TOKENS, _WIDTH), "residual": half(_TOKENS, _WIDTH), "gain": half(_WIDTH)}


def _experts(bits: int) -> Case:
    def prepare(*tensors: Tensor) -> Experts:
        up, up_scale, down, down_scale = (Parameter(t, requires_grad=False) for t in tensors)
        build = partial(matrices, dtype=torch.bfloat16, nz_mode=1)
        return Experts(build(up, up_scale), build(down, down_scale))

    def stack(outputs: int) -> Pair:
        levels, scale = int8_matrix(_EXPERTS, outputs, _WIDTH)
        return (levels, scale) if bits == 8 else (levels[:, ::2].contiguous(), 16 * scale)

    def inputs(_: int) -> Inputs:
        experts = Weights((*stack(2 * _WIDTH), *stack(_WIDTH)), prepare)
        ids = torch.randint(_EXPERTS, (_TOKENS, 1), dtype=torch.int32)
        return {"x": half(_TOKENS, _WIDTH), "ids": ids, "experts": experts}

    def run(x: Tensor, ids: Tensor, experts: Experts) -> Outputs:
        rows, row_of_choice, counts, scales = sort_by_expert(x, ids, _EXPERTS, [0, _EXPERTS], True)
        return experts(rows, scales, counts).index_select(0, row_of_choice)

    def reference(x: Tensor, ids: Tensor, experts: tuple[Tensor, ...]) -> Outputs:
        def multiply(rows: Tensor, levels: Tensor, scale: Tensor) -> Tensor:
            if bits == 4:
                levels = torch.stack([levels << 4 >> 4, levels >> 4], dim=2).flatten(1, 2)
            return torch.einsum("ti,toi->to", rows, (levels * scale[..., None])[ids[:, 0]])

        return multiply(_swiglu(multiply(x, *experts[:2])), *experts[2:])

    return Case(f"int{bits} experts", inputs, run, reference, rounds_to_int8=True)


CASES = [
    Case(
        "NZ format, there and back",
        lambda _: {"weight": int8_matrix(_WIDTH, 96)[0]},
        lambda weight: to_nd(to_nz(weight)),
        lambda weight: weight,
        graphs=(),
        remedy=_USE_ND,
    ),
    Case(
        "NZ format, rewritten in place",
        lambda _: {name: int8_matrix(_EXPERTS, _WIDTH, 96)[0] for name in ("old", "new")},
        lambda old, new: to_nd(to_nz(old).copy_(to_nz(new))),
        lambda old, new: new,
        graphs=(),
        remedy=_USE_ND,
    ),
    _linear("dynamic", _dynamic, lambda out: out),
    _linear("static", _static, lambda out: out),
    _linear("with SwiGLU", _fused_swiglu, _swiglu),
    Case("RMS norm of a sum, to int8", _norm_inputs, _norm_to_int8, _norm, rounds_to_int8=True),
    _experts(8),
    _experts(4),
]
