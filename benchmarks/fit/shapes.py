"""The entry and the work of a measured kernel, from the name and shapes that its profile gives.

Most profiles give no dtypes. Rows as wide as a vocabulary are taken as fp32, other wide tensors as
bf16, and tiny ones as four bytes an element.
"""

import math
from collections.abc import Callable

from vllm_ascend_mtp.simulator.clock import forms
from vllm_ascend_mtp.simulator.clock.forms import Work

Shape = tuple[int, ...]
Priced = tuple[str, Work]

_ITEM_BYTES = {"fp16": 2, "bf16": 2, "fp32": 4, "int32": 4, "int64": 8}
_VOCABULARY = 100_000
# By entry: the kernels, and the bytes moved for each element of the first input, in its own size.
_PASSES = {
    "copy": ("Cast TensorMove Fill ZerosLike BroadcastTo", 2),
    "slice": ("Slice AsStrided Tile", 1),
    "transpose": ("Transpose TransData RepeatInterleave", 2),
    "concat": ("ConcatD", 4),
    "pad": ("PadV3", 2),
    "memset": ("MemSet", 1),
    "reduce": ("ReduceSum", 1),
    "index_fill": ("IndexFill", 2),
    "rms_norm": ("RmsNorm rms_norm", 2),
    "add_rms_norm": ("AddRmsNormBias", 4),
    "norm_quant": ("AddRmsNormDynamicQuant", 3.5),
    "layer_norm": ("LayerNormV3", 2),
    "dynamic_quant": ("DynamicQuant dynamic_quant", 1.5),
    "static_quant": ("AscendQuantV2", 1.5),
    "swiglu": ("SwiGlu", 1.5),
    "swiglu_quant": ("dequant_swiglu_quant", 1.125),
    "gating": ("MoeGatingTopK", 2),
    "rope": ("InterleaveRope", 2),
    "norm_rope_cache": ("KvRmsNormRopeCache", 2),
    "softmax": ("SoftmaxV2 softmax", 2),
    "sort": ("Sort", 3),
    "top_k_top_p": ("ApplyTopKTopPCustom", 3),
    "argmax": ("ArgMaxV2 arg_max", 1),
    "top_k": ("top_k", 1),
}
_ONE_INPUT = {
    kernel: (entry, passes)
    for entry, (kernels, passes) in _PASSES.items()
    for kernel in kernels.split()
}
_POINTWISE = {
    kernel: entry
    for entry, kernels in {
        "arithmetic": "Add Sub Mul Muls RealDiv Neg Log FloorMod LogicalAnd LogicalNot",
        "compare": "Equal NotEqual Less Greater GreaterEqual SelectV2 MaskedFill ClipByValueV2",
    }.items()
    for kernel in kernels.split()
}


def parse(text: str) -> list[Shape]:
    parts = text.replace("N/A", "").split(";")
    return [tuple(int(size) for size in part.split(",") if size) for part in parts]


def _item_bytes(shape: Shape, dtypes: str) -> int:
    if stated := _ITEM_BYTES.get(dtypes.split(";")[0].rstrip("?")):
        return stated
    return 2 if len(shape) > 1 and 64 <= shape[-1] < _VOCABULARY else 4


def _rows(shape: Shape, size: float) -> Work:
    return Work(size, 0, math.prod(shape[:-1]), math.prod(shape[-1:]))


def describe(kernel: str, text: str, dtypes: str = "", note: str = "") -> Priced | None:
    """None if the cost table has no such kernel."""
    if kernel not in {*_ONE_INPUT, *_POINTWISE, *_RULES}:
        return None
    shapes = parse(text)
    if kernel in _RULES:
        return _RULES[kernel](kernel, shapes, _item_bytes(shapes[0], dtypes), note)
    largest = max(shapes, key=math.prod) if kernel in _POINTWISE else shapes[0]
    size = math.prod(largest) * _item_bytes(largest, dtypes)
    if kernel in _ONE_INPUT:
        entry, passes = _ONE_INPUT[kernel]
        return entry, _rows(largest, passes * size)
    masks = kernel in ("SelectV2", "MaskedFill")
    by_row = masks and any(len(shape) > 1 and shape[-1] == 1 for shape in shapes)
    passes = 1 + shapes.count(largest)
    return "mask_rows" if by_row else _POINTWISE[kernel], _rows(largest, passes * size)


def matmul(entry: str, rows: float, inner: int, columns: int, groups: float = 1) -> Priced:
    item = 2 if entry.endswith("bf16") else 1
    written = 0.5 if entry == "grouped_swiglu" else 2
    size = item * inner * (rows + groups * columns) + written * rows * columns
    return entry, forms.product(size, rows, inner, columns, item == 1, groups)


_PRODUCTS = {
    **dict.fromkeys(("MatMulV2", "MatMulV3"), "matmul_bf16"),
    **dict.fromkeys(("BatchMatMulV2", "TransposeBatchMatMul"), "matmul_bf16"),
    **dict.fromkeys(("QuantBatchMatmulV3", "quant_matmul"), "matmul_int8"),
    "GroupedMatmul": "grouped_int8",
    "GroupedMatmulSwigluQuant": "grouped_swiglu",
    "grouped_matmul": "grouped_bf16",
}


def _product(kernel: str, shapes: list[Shape], item: int, note: str) -> Priced:
    """A weight's size gives its columns, whichever its layout."""
    left, weight = shapes[:2]
    entry, inner = _PRODUCTS[kernel], left[-1]
    groups = weight[0] if len(weight) in (3, 5) else 1
    return matmul(entry, math.prod(left[:-1]), inner, math.prod(weight) // groups // inner, groups)


def _gather(kernel: str, shapes: list[Shape], item: int, note: str) -> Priced:
    picked = shapes[-1] if kernel == "Index" else shapes[1]
    shape = (*picked, *shapes[0][1:])
    return "index" if kernel == "Index" else "gather_rows", _rows(
        shape, 2 * item * math.prod(shape)
    )


def _by_index(entry: str, position: int) -> Callable[..., Priced]:
    def rule(kernel: str, shapes: list[Shape], item: int, note: str) -> Priced:
        shape = shapes[position]
        return entry, _rows(shape if shape[1:] else (*shape, 1), 2 * item * math.prod(shape))

    return rule


def _cache_write(kernel: str, shapes: list[Shape], item: int, note: str) -> Priced:
    parts = shapes[:2] if kernel == "ReshapeAndCacheNdKernel" else shapes[:1] * 2
    return "cache_write", Work(2 * item * sum(map(math.prod, parts)), rows=shapes[0][0])


def _latent_attention(kernel: str, shapes: list[Shape], item: int, note: str) -> Priced:
    """The benchmark's values are a tensor of their own, so they are read beside the keys."""
    query, rope, key = shapes[:3]
    axis = 1 if "BSND" in note else 2
    pairs = forms.scored_pairs(query[axis], key[axis], "is_causal=True" in note)
    width = 2 * math.prod(query) + math.prod(rope)
    size = item * (math.prod(query) + sum(map(math.prod, shapes)))
    return "latent_attention", Work(size, 2 * width * pairs / query[axis])


def _prompt_attention(kernel: str, shapes: list[Shape], item: int, note: str) -> Priced:
    """Equal prompts. The last one listed is padding, as the tokens divide only without it."""
    (tokens, heads, width), prompts = shapes[0], shapes[-1][0] - 1
    pairs = prompts * forms.scored_pairs(tokens / prompts, tokens / prompts, True)
    size = 2 * item * (math.prod(shapes[0]) + math.prod(shapes[1]))
    return "attention", Work(size, 4 * pairs * heads * width)


def _sparse_attention(kernel: str, shapes: list[Shape], item: int, note: str) -> Priced:
    tokens, keys = math.prod(shapes[3][:-1]), shapes[3][-1]
    queries = math.prod(shapes[0][:-1])
    size = item * (tokens * keys * 576 + queries * (576 + 512))
    return "sparse_attention", Work(size, 2 * queries * keys * (576 + 512), tokens, keys)


def _indexer(kernel: str, shapes: list[Shape], item: int, note: str) -> Priced:
    context = int(note.removeprefix("ctx ").replace("k", "000"))
    query, (requests,) = shapes[0], shapes[3]
    size = item * requests * context * query[-1]
    return "indexer", Work(size, 2 * math.prod(query) * context, query[0], context)


def _prolog(kernel: str, shapes: list[Shape], item: int, note: str) -> Priced:
    tokens, weights = math.prod(shapes[0][:-1]), sum(map(math.prod, shapes[1:5]))
    size = item * (weights + math.prod(shapes[0]) + tokens * shapes[3][0] * 576)
    return "prolog", Work(size, 2 * tokens * weights)


_RULES: dict[str, Callable[..., Priced]] = {
    **dict.fromkeys(_PRODUCTS, _product),
    **dict.fromkeys(("Index", "GatherV2", "GatherV3"), _gather),
    **dict.fromkeys(("ReshapeAndCacheNdKernel", "ScatterPaKvCache"), _cache_write),
    **dict.fromkeys(("GatherElementsV2", "gather"), _by_index("gather_elements", 1)),
    **dict.fromkeys(("ScatterElementsV2", "scatter"), _by_index("scatter_elements", 1)),
    "IndexPutV2": _by_index("index_put", 1),
    "ScatterNdUpdate": _by_index("scatter_rows", 2),
    "mla": _latent_attention,
    "FusedInferAttentionScore": _prompt_attention,
    "SparseFlashAttention": _sparse_attention,
    "sparse_flash_attention": _sparse_attention,
    "LightningIndexer": _indexer,
    "mla_prolog": _prolog,
}
