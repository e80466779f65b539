"""Fused infer attention, and the read of a paged cache that feeds its prefill."""

from itertools import accumulate
from types import ModuleType

import torch

from conformance.vendor_tests.checkouts import OPS_TRANSFORMER, Source, custom_op_test, suite_of
from conformance.vendor_tests.goldens.case import assert_near, assert_same, bf16, golden, simulate

_ATTENTION = "npu_fused_infer_attention_score_v2"
_CANN = Source(
    OPS_TRANSFORMER,
    "attention/fused_infer_attention_score/tests/tiny_rdv/fused_infer_attention_test.py",
)
_BLOCK = 128
_NO_WINDOW = 1 << 30
_ABSORBED = {"heads": (8, 1), "widths": (512, 64), "layout": "BSND", "paged": True}
_GQA = {"heads": (6, 2), "widths": (128, 0), "layout": "BSND", "paged": True}
_PREFILL = {"heads": (2, 2), "widths": (128, 64), "layout": "TND", "queries": (270, 1, 33)}


@golden(
    _ATTENTION,
    _CANN,
    mla_decode=_ABSORBED | {"queries": (1, 1, 1)},
    mla_drafts=_ABSORBED | {"mask": "causal"},
    mla_masked_drafts=_ABSORBED | {"mask": "full"},
    mla_heads_first=_ABSORBED | {"mask": "causal", "layout": "BSND_NBSD", "with_lse": False},
    mla_unpaged=_ABSORBED | {"mask": "full", "paged": False},
    mla_prefill=_PREFILL | {"mask": "causal"},
    mla_context=_PREFILL,
    gqa_decode=_GQA | {"queries": (1, 1, 1)},
    gqa_drafts=_GQA | {"mask": "causal"},
    gqa_masked_drafts=_GQA | {"mask": "full"},
    gqa_prefill=_PREFILL | {"heads": (6, 2), "widths": (128, 0), "mask": "causal"},
    wide_gqa_decode=_GQA | {"widths": (256, 0), "queries": (1, 1, 1)},
    wide_gqa_masked_drafts=_GQA | {"widths": (256, 0), "mask": "full"},
    wide_gqa_prefill=_PREFILL | {"heads": (6, 2), "widths": (256, 0), "mask": "causal"},
)
def attention(
    cann: ModuleType,
    heads: tuple[int, int],
    widths: tuple[int, int],
    layout: str,
    queries: tuple[int, ...] = (4, 4, 4),
    paged: bool = False,
    mask: str | None = None,
    with_lse: bool = True,
) -> None:
    """CANN's helpers also lay out the inputs, page the cache and draw the causal mask."""
    (query_heads, kv_heads), (width, rope) = heads, widths
    keys = [300, 128, 37]
    batch, rows, columns, scale = len(keys), max(queries), 3 * _BLOCK, width**-0.5
    asking = {"query": bf16(batch, query_heads, rows, width)}
    known = {"key": bf16(batch, kv_heads, columns, width)}
    known["value"] = known["key"] if width == 512 else bf16(*known["key"].shape)
    if rope:
        asking["query_rope"] = bf16(batch, query_heads, rows, rope)
        known["key_rope"] = bf16(batch, kv_heads, columns, rope)
    hidden, options = None, {}
    if mask == "causal":
        leads = [length - count for length, count in zip(keys, queries, strict=True)]
        hidden = torch.stack(
            [cann.create_select_mask((rows, columns), _NO_WINDOW, n) for n in leads]
        )
        options = {"sparse_mode": 3, "atten_mask": torch.ones(2048, 2048, dtype=torch.bool).triu(1)}
    elif mask == "full":
        hidden = torch.rand(batch, rows, columns) < 0.5
        options = {"atten_mask": hidden[:, None]}
    out, lse = cann.cpu_golden_base(
        **asking,
        **known,
        atten_mask=hidden,
        actual_seq_lengths=queries,
        actual_seq_lengths_kv=keys,
        scale=scale,
        softmax_lse_flag=True,
        src_date_type=torch.float32,  # It would round the lse to this, too.
    )

    def laid_out(tensor: torch.Tensor, lengths: object = queries, to: str = layout) -> torch.Tensor:
        return cann.rearrange_by_layout(tensor, cann.get_query_layout(to), batch, lengths)

    inputs = {name: laid_out(tensor) for name, tensor in asking.items()}
    options["actual_seq_kvlen"] = keys
    if paged:
        table = cann.get_block_table(batch, keys, _BLOCK)
        paging = (table, _BLOCK, batch, keys, "pa_bbh", "bfloat16")
        inputs |= {name: cann.rearrange_by_block_table(t, *paging) for name, t in known.items()}
        options |= {"block_table": table, "block_size": _BLOCK}
    else:
        inputs |= {name: laid_out(tensor, keys) for name, tensor in known.items()}
    if layout == "TND":
        options["actual_seq_qlen"] = list(accumulate(queries))
        options["actual_seq_kvlen"] = list(accumulate(keys))
    inputs = {name: tensor.contiguous().npu() for name, tensor in inputs.items()}
    if known["value"] is known["key"]:
        inputs["value"] = inputs["key"]
    our_out, our_lse = simulate(
        _ATTENTION,
        **inputs,
        **options,
        num_query_heads=query_heads,
        num_key_value_heads=kv_heads,
        softmax_scale=scale,
        input_layout=layout,
        return_softmax_lse=with_lse,
    )
    assert_near(our_out, out.permute(1, 0, 2, 3) if layout == "BSND_NBSD" else laid_out(out))
    if with_lse:
        assert_near(our_lse, laid_out(lse, to=cann.get_softmax_lse_layout(layout)), 1e-5)


@golden(_ATTENTION, custom_op_test(_ATTENTION))
def vision(vendor: ModuleType) -> None:
    """The golden function takes heads first, and has a fixed scale of 128."""
    query, key, value = bf16(40, 2, 128, spread=2**-10), bf16(40, 2, 128), bf16(40, 2, 128)
    heads_first = (tensor.float().transpose(0, 1) for tensor in (query, key, value))
    expected = suite_of(vendor).supported_op_exec_ntd(*heads_first, 128, 40, 2)
    lengths = {"actual_seq_qlen": [40], "actual_seq_kvlen": [40]}
    options = {"num_query_heads": 2, "softmax_scale": 128.0, "input_layout": "TND"}
    assert_near(simulate(_ATTENTION, query, key, value, **lengths, **options)[0], expected)


@golden("npu_gather_pa_kv_cache", custom_op_test("npu_gather_pa_kv_cache"))
def gather(vendor: ModuleType) -> None:
    # The function reads this misspelt name, in a clause for outputs that are too short.
    vars(vendor)["acc_seq_len"] = 0
    caches = bf16(9, _BLOCK, 1, 512), bf16(9, _BLOCK, 1, 64)
    table = torch.randperm(9).int().view(3, 3)
    counts, offsets = torch.tensor([[200, 5, 128], [128, 256, 0]]).int()
    ours = [cache.new_zeros(333, *cache.shape[2:]).npu() for cache in caches]
    simulate("npu_gather_pa_kv_cache", *caches, table, counts, *ours, seq_offset=offsets)
    arguments = (*(c.float() for c in caches), table, counts, *(o.cpu().float() * 0 for o in ours))
    expected = vendor.gather_pa_kv_cache_nd({}, *(a.numpy() for a in (*arguments, offsets)))
    for pair in zip(ours, expected, strict=True):
        assert_same(*pair)
