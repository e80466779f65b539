"""The scheduler's side of the pool: a block is saved once its step is known to have no NaN.

vLLM saves a chunk in the step that computes it. One NaN spoils the whole chunk, and a spoiled block
in the pool would fail every request with that prefix, on every server.
"""

import time
from typing import NamedTuple

from typing_extensions import override
from vllm.config import VllmConfig
from vllm.distributed.kv_transfer.kv_connector.v1.mooncake_store.data import (
    MooncakeStoreConnectorMetadata,
    MooncakeStoreWorkerMetadata,
    ReqMeta,
)
from vllm.distributed.kv_transfer.kv_connector.v1.mooncake_store.scheduler import (
    MooncakeStoreScheduler,
)
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.outputs import KVConnectorOutput
from vllm.v1.request import Request, RequestStatus

# While a save has been pending for this long, new ones are dropped, since each pins its blocks.
_PATIENCE_S = 5


class _Held(NamedTuple):
    save: ReqMeta
    request: Request
    preemptions: int

    @property
    def is_computed(self) -> bool:
        settled = self.request.num_computed_tokens - self.request.num_in_flight_tokens
        return settled >= self.save.token_len_chunk

    @property
    def is_void(self) -> bool:
        """Whether to drop the save.

        A NaN fails its request, and preempts any that share its blocks.
        """
        request = self.request
        if request.status == RequestStatus.FINISHED_ERROR:
            return True
        ended_early = request.is_finished() and not self.is_computed
        return ended_early or request.num_preemptions != self.preemptions


class SoundSaves(MooncakeStoreScheduler):
    def __init__(self, vllm_config: VllmConfig, kv_cache_config: KVCacheConfig) -> None:
        super().__init__(vllm_config, kv_cache_config)
        self._held: list[_Held] = []
        self._sent: dict[int | None, float] = {}

    @override
    def build_connector_meta(
        self, scheduler_output: SchedulerOutput
    ) -> MooncakeStoreConnectorMetadata:
        # vLLM is about to forget the requests that have ended, and some have a last save.
        known = self._unfinished_requests
        ended = {name: known[name] for name in scheduler_output.finished_req_ids if name in known}
        meta = super().build_connector_meta(scheduler_output)
        for save in (each for each in meta.requests if each.can_save):
            request, _ = known.get(save.req_id) or ended[save.req_id]
            self._held.append(_Held(save, request, request.num_preemptions))
        meta.requests = [each for each in meta.requests if not each.can_save] + self._due()
        return meta

    def _due(self) -> list[ReqMeta]:
        now, due, waiting = time.monotonic(), [], []
        self._sent = {job: at for job, at in self._sent.items() if job in self._pinned_saves}
        is_stuck = now - min(self._sent.values(), default=now) > _PATIENCE_S
        for held in self._held:
            if held.is_void or is_stuck:
                self._let_go(held.save)
            elif held.is_computed:
                due.append(held.save)
                self._sent[held.save.store_job_id] = now
            else:
                waiting.append(held)
        self._held = waiting
        return due

    def _let_go(self, save: ReqMeta) -> None:
        done = MooncakeStoreWorkerMetadata({save.store_job_id: self._num_workers})
        self.update_connector_output(KVConnectorOutput(kv_connector_worker_meta=done))
