"""Fused infer attention v2: the plain call, its `.out` form and the workspace query."""

import functools
from collections.abc import Callable, Iterator
from itertools import accumulate
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from vllm_ascend_mtp.simulator import runtime
from vllm_ascend_mtp.simulator.operators import workspace as workspaces
from vllm_ascend_mtp.simulator.operators.attention_contract import (
    CAUSAL_FROM_BOTTOM_RIGHT,
    CAUSAL_MASK_SIZE,
    TREE,
    AttentionCall,
)
from vllm_ascend_mtp.simulator.operators.cache import blocks_in_use
from vllm_ascend_mtp.simulator.operators.contract import FP32, Contract, align, undefined
from vllm_ascend_mtp.simulator.operators.merge import log_sum_exp
from vllm_ascend_mtp.simulator.operators.registry import operator

_NAME = "npu_fused_infer_attention_score_v2"
_ARGUMENTS = (
    "Tensor query, Tensor key, Tensor value, *, Tensor? query_rope=None, Tensor? key_rope=None,"
    " Tensor? pse_shift=None, Tensor? atten_mask=None, SymInt[]? actual_seq_qlen=None,"
    " SymInt[]? actual_seq_kvlen=None, Tensor? block_table=None, Tensor? dequant_scale_query=None,"
    " Tensor? dequant_scale_key=None, Tensor? dequant_offset_key=None,"
    " Tensor? dequant_scale_value=None, Tensor? dequant_offset_value=None,"
    " Tensor? dequant_scale_key_rope=None, Tensor? quant_scale_out=None,"
    " Tensor? quant_offset_out=None, Tensor? quant_scale_p=None, Tensor? learnable_sink=None,"
    " int num_query_heads=1, int num_key_value_heads=0, float softmax_scale=1.0,"
    ' int pre_tokens=2147483647, int next_tokens=2147483647, str input_layout="BSH",'
    " int sparse_mode=0, int block_size=0, int query_quant_mode=0, int key_quant_mode=0,"
    " int value_quant_mode=0, int inner_precise=0, bool return_softmax_lse=False,"
    " int? query_dtype=None, int? key_dtype=None, int? value_dtype=None,"
    " int? query_rope_dtype=None, int? key_rope_dtype=None, int? key_shared_prefix_dtype=None,"
    " int? value_shared_prefix_dtype=None, int? dequant_scale_query_dtype=None,"
    " int? dequant_scale_key_dtype=None, int? dequant_scale_value_dtype=None,"
    " int? dequant_scale_key_rope_dtype=None, int? out_dtype=None"
)
_BINDING = "op-plugin, op_plugin/ops/opapi/FusedInferAttentionScoreV2KernelNpuOpApi.cpp"
# Bounds the scores of a long prefill, and lets its early tiles skip the keys ahead of them.
_QUERY_TILE = 256
_INT8_KEY_TILE = 512

_verified_templates: set[int] = set()


@operator(f"{_NAME}({_ARGUMENTS}) -> (Tensor, Tensor)", forwards_to=AttentionCall)
def attention(check: Contract, **arguments: Any) -> tuple[Tensor, Tensor]:
    call = AttentionCall(check, **arguments)
    out = call.query.new_empty(call.output_shape, dtype=call.half_dtype)
    lse = call.query.new_empty(call.lse_shape, dtype=torch.float32)
    if not check.shapes_only:
        _attend(call, out, lse)
    return out, lse


@operator(
    f"{_NAME}.out({_ARGUMENTS}, Tensor? workspace=None, Tensor[] out) -> (Tensor, Tensor)",
    forwards_to=AttentionCall,
)
def attention_out(
    check: Contract, workspace: Tensor | None, out: list[Tensor], **arguments: Any
) -> tuple[Tensor, Tensor]:
    call = AttentionCall(check, **arguments)
    check.require(len(out) == 2, "out must be [output, lse], got {} tensors", len(out))
    output, lse = out
    check.tensor("out[0]", output, (call.half_dtype,), call.output_shape, contiguous=True)
    if call.return_softmax_lse:
        check.tensor("out[1]", lse, FP32, call.lse_shape, contiguous=True)
    if workspace is not None:
        needed, given = workspaces.most_bytes(call), workspace.numel() * workspace.element_size()
        check.require(
            given >= needed, "workspace must hold {} bytes, got {}", needed, given, source=_BINDING
        )
    if not check.shapes_only:
        _attend(call, output, lse)
    return output, lse


@operator(
    f"_{_NAME}_get_max_workspace({_ARGUMENTS}) -> Tensor",
    source=_BINDING,
    forwards_to=AttentionCall,
)
def get_max_workspace(check: Contract, **arguments: Any) -> Tensor:
    """The binding uses the byte count as an element count, so it allocates twice what is needed."""
    call = AttentionCall(check, **arguments)
    return call.query.new_empty(workspaces.most_bytes(call))


class _Keys(NamedTuple):
    """What one request attends to, each as fp32 `[Nkv, length, D]`."""

    key: Tensor
    value: Tensor
    rope: Tensor | None


def _attend(call: AttentionCall, out: Tensor, lse: Tensor) -> None:
    if call.causal and call.atten_mask is not None:
        _check_causal_template(call, call.atten_mask)
    query = _query_rows(call, call.query)
    rope = None if call.query_rope is None else _query_rows(call, call.query_rope)
    # Rows beyond a request's query length keep this poison.
    out_rows = undefined(query, (*query.shape[:2], call.value_dim))
    lse_rows = undefined(query, query.shape[:2])
    group = call.heads // call.kv_heads
    full_masks = _full_masks(call)

    requests = zip(_query_starts(call), call.query_lengths, _read_keys(call), strict=False)
    for request, (start, queries, keys) in enumerate(requests):
        if keys is None:
            rows = slice(start * group, (start + queries) * group)
            out_rows[:, rows], lse_rows[:, rows] = 0, torch.inf
            continue
        for first in range(0, queries, _QUERY_TILE):
            stop = min(first + _QUERY_TILE, queries)
            rows = slice((start + first) * group, (start + stop) * group)
            seen, hidden = keys, None
            if call.causal:
                seen, hidden = _causal_tile(call, keys, queries, first, stop)
            elif full_masks is not None:
                hidden = full_masks[request, first:stop, :, : keys.key.shape[1]]
            elif call.sparse_mode == TREE and call.atten_mask is not None:
                earlier = keys.key.shape[1] - queries
                hidden = F.pad(call.atten_mask[request, :, None].bool(), (earlier, 0))
            scores = torch.bmm(query[:, rows], seen.key.mT)
            if rope is not None and seen.rope is not None:
                scores.baddbmm_(rope[:, rows], seen.rope.mT)
            if hidden is not None:
                _hide(call, scores.view(call.kv_heads, stop - first, group, -1), hidden)
            weights = scores.softmax(-1)
            out_rows[:, rows] = _weigh(call, weights, seen.value)
            if call.return_softmax_lse:
                lse_rows[:, rows] = log_sum_exp(scores, weights, -1)

    _store_rows(call, out_rows, out, call.output_layout)
    if call.return_softmax_lse:
        _store_rows(call, lse_rows, lse, "TND" if call.packed else "BNSD")


def _hide(call: AttentionCall, scores: Tensor, hidden: Tensor) -> None:
    """A fully masked row gives NaN here. CANN returns an average, but does not guarantee that.

    The plain packed kernel adds its mask, so that a hidden NaN stays
    (block_epilogue_online_softmax.hpp). The others replace the score (vector_common.h).
    """
    if call.split_fuse:
        scores.add_(torch.where(hidden, -torch.inf, 0.0))
    else:
        scores.masked_fill_(hidden, -torch.inf)


def _weigh(call: AttentionCall, weights: Tensor, values: Tensor) -> Tensor:
    """A hidden value is still multiplied by its weight of zero, so NaN or Inf there gives NaN.

    Absorbed MLA then zeroes each such channel, and only afterwards divides by the sum of the
    weights (fia_block_vec_nonquant_mla.h). So a hidden NaN gives zeros, and a visible one NaN.
    """
    if call.dequant_scale_value is not None:
        return torch.bmm(_in_int8(weights), values).mul_(call.dequant_scale_value)
    out = torch.bmm(weights, values)
    if call.absorbed:
        out.nan_to_num_(0, 0, 0).masked_fill_(weights[..., :1].isnan(), torch.nan)
    return out


def _in_int8(weights: Tensor) -> Tensor:
    """Quantize the softmax weights to int8, with one scale for each tile of keys.

    Their sum is taken before that (incre_flash_attention_preload_mla.h, DealBmm1ResBaseBlock).
    """
    rounded = []
    for tile in weights.split(_INT8_KEY_TILE, -1):
        step = tile.amax(-1, keepdim=True).div_(127).clamp_(min=torch.finfo(tile.dtype).tiny)
        rounded.append((tile / step).round_().mul_(step))
    return torch.cat(rounded, -1)


def _as_bsnd(tensor: Tensor, layout: str, heads: int) -> Tensor:
    """A `[B, S, N, D]` view; a packed tensor becomes a batch of one."""
    if layout == "strips":  # With the strips of its one head in the place of heads.
        return tensor[:, 0].transpose(1, 2)
    if layout == "BSH":
        return tensor.unflatten(-1, (heads, tensor.shape[-1] // heads))
    if "T" in layout:
        tensor, layout = tensor.unsqueeze(0), "B" + layout.replace("T", "S")
    return tensor if layout == "BSND" else tensor.permute([layout.index(axis) for axis in "BSND"])


def _by_key_head(call: AttentionCall, tensor: Tensor, layout: str) -> Tensor:
    """A `[Nkv, B, S, group, D]` view of a tensor that has a row per query token and head."""
    heads = _as_bsnd(tensor, layout, call.heads)
    return heads.unflatten(2, (call.kv_heads, call.heads // call.kv_heads)).permute(2, 0, 1, 3, 4)


def _query_rows(call: AttentionCall, query: Tensor) -> Tensor:
    """Scaled fp32 `[Nkv, tokens * group, D]`: the heads that share a key head are just rows."""
    rows = _by_key_head(call, query, call.query_layout)
    rows = rows.to(torch.float32, memory_format=torch.contiguous_format)
    rows = rows.flatten(1, 3).mul_(call.softmax_scale)
    if call.dequant_scale_query is not None and call.dequant_scale_key is not None:
        # The rope's product takes both scales too.
        rows.mul_(call.dequant_scale_query.view(-1, 1) * call.dequant_scale_key)
    return rows


def _store_rows(call: AttentionCall, rows: Tensor, target: Tensor, layout: str) -> None:
    view = _by_key_head(call, target, layout)
    view.copy_(rows.view(view.shape))


def _query_starts(call: AttentionCall) -> Iterator[int]:
    strides = call.query_lengths if call.packed else [call.query_sizes["S"]] * call.batch
    return accumulate(strides, initial=0)


def _read_keys(call: AttentionCall) -> Iterator[_Keys | None]:
    """Each request's keys below its length, or None for length 0; valid until the next."""
    shares_value = call.value.data_ptr() == call.key.data_ptr() and call.value_dim == call.head_dim
    sources = [
        None if tensor is None else _as_bsnd(tensor, call.key_layout, call.kv_heads)
        for tensor in (call.key, None if shares_value else call.value, call.key_rope)
    ]
    # The buffers are reused, because page faults in new ones would dominate a long decode.
    longest = max(call.kv_lengths, default=0)
    readers = [None if each is None else _reader(each, longest, call.kv_heads) for each in sources]
    table = None if call.block_table is None else call.block_table.tolist()
    if table is not None:
        entry_bytes = sum(source[0, 0].nbytes for source in sources if source is not None)
        runtime.reads.attention_cache_bytes += sum(call.kv_lengths) * entry_bytes
    start = 0
    for request, length in enumerate(call.kv_lengths):
        if length == 0:
            yield None
            continue
        if table is not None:
            cache_shape = (call.key_sizes["B"], call.block_size)
            blocks = blocks_in_use(call.check, table[request], 0, length, cache_shape)
        else:
            # An unpaged request is a run of tokens within a single block.
            blocks = [0 if call.packed else request]
        key, value, rope = (read(blocks, start, length) if read else None for read in readers)
        assert key is not None
        yield _Keys(key, key if value is None else value, rope)
        if call.packed and table is None:
            start += length


def _reader(source: Tensor, longest: int, heads: int) -> Callable[[list[int], int, int], Tensor]:
    """Reads tokens from a `[blocks, size, Nkv, D]` source into one reused fp32 buffer."""
    size = source.shape[1]
    buffer = source.new_empty((longest, *source.shape[2:]), dtype=torch.float32)

    def read(blocks: list[int], start: int, length: int) -> Tensor:
        for block, first in zip(blocks, range(0, length, size), strict=True):
            count = min(size, length - first)
            buffer[first : first + count] = source[block, start : start + count]
        return buffer[:length].view(length, heads, -1).transpose(0, 1)

    return read


def _full_masks(call: AttentionCall) -> Tensor | None:
    """The caller's full mask as `[B, Sq, 1, keys]`."""
    if call.atten_mask is None or call.causal or call.sparse_mode == TREE:
        return None
    hidden = call.atten_mask[..., : max(call.kv_lengths, default=0)].bool()
    return hidden.flatten(0, -3).unsqueeze(2).expand(call.batch, -1, -1, -1)


def _causal_tile(
    call: AttentionCall, keys: _Keys, queries: int, first: int, stop: int
) -> tuple[_Keys, Tensor]:
    """The keys that queries `first..stop - 1` need, and their `[queries, 1, keys]` mask."""
    length = keys.key.shape[1]
    diagonal = length - queries if call.sparse_mode == CAUSAL_FROM_BOTTOM_RIGHT else 0
    if stop < queries and 0 < diagonal + stop < length:
        length = diagonal + stop
        rope = None if keys.rope is None else keys.rope[:, :length]
        keys = _Keys(keys.key[:, :length], keys.value[:, :length], rope)
    hidden = keys.key.new_ones((stop - first, length), dtype=torch.bool)
    return keys, hidden.triu_(diagonal + first + 1).unsqueeze(1)


@functools.cache
def _causal_template() -> Tensor:
    return torch.ones(CAUSAL_MASK_SIZE, CAUSAL_MASK_SIZE, dtype=torch.bool, device="cpu").triu_(1)


def _check_causal_template(call: AttentionCall, mask: Tensor) -> None:
    """Compare all of a new mask, and on every later call the corner that the lengths span."""
    size = CAUSAL_MASK_SIZE
    if mask.data_ptr() in _verified_templates:
        size = align(max(1, *call.query_lengths, *call.kv_lengths), 8)
    given = mask.view(CAUSAL_MASK_SIZE, CAUSAL_MASK_SIZE)[:size, :size]
    expected = _causal_template()[:size, :size]
    # Eight entries at a time where the bytes allow it; any nonzero byte means hidden.
    same_bytes = given.storage_offset() % 8 == 0 and torch.equal(
        given.view(torch.int64), expected.view(torch.int64)
    )
    if not same_bytes and not torch.equal(given.bool(), expected):
        entry = (given.bool() != expected).nonzero()[0].tolist()
        raise call.check.error(f"a causal atten_mask must be triu(ones, 1), but differs at {entry}")
    _verified_templates.add(mask.data_ptr())
