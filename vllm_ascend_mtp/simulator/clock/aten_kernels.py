"""The kernels that CANN runs for an ATen call."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from vllm_ascend_mtp.simulator import aten
from vllm_ascend_mtp.simulator.clock import forms
from vllm_ascend_mtp.simulator.clock.call import Call, footprint, tensors_in
from vllm_ascend_mtp.simulator.clock.forms import Work

Piece = tuple[str, Work]
"""A kernel: its entry in the cost table, and its work."""

_BY_ENTRY = {
    "copy": "fill zero arange",
    "arithmetic": (
        "add sub rsub mul div floor_divide remainder fmod pow neg abs sign round floor ceil"
        " cos erf exp log log1p reciprocal rsqrt sin sqrt tanh sigmoid silu softplus gelu relu"
        " bitwise_and bitwise_or bitwise_xor bitwise_not logical_and logical_or logical_not"
    ),
    "compare": (
        "eq ne lt le gt ge isnan isposinf isneginf maximum minimum where masked_fill"
        " clamp clamp_min clamp_max nan_to_num tril triu"
    ),
    "concat": "cat stack",
    "slice": "repeat",
    "transpose": "flip repeat_interleave",
    "pad": "constant_pad_nd",
    "index": "index",
    "gather_rows": "index_select embedding",
    "gather_elements": "gather",
    "index_put": "index_put index_put_impl",
    "index_fill": "index_fill",
    "scatter_rows": "index_add index_copy npu_scatter_nd_update",
    "scatter_elements": "scatter scatter_add",
    "layer_norm": "native_layer_norm",
    "random": "uniform normal exponential random bernoulli",
    "host_copy": "local_scalar_dense",
    "matmul_bf16": "mm bmm mv addmm addmv baddbmm convolution",
    "reduce": "sum mean amax amin all any logsumexp",
    "argmax": "argmax argmin max min",
    "softmax": "softmax log_softmax",
    "cumsum": "cumsum",
    "sort": "sort",
    "top_k": "topk",
}
_ENTRIES = {name: entry for entry, names in _BY_ENTRY.items() for name in names.split()}
_ALONG_AN_AXIS = ("reduce", "argmax", "softmax", "cumsum", "sort", "top_k")
_UPDATES = ("values", "source", "updates", "index")
_OVERWRITTEN = ("fill", "zero")
_SMALL_REDUCTION = 4096


def aten_kernels(operator: str, overload: str, call: Call) -> list[Piece]:
    name, operands = call.name.strip("_"), tensors_in(list(call.arguments.values()))
    written = [call[key] for key in ("out", "self", "input") if key in call.arguments]
    out = next(iter(call.results + tensors_in(written) + operands), None)
    if out is None or out.numel() == 0:
        return []
    ai_cpu = _on_ai_cpu(operator, overload, call)
    pieces = _copy(call) if name == "copy" else list(_compute(name, call, out))
    if any("strided view" not in kernel for kernel in ai_cpu) and _ENTRIES.get(name) != "random":
        main = 0 if name == "copy" else len(list(_preparations(name, call)))
        entry = "ai_cpu_sort" if name == "sort" else "ai_cpu"
        is_known = "not in the table" not in ai_cpu[0]
        pieces[main] = (entry, pieces[main][1]) if is_known else pieces[main]
    if any("strided view" in kernel for kernel in ai_cpu):
        pieces[-1] = ("ai_cpu_view_copy", pieces[-1][1])
    return pieces


def rows_of(tensor: Tensor, size: float, half_flops: float = 0.0) -> Work:
    width = tensor.shape[-1] if tensor.dim() else 1
    return Work(size, half_flops, tensor.numel() / max(width, 1), width)


def made_contiguous(tensor: Tensor) -> Iterator[Piece]:
    """An aclnn call copies a strided operand first, and copies a result into a strided target."""
    if not tensor.is_contiguous():
        sizes = zip(tensor.shape, tensor.stride(), strict=True)
        strides = [stride for size, stride in sizes if size > 1 and stride]
        in_order = strides == sorted(strides, reverse=True)
        entry = "slice" if in_order else "transpose"
        yield entry, rows_of(tensor, footprint(tensor) + tensor.nbytes)


def as_matrix(tensor: Tensor) -> Iterator[Piece]:
    """A matmul reads a transposed matrix without copying it."""
    if tensor.dim() < 2 or not tensor.mT.is_contiguous():
        yield from made_contiguous(tensor)


def _cast(tensor: Tensor, dtype: torch.dtype) -> Iterator[Piece]:
    if tensor.dtype != dtype:
        yield "copy", rows_of(tensor, tensor.nbytes + tensor.numel() * dtype.itemsize)


def _copy(call: Call) -> list[Piece]:
    target, source = call["self"], call["src"]
    pieces = []
    if isinstance(source, Tensor):
        source = source if source.numel() >= target.numel() else source.expand_as(target)
        pieces += [*made_contiguous(source), *_cast(source, target.dtype)]
    pieces += made_contiguous(target)
    return pieces or [("copy", rows_of(target, 2 * target.nbytes))]


def _compute(name: str, call: Call, out: Tensor) -> Iterator[Piece]:
    yield from _preparations(name, call)
    entry, size = _ENTRIES.get(name, "unknown"), sum(call.bytes.values())
    if entry in _ALONG_AN_AXIS:
        yield from _along_an_axis(entry, call, out, size)
    elif entry == "matmul_bf16":
        yield _product(call, out, size)
    elif entry in ("scatter_rows", "index_put", "scatter_elements"):
        keys = ("index",) if entry == "scatter_elements" else _UPDATES
        updates = tensors_in([call.arguments.get(key) for key in keys])[0]
        work = rows_of(updates if updates.dim() > 1 else updates.reshape(-1, 1), size)
        # Each index moves one whole slice, however many axes that has.
        yield entry, work._replace(rows=len(updates)) if entry == "scatter_rows" else work
        if call.results:
            yield "copy", rows_of(out, 2 * out.nbytes)
    elif name in ("where", "masked_fill") and _masks_rows(call, out):
        yield "mask_rows", rows_of(out, size)
    else:
        yield entry, rows_of(out, size)
    if entry == "pad":
        yield "memset", rows_of(out, out.nbytes)
    if entry == "arithmetic" and (dtype := _promoted(call)):
        yield from _cast(out, dtype)
    if not call.results:
        yield from made_contiguous(out)


def _preparations(name: str, call: Call) -> Iterator[Piece]:
    if name in _OVERWRITTEN:
        return
    contiguous = as_matrix if _ENTRIES.get(name) == "matmul_bf16" else made_contiguous
    for key, value in call.arguments.items():
        if key != "out":
            for tensor in tensors_in(value):
                yield from contiguous(tensor)
    if dtype := _promoted(call):
        for tensor in tensors_in([call["self"], call["other"]]):
            yield from _cast(tensor, dtype)
    elif name in ("sum", "cumsum") and call.results:
        yield from _cast(call["self"], call.results[0].dtype)


def _promoted(call: Call) -> torch.dtype | None:
    other = call.arguments.get("other")
    return None if other is None else torch.result_type(call["self"], other)


def _masks_rows(call: Call, out: Tensor) -> bool:
    mask = call["condition" if "condition" in call.arguments else "mask"]
    return 1 < mask.numel() < out.numel()


def _product(call: Call, out: Tensor, size: float) -> Piece:
    entry = "matmul_fp32" if out.dtype == torch.float32 else "matmul_bf16"
    right = tensors_in([value for key, value in call.arguments.items() if key != "out"])[-1]
    if call.name == "convolution":
        inner, columns = call["weight"][0].numel(), len(call["weight"])
    else:
        inner, columns = right.shape[-2:] if right.dim() > 1 else (len(right), 1)
    groups = len(out) if "bmm" in call.name else 1
    return entry, forms.product(size, out.numel() / columns, inner, columns, False, groups)


def _along_an_axis(entry: str, call: Call, out: Tensor, size: float) -> Iterator[Piece]:
    source, axes = call["self"], call.arguments.get("dim")
    axes = [axes] if isinstance(axes, int) else axes
    width = math.prod(source.shape[axis] for axis in axes) if axes and source.dim() else None
    width = max(width or source.numel(), 1)
    if entry == "argmax" and call.name in ("max", "min") and not axes:
        entry = "reduce"
    if entry == "reduce" and source.numel() > _SMALL_REDUCTION:
        entry = "reduce_wide"
    yield entry, Work(size, 0, source.numel() / width, width)
    if entry in ("argmax", "sort", "top_k"):  # The kernels give int32 indices.
        yield "copy", rows_of(out, 12 * out.numel())


def _on_ai_cpu(operator: str, overload: str, call: Call) -> list[str]:
    values = [_off_the_host(value) for value in call.arguments.values()]
    return aten.verdict_on(operator, overload, values).ai_cpu


def _off_the_host(value: Any) -> Any:
    """Replace an observer's host views with meta tensors, since `verdict_on` skips CPU tensors."""
    if isinstance(value, Tensor):
        return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device="meta")
    return [_off_the_host(item) for item in value] if isinstance(value, list) else value
