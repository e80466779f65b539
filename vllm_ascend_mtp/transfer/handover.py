"""The scheduler's side of a hand-over: what a request asks for, and when its blocks are freed."""

import hashlib
import re
from typing import Any

import numpy as np
from typing_extensions import override
from vllm.config import VllmConfig
from vllm.distributed.kv_transfer.kv_connector.v1.mooncake.mooncake_connector import (
    MooncakeConnectorScheduler,
)
from vllm.logger import init_logger
from vllm.utils.math_utils import cdiv
from vllm.utils.network_utils import get_ip, make_zmq_path
from vllm.v1.core.kv_cache_manager import KVCacheBlocks
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.outputs import KVConnectorOutput
from vllm.v1.request import Request, RequestStatus

from vllm_ascend_mtp.transfer.hosts import PrefillHosts
from vllm_ascend_mtp.transfer.messages import Prompt, StepOrders, engine_at
from vllm_ascend_mtp.transfer.rank import bootstrap_port

logger = init_logger("vllm.ascend_mtp")

# vLLM makes a request of each choice of each prompt, and tells them apart only in their ids.
_REQUEST_ID = re.compile(
    r"(?:(?P<choice>\d+)_)?(?:(?P<batch>cmpl-.*)-(?P<prompt>\d+)-[0-9a-f]{8}|(?P<whole>.*))", re.S
)
_WHERE_TO_PULL = "transfer_id", "remote_engine_id", "remote_bootstrap_addr"


def _parts(request: Request) -> dict[str, str]:
    match = _REQUEST_ID.fullmatch(request.request_id)
    return match.groupdict("") if match else {}


def _key(transfer_id: str, request: Request) -> str:
    parts = _parts(request)
    return f"{transfer_id}/{parts['prompt'] or 0}/{parts['choice'] or 0}"


def is_one_of_several_choices(request: Request) -> bool:
    return bool(_parts(request)["choice"])


def _digest(tokens: list[int]) -> bytes:
    return hashlib.sha256(np.array(tokens, dtype=np.int64).tobytes()).digest()


def check_params(params: object, on_prefill_server: bool, hosts: PrefillHosts) -> str | None:
    """What is wrong with a request's `kv_transfer_params`, if anything."""
    if not isinstance(params, dict):
        return "kv_transfer_params must be an object"
    if params.get("do_remote_prefill" if on_prefill_server else "do_remote_decode"):
        asked, role = ("prefill", "producer") if on_prefill_server else ("decode", "consumer")
        return f"do_remote_{asked} was sent to a kv_{role}. Send it to the other server"
    for name in (*_WHERE_TO_PULL, "release"):
        if not isinstance(params.get(name) or "", str):
            return f"{name} in kv_transfer_params must be a string"
    missing = [name for name in _WHERE_TO_PULL if not params.get(name)]
    if params.get("do_remote_prefill") and missing:
        return (
            f"kv_transfer_params lacks {', '.join(missing)}. "
            "Pass on the kv_transfer_params of the prefill server's answer"
        )
    return hosts.fault(params["remote_bootstrap_addr"]) if params.get("do_remote_prefill") else None


class PrefillRequests(MooncakeConnectorScheduler):
    def __init__(
        self, vllm_config: VllmConfig, engine_id: str, kv_cache_config: KVCacheConfig
    ) -> None:
        super().__init__(vllm_config, engine_id, kv_cache_config)
        self._answer = {
            "do_remote_prefill": True,
            "do_remote_decode": False,
            "prefilled": True,
            "remote_engine_id": engine_id,
            "remote_bootstrap_addr": make_zmq_path("http", get_ip(), bootstrap_port(vllm_config)),
        }
        self._promised: dict[str, Request] = {}
        self._released: set[str] = set()

    @override
    def on_new_request(self, request: Request) -> None:
        params = request.kv_transfer_params or {}
        if params.get("release"):
            self._release(params["release"])
        request.kv_transfer_params = None
        if not params.get("do_remote_decode"):
            return
        # vllm-ascend's proxy sends no transfer_id, and passes on the one in P's answer.
        parts = _parts(request)
        given = params.get("transfer_id") or parts["batch"] or parts["whole"]
        key = _key(given, request)
        if key in self._promised:
            logger.warning("Request %s repeats a transfer_id in use.", request.request_id)
            return
        self._promised[key] = request
        request.kv_transfer_params = {"do_remote_decode": True, "transfer_id": key, "given": given}

    def _release(self, transfer_id: str) -> None:
        self._released.add(transfer_id)
        for key, request in list(self._promised.items()):
            if request.kv_transfer_params["given"] == transfer_id:
                self._reqs_not_processed.add(key)
                if not request.is_finished():
                    self._forget(request)

    def _forget(self, request: Request) -> None:
        del self._promised[request.kv_transfer_params["transfer_id"]]
        self._reqs_need_send.pop(request.request_id, None)
        request.kv_transfer_params = None

    @override
    def request_finished(
        self, request: Request, block_ids: tuple[list[int], ...]
    ) -> tuple[bool, dict[str, Any] | None]:
        """Hold the blocks for D. vLLM would free them if the first token is a stop token."""
        if not (params := request.kv_transfer_params):
            return False, None
        if request.status in (RequestStatus.FINISHED_ABORTED, RequestStatus.FINISHED_ERROR):
            self._reqs_not_processed.add(params["transfer_id"])
            self._forget(request)
            self._release(params["given"])  # The HTTP request's other prompts fail too.
            return False, None
        self._reqs_need_send[request.request_id] = request, list(block_ids)
        return True, self._answer | {"transfer_id": params["given"]}

    @override
    def update_connector_output(self, connector_output: KVConnectorOutput) -> None:
        if freed := connector_output.finished_sending:
            self._promised = {
                key: held for key, held in self._promised.items() if held.request_id not in freed
            }

    @override
    def build_connector_meta(self, scheduler_output: SchedulerOutput) -> StepOrders:
        prompts = {
            request_id: Prompt(_digest(request.prompt_token_ids))
            for request_id, (request, tables) in self._reqs_need_send.items()
            if tables
        }
        orders = StepOrders(super().build_connector_meta(scheduler_output), prompts)
        orders.released, self._released = self._released, set()
        return orders


class DecodeRequests(MooncakeConnectorScheduler):
    def __init__(
        self, vllm_config: VllmConfig, engine_id: str, kv_cache_config: KVCacheConfig
    ) -> None:
        super().__init__(vllm_config, engine_id, kv_cache_config)
        self._pulling: set[str] = set()
        self._abandoned: list[Request] = []

    @override
    def on_new_request(self, request: Request) -> None:
        params = request.kv_transfer_params or {}
        request.kv_transfer_params = None
        if params.get("do_remote_prefill"):
            key = _key(params["transfer_id"], request)
            # vLLM groups pulls by engine, and one request's wrong address must not fail the rest.
            engine = engine_at(params["remote_bootstrap_addr"], params["remote_engine_id"])
            ours = {"transfer_id": key, "remote_engine_id": engine, "tokens_at_hand": 0}
            request.kv_transfer_params = params | ours
        super().on_new_request(request)

    @override
    def get_num_new_matched_tokens(
        self, request: Request, num_computed_tokens: int
    ) -> tuple[int, bool]:
        """Count all tokens, since P has also prefilled the output of a handed-back request."""
        if (params := request.kv_transfer_params) and params["do_remote_prefill"]:
            missing = request.num_tokens - num_computed_tokens
            return missing, missing > 0
        return 0, False

    @override
    def update_state_after_alloc(
        self, request: Request, blocks: KVCacheBlocks, num_external_tokens: int
    ) -> None:
        if (params := request.kv_transfer_params) and params["do_remote_prefill"]:
            params["tokens_at_hand"] = request.num_tokens - num_external_tokens
            if num_external_tokens:
                self._pulling.add(request.request_id)
        super().update_state_after_alloc(request, blocks, num_external_tokens)

    @override
    def update_connector_output(self, connector_output: KVConnectorOutput) -> None:
        self._pulling -= connector_output.finished_recving or set()
        super().update_connector_output(connector_output)

    @override
    def request_finished(
        self, request: Request, block_ids: tuple[list[int], ...]
    ) -> tuple[bool, dict[str, Any] | None]:
        """Abandon the whole hand-over.

        vLLM would free only this prompt, and might wait on P forever.
        """
        params = request.kv_transfer_params
        if params and (params["do_remote_prefill"] or request.request_id in self._pulling):
            params["do_remote_prefill"] = False
            self._abandoned.append(request)
        return super().request_finished(request, block_ids)

    @override
    def build_connector_meta(self, scheduler_output: SchedulerOutput) -> StepOrders:
        for new in scheduler_output.scheduled_new_reqs:
            if (tokens := len(new.prefill_token_ids) - new.num_computed_tokens) > 1:
                logger.warning(
                    "The decode server is computing %d tokens of request %s itself: it bypassed "
                    "the prefill server, asks for prompt logprobs, was preempted "
                    "or failed to pull.",
                    tokens,
                    new.req_id,
                )
        prompts = {
            request_id: Prompt(
                _digest(request.all_token_ids[:]),
                request.kv_transfer_params["tokens_at_hand"] // self.block_size,
                cdiv(request.num_tokens, self.block_size),
                bool(request.kv_transfer_params.get("prefilled")),
            )
            for request_id, (request, _) in self._reqs_need_recv.items()
        }
        orders = StepOrders(super().build_connector_meta(scheduler_output), prompts)
        while self._abandoned:
            request = self._abandoned.pop()
            params = request.kv_transfer_params
            orders.abandoned.add_new_req(request.request_id, [], params)
            prompts.setdefault(request.request_id, Prompt(b"", 0, 0, bool(params.get("prefilled"))))
        return orders
