"""A small router for one prefill server and one decode server.

It asks the prefill server for one token, and sends the request on to the decode server with the
`kv_transfer_params` of that answer.
"""

import asyncio
import itertools
import json
import uuid
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Any

import aiohttp
from aiohttp import web

# Headers that describe one connection or one encoding of the body, and so are not passed on.
_OWN_HEADERS = {
    *("host", "connection", "keep-alive", "transfer-encoding", "expect"),
    *("content-length", "content-encoding", "accept-encoding", "date", "server"),
}
_DP_RANK = "x-data-parallel-rank"
_MAX_BODY_BYTES = 2**28
_HEALTH_TIMEOUT = aiohttp.ClientTimeout(total=10)


class Router:
    def __init__(self, prefill_url: str, decode_url: str, prefill_dp_size: int = 1) -> None:
        self._urls = {"prefill": prefill_url, "decode": decode_url}
        self._prefill_ranks = itertools.cycle(range(prefill_dp_size))
        self._releases: set[asyncio.Task[None]] = set()
        self.app = web.Application(client_max_size=_MAX_BODY_BYTES)
        self.app.cleanup_ctx.append(self._open_session)
        self.app.router.add_get("/health", self._health)
        self.app.router.add_get("/v1/models", self._models)
        self.app.router.add_post("/v1/completions", self._generate)
        self.app.router.add_post("/v1/chat/completions", self._generate)

    async def _open_session(self, _: web.Application) -> AsyncIterator[None]:
        connector = aiohttp.TCPConnector(limit=0, force_close=True)
        timeout = aiohttp.ClientTimeout(total=None, sock_connect=10)
        async with aiohttp.ClientSession(connector=connector, timeout=timeout) as self._session:
            yield

    async def unready_side(self) -> str | None:
        for side, url in self._urls.items():
            try:
                async with self._session.get(
                    f"{url}/health", raise_for_status=True, timeout=_HEALTH_TIMEOUT
                ):
                    pass
            except (aiohttp.ClientError, TimeoutError):
                return side
        return None

    async def _health(self, _: web.Request) -> web.Response:
        if side := await self.unready_side():
            return web.json_response(_error(f"The {side} server is not ready.", 503), status=503)
        return web.Response()

    async def _models(self, request: web.Request) -> web.StreamResponse:
        return (await self._relay(request, None))[0]

    async def _generate(self, request: web.Request) -> web.StreamResponse:
        try:
            body = await request.json()
        except ValueError:
            body = None
        if not isinstance(body, dict):
            return web.json_response(_error("The body must be a JSON object.", 400), status=400)

        transfer_id, collected = uuid.uuid4().hex, False
        # All of a request's prompts and choices, and its release, must reach one DP rank.
        headers = _passed_on(request.headers) | {_DP_RANK: str(next(self._prefill_ranks))}
        try:
            url, asked = self._urls["prefill"] + request.path, _for_prefill(body, transfer_id)
            async with self._session.post(url, json=asked, headers=headers) as reply:
                if not reply.ok:
                    return web.Response(
                        body=await reply.read(),
                        status=reply.status,
                        headers=_passed_on(reply.headers),
                    )
                params = (await reply.json()).get("kv_transfer_params")
            response, collected = await self._relay(request, body | {"kv_transfer_params": params})
            return response
        except aiohttp.ClientError as error:
            return web.json_response(_error(f"The prefill server failed: {error}", 502), status=502)
        finally:
            if not collected:
                task = asyncio.create_task(self._release(transfer_id, headers))
                self._releases.add(task)
                task.add_done_callback(self._releases.discard)

    async def _relay(self, request: web.Request, body: Any) -> tuple[web.StreamResponse, bool]:
        """The decode server's reply as it comes, and whether it succeeded to the end."""
        url, headers = self._urls["decode"] + request.path, _passed_on(request.headers)
        response = web.StreamResponse()
        try:
            async with self._session.request(
                request.method, url, json=body, headers=headers
            ) as reply:
                response.set_status(reply.status)
                response.headers.update(_passed_on(reply.headers))
                await response.prepare(request)
                succeeded = reply.ok
                async for chunk in reply.content.iter_any():
                    succeeded &= b'data: {"error"' not in chunk
                    await response.write(chunk)
                return response, succeeded
        except aiohttp.ClientError as error:
            failure = _error(f"The decode server failed: {error}", 502)
            if not response.prepared:
                return web.json_response(failure, status=502), False
            with suppress(ConnectionError):
                await response.write(f"\n\ndata: {json.dumps(failure)}\n\n".encode())
            return response, False

    async def _release(self, transfer_id: str, headers: dict[str, str]) -> None:
        """Otherwise the prefill server would hold the blocks until its timeout."""
        body = {"prompt": [0], "max_tokens": 1, "kv_transfer_params": {"release": transfer_id}}
        url = f"{self._urls['prefill']}/v1/completions"
        with suppress(aiohttp.ClientError):
            async with self._session.post(url, json=body, headers=headers):
                pass


def _for_prefill(body: dict[str, Any], transfer_id: str) -> dict[str, Any]:
    dropped = "stream", "stream_options", "min_tokens", "max_completion_tokens"
    params = {"do_remote_decode": True, "transfer_id": transfer_id}
    kept = {name: value for name, value in body.items() if name not in dropped}
    return kept | {"max_tokens": 1, "kv_transfer_params": params}


def _passed_on(headers: Any) -> dict[str, str]:
    lowered = {name.lower(): value for name, value in headers.items()}
    return {name: value for name, value in lowered.items() if name not in _OWN_HEADERS}


def _error(message: str, status: int) -> dict[str, Any]:
    return {"error": {"message": message, "type": "RouterError", "param": None, "code": status}}
