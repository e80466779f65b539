"""Writes to, and reads from, the paged KV cache."""

from collections import Counter
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from vllm_ascend_mtp.simulator.operators.contract import (
    FP32,
    HALF,
    INT8,
    INT32,
    INT64,
    Contract,
    undefined,
)
from vllm_ascend_mtp.simulator.operators.norms import normalize
from vllm_ascend_mtp.simulator.operators.quantization import saturate
from vllm_ascend_mtp.simulator.operators.registry import operator, page
from vllm_ascend_mtp.simulator.operators.rope import ROPE_DIM, deinterleave_and_rotate

LATENT_DIM = 512
NO_SLOT = -1
_STRIP_BYTES = 32

_SCATTER_TILING = (
    "CANN ops-transformer, attention/scatter_pa_kv_cache/op_host/scatter_pa_kv_cache_tiling.cpp"
)
_GATHER_KERNEL = (
    "CANN ops-transformer 9.1.0, attention/gather_pa_kv_cache/op_kernel/gather_pa_kv_cache_nd.h"
)

_LATENT_WRITE_OPTIONS = (
    "Tensor? k_rope_scale=None, Tensor? c_kv_scale=None, Tensor? k_rope_offset=None,"
    " Tensor? c_kv_offset=None, Tensor? v=None, float epsilon=1e-5, str cache_mode='Norm',"
    " bool is_output_kv=False"
)


def strips_shape(block_size: int, width: int, dtype: torch.dtype) -> tuple[int, int, int]:
    """A block in the PA_NZ order holds the first 32 bytes of all its tokens, then the next 32."""
    strip = _STRIP_BYTES // dtype.itemsize
    return width // strip, block_size, strip


def by_strips(cache: Tensor) -> Tensor:
    """A `[blocks, size, 1, D]` cache in the PA_NZ order, as `[blocks, size, strips, 32 bytes]`."""
    blocks, block_size, _, width = cache.shape
    return cache.view(blocks, *strips_shape(block_size, width, cache.dtype)).transpose(1, 2)


def write_slots(check: Contract, name: str, slots: Tensor, *writes: tuple[Tensor, Tensor]) -> None:
    """For each (cache, rows), store row i in the flat slot `slots[i]`."""
    blocks, block_size = writes[0][0].shape[:2]
    values = slots.tolist()
    check.indices(name, values, NO_SLOT, blocks * block_size - 1)
    written = [slot for slot in values if slot != NO_SLOT]
    if len(set(written)) != len(written):
        repeated, _ = Counter(written).most_common(1)[0]
        raise check.error(f"{name} must not repeat a slot, got {repeated} more than once")
    kept = None if len(written) == len(values) else (slots != NO_SLOT).nonzero().view(-1)
    targets = (slots if kept is None else slots.index_select(0, kept)).long()
    places = targets // block_size, targets % block_size
    for cache, rows in writes:
        rows = rows.view(len(values), *cache.shape[2:])
        cache.index_put_(places, rows if kept is None else rows.index_select(0, kept))


def blocks_in_use(
    check: Contract, table_row: list[int], start: int, length: int, cache_shape: tuple[int, int]
) -> list[int]:
    """The checked ids of the blocks that hold `length` tokens from the aligned `start` on."""
    blocks, block_size = cache_shape
    stop = (start + length + block_size - 1) // block_size
    check.require(
        stop <= len(table_row),
        "the block table must be {} wide to reach token {}, got {}",
        stop,
        start + length,
        len(table_row),
    )
    ids = table_row[start // block_size : stop]
    check.indices("block ids below the length", ids, 0, blocks - 1)
    return ids


@operator(
    "npu_kv_rmsnorm_rope_cache_v2(Tensor kv, Tensor gamma, Tensor cos, Tensor sin, Tensor index,"
    f" Tensor(a!) k_cache, Tensor(b!) ckv_cache, *, {_LATENT_WRITE_OPTIONS},"
    " int? k_cache_dtype=None, int? ckv_cache_dtype=None) -> (Tensor, Tensor)",
    # v2 is undocumented, and runs the same kernel as v1.
    source=page("npu_kv_rmsnorm_rope_cache"),
)
def kv_rmsnorm_rope_cache_v2(
    check: Contract,
    kv: Tensor,
    gamma: Tensor,
    cos: Tensor,
    sin: Tensor,
    index: Tensor,
    k_cache: Tensor,
    ckv_cache: Tensor,
    c_kv_scale: Tensor | None,
    epsilon: float,
    cache_mode: str,
    is_output_kv: bool,
) -> tuple[Tensor, Tensor]:
    check.simulated("cache_mode", cache_mode, ("PA", "PA_BNSD", "PA_NZ"))
    check.tensor("kv", kv, HALF, (None, 1, None, LATENT_DIM + ROPE_DIM), nonempty=True)
    dtype = (kv.dtype,)
    batch, _, length, _ = kv.shape
    rope_shape, latent_shape = (batch, 1, length, ROPE_DIM), (batch, 1, length, LATENT_DIM)
    check.tensor("gamma", gamma, dtype, (LATENT_DIM,))
    check.tensor("cos", cos, dtype, rope_shape)
    check.tensor("sin", sin, dtype, rope_shape)
    check.tensor("index", index, INT64, (batch * length,))
    check.tensor(
        "k_cache", k_cache, dtype, (None, None, 1, ROPE_DIM), contiguous=True, nonempty=True
    )
    blocks, block_size = k_cache.shape[:2]
    # The docs require a RoPE scale too, but CANN's tiling and kernels accept either scale alone.
    stored, multiple = (dtype, 16) if c_kv_scale is None else (INT8, 32)
    if c_kv_scale is not None:
        check.tensor("c_kv_scale", c_kv_scale, FP32, (LATENT_DIM,))
    check.tensor(
        "ckv_cache", ckv_cache, stored, (blocks, block_size, 1, LATENT_DIM), contiguous=True
    )
    check.require(
        block_size % multiple == 0,
        "the block size must be a multiple of {}, got {}",
        multiple,
        block_size,
        source="CANN ops-transformer, posembedding/kv_rms_norm_rope_cache/docs",
    )
    rope, latent = kv.new_empty(rope_shape), kv.new_empty(latent_shape)
    if check.shapes_only:
        return rope, latent
    latent_in, rope_in = kv.float().split_with_sizes((LATENT_DIM, ROPE_DIM), -1)
    normed = normalize(latent_in, gamma, epsilon)[0]
    latent.copy_(normed)
    rope.copy_(deinterleave_and_rotate(rope_in, cos, sin))
    if cache_mode == "PA_NZ":
        k_cache, ckv_cache = by_strips(k_cache), by_strips(ckv_cache)
    entries = latent if c_kv_scale is None else saturate(normed * c_kv_scale).contiguous()
    write_slots(check, "index", index, (k_cache, rope), (ckv_cache, entries))
    if is_output_kv:
        return rope, latent
    return undefined(kv, rope_shape), undefined(kv, latent_shape)


@operator(
    "npu_kv_rmsnorm_rope_cache(Tensor kv, Tensor gamma, Tensor cos, Tensor sin, Tensor index,"
    f" Tensor k_cache, Tensor ckv_cache, *, {_LATENT_WRITE_OPTIONS})"
    " -> (Tensor, Tensor, Tensor, Tensor)",
    forwards_to=kv_rmsnorm_rope_cache_v2,
)
def kv_rmsnorm_rope_cache(check: Contract, **arguments: Any) -> tuple[Tensor, ...]:
    """Writes and returns the caches, although the schema declares neither."""
    rope, latent = kv_rmsnorm_rope_cache_v2(check, **arguments)
    return arguments["k_cache"], arguments["ckv_cache"], rope, latent


def _check_rows_and_caches(
    check: Contract, key: Tensor, value: Tensor, key_cache: Tensor, value_cache: Tensor
) -> None:
    # Neither operator has a kernel for fp32 on A2 and A3.
    check.tensor("key", key, HALF, (None, None, None), contiguous=True)
    dtype = (key.dtype,)
    check.tensor("value", value, dtype, (*key.shape[:2], None), contiguous=True)
    check.tensor("key_cache", key_cache, dtype, (None, None, *key.shape[1:]), contiguous=True)
    value_cache_shape = (*key_cache.shape[:2], *value.shape[1:])
    check.tensor("value_cache", value_cache, dtype, value_cache_shape, contiguous=True)


@operator(
    "npu_scatter_pa_kv_cache(Tensor key, Tensor value, Tensor(a!) key_cache,"
    " Tensor(b!) value_cache, Tensor slot_mapping, *, Tensor? compress_lens=None,"
    " Tensor? compress_seq_offsets=None, Tensor? seq_lens=None, str? cache_mode='PA_NZ') -> ()"
)
def scatter_pa_kv_cache(
    check: Contract,
    key: Tensor,
    value: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    slot_mapping: Tensor,
    cache_mode: str | None,
) -> None:
    check.simulated("cache_mode", cache_mode, ("Norm", None))
    _check_rows_and_caches(check, key, value, key_cache, value_cache)
    check.tensor("slot_mapping", slot_mapping, INT32 + INT64, key.shape[:1], contiguous=True)
    slots = key_cache.shape[0] * key_cache.shape[1]
    check.require(
        key.shape[0] <= slots,
        "the tokens, skipped ones too, must not outnumber the {} slots, got {}",
        slots,
        key.shape[0],
        source=_SCATTER_TILING,
    )
    if not check.shapes_only:
        # The docs forbid -1, but CANN's kernel (scatter_pa_kv_cache_normal.h) skips it.
        write_slots(check, "slot_mapping", slot_mapping, (key_cache, key), (value_cache, value))


@operator(
    "npu_gather_pa_kv_cache(Tensor key_cache, Tensor value_cache, Tensor block_tables,"
    " Tensor seq_lens, Tensor(a!) key, Tensor(b!) value, *, Tensor? seq_offset=None,"
    " bool is_seq_lens_cumsum=False) -> ()",
    source="op-plugin, test/test_custom_ops/test_npu_gather_pa_kv_cache.py",
)
def gather_pa_kv_cache(
    check: Contract,
    key_cache: Tensor,
    value_cache: Tensor,
    block_tables: Tensor,
    seq_lens: Tensor,
    key: Tensor,
    value: Tensor,
    seq_offset: Tensor | None,
    is_seq_lens_cumsum: bool,
) -> None:
    _check_rows_and_caches(check, key, value, key_cache, value_cache)
    for cache in (key_cache, value_cache):
        # The kernel copies whole runs of 32 bytes, from offsets that it computes in int32.
        row_bytes = cache.shape[2] * cache.shape[3] * cache.element_size()
        check.require(
            row_bytes % 32 == 0,
            "a token must take a multiple of 32 bytes, got {}",
            row_bytes,
            source=_GATHER_KERNEL,
        )
        check.require(
            cache.numel() <= 2**31,
            "a cache must have at most 2^31 elements, got {}",
            cache.numel(),
            source=_GATHER_KERNEL,
        )
    check.tensor("block_tables", block_tables, INT32, (None, None), contiguous=True, nonempty=True)
    requests = block_tables.shape[0]
    check.tensor("seq_lens", seq_lens, INT32, (requests + is_seq_lens_cumsum,), contiguous=True)
    if seq_offset is not None:
        check.tensor("seq_offset", seq_offset, INT32, (requests,), contiguous=True)
    if check.shapes_only:
        return
    lengths = seq_lens.tolist()
    if is_seq_lens_cumsum:
        check.require(lengths[0] == 0, "cumulative seq_lens must start at 0, got {}", lengths[0])
        lengths = [stop - start for start, stop in pairwise(lengths)]
    check.indices("each request's length", lengths, 0, len(key))
    check.require(
        sum(lengths) == len(key), "seq_lens must add up to {} rows, got {}", len(key), sum(lengths)
    )
    blocks, block_size = key_cache.shape[:2]
    offsets = [0] * requests if seq_offset is None else seq_offset.tolist()
    slots: list[int] = []
    for row, offset, length in zip(block_tables.tolist(), offsets, lengths, strict=True):
        if length == 0:
            continue
        check.require(
            offset >= 0 and offset % block_size == 0,
            "seq_offset must be the start of a block of {}, got {}",
            block_size,
            offset,
        )
        stop = len(slots) + length
        for block in blocks_in_use(check, row, offset, length, (blocks, block_size)):
            slots += range(block * block_size, (block + 1) * block_size)
        del slots[stop:]
    sources = torch.tensor(slots, dtype=torch.int64, device=key.device)
    torch.index_select(key_cache.flatten(0, 1), 0, sources, out=key)
    torch.index_select(value_cache.flatten(0, 1), 0, sources, out=value)
