"""Sparse MLA: the indexer that picks each token's positions, and attention over those alone.

A row with no key in reach gets -1 and zeros, as in CANN's kernels (ops-transformer, attention/).
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from vllm_ascend_mtp.simulator.operators.cache import LATENT_DIM, blocks_in_use
from vllm_ascend_mtp.simulator.operators.contract import (
    FP16,
    FP32,
    HALF,
    INT8,
    INT32,
    Contract,
    undefined,
)
from vllm_ascend_mtp.simulator.operators.packed_rows import PACKED_BYTES, unpack
from vllm_ascend_mtp.simulator.operators.registry import operator
from vllm_ascend_mtp.simulator.operators.rope import ROPE_DIM

INDEX_DIM = 128
NO_POSITION = -1
_CAUSAL = 3
_ABSORBED = 2
_PER_TILE = 2
# Query rows computed at a time, which bounds a long prefill's scores.
_ROWS = 256
_WINDOW = "int pre_tokens=9223372036854775807, int next_tokens=9223372036854775807"

_Paging = tuple[Tensor, Tensor, Tensor]
"""The block table, where each request's queries end, and its number of keys."""


@dataclass(frozen=True)
class _Rows:
    """Consecutive query rows of one request."""

    span: slice
    slots: Tensor  # of all the request's keys
    reach: Tensor  # [rows, 1]: how many of them each row may see


def _check_options(check: Contract, query_layout: str, key_layout: str, sparse_mode: int) -> None:
    check.simulated("layout_query", query_layout, ("TND",))
    check.simulated("the layout of key", key_layout, ("PA_BSND",))
    check.one_of("sparse_mode", sparse_mode, (0, _CAUSAL))


def _check_paging(
    check: Contract,
    key: Tensor,
    block_table: Tensor | None,
    query_ends: Tensor | None,
    key_lengths: Tensor | None,
) -> _Paging:
    block_size = key.shape[1]
    check.require(
        block_size % 16 == 0 and block_size <= 1024,
        "the block size must be a multiple of 16, up to 1024, got {}",
        block_size,
    )
    if block_table is None or query_ends is None or key_lengths is None:
        raise check.error("TND queries on paged keys need the block table and both lengths")
    check.tensor("the query lengths", query_ends, INT32, (None,), contiguous=True, nonempty=True)
    check.tensor("the key lengths", key_lengths, INT32, query_ends.shape, contiguous=True)
    check.tensor("block_table", block_table, INT32, (len(query_ends), None), contiguous=True)
    return block_table, query_ends, key_lengths


def _rows_with_keys(
    check: Contract, tokens: int, key: Tensor, paging: _Paging, causal: bool
) -> Iterator[_Rows]:
    table, ends, lengths = (tensor.tolist() for tensor in paging)
    check.require(ends == sorted(ends), "the query lengths must be cumulative, got {}", ends)
    check.indices("the query lengths", ends, 0, tokens)
    blocks, block_size = key.shape[:2]
    check.indices("the key lengths", lengths, 0, len(table[0]) * block_size)
    offsets = torch.arange(block_size, device=key.device)
    for row, start, stop, length in zip(table, [0, *ends], ends, lengths, strict=False):
        if start == stop or length == 0:
            continue
        ids = blocks_in_use(check, row, 0, length, (blocks, block_size))
        slots = (offsets.new_tensor(ids)[:, None] * block_size + offsets).view(-1)[:length]
        for first in range(start, stop, _ROWS):
            last = min(first + _ROWS, stop)
            later_rows = stop - 1 - torch.arange(first, last, device=key.device)
            yield _Rows(slice(first, last), slots, (length - later_rows * causal)[:, None])


def _read(cache: Tensor, slots: Tensor) -> Tensor:
    return cache.view(-1, cache.shape[-1]).index_select(0, slots)


@operator(
    "npu_lightning_indexer(Tensor query, Tensor key, Tensor weights, *,"
    " Tensor? actual_seq_lengths_query=None, Tensor? actual_seq_lengths_key=None,"
    ' Tensor? block_table=None, str layout_query="BSND", str layout_key="BSND",'
    f" int sparse_count=2048, int sparse_mode=3, {_WINDOW}, bool return_value=False)"
    " -> (Tensor, Tensor)"
)
def lightning_indexer(
    check: Contract,
    query: Tensor,
    key: Tensor,
    weights: Tensor,
    actual_seq_lengths_query: Tensor | None,
    actual_seq_lengths_key: Tensor | None,
    block_table: Tensor | None,
    layout_query: str,
    layout_key: str,
    sparse_count: int,
    sparse_mode: int,
) -> tuple[Tensor, Tensor]:
    _check_options(check, layout_query, layout_key, sparse_mode)
    check.require(
        1 <= sparse_count <= 2048 or sparse_count in range(3072, 8193, 1024),
        "sparse_count must be in 1..2048 or a multiple of 1024 up to 8192, got {}",
        sparse_count,
    )
    tokens, heads = _check_index_rows(check, query, key, HALF)
    check.tensor("weights", weights, (query.dtype, *FP32), (tokens, heads), contiguous=True)
    paging = _check_paging(
        check, key, block_table, actual_seq_lengths_query, actual_seq_lengths_key
    )

    def score(rows: _Rows) -> Tensor:
        matches = (query[rows.span].float() @ _read(key, rows.slots).float().T).relu_()
        return torch.bmm(weights[rows.span, None].float(), matches)[:, 0]

    return _choose(check, score, tokens, key, paging, sparse_count, sparse_mode), query.new_empty(0)


@operator(
    "npu_quant_lightning_indexer(Tensor query, Tensor key, Tensor weights,"
    " Tensor query_dequant_scale, Tensor key_dequant_scale, int query_quant_mode,"
    " int key_quant_mode, *, Tensor? actual_seq_lengths_query=None,"
    ' Tensor? actual_seq_lengths_key=None, Tensor? block_table=None, str layout_query="BSND",'
    f' str layout_key="BSND", int sparse_count=2048, int sparse_mode=3, {_WINDOW},'
    " int? query_dtype=None, int? key_dtype=None) -> Tensor"
)
def quant_lightning_indexer(
    check: Contract,
    query: Tensor,
    key: Tensor,
    weights: Tensor,
    query_dequant_scale: Tensor,
    key_dequant_scale: Tensor,
    query_quant_mode: int,
    key_quant_mode: int,
    actual_seq_lengths_query: Tensor | None,
    actual_seq_lengths_key: Tensor | None,
    block_table: Tensor | None,
    layout_query: str,
    layout_key: str,
    sparse_count: int,
    sparse_mode: int,
) -> Tensor:
    _check_options(check, layout_query, layout_key, sparse_mode)
    check.one_of("query_quant_mode", query_quant_mode, (0,))
    check.one_of("key_quant_mode", key_quant_mode, (0,))
    check.between("sparse_count", sparse_count, 1, 2048)
    tokens, heads = _check_index_rows(check, query, key, INT8)
    check.tensor("weights", weights, FP16, (tokens, heads), contiguous=True)
    check.tensor("query_dequant_scale", query_dequant_scale, FP16, (tokens, heads), contiguous=True)
    check.tensor("key_dequant_scale", key_dequant_scale, FP16, key.shape[:3], contiguous=True)
    paging = _check_paging(
        check, key, block_table, actual_seq_lengths_query, actual_seq_lengths_key
    )

    def score(rows: _Rows) -> Tensor:
        """Both factors of the sum over heads are fp16 (the kernel's FixpSToL1 and ProcessVec0)."""
        factors = weights[rows.span] * query_dequant_scale[rows.span]
        check.require(not factors.isinf().any(), "weights * query_dequant_scale must fit float16")
        matches = (query[rows.span].float() @ _read(key, rows.slots).float().T).relu_()
        scores = torch.bmm(factors[:, None].float(), matches.div_(1024).half().float())[:, 0]
        return scores.mul_(_read(key_dequant_scale, rows.slots).T)

    return _choose(check, score, tokens, key, paging, sparse_count, sparse_mode)


def _check_index_rows(
    check: Contract, query: Tensor, key: Tensor, dtypes: tuple[torch.dtype, ...]
) -> tuple[int, int]:
    check.tensor("query", query, dtypes, (None, None, INDEX_DIM), contiguous=True, nonempty=True)
    tokens, heads, _ = query.shape
    check.between("the number of query heads", heads, 1, 64)
    dtype = (query.dtype,)
    check.tensor("key", key, dtype, (None, None, 1, INDEX_DIM), contiguous=True, nonempty=True)
    return tokens, heads


def _choose(
    check: Contract,
    score: Callable[[_Rows], Tensor],
    tokens: int,
    key: Tensor,
    paging: _Paging,
    sparse_count: int,
    sparse_mode: int,
) -> Tensor:
    chosen = undefined(key, (tokens, 1, sparse_count), torch.int32)
    if check.shapes_only:
        return chosen
    chosen[: int(paging[1][-1])] = NO_POSITION
    for rows in _rows_with_keys(check, tokens, key, paging, sparse_mode == _CAUSAL):
        positions = torch.arange(len(rows.slots), device=key.device)
        count = min(sparse_count, len(positions))
        best = score(rows).masked_fill_(positions >= rows.reach, -torch.inf).topk(count).indices
        chosen[rows.span, 0, :count] = best.masked_fill_(best >= rows.reach, NO_POSITION)
    return chosen


@operator(
    "npu_sparse_flash_attention(Tensor query, Tensor key, Tensor? value, Tensor sparse_indices,"
    " float scale_value, *, Tensor? block_table=None, Tensor? actual_seq_lengths_query=None,"
    " Tensor? actual_seq_lengths_kv=None, Tensor? query_rope=None, Tensor? key_rope=None,"
    ' int sparse_block_size=1, str layout_query="BSND", str layout_kv="BSND", int sparse_mode=3,'
    f" {_WINDOW}, int attention_mode=0, bool return_softmax_lse=False, Tensor? sinks=None)"
    " -> (Tensor, Tensor, Tensor)"
)
def sparse_flash_attention(
    check: Contract,
    query: Tensor,
    key: Tensor,
    value: Tensor | None,
    sparse_indices: Tensor,
    scale_value: float,
    block_table: Tensor | None,
    actual_seq_lengths_query: Tensor | None,
    actual_seq_lengths_kv: Tensor | None,
    query_rope: Tensor | None,
    key_rope: Tensor | None,
    layout_query: str,
    layout_kv: str,
    sparse_mode: int,
    attention_mode: int,
    return_softmax_lse: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    _check_options(check, layout_query, layout_kv, sparse_mode)
    check.one_of("attention_mode", attention_mode, (_ABSORBED,))
    check.require(not return_softmax_lse, "a paged cache gives no softmax LSE")
    if value is None or query_rope is None or key_rope is None:
        raise check.error("absorbed MLA needs value, query_rope and key_rope")
    check.tensor("query", query, HALF, (None, None, LATENT_DIM), contiguous=True, nonempty=True)
    tokens, heads, _ = query.shape
    dtype = (query.dtype,)
    check.tensor("query_rope", query_rope, dtype, (tokens, heads, ROPE_DIM), contiguous=True)
    check.tensor("key", key, dtype, (None, None, 1, LATENT_DIM), contiguous=True, nonempty=True)
    check.tensor("key_rope", key_rope, dtype, (*key.shape[:3], ROPE_DIM), contiguous=True)
    paging = _check_paging(check, key, block_table, actual_seq_lengths_query, actual_seq_lengths_kv)

    def read(slots: Tensor) -> tuple[Tensor, Tensor]:
        return _read(key, slots), _read(key_rope, slots)

    queries = query, query_rope
    out = _attend(
        check, queries, (key, value), read, sparse_indices, paging, scale_value, sparse_mode
    )
    return out, query.new_empty(0, dtype=torch.float32), query.new_empty(0, dtype=torch.float32)


@operator(
    "npu_kv_quant_sparse_flash_attention(Tensor query, Tensor key, Tensor value,"
    " Tensor sparse_indices, float scale_value, int key_quant_mode, int value_quant_mode, *,"
    " Tensor? key_dequant_scale=None, Tensor? value_dequant_scale=None, Tensor? block_table=None,"
    " Tensor? actual_seq_lengths_query=None, Tensor? actual_seq_lengths_kv=None,"
    ' int sparse_block_size=1, str layout_query="BSND", str layout_kv="BSND", int sparse_mode=3,'
    f" {_WINDOW}, int attention_mode=0, int quant_scale_repo_mode=1, int tile_size=128,"
    " int rope_head_dim=64, int? key_dtype=None, int? value_dtype=None) -> Tensor"
)
def kv_quant_sparse_flash_attention(
    check: Contract,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sparse_indices: Tensor,
    scale_value: float,
    key_quant_mode: int,
    value_quant_mode: int,
    block_table: Tensor | None,
    actual_seq_lengths_query: Tensor | None,
    actual_seq_lengths_kv: Tensor | None,
    layout_query: str,
    layout_kv: str,
    sparse_mode: int,
    attention_mode: int,
) -> Tensor:
    _check_options(check, layout_query, layout_kv, sparse_mode)
    check.one_of("attention_mode", attention_mode, (_ABSORBED,))
    check.one_of("key_quant_mode", key_quant_mode, (_PER_TILE,))
    check.one_of("value_quant_mode", value_quant_mode, (_PER_TILE,))
    width = LATENT_DIM + ROPE_DIM
    check.tensor("query", query, HALF, (None, None, width), contiguous=True, nonempty=True)
    check.tensor("key", key, INT8, (None, None, 1, PACKED_BYTES), contiguous=True, nonempty=True)
    paging = _check_paging(check, key, block_table, actual_seq_lengths_query, actual_seq_lengths_kv)

    def read(slots: Tensor) -> tuple[Tensor, Tensor]:
        return unpack(_read(key, slots), query.dtype)

    queries = query[..., :LATENT_DIM], query[..., LATENT_DIM:]
    return _attend(
        check, queries, (key, value), read, sparse_indices, paging, scale_value, sparse_mode
    )


def _attend(
    check: Contract,
    queries: tuple[Tensor, Tensor],
    caches: tuple[Tensor, Tensor],
    read: Callable[[Tensor], tuple[Tensor, Tensor]],
    sparse_indices: Tensor,
    paging: _Paging,
    scale: float,
    sparse_mode: int,
) -> Tensor:
    """`read` gives the latents and the ropes of some slots."""
    (query, query_rope), (key, value) = queries, caches
    tokens, heads, _ = query.shape
    check.one_of("the number of query heads", heads, (1, 2, 4, 8, 16, 32, 64, 128))
    check.tensor("value", value, (key.dtype,), key.shape, contiguous=True)
    check.tensor(
        "sparse_indices", sparse_indices, INT32, (tokens, 1, None), contiguous=True, nonempty=True
    )
    out = undefined(query, query.shape)
    if check.shapes_only:
        return out
    check.require(key.data_ptr() == value.data_ptr(), "key and value must share their memory")
    out[: int(paging[1][-1])] = 0
    for rows in _rows_with_keys(check, tokens, key, paging, sparse_mode == _CAUSAL):
        seen = _positions_seen(check, sparse_indices[rows.span, 0], rows)
        # Only what some row sees is read, so that an unwritten slot elsewhere does no harm.
        wanted = seen.any(0).nonzero().view(-1)
        latents, ropes = (part.float() for part in read(rows.slots.index_select(0, wanted)))
        scores = query[rows.span].float() @ latents.T
        scores += query_rope[rows.span].float() @ ropes.T
        scores.mul_(scale).masked_fill_(~seen.index_select(1, wanted)[:, None], -torch.inf)
        # The kernel reads only the entries that a row selected, so NaN in any other entry does not
        # reach that row (sparse_flash_attention_service_vector_mla.h).
        attended = scores.softmax(-1) @ latents.nan_to_num_(0, 0, 0)
        attended.masked_fill_(~seen.any(1)[:, None, None], torch.nan)
        out[rows.span] = attended.masked_fill_(rows.reach[:, None] <= 0, 0)
    return out


def _positions_seen(check: Contract, listed: Tensor, rows: _Rows) -> Tensor:
    """[rows, keys]: whether a row lists a position that it may see."""
    length = len(rows.slots)
    check.indices("sparse_indices", [int(end) for end in listed.aminmax()], NO_POSITION, length - 1)
    valid = listed != NO_POSITION
    check.require(
        not (valid[:, 1:] & ~valid[:, :-1]).any(), "sparse_indices must list every -1 last"
    )
    # The kernel reads no more entries than the row has keys in reach.
    valid &= torch.arange(listed.shape[1], device=listed.device) < rows.reach
    times = listed.new_zeros(len(listed), length + 1)
    times = times.scatter_add_(1, listed.long() + 1, valid.int())[:, 1:]
    check.require(int(times.max()) <= 1, "a row of sparse_indices must not repeat a position")
    return times.bool() & (torch.arange(length, device=listed.device) < rows.reach)
