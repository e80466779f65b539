"""A worker of D: asks P's ranks for the blocks that it lacks, on a thread of its own."""

import asyncio
import time
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, fields, replace
from weakref import WeakValueDictionary

import httpx
import msgspec
from typing_extensions import override
from vllm import envs
from vllm.config import VllmConfig
from vllm.distributed.kv_transfer.kv_connector.v1.mooncake.mooncake_connector import PullReqMeta
from vllm.v1.kv_cache_interface import KVCacheConfig

from vllm_ascend_mtp.transfer.hosts import PrefillHosts
from vllm_ascend_mtp.transfer.mapping import pair_ranks
from vllm_ascend_mtp.transfer.messages import (
    PLAIN_VERSION,
    Directory,
    Failures,
    Prompt,
    Pull,
    StepOrders,
    engine_at,
    require_known,
)
from vllm_ascend_mtp.transfer.rank import TransferRank

# Shorter than a restart of P, after which the same engine id may have new addresses.
_DIRECTORY_LIFETIME_S = 5


@dataclass(kw_only=True)
class Wanted(PullReqMeta):
    prompt: Prompt


class Receiver(TransferRank):
    def __init__(
        self, vllm_config: VllmConfig, engine_id: str, kv_cache_config: KVCacheConfig
    ) -> None:
        super().__init__(vllm_config, engine_id, kv_cache_config)
        # Fail whole requests, which vLLM does only once every rank has stopped receiving.
        self._is_hma_required = True
        self._http = httpx.AsyncClient(
            timeout=envs.VLLM_MOONCAKE_CONNECTOR_TIMEOUT,
            # With a limit, hung hosts could take every connection.
            limits=httpx.Limits(max_connections=None),
            trust_env=False,
        )
        self._hosts = PrefillHosts(vllm_config)
        self._open = WeakValueDictionary[str, Wanted]()
        self._unsent: dict[str, dict[str, Wanted]] = {}
        """For each request, the group of pulls that is waiting for the same handshake."""
        self._looked_up: dict[str, float] = {}
        self._versions: dict[str, int] = {}
        self._reasons: dict[str, str] = {}

    @override
    def start_load_kv(self, metadata: StepOrders) -> None:
        for orders in metadata, metadata.abandoned:
            for pulls in orders.reqs_to_recv.values():
                for request_id, pull in pulls.items():
                    stock = {each.name: getattr(pull, each.name) for each in fields(pull)}
                    prompt = replace(metadata.prompts[request_id], abandoned=orders is not metadata)
                    pulls[request_id] = Wanted(**stock, prompt=prompt)
            super().start_load_kv(orders)

    def take_failures(self) -> Failures | None:
        reasons = {request_id: self._reasons.pop(request_id) for request_id in list(self._reasons)}
        return Failures(reasons) if reasons else None

    @override
    async def _start_load_kv(self, reqs_to_recv: dict[str, dict[str, Wanted]]) -> None:
        for pulls in reqs_to_recv.values():
            for request_id, pull in pulls.items():
                if pull.prompt.abandoned:
                    self._abandon(request_id)
                else:
                    self._open[request_id], self._unsent[request_id] = pull, pulls
        await asyncio.gather(*(self._pull(*each) for each in reqs_to_recv.items()))

    def _abandon(self, request_id: str) -> None:
        """Cancel a pull. One that was already sent must await P's answer, as P may be writing."""
        if (pull := self._open.get(request_id)) is not None:
            pull.failed = True  # So that it is not reported as a failure.
            self._handle_failed_recv(self._unsent.get(request_id, {}), [request_id], "abandoned")

    async def _pull(self, engine: str, pulls: dict[str, Wanted]) -> None:
        if not (asked := list(pulls.values())):
            return
        address = asked[0].remote_bootstrap_addr
        try:
            age = time.monotonic() - self._looked_up.get(engine, 0)
            if engine not in self._remote_agents or age > _DIRECTORY_LIFETIME_S:
                self._remote_agents.pop(engine, None)
                await self._look_up(address)
            if engine not in self._remote_agents:
                raise ValueError(
                    f"there is no engine {engine} (the prefill server may have restarted)"
                )
            if pulls:
                self.receive_kv(engine, pulls)
        except Exception as error:  # The client gave the address, so any error is possible.
            reason = f"the handshake with the prefill server at {address} failed: {error!r}"
            self._handle_failed_recv(pulls, list(pulls), reason)
        for pull in asked:
            if self._unsent.get(pull.d_req_id) is pulls:
                del self._unsent[pull.d_req_id]

    @override
    async def _query_bootstrap(self, remote_bootstrap_addr: str) -> None:
        """vLLM calls this to renew a lease. If P has gone, the pull itself will report it."""
        with suppress(httpx.HTTPError, httpx.InvalidURL, msgspec.DecodeError, ValueError):
            await self._look_up(remote_bootstrap_addr)

    async def _look_up(self, address: str) -> None:
        reply = (await self._http.get(f"{address}/directory")).raise_for_status()
        directory = msgspec.json.decode(reply.content, type=Directory)
        require_known(directory.version, "prefill")
        pairs = pair_ranks(directory.layout, self.layout)
        partners = [sender for sender, receiver in pairs if receiver == self.tp_rank]
        for engine_id, addresses in directory.workers.items():
            for fault in filter(None, map(self._hosts.fault, addresses)):
                raise ValueError(fault)
            engine = engine_at(address, engine_id)
            self._remote_agents[engine] = {rank: {0: addresses[rank]} for rank in partners}
            self._looked_up[engine] = time.monotonic()
            self._versions[engine] = max(directory.version, PLAIN_VERSION)

    @override
    def _select_remote_workers(self, remote_engine_id: str) -> dict[int, list[int]]:
        return {rank: [0] for rank in self._remote_agents[remote_engine_id]}

    @override
    def _build_pull_metadata(self, pull_metas: dict[str, Wanted], *, include_layout: bool) -> Pull:
        stock = super()._build_pull_metadata(pull_metas, include_layout=True)
        return Pull(
            **msgspec.structs.asdict(stock),
            identity=self.identity,
            layout=self.layout,
            prompts={request_id: pull.prompt for request_id, pull in pull_metas.items()},
            version=self._versions[next(iter(pull_metas.values())).remote_engine_id],
        )

    @override
    def _handle_failed_recv(
        self, pull_metas: dict[str, Wanted], req_ids: Collection[str], reason: str
    ) -> None:
        for request_id in req_ids:
            # A pull of no blocks only frees P's blocks, and its request does not wait for it.
            pull = pull_metas.get(request_id)
            if pull and any(pull.local_block_ids) and not pull.failed:
                self._reasons[request_id] = reason
        super()._handle_failed_recv(pull_metas, req_ids, reason)
