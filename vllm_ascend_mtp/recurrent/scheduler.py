"""Refuses the requests that would need a recurrent state to be rolled back."""

from typing_extensions import override
from vllm.outputs import RequestError
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.request import Request

_STREAMED_INPUT = RequestError(
    "validation_error",
    "Streaming input cannot be used with recurrent layers, whose states run ahead of a turn's "
    "last token. Send each turn as a request with the whole prompt.",
)


class RecurrentScheduler(Scheduler):
    @override
    def add_request(self, request: Request) -> None:
        if request.resumable:
            self.grammar_compile_error_reqs[request.request_id] = _STREAMED_INPUT
        super().add_request(request)
