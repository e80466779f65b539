"""Each rule of fused infer attention, tripped by a change to a legal call."""

import pytest
import torch

from tests.simulator.operators.legal_calls import GQA_DECODE, MLA_DECODE, PREFILL, TEMPLATE
from tests.simulator.operators.support import (
    FIA,
    assert_refused,
    int32,
    moved,
    operator,
    run,
    strided,
    zeros,
)
from vllm_ascend_mtp.simulator.rules import ContractError


def mask(*shape):
    return zeros(*shape, dtype=torch.bool)


def keys(*shape, **options):
    return {"key": zeros(*shape, **options), "value": zeros(*shape, **options)}


def mla_query(*shape):
    return {"query": zeros(*shape, 512), "query_rope": zeros(*shape, 64), "atten_mask": None}


def mla_cache(*shape, heads=1):
    return keys(*shape, heads * 512) | {"key_rope": zeros(*shape, heads * 64)}


def prefill(dim, value_dim, heads=2, dtype=torch.bfloat16):
    return {
        "query": zeros(5, heads, dim, dtype=dtype),
        "key": zeros(7, 2, dim, dtype=dtype),
        "value": zeros(7, 2, value_dim, dtype=dtype),
        "num_query_heads": heads,
        "num_key_value_heads": 2,
    }


PAGES = {"block_table": int32([[0], [1]]), "block_size": 16}
ONE_TOKEN = {"query": zeros(2, 1, 4, 64)}
UNPAGED = keys(2, 20, 2, 64) | {"block_table": None}
CAUSAL = {"sparse_mode": 3, "atten_mask": TEMPLATE}

MLA_RULES = [
    ({"query": zeros(2, 3, 4, 512, dtype=torch.float32)}, "query must have dtype"),
    ({"query": strided(2, 3, 4, 512)}, "query must be contiguous"),
    ({"query_rope": strided(2, 3, 4, 64)}, "query_rope must be contiguous"),
    ({"key": strided(4, 16, 512)}, "key must be contiguous"),
    ({"key_rope": strided(4, 16, 64)}, "key_rope must be contiguous"),
    ({"value": zeros(4, 16, 512, dtype=torch.float16)}, "value must have dtype"),
    ({"value": zeros(3, 16, 512)}, "value must have shape"),
    ({"value": zeros(4, 16, 128)}, "must share a head size"),
    ({"key": zeros(4, 16, 576)}, "key must have shape"),
    ({"key_rope": None}, "given together"),
    ({"query_rope": zeros(2, 3, 4, 32)}, "query_rope must have shape"),
    ({"key_rope": zeros(4, 16, 32)}, "key_rope must have shape"),
    ({"query": zeros(2, 3, 4, 256)}, "the head size with rope"),
    ({"num_query_heads": 8}, "query must have shape"),
    ({"num_query_heads": 512}, "num_query_heads must be in 1..256"),
    ({"num_key_value_heads": 3}, "must divide the 4 query heads"),
    (mla_query(2, 3, 3) | {"num_query_heads": 3}, "absorbed MLA's query heads"),
    (mla_cache(4, 16, heads=2) | {"num_key_value_heads": 2}, "absorbed MLA's key heads"),
    (mla_query(2, 17, 4), "at most 16 query tokens per request, got 17"),
    (mla_query(18, 4) | {"input_layout": "TND", "actual_seq_qlen": [1, 18]}, "at most 16 query"),
    (mla_query(2, 0, 4), "query must not be empty"),
    (mla_cache(0, 16), "key must not be empty"),
    ({"input_layout": "SBND"}, "input_layout must be one of"),
    ({"input_layout": "BSND_BNSD"}, "input_layout for this head size"),
    ({"actual_seq_kvlen": None}, "required with a block table"),
    ({"actual_seq_kvlen": [20, -1]}, "actual_seq_kvlen must be in 0.."),
    ({"actual_seq_kvlen": [33, 1]}, "block_table must cover 33 tokens"),
    ({"actual_seq_qlen": [3, 4]}, "actual_seq_qlen must be in 0..3, got 4"),
    (mla_query(3, 3, 4), "must have 1 or at least 3 entries"),
    ({"block_table": torch.tensor([[0, 1], [2, 3]])}, "block_table must have dtype"),
    ({"block_table": int32([[0, 1]])}, "block_table must have shape"),
    ({"block_table": strided(2, 2, dtype=torch.int32)}, "block_table must be contiguous"),
    ({"block_table": int32([[0, 4], [2, 3]])}, "block ids below the length must be in 0..3, got 4"),
    ({"block_table": int32([[0, 1], [-1, 3]])}, "got -1"),
    ({"block_size": 32}, "block_size must be the cache's 16"),
    (mla_cache(4, 24) | {"block_size": 24}, "multiple of 16 up to 1024"),
    (mla_cache(1, 1040) | {"block_size": 1040}, "multiple of 16 up to 1024"),
    (mla_cache(4, 1, 16), "the query layout with a 4-D cache"),
    ({"atten_mask": zeros(2, 1, 3, 32)}, "atten_mask must have dtype"),
    ({"atten_mask": strided(2, 1, 3, 32, dtype=torch.bool)}, "atten_mask must be contiguous"),
    ({"atten_mask": mask(3, 32)}, "never 2-D"),
    ({"atten_mask": mask(2, 3, 32)}, "a full atten_mask must be"),
    ({"atten_mask": mask(2, 1, 1, 32)}, "a full atten_mask must be"),
    ({"atten_mask": mask(2, 1, 3, 20)}, ">= 32"),
    ({"sparse_mode": 1}, "sparse_mode for MLA"),
    ({"sparse_mode": 3}, "a causal atten_mask must have shape"),
    ({"sparse_mode": 3, "atten_mask": None}, "needs atten_mask"),
    ({"sparse_mode": 4}, "sparse_mode=4 is not simulated"),
    ({"sparse_mode": 5}, "sparse_mode must be one of"),
    ({"inner_precise": 2}, "inner_precise is not simulated"),
    ({"pse_shift": zeros(1)}, "pse_shift is not simulated"),
]
GQA_RULES = [
    (keys(2, 24, 128) | {"block_size": 24}, "multiple of 16 up to 1024, got 24"),
    (keys(2, 64, 64) | {"query": zeros(2, 3, 4, 32), "block_size": 64}, "of 128 up to 512, got 64"),
    (keys(2, 528, 64) | {"query": zeros(2, 1, 4, 32), "block_size": 528}, "up to 512, got 528"),
    ({"query": zeros(2, 3, 4, 24)} | keys(2, 128, 48), "multiple of 16 up to 512, got 24"),
    ({"query": zeros(2, 3, 4, 528)} | keys(2, 128, 1056), "multiple of 16 up to 512, got 528"),
    ({"query": zeros(2, 3, 130, 64), "num_query_heads": 130}, "per key head must be in 1..64"),
    (keys(2, 128, 129), "key must split into 2 heads"),
    ({"input_layout": "BSND_NBSD"}, "got 'BSND_NBSD'"),
    ({"query": zeros(2, 4, 1, 64), "input_layout": "BNSD_BSND"}, "more than one query token"),
    (ONE_TOKEN | CAUSAL, "ignored for one query token without rope"),
    (ONE_TOKEN | {"atten_mask": mask(2, 128)}, "never 2-D"),
    (ONE_TOKEN | {"actual_seq_kvlen": [262145, 1]}, "must be in 0..262144"),
    (UNPAGED | {"actual_seq_kvlen": [21, 1]}, "actual_seq_kvlen must be in 0..20"),
    (UNPAGED | keys(3, 20, 2, 64), "key must have the query's batch"),
]
PREFILL_RULES = [
    ({"actual_seq_qlen": None}, "needs actual_seq_qlen and actual_seq_kvlen"),
    ({"actual_seq_qlen": [2, 4]}, "actual_seq_qlen must end at T = 5, got 4"),
    ({"actual_seq_qlen": [6, 5]}, "must be cumulative"),
    ({"actual_seq_kvlen": [3, 4]}, "actual_seq_kvlen must end at T = 7, got 4"),
    ({"actual_seq_kvlen": [7]}, "must have 2 entries"),
    ({"actual_seq_qlen": [5] * 4097}, "the number of requests must be in 1..4096"),
    ({"input_layout": "TND_NTD"}, "input_layout without rope"),
    (prefill(128, 96), "head sizes of this packed call"),
    (prefill(272, 272), "at most 256, got 272"),
    (prefill(64, 64, heads=4) | keys(2, 16, 128) | PAGES, "got (64, 64)"),
    (prefill(192, 192) | keys(2, 16, 384) | PAGES, "got (192, 192)"),
    (prefill(192, 128, dtype=torch.float16), "MLA prefill must be bfloat16"),
    (keys(2, 2, 16, 128) | PAGES, "packed MHA needs"),
    ({"sparse_mode": 0}, "takes no atten_mask in sparse_mode 0"),
    ({"sparse_mode": 2}, "sparse_mode for MLA or a packed layout"),
    ({"atten_mask": mask(7, 7)}, "a causal atten_mask must have shape [2048, 2048]"),
    ({"atten_mask": ~TEMPLATE}, "must be triu(ones, 1)"),
]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        pytest.param(legal | change, message, id=message)
        for legal, rules in (
            (MLA_DECODE, MLA_RULES),
            (GQA_DECODE, GQA_RULES),
            (PREFILL, PREFILL_RULES),
        )
        for change, message in rules
    ],
)
def test_rule(arguments, message):
    assert_refused(FIA, arguments, message)


@pytest.mark.parametrize(
    "arguments",
    [
        GQA_DECODE,
        GQA_DECODE | CAUSAL,
        PREFILL | prefill(64, 64),
        PREFILL | prefill(256, 256),
        PREFILL | {"atten_mask": (3 * TEMPLATE.to(torch.int8))[None, None]},
    ],
)
def test_legal_neighbours_pass(arguments):
    out, lse = run(FIA, **arguments)
    assert (out == 0).all()
    assert lse.shape == (0,)


@pytest.mark.parametrize(
    ("heads", "cache", "message"),
    [(4, (2**13, 128, 2048), "element count"), (128, (2, 128, 65536), "width of a 3-D cache")],
)
def test_limits_too_large_to_allocate(heads, cache, message):
    arguments = moved(GQA_DECODE | {"query": zeros(2, 1, heads, 512)}, "meta")
    arguments["key"] = arguments["value"] = arguments["key"].new_empty(cache)
    with pytest.raises(ContractError, match=message):
        operator(FIA)(**arguments | {"num_query_heads": heads, "num_key_value_heads": heads})
