"""Reports hand-over errors to clients, and omits steps without drafts from the acceptance rate."""

from typing import Any

from typing_extensions import override
from vllm.config import VllmConfig
from vllm.outputs import RequestError
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.engine import EngineCoreOutputs
from vllm.v1.metrics.stats import RequestSpecDecodeMetrics
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request

from vllm_ascend_mtp.transfer.handover import check_params
from vllm_ascend_mtp.transfer.hosts import PrefillHosts

_ONE_TOKEN = (
    "A prefill server with pipeline and data parallelism can generate only the first token of a "
    "structured output. Send the request through the router."
)


class _RoundsWithDrafts(RequestSpecDecodeMetrics):
    @override
    def observe(self, num_draft_tokens: int, *args: Any, **kwargs: Any) -> None:
        if num_draft_tokens:
            super().observe(num_draft_tokens, *args, **kwargs)


class TransferScheduler(Scheduler):
    def __init__(self, vllm_config: VllmConfig, *args: Any, **kwargs: Any) -> None:
        super().__init__(vllm_config, *args, **kwargs)
        self._on_prefill_server = vllm_config.kv_transfer_config.is_kv_producer
        self._hosts = PrefillHosts(vllm_config)
        # In a pipeline a step may wait for its grammar mask, and DP would run a dummy step then.
        self._refuses_grammars = self.use_pp and self.parallel_config.data_parallel_size > 1

    @override
    def add_request(self, request: Request) -> None:
        params = request.kv_transfer_params
        if params and (fault := check_params(params, self._on_prefill_server, self._hosts)):
            request.kv_transfer_params = None
            self._fail(request.request_id, RequestError("validation_error", f"{fault}."))
        elif self._refuses_grammars and request.use_structured_output and request.max_tokens > 1:
            self._fail(request.request_id, RequestError("validation_error", _ONE_TOKEN))
        super().add_request(request)
        if request.spec_decode_metrics is not None:
            request.spec_decode_metrics = _RoundsWithDrafts.new(self.num_spec_tokens)

    @override
    def make_spec_decoding_stats(
        self, spec_decoding_stats: Any, num_draft_tokens: int, **counts: int
    ) -> Any:
        """vLLM would count a pulled request's placeholder drafts as a round of rejections."""
        if not num_draft_tokens:
            return spec_decoding_stats
        return super().make_spec_decoding_stats(spec_decoding_stats, num_draft_tokens, **counts)

    @override
    def _handle_blocked_waiting_request(self, request: Request) -> bool:
        failing = request.request_id in self.grammar_compile_error_reqs
        return not failing and super()._handle_blocked_waiting_request(request)

    @override
    def update_from_output(
        self, scheduler_output: SchedulerOutput, model_runner_output: ModelRunnerOutput
    ) -> dict[int, EngineCoreOutputs]:
        transfers = model_runner_output.kv_connector_output
        failures = transfers and transfers.kv_connector_worker_meta
        if failures and not self.recompute_kv_load_failures:
            for request_id, reason in failures.reasons.items():
                message = f"The prompt's cache did not arrive: {reason}."
                self._fail(request_id, RequestError("kv_transfer_failed", message, retryable=True))
        return super().update_from_output(scheduler_output, model_runner_output)

    def _fail(self, request_id: str, error: RequestError) -> None:
        # Despite its name, vLLM delivers any error in this dict, even for a waiting request.
        self.grammar_compile_error_reqs[request_id] = error
