"""vLLM's scheduler, extended so that each request is the root of a family of branches."""

from __future__ import annotations

import itertools
import uuid
from collections.abc import Iterable
from typing import Any

from typing_extensions import override
from vllm.logger import init_logger
from vllm.outputs import RequestError
from vllm.v1.core.kv_cache_manager import KVCacheBlocks
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.core.sched.request_queue import SchedulingPolicy
from vllm.v1.engine import EngineCoreOutput, EngineCoreOutputs, FinishReason
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request, RequestStatus

from vllm_ascend_mtp.branching.admission import BranchAdmission
from vllm_ascend_mtp.branching.child import child_request
from vllm_ascend_mtp.branching.connector import RootsOnly
from vllm_ascend_mtp.branching.family import ROOT, Ending, Family, Fork
from vllm_ascend_mtp.branching.grammar import give_child_a_grammar, let_root_fork
from vllm_ascend_mtp.branching.outputs import ending_of, logprobs_of, tokens_of
from vllm_ascend_mtp.branching.records import Branch, Record
from vllm_ascend_mtp.branching.trunk import Trunk, allow_sharing
from vllm_ascend_mtp.config.fork_markers import markers_of

logger = init_logger("vllm.ascend_mtp")


class ForkScheduler(BranchAdmission):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        markers = markers_of(self.vllm_config.model_config)
        assert markers is not None
        self._markers = markers
        self._shares_blocks = allow_sharing(self.kv_cache_manager)
        if self.has_mamba_layers and not self._shares_blocks:
            logger.warning(
                "vLLM keeps no earlier recurrent states without prefix caching, so each forked "
                "child will compute its whole prefix again. Add --enable-prefix-caching."
            )
        self._arrivals = itertools.count()
        # Every child's id starts with this. It is random, so that no client's id does.
        self._child_prefix = prefix = uuid.uuid4().hex
        if (connector := self.get_kv_connector()) is not None:
            self.connector = RootsOnly(connector, lambda name: name.startswith(prefix))

    # Arrivals and aborts

    @override
    def add_request(self, request: Request) -> None:
        if request.request_id not in self._records:
            self._start_family(request)
        super().add_request(request)

    def _start_family(self, root: Request) -> None:
        arrival = next(self._arrivals)
        priority = root.priority if self.policy == SchedulingPolicy.PRIORITY else 0
        family = Family(self._markers, root.num_prompt_tokens, self._settings.max_children)
        name = f"{self._child_prefix}-{arrival}"
        trunk = Trunk(name, root, self.kv_cache_manager, self.encoder_cache_manager)
        structured = root.structured_output_request
        has_reasoned = bool(structured and structured.reasoning_ended)
        record = Record(root, (priority, arrival), family, trunk, has_reasoned)
        self._records[root.request_id] = record
        self._register_branch(root, Branch(record, ROOT, shared_tokens=0))
        root.sampling_params._stop_token_ids_set -= {self._markers.fork}

    @override
    def _handle_blocked_waiting_request(self, request: Request) -> bool:
        if is_ready := super()._handle_blocked_waiting_request(request):
            let_root_fork(request, self._markers.fork)
        return is_ready

    def _register_branch(self, request: Request, branch: Branch) -> None:
        self._branches[request.request_id] = branch
        branch.record.branch_ids.add(request.request_id)

    @override
    def finish_requests(
        self, request_ids: str | Iterable[str] | None, finished_status: RequestStatus
    ) -> list[Request]:
        """Ends whole families. Returns only their roots, since a client knows no child's id."""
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
            # A DP client forgets a finished request's engine, and could not abort its children.
            self.finished_req_ids_dict[request.client_index].discard(request.request_id)
        return freed

    def _forget(self, record: Record) -> None:
        root = record.root
        record.trunk.release()
        for name in record.branch_ids:
            del self._branches[name]
        del self._records[root.request_id]
        if self.finished_req_ids_dict is not None:
            self.finished_req_ids_dict[root.client_index].add(root.request_id)

    # What branches share

    def _shared_before(self, position: int) -> int:
        """How many of the root's tokens a child that starts at `position` need not compute.

        vLLM gives the child a copy of a partial block. Recurrent states exist only at blocks' ends.
        """
        if not self._shares_blocks:
            return 0
        unit = self.block_size if self.has_mamba_layers else 1
        return max(0, position - self._read_ahead) // unit * unit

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
        """The trunk grows here, before vLLM frees the blocks of a branch that has just ended."""
        kept, stopped = super()._update_request_with_output(request, new_token_ids, is_stale)
        branch = self._branches[request.request_id]
        trunk, fork_positions = branch.record.trunk, []
        if branch.is_root:
            first = request.num_tokens - len(kept)
            fork_positions = [at for at, t in enumerate(kept, first) if t == self._markers.fork]
            if self.has_mamba_layers:  # vLLM would free a state before a fork is known to need it.
                branch.shared_tokens = self._shared_before(request.num_tokens - 1)
            elif fork_positions:
                branch.shared_tokens = self._shared_before(fork_positions[-1])
        if not is_stale:  # A stale output's request has been preempted, and has no blocks.
            trunk.grow(request, branch.shared_tokens)
        for position in fork_positions:
            trunk.keep_state_for(self._shared_before(position))
        trunk.drop_unused_states()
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
            errors = self._take_errors(batch.outputs)
            replies: dict[Record, EngineCoreOutput | None] = {}
            for output in batch.outputs:
                if branch := self._branches.get(output.request_id):
                    self._take_output(branch, output)
                    if branch.is_root:
                        replies[branch.record] = output
                    replies.setdefault(branch.record)
            batch.outputs = [
                *filter(None, itertools.starmap(self._reply, replies.items())),
                *errors,
            ]
        return by_client

    def _take_errors(self, outputs: list[EngineCoreOutput]) -> list[EngineCoreOutput]:
        """One error for each family that has failed, under its root's id."""
        errors = []
        for output in outputs:
            if output.finish_reason != FinishReason.ERROR:
                continue
            # vLLM ends a branch alone if its grammar rejects a token. Other errors end the family.
            if branch := self._branches.get(output.request_id):
                output.request_id, output.new_token_ids = branch.record.root.request_id, []
                output.new_logprobs = None
                self.finish_requests(output.request_id, RequestStatus.FINISHED_ERROR)
            errors.append(output)
        of_roots = (each for each in errors if not each.request_id.startswith(self._child_prefix))
        return list({each.request_id: each for each in of_roots}.values())

    def _take_output(self, branch: Branch, output: EngineCoreOutput) -> None:
        record, root = branch.record, branch.record.root
        root.num_nans_in_logits = max(root.num_nans_in_logits, output.num_nans_in_logits)
        for fork in record.family.add(branch.number, tokens_of(output), ending_of(output)):
            self._start_child(record, fork)
        overran = branch.is_root and record.family.overran
        if overran:
            super().finish_requests(root.request_id, RequestStatus.FINISHED_LENGTH_CAPPED)
        if output.finished or overran:
            record.branch_ids.remove(output.request_id)
            del self._branches[output.request_id]

    def _start_child(self, record: Record, fork: Fork) -> None:
        root, room = record.root, self.max_model_len - fork.position - 1
        logger.debug("Request %s forks child %d at position %d.", root.request_id, *fork)
        if room == 0:
            record.family.add(fork.number, [], Ending("length"))
            return
        hashed = max(0, fork.position - self._read_ahead) // self.hash_block_size
        child = child_request(record, fork, self._markers, room, hashed)
        give_child_a_grammar(child, root, self._markers.fork, self.structured_output_manager)
        self._register_branch(
            child, Branch(record, fork.number, self._shared_before(fork.position))
        )
        super().add_request(child)
        child.spec_decode_metrics = root.spec_decode_metrics

    def _reply(self, record: Record, of_root: EngineCoreOutput | None) -> EngineCoreOutput | None:
        """It reuses the root's output, which carries the prompt's logprobs and statistics."""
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
    """Exists for --scheduler-cls. The plugin selects the right scheduler without that flag."""
