"""Attention over the paged cache, over a prompt, over selected entries and over an image."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from vllm_ascend_mtp.attention import fused
from vllm_ascend_mtp.attention.budget import ABSORBED_WIDTH, Budget, attending_heads
from vllm_ascend_mtp.attention.builder import cache_shard
from vllm_ascend_mtp.attention.fused import Keys, Partial, Queries, each
from vllm_ascend_mtp.attention.latents import ScaledLatents
from vllm_ascend_mtp.attention.paged import over_cache, over_own
from vllm_ascend_mtp.attention.plan import ContextChunk, PrefillMetadata, SparseMetadata
from vllm_ascend_mtp.attention.prefill import attend_prefill, gather
from vllm_ascend_mtp.attention.sparse import SparseAttention
from vllm_ascend_mtp.attention.sparse_prefill import token_shares
from vllm_ascend_mtp.attention.visibility import Visibility
from vllm_ascend_mtp.attention.window import Window
from vllm_ascend_mtp.config.caches import has_int8_latents
from vllm_ascend_mtp.config.forms import Form
from vllm_ascend_mtp.graphs.acl import HostLengths
from vllm_ascend_mtp.graphs.sizes import graph_widths
from vllm_ascend_mtp.kernel_check import plain
from vllm_ascend_mtp.kernel_check.bench import TOKENS, Bench
from vllm_ascend_mtp.vision.attention import attend_within_tiles

# The most keys that the kernels take at a time.
_MLA_TILE, _GQA_TILE = 512, 8192
_SCALE = 0.05
_LEVEL = 1 / 32


def paged(bench: Bench) -> None:
    masked = bench.begin("Masked attention", Form.MASKED_ATTENTION)
    if not masked:
        bench.begin("Attention with exact lengths")
    _rows(bench, masked, (1, 3), _widths(bench))
    if Budget.of(bench.config).absorbed_tokens:
        bench.begin("A prompt's absorbed attention")
        _rows(bench, False, (2,), [ABSORBED_WIDTH])


def _rows(bench: Bench, masked: bool, counts: tuple[int, ...], widths: list[int]) -> None:
    """Check paged attention.

    Only entries near a query or a tile's edge are non-zero, so that each one affects the result.
    """
    tile, most = _MLA_TILE if bench.model.use_mla else _GQA_TILE, widths[-1]
    shard, bound = cache_shard(bench.config), tile + 200
    visibility = Visibility(
        shard, bench.block_size, (bound + most) * shard.size, 3 * most, not masked, bench.device
    )
    # A mask hides all of the last tile from the last two requests.
    firsts = np.array([tile + 18, 2, 127])
    near = (np.append(firsts, [tile, bound])[:, None] + np.arange(-2, most + 1)).ravel()
    places = torch.from_numpy(np.unique(near.clip(0, visibility.max_entries - 1)))
    entries = _on_levels(_entries(bench, 3, len(places)))
    cache, table = _paged(bench, entries, places, visibility.table_width)
    scaled = _in_strips(bench, cache) if has_int8_latents(bench.config) else None
    held = shard.position(torch.arange(visibility.max_entries))

    for requests, width in itertools.product(counts, widths):
        starts = shard.position(firsts[:requests])
        positions = torch.from_numpy(starts[:, None] + np.arange(width))
        upper_bounds = shard.position(np.full(requests, bound)) if masked else starts
        lengths = HostLengths(visibility.lengths(upper_bounds, width))
        rows = visibility.rows(bench.put(positions), table[:requests], lengths)
        queries = _queries(bench, requests, width, attending_heads(bench.config))
        got = over_cache(each(queries, bench.put), cache, rows, _SCALE, shard.size > 1)

        last = positions[:, :1].expand(-1, width) - 1 if rows.needs_own_keys else positions
        seen = held <= last[..., None]
        zeros = seen.sum(-1) - seen[..., places].sum(-1)
        mine = each(entries, lambda part: part[:requests])  # noqa: B023
        lse = got.lse if shard.size > 1 else None
        _expect(bench, got.out, queries, mine, seen[..., places], zeros, lse)
        if scaled is not None:
            if masked:
                window = Window(width, bench.heads, requests, visibility.max_entries, bench.device)
                window.place(starts + width - 1)
                rows = visibility.rows(bench.put(positions), table[:requests], window)
            tokens = each(queries, lambda part: bench.put(part.flatten(0, 1)))
            out = scaled.attend(tokens, None, rows, _SCALE).unflatten(0, (requests, width))
            _expect(bench, out, queries, mine, seen[..., places], zeros, rounded=True)
        if rows.needs_own_keys:
            causal = {"sparse_mode": fused.CAUSAL, "atten_mask": rows.causal_mask}
            seen = torch.ones(requests, width, width).tril().bool()
            _own(bench, seen, bench.heads, **causal if width > 1 else {})


def masked_copies(bench: Bench) -> None:
    """Check the masked attention that a sparse model uses under DCP. It has no fallback."""
    bench.begin("Masked attention")
    seen = bench.random(3, 1, bench.text.index_topk) > 0
    half = seen.shape[-1] // 2
    seen[..., half] = True
    seen[1, :, :half] = seen[2, :, half + 1 :] = False
    mask = bench.put(~seen[:, None])
    _own(bench, seen, attending_heads(bench.config), sparse_mode=fused.FULL_MASK, atten_mask=mask)


def merge(bench: Bench) -> None:
    bench.begin("The merge of partial attention")
    shards, text = bench.parallel.decode_context_parallel_size, bench.text
    size = bench.head_size
    if bench.model.use_mla:
        size = text.kv_lora_rank if shards > 1 else text.v_head_dim
    outs, lses = (bench.random(shards + 1, TOKENS, bench.heads, last) for last in (size, 1))
    lses[0, 0] = -1e30  # A shard that holds nothing yet.
    got = fused.merge(list(map(Partial, outs.to(bench.device), lses.to(bench.device))))
    bench.expect(got.out, (outs * lses.softmax(0)).sum(0))
    bench.expect(got.lse.cpu().exp(), lses.exp().sum(0))


def prefill(bench: Bench) -> None:
    """Check two prompts, then repeat with cached context that starts in a second block."""
    ends, context, text = [TOKENS, TOKENS + 130], 21, bench.text
    own, cached = _entries(bench, ends[-1]), _entries(bench, 1, context)
    cache, table = _paged(bench, cached, bench.block_size + torch.arange(context), blocks=3)
    queries = _queries(bench, ends[-1], bench.heads)
    if is_mla := bench.model.use_mla:
        queries = queries._replace(query=queries.query[..., : text.qk_nope_head_dim])
    signs = bench.random(bench.heads, own.key.shape[-1]).sign()

    def stored(keys: Keys) -> tuple[Tensor, Tensor]:
        return keys.key, keys.value if keys.key_rope is None else keys.key_rope

    def expand(first: Tensor, second: Tensor) -> Keys:
        if not is_mla:
            return Keys(first, second)
        heads, ropes = first * signs.to(first), second.expand(-1, bench.heads, -1)
        return Keys(heads[..., : text.qk_nope_head_dim], heads[..., -text.v_head_dim :], ropes)

    keys = expand(*map(lambda new, old: torch.cat([new, old[0]]), stored(own), stored(cached)))
    seen = torch.ones(ends[-1], ends[-1] + context).tril().bool()
    seen[TOKENS:, :TOKENS] = False
    offsets, counts = bench.put(torch.tensor([[bench.block_size], [context]]).int())
    asking = [ends[1] - ends[0]]
    chunk = ContextChunk(table, offsets, counts, context, None, slice(*ends), asking, [context])
    inputs = (
        each(queries, bench.put),
        stored(each(own, bench.put)),
        functools.partial(gather, stored(cache)),
        expand,
    )
    for subject, chunks in ("Prefill attention", []), ("Attention to gathered context", [chunk]):
        bench.begin(subject)
        seen[TOKENS:, ends[-1] :] = bool(chunks)
        out = attend_prefill(*inputs, PrefillMetadata(ends, ends, chunks), _SCALE)
        _expect(bench, out, queries, keys, seen)
    if bench.parallel.prefill_context_parallel_size > 1:
        bench.begin("Attention of a prompt's pieces")
        seen[:, ends[-1] :] = False
        pieces = torch.cat([torch.arange(10, 40), torch.arange(100, 130)]) + TOKENS
        places = bench.put(torch.cat([torch.arange(40), torch.arange(130)]) + TOKENS)
        some = each(queries, lambda part: part[pieces])
        metadata = PrefillMetadata([30, 60], [40, 170], [], places)
        out = attend_prefill(each(some, bench.put), *inputs[1:], metadata, _SCALE)
        _expect(bench, out, some, keys, seen[pieces])


def selected(bench: Bench) -> None:
    """Check sparse attention on one request that is longer than `index_topk`, and one shorter."""
    bench.begin("Sparse attention")
    top_k, width = bench.text.index_topk, _widths(bench)[-1]
    lengths = torch.tensor([top_k + 100, width + 1])
    stored = entries = _on_levels(_entries(bench, 2, top_k + 100))
    if has_int8_latents(bench.config):
        stored, entries = _packed(bench, entries)
    cache, table = _paged(bench, stored, torch.arange(top_k + 100))
    visible = torch.arange(top_k + 100) <= (lengths[:, None] + torch.arange(-width, 0))[..., None]
    best = bench.random(*visible.shape).masked_fill(~visible, -torch.inf).topk(top_k)
    seen = torch.zeros_like(visible).scatter(-1, best.indices, True) & visible
    selection = best.indices.masked_fill(best.values.isinf(), -1).view(2 * width, 1, top_k)
    ends = torch.tensor([width, 2 * width])
    rows = SparseMetadata(2 * width, table, bench.put(ends.int()), bench.put(lengths.int()), None)
    rows.selection = bench.put(selection.int())
    layer: Any = SparseAttention(bench.config, SimpleNamespace(indexer=None), "layers.0")
    # When TP splits a prompt by tokens, each rank has all heads.
    for shares in sorted({1, token_shares(bench.config)}):
        queries = _queries(bench, 2, width, shares * bench.heads)
        tokens = each(queries, lambda part: bench.put(part.flatten(0, 1)))
        out = layer.attend(tokens, SimpleNamespace(keys=cache), rows, _SCALE)
        _expect(bench, out.unflatten(0, (2, width)), queries, entries, seen)


def tower(bench: Bench) -> None:
    bench.begin("The vision tower's attention")
    vision = bench.model.hf_config.vision_config
    patches, heads = (vision.image_size // vision.patch_size) ** 2 + 1, vision.num_attention_heads
    size, ranks = vision.hidden_size // heads, bench.parallel.tensor_parallel_size
    query, key, value = bench.random(3, 2, patches, -(-heads // ranks), size)
    out = attend_within_tiles(bench.put(query), bench.put(key), bench.put(value), size**-0.5).cpu()
    wanted, _ = plain.attend(query[:, ::16], key, value, torch.ones(1), size**-0.5)
    bench.expect(out[:, ::16], wanted)


def _widths(bench: Bench) -> list[int]:
    return sorted({1}.union(*graph_widths(bench.config).values()))


def _queries(bench: Bench, *shape: int) -> Queries:
    if not bench.model.use_mla:
        return Queries(bench.random(*shape, bench.head_size))
    sizes = bench.text.kv_lora_rank, bench.text.qk_rope_head_dim
    return Queries(*(bench.random(*shape, size) for size in sizes))


def _entries(bench: Bench, *shape: int) -> Keys:
    latents, ropes, _ = _queries(bench, *shape, bench.model.get_num_kv_heads(bench.parallel))
    return Keys(latents, bench.random(*latents.shape) if ropes is None else latents, ropes)


def _on_levels(entries: Keys) -> Keys:
    """Round the keys to values that an int8 cache holds exactly."""
    key = (entries.key / _LEVEL).round().clamp(-127, 127) * _LEVEL
    return Keys(key, entries.value if entries.key_rope is None else key, entries.key_rope)


def _packed(bench: Bench, entries: Keys) -> tuple[Keys, Keys]:
    """Return a sparse layer's int8 cache rows, with varied scales, and their dequantized values."""
    assert entries.key_rope is not None
    levels = (entries.key / _LEVEL).unflatten(-1, (4, -1))
    scales = _LEVEL / 2.0 ** (bench.random(*levels.shape[:-1]) > 0)
    parts = entries.key_rope.to(bench.dtype), scales
    rows = torch.cat([levels.flatten(-2).char(), *(part.view(torch.int8) for part in parts)], -1)
    latents = (levels * scales[..., None]).flatten(-2)
    return Keys(rows, rows), Keys(latents, latents, entries.key_rope)


def _in_strips(bench: Bench, cache: Keys) -> ScaledLatents:
    assert cache.key_rope is not None
    with bench.device:
        scaled = ScaledLatents("strips")
    scaled.load_scale(_LEVEL)
    levels = (cache.key.cpu() / _LEVEL).char()
    for layer, part in (scaled.latents, levels), (scaled.ropes, cache.key_rope.cpu()):
        strips = part.view(*part.shape[:2], -1, 32 // part.element_size()).transpose(1, 2)
        layer.bind_kv_cache(bench.put(strips.reshape(len(part), 1, bench.block_size, -1)))
    return scaled


def _upload(keys: Keys, upload: Callable[[Tensor], Tensor]) -> Keys:
    """Upload each tensor once, since MLA's keys and values must remain the same tensor."""
    return each(keys, functools.cache(upload))


def _paged(bench: Bench, entries: Keys, places: Tensor, blocks: int = 0) -> tuple[Keys, Tensor]:
    """Return a cache that is zero except for each request's `entries`, and its block table."""
    size, requests = bench.block_size, len(entries.key)
    blocks = max(blocks, int(places.max()) // size + 1)
    table = torch.arange(requests * blocks, 0, -1).view(requests, blocks)
    slots = bench.put((table[:, places // size] * size + places % size).flatten())

    def spread(part: Tensor) -> Tensor:
        rows = bench.put(part.flatten(0, 1))
        cache = rows.new_zeros(table.numel() + 1, size, *rows.shape[1:])
        cache.flatten(0, 1).index_copy_(0, slots, rows)
        return cache

    return _upload(entries, spread), bench.put(table.int())


def _own(bench: Bench, seen: Tensor, heads: int, **masking: object) -> None:
    requests, width, count = seen.shape
    queries, keys = _queries(bench, requests, width, heads), _entries(bench, requests, count)
    got = over_own(each(queries, bench.put), _upload(keys, bench.put), _SCALE, **masking)
    _expect(bench, got.out, queries, keys, seen, lse=got.lse)


def _expect(
    bench: Bench,
    got: Tensor,
    queries: Queries,
    keys: Keys,
    seen: Tensor,
    zeros: Tensor | int = 0,
    lse: Tensor | None = None,
    rounded: bool = False,
) -> None:
    query, key = (
        torch.cat([part for part in parts if part is not None], -1)
        for parts in (queries, (keys.key, keys.key_rope))
    )
    out, total = plain.attend(query, key, keys.value, seen, _SCALE, zeros)
    bench.expect(got, out, *[queries.query] * rounded)
    if lse is not None:
        bench.expect(lse.cpu().exp(), total)
