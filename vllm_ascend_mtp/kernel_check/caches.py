"""The operators that write a cache, and those around them in an MLA layer and its indexer."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import fields
from types import SimpleNamespace
from typing import Any

import torch
import torch_npu
from torch import Tensor
from vllm.model_executor.layers.mla import MLAModules
from vllm.utils.torch_utils import set_default_torch_dtype

from vllm_ascend_mtp.attention.fused import each, project_heads
from vllm_ascend_mtp.attention.indexer import (
    Angles,
    Indexer,
    IndexQueries,
    Int8Indexer,
    pairing,
    rotate,
)
from vllm_ascend_mtp.attention.latents import Latents, PackedLatents, ScaledLatents
from vllm_ascend_mtp.attention.mla_cache import CacheLayer
from vllm_ascend_mtp.attention.plan import AttentionPlan
from vllm_ascend_mtp.attention.prefill import Entries
from vllm_ascend_mtp.attention.prolog import Prolog, fits_prolog
from vllm_ascend_mtp.attention.sparse_prefill import token_shares
from vllm_ascend_mtp.config.caches import has_int8_indexers, has_int8_latents
from vllm_ascend_mtp.config.forms import Form
from vllm_ascend_mtp.config.model_traits import is_sparse
from vllm_ascend_mtp.kernel_check import plain
from vllm_ascend_mtp.kernel_check.bench import TOKENS, Bench

_BLOCKS = TOKENS + 1
_LARGEST_LATENT = 5.0


def gqa_write(bench: Bench) -> None:
    bench.begin("The cache write")
    entries = bench.random(2, TOKENS, bench.model.get_num_kv_heads(bench.parallel), bench.head_size)
    caches = bench.put(torch.zeros(2, _BLOCKS, bench.block_size, *entries.shape[2:]))
    slots = bench.put(_slots(bench))
    torch_npu.npu_scatter_pa_kv_cache(*bench.put(entries), *caches, slots, cache_mode="Norm")
    for pair in zip(caches, entries, strict=True):
        _expect_written(bench, *pair)


def latent(bench: Bench) -> None:
    text, heads, put = bench.text, bench.heads, bench.put
    nope, rope, width = text.qk_nope_head_dim, text.qk_rope_head_dim, text.kv_lora_rank
    parts = MLAModules(**dict.fromkeys(field.name for field in fields(MLAModules)))
    parts.kv_a_layernorm = bench.norm(width)
    angles = bench.angles(rope)
    cos, sin = cos_sin = [put(part[:, None]) for part in angles]

    bench.begin("Interleaved rope")
    x = bench.random(TOKENS, heads, rope)
    got = torch_npu.npu_interleave_rope(put(x[:, :, None]), cos, sin)
    bench.expect(got[:, :, 0], plain.rotate(x, angles, interleaved=True))

    compressed, plan = bench.random(TOKENS, width + rope), AttentionPlan(put(_slots(bench)))
    wanted = _entries(parts, compressed, angles)
    # The last token is not stored, and only a DCP rank attends to such entries.
    used = TOKENS - (bench.parallel.decode_context_parallel_size == 1)
    for cache in _empty_latents(bench):
        bench.begin("The cache write" if type(cache) is Latents else "The int8 cache write")
        own = cache.write(put(compressed), parts.kv_a_layernorm, cos, sin, plan)
        _expect_latents(bench, cache, wanted)
        for got, entries in zip(own, wanted, strict=True):
            bench.expect(got[:used], entries[:used])

    bench.begin("The batched matmul")
    key_up = bench.random(heads, nope, width)
    weights = [key_up, bench.random(heads, width, text.v_head_dim)]
    if (shares := token_shares(bench.config)) > 1:
        weights += [bench.random(shares * heads, *weight.shape[1:]) for weight in weights]
    for weight in weights:
        x = bench.random(TOKENS, *weight.shape[:2])
        bench.expect(project_heads(put(x), put(weight)), torch.einsum("tha,hab->thb", x, weight))

    names = "self_attn.fused_qkv_a_proj", "self_attn.q_b_proj"
    prefixes = bench.layers_unlike_in(*names) if text.q_lora_rank else ()
    for prefix, cache in ((at, cache) for at in prefixes for cache in _empty_latents(bench)):
        rank, x = text.q_lora_rank, bench.random(TOKENS, bench.hidden)
        parts.fused_qkv_a_proj, down = bench.linear(
            prefix + names[0], bench.hidden, rank, width + rope
        )
        parts.q_b_proj, up = bench.linear(prefix + names[1], rank, heads * (nope + rope))
        parts.q_a_layernorm = bench.norm(rank)
        if not bench.begin("The MLA prolog", Form.PROLOG, fits_prolog(parts, heads, cache)):
            continue
        query_latent, compressed = down(x).tensor_split([rank], -1)
        query_latent = plain.rms_norm(query_latent, parts.q_a_layernorm)
        query = up(query_latent).unflatten(1, (heads, -1))
        inputs = (x, parts.fused_qkv_a_proj), (query_latent, parts.q_b_proj)
        rounded = [rows for rows, linear in inputs if linear.weight.dtype == torch.int8]

        prolog, selects = Prolog(parts), hasattr(text, "index_topk")
        rows = prolog.query_down.prepare(put(x))
        queries, got = prolog(rows, put(key_up), cos_sin, plan.slot_mapping, cache, selects)
        absorbed, turned, scales = each(queries, lambda part: part.cpu().float())
        assert turned is not None
        if scales is not None:
            absorbed, turned = absorbed * scales, turned * scales * cache.latents.scale
            rounded.append(absorbed)
        for pair in (
            (absorbed, torch.einsum("tha,hab->thb", query[..., :nope], key_up)),
            (turned, plain.rotate(query[..., nope:], angles, interleaved=True)),
            *zip(prolog.project(rows)[:2], (query.flatten(1), compressed), strict=True),
        ):
            bench.expect(*pair, *rounded)
        if selects:
            sizes = 1 if got.scales is None else got.scales.cpu()[:, None]
            bench.expect(got.values.cpu() * sizes, query_latent, *rounded)
        _expect_latents(bench, cache, _entries(parts, compressed, angles), *rounded)


def indexer(bench: Bench) -> None:
    text, put, width, top_k = (
        bench.text,
        bench.put,
        bench.text.index_head_dim,
        bench.text.index_topk,
    )
    interleaved = getattr(text, "indexer_rope_interleave", False)

    bench.begin("The indexer's rope")
    query = bench.random(TOKENS, text.index_n_heads, width)
    angles = bench.angles(text.qk_rope_head_dim)
    cos, sin = (put(part[:, None]) for part in angles)
    whole = Angles.of(cos, sin, text.index_n_heads)
    for heads, cos_sin in (query[:, :1], whole.of_keys), (query, whole.of_queries):
        got = rotate(put(heads[..., pairing(width, interleaved)].flatten(1)), *cos_sin)
        bench.expect(got.view(heads.shape), plain.rotate(heads, angles, interleaved))

    bench.begin("The indexer's cache write")
    layer, keys = Indexer("index", width, top_k), bench.random(TOKENS, 1, width)
    cache = _bind(bench, layer.cache)
    layer.remember(put(keys), AttentionPlan(put(_slots(bench))).places(bench.block_size))
    _expect_written(bench, cache, keys)

    bench.begin("The indexer")
    _ranks(bench, layer, query, [layer.cache])
    if has_int8_indexers(bench.config):
        bench.begin("The int8 indexer")
        with bench.device, set_default_torch_dtype(bench.dtype):
            in_int8 = Int8Indexer("index", width, top_k)
        _ranks(bench, in_int8, query, [in_int8.cache, in_int8.scales], query)


def _ranks(
    bench: Bench, layer: Indexer, query: Tensor, caches: list[CacheLayer], *rounded: Tensor
) -> None:
    """Check the selection for one request with twice `top_k` entries, and one with few."""
    put, size, top_k, width = bench.put, bench.block_size, layer.top_k, query.shape[-1]
    blocks, half = 2 * top_k // size + 1, TOKENS // 2
    keys, weights = bench.random(2 * blocks, 1, size, width), bench.random(*query.shape[:2])
    for cache in caches:
        _bind(bench, cache, 2 * blocks)
    everywhere = AttentionPlan(put(torch.arange(2 * blocks * size))).places(size)
    layer.remember(put(keys.view(-1, 1, width)), everywhere)
    table, lengths = torch.arange(2 * blocks).flip(0).view(2, -1), torch.tensor([blocks * size, 16])
    pages, ends = put(table.int()), put(torch.tensor([half, TOKENS]).int())
    queries = IndexQueries(put(query), put(weights).to(layer.weights_dtype or bench.dtype))
    found = layer.best(queries, pages, ends, put(lengths.int())).cpu().long().view(2, half, -1)

    scores = query.unflatten(0, (2, half)) @ keys[table].view(2, 1, -1, width).mT
    scores = (weights.view(2, half, -1, 1) * scores.relu()).sum(2)
    hidden = torch.arange(blocks * size) > (lengths[:, None] + torch.arange(-half, 0))[..., None]
    scores = torch.cat([scores.masked_fill(hidden, -torch.inf), -torch.inf * scores.abs()], -1)
    # Rounding may swap entries with similar scores, so compare the scores rather than the indices.
    chosen = scores.gather(-1, found % scores.shape[-1]).sort(descending=True).values
    bench.expect(
        chosen.nan_to_num(neginf=0), scores.topk(top_k).values.nan_to_num(neginf=0), *rounded
    )


def _slots(bench: Bench) -> Tensor:
    """Slots in a separate block for each token, except the last token, which is padding."""
    slots = torch.arange(TOKENS, 0, -1) * (bench.block_size + 1)
    slots[-1] = -1
    return slots


def _bind(bench: Bench, cache: CacheLayer, blocks: int = _BLOCKS) -> Tensor:
    zeros = torch.zeros(blocks, 1, bench.block_size, cache.width, dtype=cache.dtype or bench.dtype)
    cache.bind_kv_cache(zeros.to(bench.device))
    return cache.entries


def _empty_latents(bench: Bench) -> Iterator[Latents]:
    """Yield an empty latent cache in each format that the model's layers use."""
    config, is_int8 = bench.config, has_int8_latents(bench.config)
    with bench.device:
        forms = [Latents("floats")]
        if is_int8 and is_sparse(config.model_config):
            forms = [PackedLatents("packed", bench.dtype)]
        elif is_int8:
            forms.append(scaled := ScaledLatents("scaled"))
            scaled.load_scale(_LARGEST_LATENT / 127)
    for form in forms:
        for cache in form.children():
            assert isinstance(cache, CacheLayer)
            _bind(bench, cache)
        yield form


def _expect_latents(bench: Bench, cache: Latents, wanted: Entries, *rounded: Tensor) -> None:
    slots = bench.put(torch.arange(_BLOCKS * bench.block_size))
    if isinstance(cache, ScaledLatents):
        whole: Any = SimpleNamespace(blocks=slots[:_BLOCKS], entries=slots)
        stored = cache.context(whole)
        wanted = wanted[0].clamp(-_LARGEST_LATENT, _LARGEST_LATENT), wanted[1]
    else:
        stored = cache.at(slots)
    rounded += (wanted[0],) * (cache.latents.dtype == torch.int8)
    for got, entries in zip(stored, wanted, strict=True):
        _expect_written(bench, got.unflatten(0, (_BLOCKS, -1)), entries, *rounded)


def _entries(parts: Any, compressed: Tensor, angles: list[Tensor]) -> tuple[Tensor, Tensor]:
    latents, ropes = compressed[:, None].tensor_split([-angles[0].shape[-1]], -1)
    turned = plain.rotate(ropes, angles, interleaved=True)
    return plain.rms_norm(latents, parts.kv_a_layernorm), turned


def _expect_written(bench: Bench, cache: Tensor, entries: Tensor, *rounded: Tensor) -> None:
    """Expect the cache to hold `entries` and nothing else. The null block is not compared."""
    wanted = torch.zeros(cache.shape)
    wanted.flatten(0, 1)[_slots(bench)[:-1]] = entries[:-1]
    bench.expect(cache[1:], wanted[1:], *rounded)
