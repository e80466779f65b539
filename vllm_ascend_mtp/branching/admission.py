"""Which branches run in a step, which wait, and which are preempted."""

from __future__ import annotations

from typing import Any

from typing_extensions import override
from vllm.v1.core.sched.interface import PauseState
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.core.sched.request_queue import FCFSRequestQueue, RequestQueue, TalliedRequestQueue
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.request import Request, RequestStatus

from vllm_ascend_mtp.branching.queue import RankedQueue
from vllm_ascend_mtp.branching.records import Branch, Record
from vllm_ascend_mtp.branching.rows import RowBudget
from vllm_ascend_mtp.config.settings import Settings


class BranchAdmission(Scheduler):
    """The base of `ForkScheduler`, which keeps the records that this class reads."""

    max_num_active_reqs: int

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._settings = Settings.of(self.vllm_config).forking
        self._records: dict[str, Record] = {}
        self._branches: dict[str, Branch] = {}
        self._root_slots = self.max_num_active_reqs - self._settings.child_overflow
        drafting = self.vllm_config.speculative_config
        self._read_ahead = drafting.speculator_config.num_hash_lookahead_tokens if drafting else 0
        """How many later tokens a cache entry depends on: one for an MTP layer's."""
        self._rows = RowBudget(self.vllm_config, self.has_mamba_layers)
        # Children wait in this queue, because vLLM admits from it first, even during a pause.
        queue, tally = RankedQueue(self._waiting_rank), self.queued_workload_tally
        self.kv_holding_waiting = queue if tally is None else TalliedRequestQueue(queue, tally)

    @override
    def schedule(self, throttle_prefills: bool = False) -> SchedulerOutput:
        self.running.sort(key=self._running_rank)
        self._rows.start_step(len(self.running))
        slots = self.max_num_active_reqs
        scheduled = super().schedule(throttle_prefills)
        self.max_num_active_reqs = slots
        if self._is_stuck(scheduled):
            # vLLM frees blocks by preempting requests, which leaves the trunks' blocks held.
            holding = [record for record in self._records.values() if record.trunk.holds_anything]
            if holding:
                max(holding, key=lambda record: record.order).trunk.release()
        return scheduled

    def _is_stuck(self, scheduled: SchedulerOutput) -> bool:
        """Whether nothing could be scheduled, and no blocks are about to be freed."""
        if scheduled.total_num_scheduled_tokens or self.pause_state == PauseState.PAUSED_ALL:
            return False
        if self.deferred_frees or (self.connector and self.connector.has_pending_block_frees()):
            return bool(scheduled.preempted_req_ids)
        in_flight = any(request.num_in_flight_tokens for request in self.requests.values())
        return bool(scheduled.preempted_req_ids) or not in_flight

    def _waiting_rank(self, request: Request) -> tuple[int, ...]:
        """Roots go first, as one here holds blocks and must not wait behind a stuck child."""
        branch = self._branches[request.request_id]
        return not branch.is_root, *branch.record.order, branch.number

    def _running_rank(self, request: Request) -> tuple[int, ...]:
        """The highest rank is the first to be preempted, and the last to be given tokens."""
        branch = self._branches[request.request_id]
        is_root, order = branch.is_root, branch.record.order
        has_forked = is_root and branch.record.family.children > 0
        return request.is_prefill_chunk, is_root, has_forked, *order, branch.number

    @override
    def _holds_kv_blocks(self, request: Request) -> bool:
        return not self._branches[request.request_id].is_root or super()._holds_kv_blocks(request)

    @override
    def _next_waiting_queue(self, take_async_kv: bool) -> RequestQueue:
        """The queue of new roots. vLLM asks for it once no child is waiting."""
        is_busy = self.running or self._parked_reservations  # The latter are loading their blocks.
        if is_busy and self.get_kv_cache_usage() > self._settings.root_cache_threshold:
            return FCFSRequestQueue()
        if len(self.running) >= self._root_slots:
            return FCFSRequestQueue()
        return super()._next_waiting_queue(take_async_kv)

    @override
    def _handle_blocked_waiting_request(self, request: Request) -> bool:
        if request.request_id in self.grammar_compile_error_reqs:
            return False
        # A root that has loaded its blocks must still leave the overflow slots to children.
        is_loaded_root = self._branches[request.request_id].is_root and request.num_computed_tokens
        if is_loaded_root and len(self.running) >= self._root_slots:
            return False
        return super()._handle_blocked_waiting_request(request)

    @override
    def _preempt_request(self, request: Request, *args: Any, **kwargs: Any) -> None:
        super()._preempt_request(request, *args, **kwargs)
        if not self._branches[request.request_id].is_root:
            self.waiting.remove_request(request)
            self.kv_holding_waiting.add_request(request)

    @override
    def _reserve_prefill_lookahead(
        self, request: Request, num_computed_tokens: int, num_new_tokens: int
    ) -> int:
        """This is vLLM's last adjustment of a request's token count, so rows are counted here."""
        left = request.num_tokens - num_computed_tokens
        is_new = request.status != RequestStatus.RUNNING
        if num_new_tokens and (is_new or left > 1):
            if _has_image_tokens(request, num_computed_tokens):
                self._rows.mark_eager()
            prompt_tokens = min(num_new_tokens, left)
            # More than a block of tokens is treated as an ordinary prompt, which is faster eagerly.
            is_short = left <= self.block_size + self._read_ahead
            if not (is_short and self._branches[request.request_id].record.family.children):
                self._rows.count(prompt_tokens, is_new)
            elif (fitting := self._rows.fit(prompt_tokens, is_new)) < prompt_tokens:
                num_new_tokens = fitting
            if self._rows.is_used_up:
                self.max_num_active_reqs = 0  # This ends vLLM's admissions for the step.
        return super()._reserve_prefill_lookahead(request, num_computed_tokens, num_new_tokens)


def _has_image_tokens(request: Request, start: int) -> bool:
    places = (feature.mm_position for feature in request.mm_features)
    return any(start < place.offset + place.length for place in places)
