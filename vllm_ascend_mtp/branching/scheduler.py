"""vLLM's scheduler, with each request the root of a family."""

from __future__ import annotations

import itertools
import uuid
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from typing_extensions import override
from vllm.logger import init_logger
from vllm.outputs import RequestError
from vllm.v1.core.kv_cache_manager import KVCacheBlocks
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.interface import PauseState
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.core.sched.request_queue import (
    FCFSRequestQueue,
    RequestQueue,
    SchedulingPolicy,
    TalliedRequestQueue,
)
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.engine import EngineCoreOutput, EngineCoreOutputs, FinishReason
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request, RequestStatus

from vllm_ascend_mtp.branching.child import child_request
from vllm_ascend_mtp.branching.config import markers_of
from vllm_ascend_mtp.branching.family import ROOT, Ending, Family, Fork
from vllm_ascend_mtp.branching.outputs import ending_of, logprobs_of, tokens_of
from vllm_ascend_mtp.branching.queue import RankedQueue
from vllm_ascend_mtp.branching.trunk import Trunk, allow_sharing
from vllm_ascend_mtp.config.settings import Settings

logger = init_logger("vllm.ascend_mtp")


@dataclass(eq=False)
class _Record:
    """A client's request, from its arrival until its last branch ends."""

    root: Request
    order: tuple[int, int]
    """Priority, then arrival."""
    family: Family
    trunk: Trunk
    branch_ids: set[str] = field(default_factory=set)


@dataclass
class _Branch:
    record: _Record
    number: int
    shared_tokens: int
    """How much of the trunk it has a use for, in tokens."""


class ForkScheduler(Scheduler):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        markers = markers_of(self.vllm_config.model_config)
        assert markers is not None
        self._markers = markers
        self._settings = Settings.of(self.vllm_config).forking
        self._root_slots = self.max_num_active_reqs - self._settings.child_overflow
        self._shares_blocks = allow_sharing(self.kv_cache_manager)
        drafting = self.vllm_config.speculative_config
        self._read_ahead = drafting.speculator_config.num_hash_lookahead_tokens if drafting else 0
        self._arrivals = itertools.count()
        self._unguessable = uuid.uuid4().hex
        self._records: dict[str, _Record] = {}
        self._branches: dict[str, _Branch] = {}
        # vLLM admits from the second queue first, even while it is pausing. Children wait there.
        self.waiting, self.kv_holding_waiting = self._make_queue(), self._make_queue()
        self.cache_aware_window = 0

    # Arrivals and aborts

    @override
    def add_request(self, request: Request) -> None:
        if request.request_id not in self._records:
            self._found_family(request)
        super().add_request(request)

    def _found_family(self, root: Request) -> None:
        arrival = next(self._arrivals)
        priority = root.priority if self.policy == SchedulingPolicy.PRIORITY else 0
        family = Family(self._markers, root.num_prompt_tokens, self._settings.max_children)
        name = f"{self._unguessable}-{arrival}"
        trunk = Trunk(name, root, self.kv_cache_manager, self.encoder_cache_manager)
        record = self._records[root.request_id] = _Record(root, (priority, arrival), family, trunk)
        self._enrol(root, _Branch(record, ROOT, shared_tokens=0))
        root.sampling_params._stop_token_ids_set -= {self._markers.fork}
        if root.use_structured_output or root.resumable:
            feature = "Streaming input" if root.resumable else "Structured output"
            message = f"{feature} needs a single sequence, and this model forks into several."
            error = RequestError("validation_error", message)
            self.grammar_compile_error_reqs[root.request_id] = error

    def _enrol(self, request: Request, branch: _Branch) -> None:
        self._branches[request.request_id] = branch
        branch.record.branch_ids.add(request.request_id)

    @override
    def finish_requests(
        self, request_ids: str | Iterable[str] | None, finished_status: RequestStatus
    ) -> list[Request]:
        """Ends whole families, and returns their roots, which alone the client knows."""
        if request_ids is None:
            request_ids = self._records
        elif isinstance(request_ids, str):
            request_ids = (request_ids,)
        records = {
            branch.record if (branch := self._branches.get(name)) else self._records[name]
            for name in request_ids
            if name in self._branches or name in self._records
        }
        super().finish_requests([name for r in records for name in r.branch_ids], finished_status)
        for record in records:
            record.root.status = finished_status
            self._forget(record)
        return [record.root for record in records]

    @override
    def _free_request(self, request: Request, delay_free_blocks: bool = False) -> Any:
        freed = super()._free_request(request, delay_free_blocks)
        if self.finished_req_ids_dict is not None:
            # Told of this, a data-parallel client would forget which engine to send an abort to.
            self.finished_req_ids_dict[request.client_index].discard(request.request_id)
        return freed

    def _forget(self, record: _Record) -> None:
        root = record.root
        record.trunk.release()
        for name in record.branch_ids:
            del self._branches[name]
        del self._records[root.request_id]
        if self.finished_req_ids_dict is not None:
            self.finished_req_ids_dict[root.client_index].add(root.request_id)

    # Who runs

    @override
    def schedule(self, throttle_prefills: bool = False) -> SchedulerOutput:
        self.running.sort(key=self._running_rank)
        scheduled = super().schedule(throttle_prefills)
        if self._is_stuck(scheduled):
            holding = [record for record in self._records.values() if record.trunk.holds_anything]
            if holding:
                max(holding, key=lambda record: record.order).trunk.release()
        return scheduled

    def _is_stuck(self, scheduled: SchedulerOutput) -> bool:
        """vLLM can preempt a request, but not a trunk."""
        if scheduled.total_num_scheduled_tokens or self.pause_state == PauseState.PAUSED_ALL:
            return False
        in_flight = any(request.num_in_flight_tokens for request in self.requests.values())
        return bool(scheduled.preempted_req_ids) or not in_flight

    def _make_queue(self) -> RequestQueue:
        queue, tally = RankedQueue(self._waiting_rank), self.queued_workload_tally
        return queue if tally is None else TalliedRequestQueue(queue, tally)

    def _waiting_rank(self, request: Request) -> tuple[int, ...]:
        branch = self._branches[request.request_id]
        return *branch.record.order, branch.number

    def _running_rank(self, request: Request) -> tuple[int, ...]:
        """The last is the first to be preempted, and the last to get a share of the step."""
        branch = self._branches[request.request_id]
        is_root = branch.number == ROOT
        has_forked = is_root and branch.record.family.children > 0
        return request.is_prefill_chunk, is_root, has_forked, *branch.record.order, branch.number

    @override
    def _holds_kv_blocks(self, request: Request) -> bool:
        return self._branches[request.request_id].number != ROOT

    @override
    def _next_waiting_queue(self, take_async_kv: bool) -> RequestQueue:
        """The roots, which vLLM asks for once no child is waiting."""
        crowded = self.get_kv_cache_usage() > self._settings.root_cache_threshold
        if self.running and (crowded or len(self.running) >= self._root_slots):
            return FCFSRequestQueue()
        return self.waiting

    @override
    def _handle_blocked_waiting_request(self, request: Request) -> bool:
        refused = request.request_id in self.grammar_compile_error_reqs
        return not refused and super()._handle_blocked_waiting_request(request)

    @override
    def _preempt_request(self, request: Request, *args: Any, **kwargs: Any) -> None:
        super()._preempt_request(request, *args, **kwargs)
        if self._holds_kv_blocks(request):
            self.waiting.remove_request(request)
            self.kv_holding_waiting.add_request(request)

    # What branches share

    def _shared_before(self, position: int) -> int:
        """The whole blocks that do not depend on the token at `position`, even in drafts."""
        if not self._shares_blocks:
            return 0
        return max(0, position - self._read_ahead) // self.block_size * self.block_size

    @override
    def _get_local_prefix_cache_hit(
        self, request: Request, max_cache_hit_length: int | None = None
    ) -> tuple[KVCacheBlocks, int, int, bool]:
        cached = super()._get_local_prefix_cache_hit(request, max_cache_hit_length)
        branch = self._branches[request.request_id]
        blocks, length = branch.record.trunk.prefix(branch.shared_tokens)
        return (blocks, length, 0, False) if length and length >= cached[1] else cached

    @override
    def _update_request_with_output(
        self, request: Request, new_token_ids: list[int], is_stale: bool = False
    ) -> tuple[list[int], bool]:
        """The last moment at which a branch that ends in this step has its blocks."""
        kept, stopped = super()._update_request_with_output(request, new_token_ids, is_stale)
        branch = self._branches[request.request_id]
        if branch.number == ROOT:
            for position, token in enumerate(kept, request.num_tokens - len(kept)):
                # A recurrent state may be gone by the time a fork needs it.
                if token == self._markers.fork or self.has_mamba_layers:
                    branch.shared_tokens = self._shared_before(position)
        if not is_stale:  # Or it was preempted since, and has no blocks.
            branch.record.trunk.grow(request, branch.shared_tokens)
        return kept, stopped

    @override
    def _free_encoder_inputs(self, request: Request) -> None:
        self._branches[request.request_id].record.trunk.hold_images(request)
        super()._free_encoder_inputs(request)

    @override
    def reset_prefix_cache(
        self, reset_running_requests: bool = False, reset_connector: bool = False
    ) -> bool:
        if reset_running_requests:
            for record in self._records.values():
                record.trunk.release()
        return super().reset_prefix_cache(reset_running_requests, reset_connector)

    # Forking and merging

    @override
    def update_from_output(
        self, scheduler_output: SchedulerOutput, model_runner_output: ModelRunnerOutput
    ) -> dict[int, EngineCoreOutputs]:
        self.grammar_compile_error_reqs: dict[str, RequestError] = {
            self._branches[name].record.root.request_id if name in self._branches else name: error
            for name, error in self.grammar_compile_error_reqs.items()
        }
        by_client = super().update_from_output(scheduler_output, model_runner_output)
        for batch in by_client.values():
            # A family that failed is already forgotten, and its error is under the root's id.
            errors = [each for each in batch.outputs if each.finish_reason == FinishReason.ERROR]
            replies: dict[_Record, EngineCoreOutput | None] = {}
            for output in batch.outputs:
                if branch := self._branches.get(output.request_id):
                    self._take_output(branch, output)
                    if branch.number == ROOT:
                        replies[branch.record] = output
                    replies.setdefault(branch.record)
            batch.outputs = [
                *filter(None, itertools.starmap(self._reply, replies.items())),
                *errors,
            ]
        return by_client

    def _take_output(self, branch: _Branch, output: EngineCoreOutput) -> None:
        record, root = branch.record, branch.record.root
        root.num_nans_in_logits = max(root.num_nans_in_logits, output.num_nans_in_logits)
        for fork in record.family.add(branch.number, tokens_of(output), ending_of(output)):
            self._start_child(record, fork)
        overran = branch.number == ROOT and record.family.overran
        if overran:
            super().finish_requests(root.request_id, RequestStatus.FINISHED_LENGTH_CAPPED)
        if output.finished or overran:
            record.branch_ids.remove(output.request_id)
            del self._branches[output.request_id]

    def _start_child(self, record: _Record, fork: Fork) -> None:
        root, room = record.root, self.max_model_len - fork.position - 1
        logger.debug("Request %s forks child %d at position %d.", root.request_id, *fork)
        if room == 0:
            record.family.add(fork.number, [], Ending("length"))
            return
        name = f"{record.trunk.request_id}-{fork.number}"
        hashed = max(0, fork.position - self._read_ahead) // self.hash_block_size
        child = child_request(name, root, fork, self._markers, room, hashed)
        self._enrol(child, _Branch(record, fork.number, self._shared_before(fork.position)))
        super().add_request(child)
        child.spec_decode_metrics = root.spec_decode_metrics

    def _reply(self, record: _Record, of_root: EngineCoreOutput | None) -> EngineCoreOutput | None:
        """The root's own output is the base, since it carries what is known of the prompt."""
        root, tokens, ending = record.root, record.family.take_ready(), record.family.ending
        reply = of_root or EngineCoreOutput(root.request_id, [], trace_headers=root.trace_headers)
        if not (tokens or ending or reply.events):
            return None
        reply.new_token_ids = [token.id for token in tokens]
        reply.new_logprobs = logprobs_of(tokens)
        reply.num_nans_in_logits = root.num_nans_in_logits
        reply.finish_reason = ending and FinishReason[ending.reason.upper()]
        reply.stop_reason = ending and ending.stop_reason
        reply.spec_decode_metrics = ending and root.spec_decode_metrics
        if ending:
            self._forget(record)
        return reply


class AsyncForkScheduler(ForkScheduler, AsyncScheduler):
    pass
