"""A small router for one prefill server and one decode server.

It asks the prefill server for one token, and sends the request on to the decode server with the
`kv_transfer_params` of that answer. A request that the decode server hands back goes round again.
"""

import asyncio
import itertools
import json
import uuid
from collections import Counter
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
_DATA = b"data: "
# The fields of a stream's events that a client joins, and those that it expects only once.
_GROWING = {"text", "token_ids", "content", "reasoning", "reasoning_content", "arguments"}
_SENT_ONCE = {"role", "id", "type", "name", "prompt_token_ids", "prompt_text"}

Json = dict[str, Any]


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
        answer = Answer(request)
        await self._relay(request, None, answer)
        return answer.response

    async def _generate(self, request: web.Request) -> web.StreamResponse:
        try:
            body = await request.json()
        except ValueError:
            body = None
        if not isinstance(body, dict):
            return web.json_response(_error("The body must be a JSON object.", 400), status=400)
        answer = Answer(request)
        await self._submit(request, body, answer)
        while answer.resume:
            await self._submit(request, body, answer)
        return answer.response

    async def _submit(self, request: web.Request, body: Json, answer: "Answer") -> None:
        transfer_id, collected = uuid.uuid4().hex, False
        # All of a request's prompts and choices, and its release, must reach one DP rank.
        headers = _passed_on(request.headers) | {_DP_RANK: str(next(self._prefill_ranks))}
        try:
            if resume := answer.resume:
                params = await self._prefill_again(body, resume, transfer_id, headers)
            else:
                url, asked = self._urls["prefill"] + request.path, _for_prefill(body, transfer_id)
                async with self._session.post(url, json=asked, headers=headers) as reply:
                    if not reply.ok:
                        return await answer.end(await reply.read(), reply.status, reply.headers)
                    params = (await reply.json()).get("kv_transfer_params")
                if params and _has_several_prompts(body):
                    params["hand_back"] = False  # Only a whole request can be submitted again.
            collected = await self._relay(request, body | {"kv_transfer_params": params}, answer)
        except aiohttp.ClientError as error:
            await answer.fail(f"The prefill server failed: {error}")
        finally:
            if not collected:
                task = asyncio.create_task(self._release(transfer_id, headers))
                self._releases.add(task)
                task.add_done_callback(self._releases.discard)

    async def _prefill_again(
        self, body: Json, resume: Json, transfer_id: str, headers: dict[str, str]
    ) -> Json:
        """If the prefill server fails, or finds it too long, the decode server computes it."""
        asked = {name: body[name] for name in ("model", "cache_salt", "priority") if name in body}
        asked = _for_prefill(asked | {"prompt": resume["prompt"] + resume["output"]}, transfer_id)
        url, params = f"{self._urls['prefill']}/v1/completions", {}
        with suppress(aiohttp.ClientError):
            async with self._session.post(url, json=asked, headers=headers) as reply:
                params = (await reply.json()).get("kv_transfer_params") or {}
        return params | {"resume": {name: resume[name] for name in ("version", "output")}}

    async def _relay(self, request: web.Request, body: Json | None, answer: "Answer") -> bool:
        """Whether the decode server's reply succeeded to its end."""
        url, headers = self._urls["decode"] + request.path, _passed_on(request.headers)
        answer.resume = None
        try:
            async with self._session.request(
                request.method, url, json=body, headers=headers
            ) as reply:
                return await answer.take(reply)
        except aiohttp.ClientError as error:
            await answer.fail(f"The decode server failed: {error}")
            return False

    async def _release(self, transfer_id: str, headers: dict[str, str]) -> None:
        """Otherwise the prefill server would hold the blocks until its timeout."""
        body = {"prompt": [0], "max_tokens": 1, "kv_transfer_params": {"release": transfer_id}}
        url = f"{self._urls['prefill']}/v1/completions"
        with suppress(aiohttp.ClientError):
            async with self._session.post(url, json=body, headers=headers):
                pass


class Answer:
    """What the client gets: one reply, however often its request is handed back.

    Each reply of the decode server starts from the first token. So a whole one replaces those
    before it, and a stream is passed on without what the client has had.
    """

    def __init__(self, request: web.Request) -> None:
        self.response = web.StreamResponse()
        self.resume: Json | None = None
        """The tokens of a request that has been handed back."""
        self._request = request
        self._name: Json = {}
        # How much of each field came in the replies before, and in this one.
        self._sent, self._seen = Counter[tuple](), Counter[tuple]()

    async def take(self, reply: aiohttp.ClientResponse) -> bool:
        if reply.content_type == "text/event-stream":
            return await self._stream(reply)
        body = await reply.read()
        self.resume = _resume_in(json.loads(body)) if reply.ok else None
        if not self.resume:
            await self.end(body, reply.status, reply.headers)
        return reply.ok

    async def end(self, body: bytes, status: int, headers: Any) -> None:
        if not self.response.prepared:
            self.response = web.Response(body=body, status=status, headers=_passed_on(headers))
            return
        with suppress(ConnectionError):
            await self.response.write(_DATA + body + b"\n\n")

    async def fail(self, message: str) -> None:
        body = json.dumps(_error(message, 502)).encode()
        await self.end(body, 502, {"content-type": "application/json"})

    async def _stream(self, reply: aiohttp.ClientResponse) -> bool:
        if not self.response.prepared:
            self.response.headers.update(_passed_on(reply.headers))
            await self.response.prepare(self._request)
        self._sent, self._seen = self._sent | self._seen, Counter()
        succeeded, rest = True, b""
        async for chunk in reply.content.iter_any():
            *events, rest = (rest + chunk).split(b"\n\n")
            for event in events:
                if event.startswith(_DATA + b"{"):
                    data = json.loads(event.removeprefix(_DATA))
                    if resume := _resume_in(data):
                        self.resume = resume
                        return True
                    if "error" in data:
                        succeeded = False
                    else:
                        event = self._continuing(data) or event
                await self.response.write(event + b"\n\n")
        return succeeded

    def _continuing(self, data: Json) -> bytes | None:
        """The event as a part of the first reply, or nothing if it is one already."""
        self._name = self._name or {name: data[name] for name in ("id", "created")}
        self._drop_what_was_sent(data, ())
        return _DATA + json.dumps(data | self._name).encode() if self._sent else None

    def _drop_what_was_sent(self, part: Json, path: tuple) -> None:
        for name, value in list(part.items()):
            field = *path, name
            if isinstance(value, dict):
                self._drop_what_was_sent(value, field)
            elif name in ("choices", "tool_calls"):
                for each in value or ():
                    self._drop_what_was_sent(each, (*field, each["index"]))
            elif value and name in _GROWING:
                part[name] = value[max(self._sent[field] - self._seen[field], 0) :]
                self._seen[field] += len(value)
            elif value and name in _SENT_ONCE:
                self._seen[field] = 1
                if self._sent[field]:
                    del part[name]


def _resume_in(reply: Json) -> Json | None:
    return (reply.get("kv_transfer_params") or {}).get("resume")


def _has_several_prompts(body: Json) -> bool:
    prompt = body.get("prompt")
    return isinstance(prompt, list) and len(prompt) > 1 and not isinstance(prompt[0], int)


def _for_prefill(body: Json, transfer_id: str) -> Json:
    dropped = "stream", "stream_options", "min_tokens", "max_completion_tokens"
    params = {"do_remote_decode": True, "transfer_id": transfer_id}
    kept = {name: value for name, value in body.items() if name not in dropped}
    return kept | {"max_tokens": 1, "kv_transfer_params": params}


def _passed_on(headers: Any) -> dict[str, str]:
    lowered = {name.lower(): value for name, value in headers.items()}
    return {name: value for name, value in lowered.items() if name not in _OWN_HEADERS}


def _error(message: str, status: int) -> Json:
    return {"error": {"message": message, "type": "RouterError", "param": None, "code": status}}
