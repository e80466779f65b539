"""Hides children from the KV connector, because their whole prefix is in their root's blocks."""

import copy
from collections.abc import Callable
from dataclasses import fields
from itertools import compress
from typing import Any

from typing_extensions import override
from vllm.distributed.kv_transfer.kv_connector.v1.base import SupportsHMA
from vllm.v1.core.sched.output import CachedRequestData, SchedulerOutput
from vllm.v1.request import Request


class RootsOnly(SupportsHMA):
    """Wraps the scheduler's connector. All of the plugin's connectors support HMA."""

    def __init__(self, connector: Any, is_child: Callable[[str], bool]) -> None:
        self._connector = connector
        self._is_child = is_child

    def __getattr__(self, name: str) -> Any:
        return getattr(self._connector, name)

    def on_new_request(self, request: Request) -> None:
        if not self._is_child(request.request_id):
            self._connector.on_new_request(request)

    def get_num_new_matched_tokens(self, request: Request, *args: Any) -> tuple[int | None, bool]:
        if self._is_child(request.request_id):
            return 0, False
        return self._connector.get_num_new_matched_tokens(request, *args)

    def update_state_after_alloc(self, request: Request, *args: Any) -> None:
        if not self._is_child(request.request_id):
            self._connector.update_state_after_alloc(request, *args)

    @override
    def request_finished_all_groups(
        self, request: Request, block_ids: tuple[list[int], ...]
    ) -> tuple[bool, dict[str, Any] | None]:
        if self._is_child(request.request_id):
            return False, None
        return self._connector.request_finished_all_groups(request, block_ids)

    def build_connector_meta(self, scheduler_output: SchedulerOutput) -> Any:
        step, cached = copy.copy(scheduler_output), scheduler_output.scheduled_cached_reqs
        step.scheduled_new_reqs = [
            new for new in step.scheduled_new_reqs if not self._is_child(new.req_id)
        ]
        are_roots = [not self._is_child(name) for name in cached.req_ids]
        step.scheduled_cached_reqs = CachedRequestData(
            *(list(compress(getattr(cached, each.name), are_roots)) for each in fields(cached))
        )
        return self._connector.build_connector_meta(step)
