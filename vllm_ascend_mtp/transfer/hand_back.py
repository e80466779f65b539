"""The decode server hands a preempted request back to its router, and resumes it on its return.

The router sends the original request again, with the output so far in `resume`. The request's
limits, penalties and seed thus carry over, and the API server parses the output from its start.
"""

from collections.abc import Iterable
from typing import Any

from typing_extensions import override
from vllm.config import VllmConfig
from vllm.logger import init_logger
from vllm.outputs import RequestError
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.engine import EngineCoreOutput, EngineCoreOutputs, FinishReason
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request, RequestStatus

from vllm_ascend_mtp.config.fork_markers import markers_of
from vllm_ascend_mtp.config.settings import Settings
from vllm_ascend_mtp.transfer.handover import is_one_of_several_choices
from vllm_ascend_mtp.transfer.scheduler import TransferScheduler

logger = init_logger("vllm.ascend_mtp")

RESUME_VERSION = 1
_STOP_REASON = "recomputed"  # vllm-ascend's proxy looks for this word.


class HandBackScheduler(TransferScheduler):
    def __init__(self, vllm_config: VllmConfig, *args: Any, **kwargs: Any) -> None:
        super().__init__(vllm_config, *args, **kwargs)
        self._hands_back = Settings.of(vllm_config).recompute_scheduler_enable
        self._vocabulary = vllm_config.model_config.get_vocab_size()
        self._markers = markers_of(vllm_config.model_config)
        self._leaving: set[str] = set()
        self._earlier: dict[str, list[int]] = {}
        """The earlier output of each resumed request. It is sent with the first new token."""

    @override
    def add_request(self, request: Request) -> None:
        params = request.kv_transfer_params
        if isinstance(params, dict) and (resume := params.get("resume")) is not None:
            if fault := self._check_resume(request, resume):
                message = f"resume in kv_transfer_params {fault}."
                self._fail(request.request_id, RequestError("validation_error", message))
            else:
                request.append_output_token_ids(resume["output"])
                self._earlier[request.request_id] = resume["output"]
                request.prefill_stats = None  # Its prompt was counted when it first came.
        super().add_request(request)

    def _check_resume(self, request: Request, resume: object) -> str | None:
        if not isinstance(resume, dict) or resume.get("version") != RESUME_VERSION:
            return f"must be an object of version {RESUME_VERSION}"
        output = resume.get("output")
        if not isinstance(output, list) or not all(
            type(token) is int and 0 <= token < self._vocabulary for token in output
        ):
            return "must have a list of token ids as its output"
        if not self._can_resume(request):
            return "cannot be used with logprobs, a grammar, images or several choices"
        if self._has_forked(output):
            return "cannot have the fork token in its output"
        if len(output) >= min(request.max_tokens, self.max_model_len - request.num_tokens):
            return "leaves no token to generate"
        return None

    def _can_resume(self, request: Request) -> bool:
        """Whether the request can be rebuilt from its prompt and output tokens alone."""
        sampling = request.sampling_params
        return not (
            sampling is None
            or sampling.num_logprobs is not None
            or sampling.prompt_logprobs is not None
            or request.use_structured_output
            or request.mm_features
            or request.resumable
            or self.return_sampling_mask
            or self.aux_output_connector is not None
            or is_one_of_several_choices(request)
            or self._has_forked(request.output_token_ids)
        )

    def _has_forked(self, output: Iterable[int]) -> bool:
        """A forked request is never handed back, since its output omits its children's."""
        return self._markers is not None and self._markers.fork in output

    @override
    def _update_request_with_output(
        self, request: Request, new_token_ids: list[int], is_stale: bool = False
    ) -> tuple[list[int], bool]:
        tokens, stopped = super()._update_request_with_output(request, new_token_ids, is_stale)
        if earlier := self._earlier.pop(request.request_id, None):
            tokens = earlier + tokens
        return tokens, stopped

    @override
    def _free_request(self, request: Request, delay_free_blocks: bool = False) -> Any:
        self._earlier.pop(request.request_id, None)
        return super()._free_request(request, delay_free_blocks)

    @override
    def _preempt_request(
        self, request: Request, timestamp: float, drop_stale_output: bool = False
    ) -> None:
        super()._preempt_request(request, timestamp, drop_stale_output)
        params = request.kv_transfer_params or {}
        # A router that calls P and D at the same time does not forward `prefilled`, and never
        # resubmits a request.
        has_router = params.get("prefilled") and params.get("hand_back", True)
        # Require progress since the last resume, or a request could be handed back forever.
        has_advanced = request.num_output_tokens and request.request_id not in self._earlier
        if self._hands_back and has_router and has_advanced and self._can_resume(request):
            self._leaving.add(request.request_id)

    @override
    def _handle_blocked_waiting_request(self, request: Request) -> bool:
        leaving = request.request_id in self._leaving
        return not leaving and super()._handle_blocked_waiting_request(request)

    @override
    def update_from_output(
        self, scheduler_output: SchedulerOutput, model_runner_output: ModelRunnerOutput
    ) -> dict[int, EngineCoreOutputs]:
        leaving, self._leaving = self._leaving, set()
        left = self.finish_requests(leaving, RequestStatus.FINISHED_STOPPED) if leaving else ()
        outputs = super().update_from_output(scheduler_output, model_runner_output)
        for request in left:
            logger.info("Request %s was preempted, and is handed back.", request.request_id)
            to_client = outputs.setdefault(request.client_index, EngineCoreOutputs())
            to_client.outputs.append(_last_output(request))
        return outputs


def _last_output(request: Request) -> EngineCoreOutput:
    tokens = {"prompt": list(request.prompt_token_ids), "output": list(request.output_token_ids)}
    return EngineCoreOutput(
        request_id=request.request_id,
        new_token_ids=[],
        finish_reason=FinishReason.STOP,
        stop_reason=_STOP_REASON,
        events=request.take_events(),
        trace_headers=request.trace_headers,
        kv_transfer_params={"resume": {"version": RESUME_VERSION, **tokens}},
    )
