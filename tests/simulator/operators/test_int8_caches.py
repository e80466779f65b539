"""The operators of the int8 caches: their bytes, their rounding and their contracts."""

import pytest
import torch

from tests.simulator.operators.legal_calls import LEGAL, TEMPLATE
from tests.simulator.operators.support import (
    BF16,
    FIA,
    assert_refused,
    assert_rounds_to,
    int32,
    moved,
    operator,
    rand,
    run,
    run_in_place,
    zeros,
)
from tests.simulator.operators.test_int8 import assert_within_half_a_step, int8, scales
from tests.simulator.operators.test_sparse import to_nz
from vllm_ascend_mtp.simulator.rules import ContractError

INDEXER = "npu_quant_lightning_indexer"
INT8, FP32 = torch.int8, torch.float32


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        (INDEXER, {"sparse_count": 3072}, "sparse_count must be in 1..2048"),
        (INDEXER, {"weights": zeros(2, 4)}, "weights must have dtype torch.float16"),
        (INDEXER, {"key_dequant_scale": zeros(2, 16, 1, 1).half()}, "shape [2, 16, 1]"),
        (INDEXER, {"key_quant_mode": 2}, "key_quant_mode"),
        (
            INDEXER,
            dict.fromkeys(("weights", "query_dequant_scale"), zeros(2, 4).half() + 300),
            "must fit float16",
        ),
    ],
)
def test_a_broken_rule_is_named(name, change, message):
    assert_refused(name, LEGAL[name] | change, message)


def test_the_indexer_ranks_by_the_dequantized_scores():
    call = LEGAL[INDEXER] | {
        "query": int8(2, 4, 128),
        "key": int8(2, 16, 1, 128),
        "weights": rand(2, 4).half(),
        "query_dequant_scale": scales(2, 4).half(),
        "key_dequant_scale": scales(2, 16, 1).half(),
        "sparse_count": 24,
    }
    query = call["query"].double() * call["query_dequant_scale"][..., None]
    keys = (call["key"].double() * call["key_dequant_scale"][..., None])[[1, 0]].flatten(0, 2)
    exact = torch.einsum("th,thk->tk", call["weights"].double(), (query @ keys.T).relu())
    for (chosen,), row, seen in zip(run(INDEXER, **call), exact, (19, 20), strict=True):
        assert sorted(chosen.tolist()) == [-1] * (24 - seen) + list(range(seen))
        assert row[chosen[:seen]].diff().max() <= 2e-3 * row.abs().max()


def attend_to_packed(rows, query, **change):
    rows = moved(rows, "npu")
    arguments = {
        "query": query,
        "sparse_indices": int32([[[19, 3, 7, -1]]]),
        "block_table": int32([[1, 0]]),
        "actual_seq_lengths_query": int32([1]),
        "actual_seq_lengths_kv": int32([20]),
    }
    options = {"layout_query": "TND", "layout_kv": "PA_BSND", "attention_mode": 2}
    options |= {"key_quant_mode": 2, "value_quant_mode": 2, "scale_value": 0.1} | change
    attend = operator("npu_kv_quant_sparse_flash_attention")
    return attend(key=rows, value=rows, **moved(arguments, "npu"), **options).cpu()


def test_attention_reads_levels_then_rope_then_scales():
    levels, ropes, tile_scales = int8(32, 512), rand(32, 64), scales(32, 4)
    rows = torch.cat([levels, ropes.view(INT8), tile_scales.view(INT8)], 1).view(2, 16, 1, 656)
    query, slots = rand(1, 4, 576), [3, 19, 23]
    latents = (levels * tile_scales.repeat_interleave(128, 1)).to(BF16).double()[slots]
    scores = query.double() @ torch.cat([latents, ropes[slots]], 1).T
    assert_rounds_to(attend_to_packed(rows, query), (0.1 * scores).softmax(-1) @ latents)
    with pytest.raises(ContractError, match="value_quant_mode"):
        attend_to_packed(rows, query, value_quant_mode=0)
    with pytest.raises(ContractError, match=r"query must have shape \[\*, \*, 576\]"):
        attend_to_packed(rows, rand(1, 4, 512))


SLOTS = [21, -1, 2]
PACKED = {
    "kv_cache": zeros(2, 16, 1, 656, dtype=INT8),
    "kr_cache": zeros(0),
    "k_nope_clip_alpha": torch.ones(1),
    "kv_cache_quant_mode": 3,
    "ckvkr_repo_mode": 1,
    "quant_scale_repo_mode": 1,
}
PER_TENSOR = {
    "kv_cache": zeros(2, 16, 1, 512, dtype=INT8),
    "quant_scale_ckv": torch.tensor([20.0]),
    "kv_cache_quant_mode": 1,
    "query_quant_mode": 1,
    "cache_mode": "PA_NZ",
}


def prolog(**change):
    """The results and both caches, of the same weights and tokens in every call."""
    torch.default_generator.manual_seed(0)
    shapes = {"dq": (1024, 1536), "uq_qr": (1536, 384), "dkv_kr": (1024, 576)}
    arguments = {
        "token_x": int8(3, 1024),
        "dequant_scale_x": scales(3, 1),
        **{f"weight_{name}": int8(*shape) for name, shape in shapes.items()},
        **{f"dequant_scale_w_{name}": scales(1, n) / 20 for name, (_, n) in shapes.items()},
        "weight_uk": rand(2, 128, 512),
        "rmsnorm_gamma_cq": zeros(1536) + 1,
        "rmsnorm_gamma_ckv": zeros(512) + 1,
        "rope_sin": rand(3, 64),
        "rope_cos": rand(3, 64),
        "kv_cache": zeros(2, 16, 1, 512),
        "kr_cache": zeros(2, 16, 1, 64),
        "cache_index": torch.tensor(SLOTS),
        "weight_quant_mode": 2,
    }
    arguments = moved(arguments | change, "npu")
    arguments |= {f"weight_{name}": to_nz(arguments[f"weight_{name}"]) for name in shapes}
    results = operator("npu_mla_prolog_v3")(**arguments)
    return moved((*results[:3], arguments["kv_cache"], arguments["kr_cache"]), "cpu")


def assert_quantizes(levels, step, rounded):
    """`rounded` is the exact value in bf16."""
    assert ((levels * step - rounded).abs() <= step * 0.501 + rounded.float().abs() / 256).all()


@pytest.mark.parametrize("clip", [1.0, 0.5])
def test_the_prolog_packs_what_it_would_have_stored(clip):
    *queries, _, latents, ropes = prolog()
    *same_queries, _, rows, _ = prolog(**PACKED | {"k_nope_clip_alpha": torch.tensor([clip])})
    assert all(map(torch.equal, queries, same_queries))
    tiles, steps = latents.view(32, 4, 128), rows[..., 640:].view(FP32).reshape(32, 4, 1)
    most = clip * tiles.abs().amax(-1, keepdim=True)
    torch.testing.assert_close(127 * steps, most.float(), rtol=2**-8, atol=0)
    assert_quantizes(rows[..., :512].reshape(32, 4, 128), steps, tiles.clamp(-most, most))
    assert torch.equal(rows[..., 512:640].view(BF16), ropes)
    assert rows.view(32, -1).any(1).nonzero().view(-1).tolist() == [2, 21]


def test_the_prolog_quantizes_queries_and_stores_latents_in_strips():
    query, query_rope, _, latents, ropes = prolog()
    levels, scaled_rope, steps, latent_strips, rope_strips = prolog(**PER_TENSOR)
    assert_within_half_a_step(levels.view(-1, 512), steps.view(-1), query.view(-1, 512).double())
    assert_rounds_to(scaled_rope, query_rope * 20.0 / steps.double())
    stored = latent_strips.view(2, 16, 16, 32).transpose(1, 2).reshape(latents.shape)
    assert_quantizes(stored, 1 / 20, latents)
    assert torch.equal(rope_strips.view(2, 4, 16, 16).transpose(1, 2).reshape(ropes.shape), ropes)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (PACKED | {"kr_cache": zeros(2, 16, 1, 64)}, "kr_cache must be empty"),
        (PACKED | {"k_nope_clip_alpha": None}, "k_nope_clip_alpha must come"),
        (PACKED | {"ckvkr_repo_mode": 0}, "ckvkr_repo_mode"),
        (PACKED | {"cache_mode": "PA_NZ"}, "cache_mode"),
        (PER_TENSOR | {"query_quant_mode": 0}, "query_quant_mode"),
        (PER_TENSOR | {"quant_scale_ckv": torch.ones(1, 512)}, r"shape \[1\]"),
    ],
)
def test_the_prolog_takes_each_mode_only_whole(change, message):
    with pytest.raises(ContractError, match=message):
        prolog(**change)


def in_strips(cache):
    """`[blocks, 128, D]` as attention takes it."""
    return (
        cache.unflatten(2, (-1, 32 // cache.element_size())).transpose(1, 2)[:, None].contiguous()
    )


def test_the_latent_write_quantizes_into_strips():
    name = "npu_kv_rmsnorm_rope_cache_v2"
    call = LEGAL[name] | {"kv": rand(2, 1, 1, 576), "gamma": rand(512), "cos": rand(2, 1, 1, 64)}
    call |= {"k_cache": zeros(1, 128, 1, 64), "ckv_cache": zeros(1, 128, 1, 512)}
    plain = run_in_place(name, **call)
    call |= {"c_kv_scale": torch.full((512,), 8.0), "cache_mode": "PA_NZ"}
    assert_refused(name, call, "ckv_cache must have dtype torch.int8")
    stored = run_in_place(name, **call | {"ckv_cache": zeros(1, 128, 1, 512, dtype=INT8)})
    latents = plain["ckv_cache"].view(128, 16, 32).transpose(0, 1)
    ropes = in_strips(plain["k_cache"][:, :, 0])
    assert_quantizes(stored["ckv_cache"].view(latents.shape), 1 / 8, latents)
    assert torch.equal(stored["k_cache"].view(ropes.shape), ropes)


def dense_call(latents, ropes):
    return {
        "query": int8(2, 3, 4, 512),
        "query_rope": 300 * rand(2, 3, 4, 64),
        "key": in_strips(latents),
        "value": in_strips(latents),
        "key_rope": in_strips(ropes),
        "dequant_scale_query": scales(2, 3, 4),
        "dequant_scale_key": torch.tensor([0.02]),
        "dequant_scale_value": torch.tensor([0.03]),
        "query_quant_mode": 3,
        "actual_seq_kvlen": [600, 5],
        "block_table": torch.randperm(10, dtype=torch.int32).view(2, 5),
        "block_size": 128,
        "num_query_heads": 4,
        "num_key_value_heads": 1,
        "input_layout": "BSND",
        "softmax_scale": 0.1,
        "sparse_mode": 3,
        "atten_mask": TEMPLATE,
        "return_softmax_lse": True,
    }


@pytest.mark.parametrize("tree", [False, True])
def test_dense_attention_rounds_its_weights_by_tiles_of_keys(tree):
    latents, ropes = int8(10, 128, 512), 8 * rand(10, 128, 64)
    call, last_keys = dense_call(latents, ropes), TEMPLATE[:3, :3].expand(2, 3, 3)
    if tree:
        last_keys = torch.tensor([[[0, 1, 0], [1, 1, 1], [0, 0, 1]], [[1, 0, 0]] * 3]).bool()
        call |= {"sparse_mode": 9, "atten_mask": last_keys}
    out, lse = run(FIA, **call)
    queries = torch.cat([call["query"].double(), call["query_rope"]], -1)
    queries *= call["dequant_scale_query"][..., None] * 0.02 * 0.1
    for request, length in enumerate(call["actual_seq_kvlen"]):
        keys = torch.cat([latents.double(), ropes], -1)[call["block_table"][request]]
        keys = keys.flatten(0, 1)[:length]
        scores = queries[request] @ keys.T
        scores[..., -3:].masked_fill_(last_keys[request, :, None], -torch.inf)
        assert_rounds_to(lse[request, ..., 0].T, scores.logsumexp(-1))
        weights = scores.softmax(-1)
        for tile in weights.split(512, -1):
            step = tile.amax(-1, keepdim=True) / 127
            tile.copy_((tile / step).round() * step)
        expected = 0.03 * weights @ keys[:, :512]
        assert (out[request] - expected).norm() < 2**-8 * expected.norm()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"key": int8(10, 128, 512)}, "key must have shape [10, 1, 16, 128, 32]"),
        ({"block_size": 16}, "block_size must be 128"),
        ({"sparse_mode": 0, "atten_mask": zeros(2, 1, 3, 640).bool()}, "a sparse_mode of (3, 9)"),
        ({"sparse_mode": 9}, "atten_mask must have shape [2, 3, 3]"),
        ({"sparse_mode": 9, "actual_seq_kvlen": [600, 2]}, "at least 3 keys"),
        ({"dequant_scale_query": scales(2, 3, 4, 1)}, "shape [2, 3, 4]"),
        ({"dequant_scale_value": None}, "dequant_scale_value must come"),
        ({"query_quant_mode": 0}, "query_quant_mode"),
    ],
)
def test_dense_attention_in_int8_has_rules_of_its_own(change, message):
    assert_refused(FIA, dense_call(int8(10, 128, 512), zeros(10, 128, 64)) | change, message)


def test_an_int8_workspace_serves_only_as_many_queries_as_it_was_asked_for():
    call = moved(dense_call(int8(10, 128, 512), zeros(10, 128, 64)), "npu")
    call |= {"return_softmax_lse": False}
    ask = operator(f"_{FIA}_get_max_workspace")
    out = moved([zeros(2, 3, 4, 512), zeros(1, dtype=FP32)], "npu")
    operator(FIA).out(**call, workspace=ask(**call), out=out)
    by_query = "query", "query_rope", "dequant_scale_query"
    fewer = {name: call[name][:, :2].contiguous() for name in by_query}
    with pytest.raises(ContractError, match="workspace must hold"):
        operator(FIA).out(**call, workspace=ask(**call | fewer), out=out)
