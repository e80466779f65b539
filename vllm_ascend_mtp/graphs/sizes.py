"""The row counts and widths that get a graph. A step is padded to the next one."""

from __future__ import annotations

from bisect import bisect_left
from typing import TYPE_CHECKING

from vllm_ascend_mtp.config.model_traits import is_recurrent, splits_tokens_for_experts
from vllm_ascend_mtp.config.settings import Settings

if TYPE_CHECKING:
    from vllm.config import VllmConfig

_FEWEST_PREFILL_ROWS = 16


def default_sizes(max_requests: int) -> list[int]:
    """1, 2, 4, 8, 12, 16, 24, 32, ... Above 8, less than a third of a step is padding."""
    sizes = {max_requests}
    power = 1
    while power < max_requests:
        sizes.add(power)
        if power >= 8:
            sizes.add(min(power * 3 // 2, max_requests))
        power *= 2
    return sorted(sizes)


def keep_one_asked_size(config: VllmConfig) -> None:
    """vLLM drops the sizes that are too large, and turns all graphs off if none is left."""
    compilation, scheduler = config.compilation_config, config.scheduler_config
    requests, tokens = scheduler.max_num_seqs, scheduler.max_num_batched_tokens
    if min(compilation.decode_cudagraph_capture_request_sizes or [0]) > requests:
        compilation.decode_cudagraph_capture_request_sizes = [requests]
    elif min(compilation.cudagraph_capture_sizes or [0]) > tokens:
        compilation.cudagraph_capture_sizes = [tokens]


def graph_sizes(config: VllmConfig) -> list[int]:
    """The sizes asked for, the largest batch, and a few above it that have room for prompts."""
    settings, scheduler = Settings.of(config), config.scheduler_config
    width = 1 + config.num_speculative_tokens
    requests = min(scheduler.max_num_seqs, scheduler.max_num_batched_tokens)
    asked = (
        settings.torchair_graph_config.graph_batch_sizes
        or config.compilation_config.decode_cudagraph_capture_request_sizes
        or default_sizes(requests)
    )
    room = -(-min(settings.graph_prefill_tokens, scheduler.max_num_batched_tokens) // width)
    if is_recurrent(config.model_config):
        room = 0  # A prompt's rows would each have to wait for the state of the row before.
    sizes = {size for size in asked if size < requests + room} | {requests, requests + room}
    while (room := room // 2) >= _FEWEST_PREFILL_ROWS and len(sizes) > 2:
        sizes.add(requests + room)
    if width == 1 and splits_tokens_for_experts(config):
        # vLLM's models recognize sequence-parallel states by their smaller number of tokens, which
        # fails for a single token.
        sizes = {max(size, 2) for size in sizes}
    return sorted(sizes)


def graph_widths(config: VllmConfig) -> dict[int, list[int]]:
    """Each size's row widths, ascending: 1 + K, and those that a draft schedule gives it."""
    sizes, drafts = graph_sizes(config), config.num_speculative_tokens
    widths = {size: {1 + drafts} for size in sizes}
    if drafts and (schedule := config.speculative_config.num_speculative_tokens_per_batch_size):
        from vllm.v1.spec_decode.dynamic.utils import build_dynamic_sd_schedule_lookup

        scheduler = config.scheduler_config
        most = min(scheduler.max_num_seqs, scheduler.max_num_batched_tokens)
        by_batch = build_dynamic_sd_schedule_lookup(schedule, most, drafts)
        for requests in range(1, most + 1):
            widths[sizes[bisect_left(sizes, requests)]].add(1 + by_batch[requests])
    return {size: sorted(each) for size, each in widths.items()}


def largest_graph_tokens(config: VllmConfig) -> int:
    return graph_sizes(config)[-1] * (1 + config.num_speculative_tokens)
