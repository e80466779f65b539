"""Tells the engine of each request that fails in the API server, so that its hand-over ends.

vLLM does so only on D, and not for a body that it cannot parse or a stream that fails.
"""

import asyncio
import json
import uuid
from typing import Any

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from vllm.logger import init_logger

logger = init_logger("vllm.ascend_mtp")

_STREAMED_ERROR = b'data: {"error"'


class FailedRequests:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope.get("method") != "POST":
            return await self._app(scope, receive, send)
        body: list[bytes] = []
        failed = answered = False

        async def remembering() -> Message:
            nonlocal failed
            message = await receive()
            body.append(message.get("body", b""))
            failed |= message["type"] == "http.disconnect" and not answered
            return message

        async def watching(message: Message) -> None:
            nonlocal failed, answered
            chunk = bytes(message.get("body", b"")[: len(_STREAMED_ERROR)])
            failed |= message.get("status", 200) >= 400 or chunk == _STREAMED_ERROR
            answered |= bool(chunk)
            await send(message)

        try:
            await self._app(scope, remembering, watching)
        finally:
            if failed or not answered:
                await asyncio.shield(_end_hand_over(scope, b"".join(body)))


async def _end_hand_over(scope: Scope, body: bytes) -> None:
    if b"kv_transfer_params" not in body or (params := _ending(body)) is None:
        return
    rank = Headers(scope=scope).get("x-data-parallel-rank", "")
    try:
        await scope["app"].state.engine_client.notify_kv_transfer_request_rejected(
            uuid.uuid4().hex, params, data_parallel_rank=int(rank) if rank.isdecimal() else None
        )
    except Exception as error:  # The client has already received the request's own error.
        logger.warning("A failed request's hand-over could not be ended: %r", error)


def _ending(body: bytes) -> dict[str, Any] | None:
    """The `kv_transfer_params` for a dummy request whose abort ends this body's hand-over."""
    try:
        params = json.loads(body)["kv_transfer_params"]
        if params.get("do_remote_prefill"):
            return dict(params)
        return {"release": params["transfer_id"]} if params["do_remote_decode"] else None
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return None
