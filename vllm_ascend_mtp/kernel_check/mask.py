"""Tries the masked form of attention on the device, since not every CANN release honours it."""

from __future__ import annotations

import functools
import itertools

import numpy as np
import torch
from vllm.config import VllmConfig
from vllm.distributed import get_world_group

from vllm_ascend_mtp.attention.fused import Keys, Queries, each
from vllm_ascend_mtp.attention.paged import over_cache
from vllm_ascend_mtp.attention.shard import Shard
from vllm_ascend_mtp.attention.visibility import Visibility
from vllm_ascend_mtp.config.limits import GQA_HEAD_SIZE, MLA_SIZES
from vllm_ascend_mtp.graphs.acl import HostLengths

# Where each request's queries start. Masks have been reported to be ignored past key 512.
_BATCHES = ([530], [2, 700, 127])
_SLACK = 200
_KEYS = 1024
_TOLERANCE = 0.05


def masking_faults(config: VllmConfig, device: torch.device) -> list[str]:
    """What went wrong on any rank. All get the same answer, and so stay in step."""
    world = get_world_group()
    faults: list[str | None] = [None] * world.world_size
    torch.distributed.all_gather_object(faults, local_fault(config, device), world.cpu_group)
    return [f"on rank {rank}, {fault}" for rank, fault in enumerate(faults) if fault]


def local_fault(config: VllmConfig, device: torch.device) -> str | None:
    for starts, width in itertools.product(
        _BATCHES, sorted({1, 1 + config.num_speculative_tokens})
    ):
        case = f"{len(starts)} x {width} queries"
        try:
            error = _worst_error(config, device, np.array(starts), width)
        except RuntimeError as refusal:
            return f"the operator failed on {case}: {str(refusal).strip()}"
        if not error <= _TOLERANCE:
            return f"the result for {case} is off by {error:.0%}"
    return None


def _worst_error(config: VllmConfig, device: torch.device, starts: np.ndarray, width: int) -> float:
    block_size, requests = config.cache_config.block_size, len(starts)
    visibility = Visibility(Shard(), block_size, _KEYS, requests * width, False, device)
    blocks = requests * visibility.table_width
    queries, cache = _random_inputs(config, (requests, width), (blocks, block_size))
    table = torch.arange(blocks, dtype=torch.int32).flip(0).view(requests, -1)
    positions = torch.from_numpy(starts[:, None] + np.arange(width))
    scale = queries.query.shape[-1] ** -0.5

    bounds = HostLengths(visibility.lengths(starts + _SLACK, width))
    rows = visibility.rows(positions.to(device), table.to(device), bounds)
    # Once for each tensor, since MLA's keys and values must stay one.
    upload = functools.cache(lambda part: part.to(device))
    with_lse = config.parallel_config.decode_context_parallel_size > 1
    got = over_cache(each(queries, upload), each(cache, upload), rows, scale, with_lse)

    out, lse = _attend_on_host(queries, cache, table, positions, scale)
    errors = (got.out.cpu().float() - out).norm(dim=-1) / out.norm(dim=-1)
    if with_lse:
        errors = errors.maximum((got.lse.cpu().squeeze(-1) - lse).abs())
    return errors.max().item()


def _random_inputs(
    config: VllmConfig, rows: tuple[int, int], pages: tuple[int, int]
) -> tuple[Queries, Keys]:
    """With the heads that this rank will really attend with."""
    model, parallel = config.model_config, config.parallel_config
    sharing = max(
        parallel.decode_context_parallel_size // parallel.prefill_context_parallel_size, 1
    )
    heads = model.get_num_attention_heads(parallel) * sharing
    generator = torch.Generator().manual_seed(0)

    def random(*shape: int) -> torch.Tensor:
        return torch.randn(shape, generator=generator).to(model.dtype)

    if not model.use_mla:
        entries = *pages, model.get_num_kv_heads(parallel), GQA_HEAD_SIZE
        keys = Keys(random(*entries), random(*entries))
        return Queries(random(*rows, heads, GQA_HEAD_SIZE)), keys
    latent, rope = MLA_SIZES["kv_lora_rank"], MLA_SIZES["qk_rope_head_dim"]
    latents = random(*pages, 1, latent)
    keys = Keys(latents, latents, random(*pages, 1, rope))
    return Queries(random(*rows, heads, latent), random(*rows, heads, rope)), keys


def _attend_on_host(
    queries: Queries, cache: Keys, table: torch.Tensor, positions: torch.Tensor, scale: float
) -> tuple[torch.Tensor, torch.Tensor]:
    def joined(*parts: torch.Tensor | None) -> torch.Tensor:
        return torch.cat([part for part in parts if part is not None], dim=-1).float()

    keys = joined(cache.key, cache.key_rope)[table].flatten(1, 2)
    values = cache.value.float()[table].flatten(1, 2)
    grouped = joined(*queries).unflatten(2, (keys.shape[2], -1))
    scores = torch.einsum("bqngd,bknd->bqngk", grouped, keys) * scale
    hidden = torch.arange(keys.shape[1]) > positions[:, :, None, None, None]
    scores.masked_fill_(hidden, -torch.inf)
    out = torch.einsum("bqngk,bknd->bqngd", scores.softmax(-1), values)
    return out.flatten(2, 3), scores.logsumexp(-1).flatten(2, 3)
