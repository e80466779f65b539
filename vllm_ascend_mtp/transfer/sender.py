"""A worker of P: holds finished prompts' blocks, and writes them to the ranks of D that ask."""

import asyncio
import time
from contextlib import suppress
from dataclasses import dataclass

import msgspec
import numpy as np
import torch
import zmq.asyncio
from typing_extensions import override
from vllm import envs
from vllm.config import VllmConfig
from vllm.distributed.kv_transfer.kv_connector.v1.mooncake.mooncake_connector import (
    MooncakeXferResponse,
    MooncakeXferResponseStatus,
    SendBlockMeta,
)
from vllm.distributed.kv_transfer.kv_connector.v1.mooncake.mooncake_utils import (
    MooncakeBootstrapServer,
)
from vllm.utils.network_utils import get_ip, join_host_port
from vllm.v1.kv_cache_interface import KVCacheConfig

from vllm_ascend_mtp.config.refusals import refuse
from vllm_ascend_mtp.transfer.mapping import pair_blocks, pair_ranks, spans
from vllm_ascend_mtp.transfer.messages import (
    Directory,
    Pull,
    StepOrders,
    require_able,
    transfer_of,
    version_for,
)
from vllm_ascend_mtp.transfer.rank import (
    TransferRank,
    bootstrap_port,
    engine_rank,
    gather_from_engine,
    name_regions,
)

# All the sending threads share one queue for each peer, which Mooncake limits.
_SPANS_PER_CALL = 4096
_BOOTSTRAP_PATIENCE_S = 300
_NOT_HELD = (
    "the prefill server does not hold this prompt: it was refused, cancelled, collected already, "
    "held for too long or lost in a restart"
)


@dataclass
class HandOver(SendBlockMeta):
    digest: bytes = b""
    written: torch.Event | None = None
    collector: str = ""
    """The only request on D that may pull these blocks."""


class Sender(TransferRank):
    reqs_need_send: dict[str, HandOver]

    def __init__(
        self, vllm_config: VllmConfig, engine_id: str, kv_cache_config: KVCacheConfig
    ) -> None:
        host, engine_id = gather_from_engine((get_ip(), engine_id))[0]
        address = join_host_port(host, bootstrap_port(vllm_config))
        # Given an address, vLLM does not start its own bootstrap server, which binds every
        # interface.
        extra = vllm_config.kv_transfer_config.kv_connector_extra_config
        extra["bootstrap_server_address"] = address
        self._unwanted: dict[str, float] = {}
        """Requests, and `transfer_id`s, whose prompts D gave up before they were finished."""
        self._serving: set[asyncio.Task[None]] = set()
        super().__init__(vllm_config, engine_id, kv_cache_config)
        self._xfer_meta_decoder = msgspec.msgpack.Decoder(Pull)
        parallel = vllm_config.parallel_config
        first_here = parallel.data_parallel_external_lb or not parallel.data_parallel_rank_local
        if first_here and engine_rank() == 0:
            self._bootstrap = MooncakeBootstrapServer(host, bootstrap_port(vllm_config))
            self._bootstrap.app.get("/directory")(self._directory)
            try:
                self._bootstrap.start()
            except OSError as error:
                refuse(
                    f"the bootstrap server cannot listen on {address}: {error.strerror}",
                    "Choose another kv_port, or correct VLLM_HOST_IP",
                )

    @override
    def register_kv_caches(self, kv_caches: dict[str, torch.Tensor]) -> None:
        self._layers_of_all_stages = set().union(*gather_from_engine(list(kv_caches)))
        super().register_kv_caches(kv_caches)

    @override
    async def register_worker_with_bootstrap(self) -> None:
        """Retry for longer than vLLM does, since independent DP ranks may start minutes apart."""
        deadline = time.monotonic() + _BOOTSTRAP_PATIENCE_S
        while time.monotonic() < deadline:
            with suppress(RuntimeError):
                return await super().register_worker_with_bootstrap()
        await super().register_worker_with_bootstrap()

    async def _directory(self) -> Directory:
        workers = {
            engine.engine_id: [stages[0] for _, stages in sorted(engine.worker_addr.items())]
            for engine in self._bootstrap.workers.values()
            if len(engine.worker_addr) == len(self.layout)
        }
        return Directory(self.layout, workers, version_for(self.layout))

    def hold(self, orders: StepOrders) -> None:
        """Runs before the step's own work, so that a hand-over does not wait for that work."""
        if orders.reqs_to_send or orders.reqs_not_processed or orders.released:
            # The scheduler hears from one rank, while another may still be writing its cache.
            written = torch.Event()
            written.record()
            self.sender_loop.call_soon_threadsafe(self._record, orders, written)

    def _record(self, orders: StepOrders, written: torch.Event) -> None:
        for request_id, (key, tables) in orders.reqs_to_send.items():
            self._expired_transfer_ids.pop(key, None)
            held = self._expect(key)
            held.p_req_id = request_id
            if tables:
                held.local_block_ids, held.written = tables, written
                held.digest = orders.prompts[request_id].digest
                patience = self._kv_lease_duration or envs.VLLM_MOONCAKE_ABORT_REQUEST_TIMEOUT
                held.expire_time = time.perf_counter() + patience
                held.ready.set()
            if self._unwanted.keys() & {request_id, transfer_of(key)}:
                self._drop(held)
        for key in orders.reqs_not_processed:
            self._drop(self._expect(key))
        for transfer in orders.released:
            # A prompt's key is never a bare transfer_id, so this entry stands for all of its
            # prompts, and fails their later pulls.
            self._expired_transfer_ids.pop(transfer, None)
            self._expired_transfer_ids[transfer] = time.perf_counter()
            for held in self._of_transfer(transfer):
                if not held.p_req_id:
                    self._drop(held)

    def _abandon(self, transfer: str, prefilled: bool) -> None:
        if not prefilled:  # P may not have received its prompts yet.
            self._unwanted[transfer] = time.perf_counter()
        for held in self._of_transfer(transfer):
            if held.p_req_id and not held.local_block_ids:
                self._unwanted[held.p_req_id] = time.perf_counter()
            self._drop(held)

    def _of_transfer(self, transfer: str) -> list[HandOver]:
        return [held for key, held in self.reqs_need_send.items() if transfer_of(key) == transfer]

    @override
    def _expire_sends(self) -> None:
        super()._expire_sends()
        horizon = time.perf_counter() - envs.VLLM_MOONCAKE_ABORT_REQUEST_TIMEOUT
        self._unwanted = {name: since for name, since in self._unwanted.items() if since > horizon}

    def _expect(self, key: str) -> HandOver:
        return self.reqs_need_send.setdefault(key, HandOver("", key, [], asyncio.Event()))

    def _drop(self, held: HandOver) -> None:
        if held.sending:
            held.need_send = 0  # The last write to finish will drop it.
        elif self.reqs_need_send.get(held.transfer_id) is held:
            del self.reqs_need_send[held.transfer_id]
            self._expired_transfer_ids[held.transfer_id] = time.perf_counter()
            if held.local_block_ids:
                self.finished_sending_reqs.add(held.p_req_id)
            held.ready.set()

    @override
    async def send_kv_to_decode(
        self, identity: bytes, sock: zmq.asyncio.Socket, meta: Pull
    ) -> None:
        """Serve each pull in its own task, or waiting pulls could fill vLLM's fixed task pool."""
        task = asyncio.create_task(self._serve(identity, sock, meta))
        self._serving.add(task)
        task.add_done_callback(self._serving.discard)

    async def _serve(self, identity: bytes, sock: zmq.asyncio.Socket, meta: Pull) -> None:
        async def reply(status: MooncakeXferResponseStatus, **outcome: object) -> None:
            message = self._encoder.encode(MooncakeXferResponse(status, **outcome))
            await sock.send_multipart((identity, message))

        async def serve(request_id: str) -> None:
            more = MooncakeXferResponseStatus.CONTINUE
            try:
                await self._hand_over(request_id, meta)
            except Exception as error:  # Fail only this request: others may be in mid-write.
                await reply(more, err_reqs=[request_id], err_msg=str(error))
            else:
                await reply(more, ok_reqs=[request_id])

        await asyncio.gather(*map(serve, meta.req_blocks))
        await reply(MooncakeXferResponseStatus.FINISH)

    async def _hand_over(self, request_id: str, pull: Pull) -> None:
        (key, tables), prompt = pull.req_blocks[request_id], pull.prompts[request_id]
        if prompt.abandoned:
            return self._abandon(transfer_of(key), prompt.prefilled)
        held = await self._wait_for(key, prompt.prefilled)
        pairs = pair_ranks(self.layout, pull.layout)
        if not held.collector:
            held.collector = request_id
            held.need_send = sum(sender == self.tp_rank for sender, _ in pairs)
        if held.collector != request_id:
            raise ValueError(_NOT_HELD)
        held.sending += 1
        try:
            if any(tables):  # With empty tables, D only asks P to free the blocks.
                self._check(held, request_id, pull)
                if pairs[self.tp_rank, pull.remote_tp_rank]:
                    await self.sender_loop.run_in_executor(
                        self._sender_executor, self._write, held, request_id, pull
                    )
        finally:
            # D does not ask twice, so a failure frees the blocks as a success does.
            held.sending -= 1
            held.sent += 1
            if held.sent >= held.need_send:
                self._drop(held)

    async def _wait_for(self, key: str, prefilled: bool) -> HandOver:
        transfer = transfer_of(key)
        has_ended = (
            self._expired_transfer_ids.keys() & {key, transfer} or transfer in self._unwanted
        )
        if key not in self.reqs_need_send and (prefilled or has_ended):
            raise ValueError(_NOT_HELD)
        held, patience = self._expect(key), envs.VLLM_MOONCAKE_ABORT_REQUEST_TIMEOUT
        try:
            await asyncio.wait_for(held.ready.wait(), patience)
        except TimeoutError:
            if not held.p_req_id:
                self._drop(held)
            raise ValueError(f"the prompt was not prefilled within {patience} s") from None
        if self.reqs_need_send.get(key) is not held:
            raise ValueError(_NOT_HELD)
        return held

    def _check(self, held: HandOver, request_id: str, pull: Pull) -> None:
        require_able(pull.version, self.layout)
        self.identity.require_of_decoder(pull.identity)
        if missing := set(pull.registered_layer_names) - self._layers_of_all_stages:
            raise ValueError(
                f"the prefill server has no cache for {min(missing)}. If the decode server uses "
                "MTP, the prefill server needs --speculative-config too"
            )
        if pull.prompts[request_id].digest != held.digest:
            raise ValueError("the prefill server was given another prompt for this transfer_id")

    def _write(self, held: HandOver, request_id: str, pull: Pull) -> None:
        mine, theirs = self.layout[self.tp_rank], pull.layout[pull.remote_tp_rank]
        prompt, (_, (their_table,)) = pull.prompts[request_id], pull.req_blocks[request_id]
        missing = range(prompt.first_missing_block, prompt.blocks)
        sources, targets = pair_blocks(missing, mine, held.local_block_ids[0], theirs, their_table)
        if not len(sources):
            return
        offsets = spans(mine, sources, theirs, targets, self.block_size)
        index = {region: at for at, region in enumerate(self.regions)}
        regions = zip(
            name_regions(pull.registered_layer_names), pull.kv_caches_base_addr, strict=True
        )
        copies = []
        for region, their_base in regions:
            if region not in index:  # Another stage has it.
                continue
            unit = self.block_len_per_layer[index[region]] // (self.block_size * mine.heads)
            bases = [self.kv_caches_base_addr[index[region]]], [their_base], [0]
            copies.append(offsets.astype(np.uint64) * unit + np.array(bases, dtype=np.uint64))
        if held.written is not None:
            held.written.synchronize()
        session = f"{pull.remote_hostname}:{pull.remote_port}"
        columns = np.ascontiguousarray(np.hstack(copies))
        for at in range(0, columns.shape[1], _SPANS_PER_CALL):
            if failure := self._send_blocks(session, *columns[:, at : at + _SPANS_PER_CALL]):
                raise ConnectionError(f"the prefill server could not write to {session}: {failure}")
