"""A waiting queue in an order of the scheduler's choosing."""

from bisect import insort
from collections.abc import Callable, Iterable

from typing_extensions import override
from vllm.v1.core.sched.request_queue import FCFSRequestQueue
from vllm.v1.request import Request


class RankedQueue(FCFSRequestQueue):
    """Lowest rank first. A request's rank must not change while it waits."""

    def __init__(self, rank: Callable[[Request], tuple[int, ...]]) -> None:
        super().__init__()
        self._rank = rank

    @override
    def add_request(self, request: Request) -> None:
        insort(self, request, key=self._rank)

    prepend_request = add_request

    @override
    def prepend_requests(self, requests: Iterable[Request]) -> None:
        for request in requests:
            self.add_request(request)
