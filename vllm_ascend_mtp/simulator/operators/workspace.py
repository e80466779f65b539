"""The device memory that attention and the chunked delta rule work in, on 24 cube cores.

The sizes are those of CANN ops-transformer, attention/common/op_host/arch22/fia_tiling_nonquant.cpp
and fia_tiling_nonquant_mla.cpp, of fused_infer_attention_score_tiling.cpp for plain TND, and of
chunk_gated_delta_rule_tiling.cpp.
"""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from vllm_ascend_mtp.simulator import runtime
from vllm_ascend_mtp.simulator.operators.attention_contract import AttentionCall
from vllm_ascend_mtp.simulator.operators.cache import LATENT_DIM
from vllm_ascend_mtp.simulator.operators.contract import align
from vllm_ascend_mtp.simulator.operators.delta_rule_chunked import CHUNK

_ATTENTION = "npu_fused_infer_attention_score_v2"
_QUERY = f"_{_ATTENTION}_get_max_workspace"
_DELTA_RULE = "npu_chunk_gated_delta_rule"
_CORES = 24
_LIBRARY_BYTES = 16 << 20
_SPLIT_FUSE_BYTES = _LIBRARY_BYTES + _CORES * 128 * 512 * 48
# The device writes its poison to every page of a smaller buffer.
_SMALLEST_UNTOUCHED = 32 << 20


def most_bytes(call: AttentionCall) -> int:
    """Enough for any batch and any lengths: about 131 MB at DeepSeek's and GLM's head sizes.

    For int8 it is enough only for this call's number of queries per request.
    """
    if call.int8:
        return _int8_bytes(call.heads * call.query_sizes.get("S", 256))
    return _SPLIT_FUSE_BYTES if call.split_fuse else _tiled_bytes(call.head_dim, 512, 512)


def _int8_bytes(rows: int) -> int:
    """As `CalcWorkSpace` in incre_flash_attention_tiling.cpp, less a few kilobytes a core."""
    scores_and_outputs = 14 * LATENT_DIM * min(rows, 256)
    partial_results = 4 * 128 * (LATENT_DIM + 16)
    return _LIBRARY_BYTES + 2 * _CORES * (scores_and_outputs + partial_results)


def _tiled_bytes(head_dim: int, rows: int, keys: int) -> int:
    """For `rows` of queries that share a key head, over tiles of `keys`, split across cores."""
    absorbed, width = head_dim == LATENT_DIM, align(head_dim, 32)
    most_rows = 256 if absorbed else 512
    rows = min(align(rows, 16) if absorbed else rows, most_rows)
    scores = 6 * min(rows * keys, most_rows * 512)
    outputs = 8 * (rows * width + absorbed * most_rows)
    partial_results = 4 * most_rows * (width + 16)
    return _LIBRARY_BYTES + 2 * _CORES * (scores + outputs + partial_results)


def _eager_bytes(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    input_layout: str = "BSH",
    num_query_heads: int = 1,
    num_key_value_heads: int = 0,
    query_rope: Tensor | None = None,
    **_: Any,
) -> int:
    """The most that a call of these shapes takes, whatever its lengths."""
    if input_layout == "TND" and query_rope is None and key.shape == value.shape:
        return _SPLIT_FUSE_BYTES
    sizes = dict(zip(input_layout.partition("_")[0], query.shape, strict=True))
    head_dim = sizes.get("D") or sizes["H"] // num_query_heads
    group = num_query_heads // (num_key_value_heads or num_query_heads)
    decodes = sizes.get("S", 17) <= 16 and head_dim != LATENT_DIM
    keys = 8192 >> min(group // 5, 2) if decodes else 512
    return _tiled_bytes(head_dim, group * sizes.get("S", len(query)), keys)


def _delta_rule_bytes(*tokens: Tensor, initial_state: Tensor, **_: Any) -> int:
    """A core takes two chunks at a time, so the number of tokens does not matter."""
    heads, value_width, key_width = initial_state.shape[1:]
    between_stages = heads * 2 * CHUNK * (1 + 3 * key_width + 2 * value_width + CHUNK)
    first_stage = 4 * CHUNK * (2 * CHUNK + 3 * key_width + value_width)
    masks = 4 * CHUNK * CHUNK
    floats = _CORES * (between_stages + first_stage + masks) + initial_state.numel()
    return _LIBRARY_BYTES + 4 * floats


def _in_a_workspace(name: str, size_of: Callable[..., int]) -> Callable[..., Any]:
    """The binding takes the workspace from the device's allocator for the length of the call."""

    @runtime.own_time
    def call(keys: torch._C.DispatchKeySet, *args: Tensor, **kwargs: Any) -> Any:
        below = keys.remove(torch._C.DispatchKey.BackendSelect)
        results = getattr(torch.ops.npu, name).default.redispatch(below, *args, **kwargs)
        if args[0].device.type == "npu":
            size = max(size_of(*args, **kwargs), _SMALLEST_UNTOUCHED)
            _untouched(size, torch.uint8, args[0].device)
        return results

    return call


@runtime.own_time
def _allocate_most(*args: Tensor, **kwargs: Any) -> Tensor:
    def on_meta(tensor: Tensor) -> Tensor:
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")

    shapes, options = tree_map_only(Tensor, on_meta, (args, kwargs))
    wanted = getattr(torch.ops.npu, _QUERY)(*shapes, **options)
    return _untouched(len(wanted), wanted.dtype, args[0].device)


def _untouched(count: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Device memory that costs the host no pages.

    A graph's pool would poison every page at each replay, and only the capturing thread uses it.
    """
    allocate = partial(torch.empty, count, dtype=dtype, device=device)
    if not torch.get_device_module(device).is_current_stream_capturing():
        return allocate()
    with ThreadPoolExecutor(1) as outside_the_pool:
        return outside_the_pool.submit(allocate).result()


_library = torch.library.Library("npu", "IMPL")
for _name, _size_of in ((_ATTENTION, _eager_bytes), (_DELTA_RULE, _delta_rule_bytes)):
    _library.impl(_name, _in_a_workspace(_name, _size_of), "BackendSelect", with_keyset=True)
_library.impl(_QUERY, _allocate_most, "PrivateUse1")
