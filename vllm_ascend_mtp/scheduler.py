"""Mixes the plugin's scheduler classes into whichever scheduler the server is configured with."""

from __future__ import annotations

import time
from typing import Any

from typing_extensions import override
from vllm.config import VllmConfig
from vllm.logger import init_logger
from vllm.outputs import RequestError
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.engine import EngineCoreOutputs
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request

from vllm_ascend_mtp.branching.config import forks
from vllm_ascend_mtp.branching.scheduler import ForkScheduler
from vllm_ascend_mtp.config.model_traits import is_recurrent
from vllm_ascend_mtp.config.pool import hands_over, has_pool
from vllm_ascend_mtp.config.refusals import refuse
from vllm_ascend_mtp.pool.scheduler import PoolScheduler

logger = init_logger("vllm.ascend_mtp")

_NAN = RequestError(
    "nan_in_logits",
    "The model's output for this request holds NaN, so the request was stopped. "
    "The checkpoint may be damaged, or its activations may overflow.",
)
_STREAMED_INPUT = RequestError(
    "validation_error",
    "Streaming input cannot be used with a model that forks or has recurrent layers, because it "
    "cannot go back to the end of a turn. Send each turn as a request with the whole prompt.",
)


def extended(chosen: type, config: VllmConfig) -> type:
    if not issubclass(chosen, Scheduler):
        refuse(f"{chosen.__name__} does not extend vLLM's Scheduler", "Derive it from that class")
    additions: list[type] = [NanScheduler]
    if is_recurrent(config.model_config) or forks(config):
        additions.append(WholePromptScheduler)
    if has_pool(config):
        additions.append(PoolScheduler)
    if hands_over(config):
        from vllm_ascend_mtp.transfer.hand_back import HandBackScheduler
        from vllm_ascend_mtp.transfer.scheduler import TransferScheduler

        is_prefill_server = config.kv_transfer_config.is_kv_producer
        additions.append(TransferScheduler if is_prefill_server else HandBackScheduler)
    if not issubclass(chosen, ForkScheduler):
        if forks(config):
            # Last, so that it sees the other additions' errors and ends whole families for them.
            additions.append(ForkScheduler)
    elif not forks(config):
        refuse(
            f"{chosen.__name__} needs a model that forks, and cannot run on a prefill server",
            "Remove --scheduler-cls",
        )
    return type(chosen.__name__, (*additions, chosen), {})


class WholePromptScheduler(Scheduler):
    """Fails a request that streams its input."""

    @override
    def add_request(self, request: Request) -> None:
        if request.resumable:
            self.grammar_compile_error_reqs[request.request_id] = _STREAMED_INPUT
        super().add_request(request)


class NanScheduler(Scheduler):
    """Fails a request whose step produced NaN, and keeps other requests from reusing its blocks.

    Attention multiplies masked entries by zero, so one NaN corrupts a whole chunk, and vLLM adds a
    chunk's blocks to the prefix cache as soon as it schedules them.
    """

    @override
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._prefilled: dict[int, dict[str, set[int]]] = {}
        """The blocks that each prefill in flight writes, by step. They outlive an abort."""

    @override
    def _update_after_schedule(self, scheduler_output: SchedulerOutput) -> None:
        requests = map(self.requests.__getitem__, scheduler_output.num_scheduled_tokens)
        prefilled = {
            request.request_id: self._blocks(request, request.num_computed_tokens)
            for request in requests
            if request.num_computed_tokens < max(request.num_prompt_tokens, request.num_tokens - 1)
        }
        if prefilled:
            self._prefilled[id(scheduler_output)] = prefilled
        super()._update_after_schedule(scheduler_output)

    @override
    def update_from_output(
        self, scheduler_output: SchedulerOutput, model_runner_output: ModelRunnerOutput
    ) -> dict[int, EngineCoreOutputs]:
        prefilled = self._prefilled.pop(id(scheduler_output), {})
        nans = model_runner_output.num_nans_in_logits or {}
        # In scheduling order, a block's writer comes before the requests that share the block.
        for name in filter(nans.get, scheduler_output.num_scheduled_tokens):
            self._contain(name, prefilled.get(name, set()))
        return super().update_from_output(scheduler_output, model_runner_output)

    def _contain(self, name: str, spoiled: set[int]) -> None:
        request = self.requests.get(name)
        if request and not (request.is_finished() or _is_dropped(request)):
            logger.error("Request %s was stopped, because the model produced NaN for it.", name)
            self.grammar_compile_error_reqs[name] = _NAN  # vLLM delivers any error put here.
            request.drop_stale_output = True
            computed = request.num_computed_tokens - request.num_in_flight_tokens
            spoiled |= self._blocks(request, max(computed, 0))
        self.kv_cache_manager.evict_blocks(spoiled)
        for other in [each for each in self.running if spoiled & self._blocks(each, 0)]:
            # Requests that share a corrupted block are recomputed, and their output is dropped.
            self.running.remove(other)
            self._preempt_request(other, time.monotonic(), drop_stale_output=True)

    def _blocks(self, request: Request, first_token: int) -> set[int]:
        cache = self.kv_cache_manager
        tables = cache.get_blocks(request.request_id).blocks
        return {
            block.block_id
            for manager, table in zip(cache.coordinator.single_type_managers, tables, strict=True)
            for block in table[first_token // manager.block_size :]
            if not block.is_null  # All requests with recurrent states share the null block.
        }


def _is_dropped(request: Request) -> bool:
    """Whether this step's output for the request will be thrown away."""
    return request.drop_stale_output and request.num_stale_output_tokens > 0
