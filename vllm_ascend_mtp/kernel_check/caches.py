"""The operators that write a cache, and those around them in an MLA layer and its indexer."""

from __future__ import annotations

from dataclasses import fields
from types import SimpleNamespace
from typing import Any

import torch
import torch_npu
from torch import Tensor
from vllm.model_executor.layers.mla import MLAModules

from vllm_ascend_mtp.attention.indexer import Angles, Indexer, IndexQueries, pairing, rotate
from vllm_ascend_mtp.attention.mla import AscendLatentAttention, _project_heads
from vllm_ascend_mtp.attention.mla_cache import CacheLayer
from vllm_ascend_mtp.attention.plan import AttentionPlan
from vllm_ascend_mtp.attention.prolog import Prolog, fits_prolog
from vllm_ascend_mtp.config.forms import Form
from vllm_ascend_mtp.config.limits import GQA_HEAD_SIZE
from vllm_ascend_mtp.kernel_check import plain
from vllm_ascend_mtp.kernel_check.bench import TOKENS, Bench

_BLOCKS = TOKENS + 1


def gqa_write(bench: Bench) -> None:
    bench.begin("The cache write")
    entries = bench.random(2, TOKENS, bench.model.get_num_kv_heads(bench.parallel), GQA_HEAD_SIZE)
    caches = bench.put(torch.zeros(2, _BLOCKS, bench.block_size, *entries.shape[2:]))
    slots = bench.put(_slots(bench))
    torch_npu.npu_scatter_pa_kv_cache(*bench.put(entries), *caches, slots, cache_mode="Norm")
    for pair in zip(caches, entries, strict=True):
        _expect_written(bench, *pair)


def latent(bench: Bench) -> None:
    text, heads, put = bench.text, bench.heads, bench.put
    nope, rope, width = text.qk_nope_head_dim, text.qk_rope_head_dim, text.kv_lora_rank
    parts = MLAModules(**dict.fromkeys(field.name for field in fields(MLAModules)))
    parts.rotary_emb, parts.kv_a_layernorm = SimpleNamespace(is_neox_style=False), bench.norm(width)
    layer = AscendLatentAttention(
        bench.hidden, heads, 1.0, nope, rope, text.v_head_dim, text.q_lora_rank, width, parts
    )
    angles = bench.angles(rope)
    cos, sin = cos_sin = [put(part[:, None]) for part in angles]

    bench.begin("The cache write")
    compressed = bench.random(TOKENS, width + rope)
    caches = [_bind(bench, cache) for cache in (layer.latent_cache, layer.rope_cache)]
    own = layer._write_cache(put(compressed), cos, sin, put(_slots(bench)))
    # Only a shard attends to entries that it does not store.
    used = TOKENS - (bench.parallel.decode_context_parallel_size == 1)
    for cache, got, wanted in zip(caches, own, _entries(parts, compressed, angles), strict=True):
        _expect_written(bench, cache, wanted)
        bench.expect(got[:used], wanted[:used])

    bench.begin("Interleaved rope")
    x = bench.random(TOKENS, heads, rope)
    got = torch_npu.npu_interleave_rope(put(x[:, :, None]), cos, sin)
    bench.expect(got[:, :, 0], plain.rotate(x, angles, interleaved=True))

    bench.begin("The batched matmul")
    key_up = bench.random(heads, nope, width)
    for weight in key_up, bench.random(heads, width, text.v_head_dim):
        x = bench.random(TOKENS, *weight.shape[:2])
        bench.expect(_project_heads(put(x), put(weight)), torch.einsum("tha,hab->thb", x, weight))

    names = "self_attn.fused_qkv_a_proj", "self_attn.q_b_proj"
    for prefix in bench.layers_unlike_in(*names) if text.q_lora_rank else ():
        rank, x = text.q_lora_rank, bench.random(TOKENS, bench.hidden)
        parts.fused_qkv_a_proj, down = bench.linear(
            prefix + names[0], bench.hidden, rank, width + rope
        )
        parts.q_b_proj, up = bench.linear(prefix + names[1], rank, heads * (nope + rope))
        parts.q_a_layernorm = bench.norm(rank)
        if not bench.begin("The MLA prolog", Form.PROLOG, fits_prolog(parts, heads)):
            continue
        query_latent, compressed = down(x).tensor_split([rank], -1)
        query_latent = plain.rms_norm(query_latent, parts.q_a_layernorm)
        query = up(query_latent).unflatten(1, (heads, -1))
        inputs = (x, parts.fused_qkv_a_proj), (query_latent, parts.q_b_proj)
        rounded = [rows for rows, linear in inputs if linear.weight.dtype == torch.int8]

        prolog, selects = Prolog(parts), hasattr(text, "index_topk")
        caches = [_bind(bench, cache) for cache in (layer.latent_cache, layer.rope_cache)]
        rows = prolog.query_down.prepare(put(x))
        queries, got = prolog(rows, put(key_up), cos_sin, put(_slots(bench)), caches, selects)
        for pair in (
            (queries.query, torch.einsum("tha,hab->thb", query[..., :nope], key_up)),
            (queries.query_rope, plain.rotate(query[..., nope:], angles, interleaved=True)),
            *zip(prolog.project(rows)[:2], (query.flatten(1), compressed), strict=True),
        ):
            bench.expect(*pair, *rounded)
        if selects:
            scales = 1 if got.scales is None else got.scales.cpu()[:, None]
            bench.expect(got.values.cpu() * scales, query_latent, *rounded)
        for pair in zip(caches, _entries(parts, compressed, angles), strict=True):
            _expect_written(bench, *pair, *rounded)


def indexer(bench: Bench) -> None:
    text, put, size = bench.text, bench.put, bench.block_size
    width, top_k = text.index_head_dim, text.index_topk
    interleaved = getattr(text, "indexer_rope_interleave", False)
    layer = Indexer("index", width, top_k)

    bench.begin("The indexer's rope")
    query = bench.random(TOKENS, text.index_n_heads, width)
    angles = bench.angles(text.qk_rope_head_dim)
    cos, sin = (put(part[:, None]) for part in angles)
    whole = Angles.of(cos, sin, text.index_n_heads)
    for heads, cos_sin in (query[:, :1], whole.of_keys), (query, whole.of_queries):
        got = rotate(put(heads[..., pairing(width, interleaved)].flatten(1)), *cos_sin)
        bench.expect(got.view(heads.shape), plain.rotate(heads, angles, interleaved))

    bench.begin("The indexer's cache write")
    keys, cache = bench.random(TOKENS, 1, width), _bind(bench, layer.cache)
    layer.remember(put(keys), AttentionPlan(put(_slots(bench))).places(size))
    _expect_written(bench, cache, keys)

    # Of two requests, one has twice the entries that a query selects, and one has few.
    bench.begin("The indexer")
    blocks, each = 2 * top_k // size + 1, TOKENS // 2
    keys, weights = bench.random(2 * blocks, 1, size, width), bench.random(*query.shape[:2])
    layer.cache.bind_kv_cache(put(keys))
    table, lengths = torch.arange(2 * blocks).flip(0).view(2, -1), torch.tensor([blocks * size, 16])
    plan = (put(part.int()) for part in (table, torch.tensor([each, TOKENS]), lengths))
    found = layer.best(IndexQueries(put(query), put(weights)), *plan).cpu().long().view(2, each, -1)

    scores = query.unflatten(0, (2, each)) @ keys[table].view(2, 1, -1, width).mT
    scores = (weights.view(2, each, -1, 1) * scores.relu()).sum(2)
    hidden = torch.arange(blocks * size) > (lengths[:, None] + torch.arange(-each, 0))[..., None]
    scores = torch.cat([scores.masked_fill(hidden, -torch.inf), -torch.inf * scores.abs()], -1)
    # Rounding may swap entries that score alike, so their scores are compared in their place.
    chosen = scores.gather(-1, found % scores.shape[-1]).sort(descending=True).values
    bench.expect(chosen.nan_to_num(neginf=0), scores.topk(top_k).values.nan_to_num(neginf=0))


def _slots(bench: Bench) -> Tensor:
    """A block for each token but the last, which is padding."""
    slots = torch.arange(TOKENS, 0, -1) * (bench.block_size + 1)
    slots[-1] = -1
    return slots


def _bind(bench: Bench, cache: CacheLayer) -> Tensor:
    cache.bind_kv_cache(bench.put(torch.zeros(_BLOCKS, 1, bench.block_size, cache.width)))
    return cache.entries


def _entries(parts: Any, compressed: Tensor, angles: list[Tensor]) -> tuple[Tensor, Tensor]:
    latents, ropes = compressed[:, None].tensor_split([-angles[0].shape[-1]], -1)
    turned = plain.rotate(ropes, angles, interleaved=True)
    return plain.rms_norm(latents, parts.kv_a_layernorm), turned


def _expect_written(bench: Bench, cache: Tensor, entries: Tensor, *rounded: Tensor) -> None:
    """And nothing else, but in block 0, which belongs to no request."""
    wanted = torch.zeros(cache.shape)
    wanted.flatten(0, 1)[_slots(bench)[:-1]] = entries[:-1]
    bench.expect(cache[1:], wanted[1:], *rounded)
