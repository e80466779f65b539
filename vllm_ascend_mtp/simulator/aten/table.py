"""Which ATen calls CANN runs on the AI cores of an A2 or A3. The rest go to the AI CPU.

op-plugin turns each operator into the aclnn call of its name. A source here is the folder of
hicann/ops-math or hicann/ops-nn whose `op_api` files then choose the kernel. CANN 9.1.0 and the
newest revision agree on every entry.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass

import torch

from vllm_ascend_mtp.simulator.aten import layouts
from vllm_ascend_mtp.simulator.aten.call import (
    Call,
    accumulated,
    as_float,
    first,
    output,
    promoted,
    quotient,
)

BOOL, UINT8, INT8 = {torch.bool}, {torch.uint8}, {torch.int8}
INT16, INT32, INT64 = {torch.int16}, {torch.int32}, {torch.int64}
FLOATS = {torch.float32, torch.float16, torch.bfloat16}
WIDE = FLOATS | INT32 | INT64
NUMBERS = WIDE | INT8 | UINT8
BITS = BOOL | INT16 | INT32 | INT64
ALL = NUMBERS | BOOL | INT16
NEVER: set[torch.dtype] = set()


@dataclass(frozen=True)
class Entry:
    # Names omit outer underscores, and the overload unless it runs a different kernel.
    names: str
    source: str
    on_cores: Collection[torch.dtype]
    dtype: Callable[[Call], torch.dtype] = first
    # Returns a reason if the call runs on the AI CPU although its dtype is in `on_cores`.
    exception: Callable[[Call], str | None] | None = None
    refuses: Collection[torch.dtype] = ()


def _float_only(names: str, source: str) -> Entry:
    return Entry(names, source, FLOATS, as_float)


_FLOAT_FUNCTIONS = "cos erf exp log log1p nan_to_num reciprocal rsqrt sin sqrt tanh"
_TABLE = [
    # Arithmetic
    Entry("add", "ops-math/math/add", NUMBERS | BOOL, promoted),
    Entry("sub rsub", "ops-math/math/sub", NUMBERS | BOOL, promoted),
    Entry("mul", "ops-math/math/mul", NUMBERS | BOOL, promoted),
    Entry("div", "ops-math/math/div", NUMBERS - INT64, quotient),
    Entry("floor_divide", "ops-math/math/floor_div", NUMBERS, promoted),
    Entry("remainder", "ops-math/math/floor_mod", WIDE, promoted),
    Entry("fmod", "ops-math/math/mod", NUMBERS - INT64, promoted),
    Entry("pow", "ops-math/math/pow", NUMBERS - INT64, promoted),
    Entry("neg", "ops-math/math/neg", WIDE | INT8),
    Entry("abs", "ops-math/math/abs", WIDE),
    Entry("sign", "ops-math/math/sign", FLOATS | INT32),
    Entry("round", "ops-math/math/round", FLOATS | INT32),
    Entry("floor", "ops-math/math/floor", FLOATS),
    Entry("ceil", "ops-math/math/ceil", FLOATS),
    Entry("maximum", "ops-math/math/maximum", WIDE | INT8 | BOOL, promoted),
    Entry("minimum", "ops-math/math/minimum", WIDE | INT8 | BOOL, promoted),
    Entry("clamp clamp_min clamp_max", "ops-math/conversion/clip_by_value_v2", WIDE),
    *(_float_only(name, f"ops-math/math/{name}") for name in _FLOAT_FUNCTIONS.split()),
    # Comparisons and logic. PyTorch builds isinf and isfinite from these, and isnan is `x != x`.
    Entry("eq", "ops-math/math/equal", NUMBERS | BOOL, promoted),
    Entry("ne isnan", "ops-math/math/not_equal", NUMBERS | BOOL, promoted),
    Entry("lt", "ops-math/math/less", NUMBERS | BOOL, promoted),
    Entry("le", "ops-math/math/less_equal", NUMBERS | BOOL, promoted),
    Entry("gt", "ops-math/math/greater", NUMBERS, promoted),
    Entry("ge", "ops-math/math/greater_equal", NUMBERS, promoted),
    _float_only("isposinf", "ops-math/math/is_pos_inf"),
    _float_only("isneginf", "ops-math/math/is_neg_inf"),
    Entry("bitwise_and", "ops-math/math/bitwise_and", BITS, promoted),
    Entry("bitwise_or", "ops-math/math/bitwise_or", BITS, promoted),
    Entry("bitwise_xor", "ops-math/math/bitwise_xor", BITS, promoted),
    Entry("bitwise_not", "ops-math/math/invert", BOOL | INT16),
    Entry("bitwise_left_shift lshift ilshift", "ops-math/math/left_shift", NEVER, promoted),
    Entry("bitwise_right_shift rshift irshift", "ops-math/math/right_shift", NEVER, promoted),
    # These cast to bool first, which has no kernel on the cores from uint8 or int16.
    *(
        Entry(name, f"ops-math/math/{name}", ALL - UINT8 - INT16)
        for name in ("logical_and", "logical_or", "logical_not")
    ),
    Entry("all", "ops-math/math/reduce_all", ALL - UINT8 - INT16),
    Entry("any", "ops-math/math/reduce_any", ALL - UINT8 - INT16),
    Entry("where", "ops-math/math/select", NUMBERS | BOOL, promoted),
    Entry("masked_fill", "ops-math/conversion/masked_fill", ALL - INT64, refuses=UINT8 | INT16),
    # Reductions and order
    Entry("sum", "ops-math/math/reduce_sum", WIDE | BOOL, accumulated),
    Entry("mean", "ops-math/math/reduce_mean", FLOATS),
    Entry("cumsum", "ops-math/math/cumsum", FLOATS | INT32, accumulated, refuses=BOOL),
    Entry("amax max", "ops-math/math/reduce_max", NUMBERS | BOOL),
    Entry("amin min", "ops-math/math/reduce_min", NUMBERS | BOOL),
    Entry(
        "max.dim max.dim_max min.dim min.dim_min",
        "ops-math/math/arg_max_with_value and arg_min_with_value",
        ALL,
        refuses=UINT8 | INT8 | INT16 | INT32,
    ),
    Entry("argmax", "ops-math/math/arg_max_v2", WIDE),
    Entry("argmin", "ops-math/math/arg_min", ALL),
    _float_only("logsumexp", "ops-math/math/reduce_log_sum_exp"),
    Entry("sort", "ops-math/math/sort", FLOATS),
    Entry("topk", "ops-math/math/topk", FLOATS),
    Entry("searchsorted", "ops-math/math/search_sorted", NEVER),
    # Creating and copying tensors
    Entry("copy", "ops-math/math/cast", ALL | {torch.float64}, exception=layouts.cast),
    Entry("fill", "ops-math/conversion/fill", WIDE | INT8 | BOOL),
    Entry("zero", "ops-math/math/zero_op", NUMBERS | BOOL),
    Entry("arange", "ops-math/math/range", WIDE, output),
    Entry("cat", "ops-math/conversion/concat_d", ALL),
    Entry("stack", "ops-math/conversion/pack", ALL),
    Entry("repeat", "ops-math/math/tile", ALL),
    Entry("repeat_interleave", "ops-nn/index/repeat_interleave", ALL),
    Entry("constant_pad_nd", "ops-math/conversion/pad_v3", FLOATS | INT32 | INT8 | BOOL),
    Entry("tril", "ops-math/conversion/tril", ALL),
    Entry("triu", "ops-math/conversion/triu", ALL),
    Entry("flip", "ops-nn/index/reverse_v2", (WIDE | INT16) - {torch.bfloat16}),
    Entry("local_scalar_dense", "a copy to the host, and no kernel", ALL),
    # Indexing
    Entry("index", "ops-nn/index/index", NUMBERS | BOOL, exception=layouts.index),
    Entry(
        "index_put index_put_impl",
        "ops-nn/index/index_put_v2",
        NUMBERS | BOOL,
        exception=layouts.index_put,
    ),
    Entry("index_select embedding", "ops-nn/index/gather_v2", ALL),
    Entry("gather", "ops-nn/index/gather_elements_v2", ALL - BOOL, exception=layouts.gather),
    Entry("index_add", "ops-nn/index/inplace_scatter_add", FLOATS | INT32 | INT16),
    Entry("index_copy", "ops-nn/index/scatter_update", WIDE),
    Entry("index_fill", "ops-nn/index/index_fill_d", ALL, refuses=UINT8 | INT8 | INT16),
    Entry(
        "scatter scatter_add",
        "ops-nn/index/scatter_elements_v2",
        ALL - INT64 - INT16,
        exception=layouts.scatter,
    ),
    Entry("npu_scatter_nd_update", "ops-nn/index/scatter_nd_update", ALL - UINT8),
    Entry("nonzero", "ops-nn/index/non_zero", FLOATS | INT8 | UINT8 | BOOL),
    # Layers
    _float_only("mm bmm mv addmm addmv baddbmm", "ops-nn/matmul"),
    _float_only("convolution", "ops-nn/conv"),
    _float_only("native_layer_norm", "ops-nn/norm/layer_norm_v4"),
    _float_only("softmax", "ops-nn/activation/softmax_v2"),
    _float_only("log_softmax", "ops-nn/activation/log_softmax_v2"),
    _float_only("sigmoid", "ops-nn/activation/sigmoid"),
    _float_only("silu", "ops-nn/activation/swish"),
    _float_only("softplus", "ops-nn/activation/softplus_v2"),
    _float_only("gelu", "ops-nn/activation/gelu"),
    _float_only("relu", "ops-nn/activation/relu"),
]
ENTRIES = {name: entry for entry in _TABLE for name in entry.names.split()}
