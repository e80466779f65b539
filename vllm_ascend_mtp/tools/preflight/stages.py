"""A pipeline: its stages run apart, and their reports are put together."""

from __future__ import annotations

import multiprocessing
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, ClassVar, TypeVar
from unittest.mock import patch

from typing_extensions import override
from vllm.config import VllmConfig
from vllm.distributed import get_pp_group
from vllm.distributed.utils import get_pp_indices
from vllm.v1.engine import core

from vllm_ascend_mtp.tools.preflight import rank
from vllm_ascend_mtp.tools.preflight.options import largest_chunk
from vllm_ascend_mtp.tools.preflight.report import Report, Stage, Step

Result = TypeVar("Result")


class StageWorker(rank.ShapesWorker):
    """Rank 0 still, but it takes another stage's place in its pipeline."""

    stage: ClassVar[int]

    @override
    def _make_model_runner(self) -> Any:
        group = get_pp_group()
        group.ranks.insert(self.stage, group.ranks.pop(0))
        group.rank_in_group = self.stage
        group.device_communicator.rank_in_group = self.stage
        group.device_communicator.ranks = group.ranks
        return super()._make_model_runner()


def start(config: VllmConfig, stage: int) -> rank.ShapesWorker:
    StageWorker.stage = stage
    config.parallel_config.worker_cls = f"{__name__}.{StageWorker.__name__}"
    # vLLM would otherwise look for a worker of every stage.
    with patch.object(core, "get_pipeline_stages", return_value=()):
        return rank.start(config)


def in_own_process(work: Callable[[], Result]) -> Result:
    """A process can start only one rank."""
    results, sender = multiprocessing.Pipe(duplex=False)
    child = multiprocessing.get_context("fork").Process(target=lambda: sender.send(work()))
    child.start()
    sender.close()
    try:
        return results.recv()
    except EOFError:
        raise RuntimeError("the stage's process ended without a report") from None
    finally:
        child.join()


def combine(report: Report, parts: Sequence[Report], config: VllmConfig) -> None:
    """All stages get as many blocks as the fullest has room for, and the slowest sets the pace."""
    depth = config.model_config.get_total_num_hidden_layers()
    for number, part in enumerate(parts):
        assert part.memory is not None
        first, end = get_pp_indices(depth, number, len(parts))
        report.stages.append(Stage(first, end - first, part.memory, *part.steps))
    # Attention's limit on a cache's size can give several stages the same room.
    room = [(stage.memory.cache_blocks, -stage.memory.weight_bytes) for stage in report.stages]
    fullest = parts[room.index(min(room))]
    report.memory, report.capacity = fullest.memory, fullest.capacity

    steps = [stage.prefill for stage in report.stages]
    slowest = min(steps, key=lambda step: step.estimate.tokens_per_second_per_card)
    estimate = replace(slowest.estimate, first_token_ms=first_token_ms(steps, config))
    report.steps = [replace(slowest, estimate=estimate, fits=all(step.fits for step in steps))]


def first_token_ms(steps: Sequence[Step], config: VllmConfig) -> float:
    """Chunks follow each other through the stages, and leave one only when the next is free."""
    ends = [0.0] * len(steps)
    for start, count in _chunks(steps[0], config):
        now = 0.0
        for number, step in enumerate(steps):
            now = max(now, ends[number]) + _chunk_ms(step, start, count)
            ends[number] = now = max([now, *ends[number + 1 : number + 2]])
    return ends[-1]


def _chunks(last: Step, config: VllmConfig) -> Iterator[tuple[int, int]]:
    """Each one's first token and count. vLLM cuts a small backlog so that all stages have work."""
    scheduler, stages = config.scheduler_config, config.parallel_config.pipeline_parallel_size
    least = scheduler.pp_microbatch_min_tokens * scheduler.enable_chunked_prefill
    start, total = 0, last.context + last.tokens
    while left := total - start:
        share = max(least, -(-left // stages)) if least else left
        count = min(left, share, last.batch * largest_chunk(config, last.batch))
        yield start, count
        start += count


def _chunk_ms(last: Step, start: int, count: int) -> float:
    """A token's time grows evenly with its context. The host's does not shrink with the chunk."""
    time, total = last.estimate, last.context + last.tokens
    assert time.first_token_ms is not None
    mean = time.first_token_ms / total
    slope = (time.step_ms / last.tokens - mean) / (last.context / 2) if last.context else 0
    return max(count * (mean + slope * (start + (count - total) / 2)), time.host_ms)
