"""The indexer, the write of its cache, and attention over what it selects."""

from types import ModuleType

import torch
from torch import Tensor

from conformance.vendor_tests.checkouts import custom_op_test, suite_of
from conformance.vendor_tests.goldens.case import (
    assert_near,
    assert_same,
    bf16,
    golden,
    int8,
    scales,
    simulate,
)

_INT8_ATTENTION = "npu_kv_quant_sparse_flash_attention"
_BLOCK, _BLOCKS, _TOP_K = 128, 6, 64
# Three requests: one with more keys than are selected, one with fewer, and a whole prompt.
_QUERY_ENDS, _LENGTHS = [4, 5, 14], [250, 40, 9]
_VISIBLE = torch.tensor([247, 248, 249, 250, 40, *range(1, 10)])


def _paging() -> tuple[Tensor, Tensor, Tensor]:
    table = torch.randperm(_BLOCKS).view(3, 2)
    return torch.tensor(_QUERY_ENDS).int(), torch.tensor(_LENGTHS).int(), table.int()


@golden("npu_lightning_indexer", custom_op_test("npu_lightning_indexer"))
def indexer(vendor: ModuleType) -> None:
    """Past the keys that a row sees, the golden function lists hidden ones in no fixed order."""
    inputs = bf16(14, 64, 128), bf16(_BLOCKS, _BLOCK, 1, 128), bf16(14, 64)
    ends, lengths, table = _paging()
    expected = suite_of(vendor)._lightning_indexer(*inputs, ends, lengths, table, "TND", _TOP_K)
    ours, _ = simulate(
        "npu_lightning_indexer",
        *inputs,
        actual_seq_lengths_query=ends,
        actual_seq_lengths_key=lengths,
        block_table=table,
        layout_query="TND",
        layout_key="PA_BSND",
        sparse_count=_TOP_K,
    )
    fixed = (torch.arange(_TOP_K) < _VISIBLE[:, None, None]) | (expected == -1)
    assert_same(ours[fixed], expected[fixed])


@golden("npu_sparse_flash_attention", custom_op_test("npu_sparse_flash_attention"))
def sparse_attention(vendor: ModuleType) -> None:
    suite, scale = suite_of(vendor), 192**-0.5
    query, query_rope = bf16(14, 8, 512), bf16(14, 8, 64)
    latents, ropes = (bf16(_BLOCKS, _BLOCK, 1, width).npu() for width in (512, 64))
    ends, lengths, table = _paging()
    selection = torch.full((14, 1, _TOP_K), -1, dtype=torch.int32)
    for row, visible in zip(selection, _VISIBLE.tolist(), strict=True):
        row[0, :visible] = torch.randperm(visible)[:_TOP_K]
    # Its own reading of a cache drops a last block that is not full.
    key, key_rope = (suite.pa_to_bsnd(c.cpu(), table, [2 * _BLOCK] * 3) for c in (latents, ropes))
    expected = suite.cpu_sparse_flash_attention(
        query, key, key, selection, scale, 1, ends, lengths, query_rope, key_rope, "TND"
    )
    ours = simulate(
        "npu_sparse_flash_attention",
        *(query, latents, latents, selection, scale),
        block_table=table,
        actual_seq_lengths_query=ends,
        actual_seq_lengths_kv=lengths,
        query_rope=query_rope,
        key_rope=ropes,
        layout_query="TND",
        layout_kv="PA_BSND",
        attention_mode=2,
    )
    assert_near(ours[0], expected)


@golden("npu_scatter_nd_update_", custom_op_test("npu_scatter_nd_update"))
def scatter(vendor: ModuleType) -> None:
    """The golden function is that of the form which returns a copy."""
    cache, keys = bf16(_BLOCKS, _BLOCK, 1, 128), bf16(3, 1, 128)
    places, ours = torch.tensor([[4, 127], [0, 3], [4, 0]]), cache.npu()
    simulate("npu_scatter_nd_update_", ours, places, keys)
    assert_same(ours, suite_of(vendor).supported_op_exec(cache, places, keys))


@golden("npu_quant_lightning_indexer", custom_op_test("npu_quant_lightning_indexer"))
def indexer_in_int8(vendor: ModuleType) -> None:
    factors = bf16(14, 64), scales(14, 64, around=0.02), scales(_BLOCKS, _BLOCK, 1, around=0.02)
    inputs = int8(14, 64, 128), int8(_BLOCKS, _BLOCK, 1, 128), *(part.half() for part in factors)
    ends, lengths, table = _paging()
    suite = suite_of(vendor)
    expected = suite._quant_lightning_indexer(*inputs, ends, lengths, table, "TND", _TOP_K)
    ours = simulate(
        "npu_quant_lightning_indexer",
        *(*inputs, 0, 0),
        actual_seq_lengths_query=ends,
        actual_seq_lengths_key=lengths,
        block_table=table,
        layout_query="TND",
        layout_key="PA_BSND",
        sparse_count=_TOP_K,
    )
    assert_same(ours, expected)


@golden(_INT8_ATTENTION, custom_op_test(_INT8_ATTENTION))
def sparse_attention_in_int8(vendor: ModuleType) -> None:
    """The golden function takes requests of equal widths, here of four tokens."""
    pages, scale = (_BLOCKS, _BLOCK, 1), 192**-0.5
    parts = int8(*pages, 512), bf16(*pages, 64), scales(*pages, 4, around=1 / 73)
    rows = torch.cat([part.view(torch.int8) for part in parts], -1)
    query, widths, (_, lengths, table) = bf16(3, 4, 8, 576), torch.tensor([4] * 3), _paging()
    selection = torch.full((3, 4, 1, _TOP_K), -1, dtype=torch.int32)
    for token, (row,) in enumerate(selection.flatten(0, 1)):
        visible = _LENGTHS[token // 4] - 3 + token % 4
        row[:visible] = torch.randperm(visible)[:_TOP_K]
    arguments = query, rows, rows, selection, None, None, scale, 1, widths, lengths
    expected = suite_of(vendor).cpu_kv_quant_sparse_flash_attention(
        *arguments, block_table=table, tile_size=128
    )
    rows = rows.npu()
    ours = simulate(
        _INT8_ATTENTION,
        *(query.flatten(0, 1), rows, rows, selection.flatten(0, 1), scale, 2, 2),
        block_table=table,
        actual_seq_lengths_query=widths.cumsum(0).int(),
        actual_seq_lengths_kv=lengths,
        layout_query="TND",
        layout_kv="PA_BSND",
        attention_mode=2,
    )
    assert_near(ours, expected.flatten(0, 1))
