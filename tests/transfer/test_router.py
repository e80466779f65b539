"""The example's router joins the streams of a request that was handed back inside a tool call."""

import asyncio
import json

from aiohttp import web
from aiohttp.test_utils import TestClient, TestServer

from examples.router import Router


def call(call_id, arguments):
    function = {"arguments": arguments} | ({"name": "count"} if call_id else {})
    return {
        "tool_calls": [{"index": 0, "function": function} | ({"id": call_id} if call_id else {})]
    }


ROLE = {"role": "assistant", "content": ""}
# The last delta of a reply that is cut short is what a parser makes of half a call.
REPLIES = (
    [ROLE, {"reasoning": "Two "}, {"reasoning": "pe"}],
    [ROLE, {"reasoning": "Two pears."}, call("first", '{"n"'), call(None, "}")],
    [ROLE, {"reasoning": "Two pears."} | call("second one", '{"n": '), call(None, "2}")],
)


async def decode(request):
    turn = len((await request.json())["kv_transfer_params"].get("resume", {}).get("output", ()))
    events = [
        {"id": f"reply-{turn}", "created": turn, "choices": [{"index": 0, "delta": delta}]}
        for delta in REPLIES[turn]
    ]
    if turn + 1 < len(REPLIES):
        resume = {"version": 1, "prompt": [5], "output": [6] * (turn + 1)}
        events[-1]["kv_transfer_params"] = {"resume": resume}
    text = "".join(f"data: {each}\n\n" for each in [*map(json.dumps, events), "[DONE]"])
    return web.Response(text=text, content_type="text/event-stream")


async def prefill(_):
    return web.json_response({"kv_transfer_params": {"do_remote_prefill": True}})


async def stream():
    sides = web.Application()
    sides.add_routes([web.post("/p/{route:.*}", prefill), web.post("/d/{route:.*}", decode)])
    async with TestServer(sides) as server:
        router = Router(str(server.make_url("/p")), str(server.make_url("/d")))
        async with TestClient(TestServer(router.app)) as client:
            return await (await client.post("/v1/chat/completions", json={"stream": True})).text()


def test_the_client_gets_each_part_of_a_thought_and_of_a_call_once():
    *events, done = (
        each.removeprefix("data: ") for each in asyncio.run(stream()).split("\n\n")[:-1]
    )
    events = list(map(json.loads, events))
    deltas = [event["choices"][0]["delta"] for event in events]
    calls = [each for delta in deltas for each in delta.get("tool_calls", ())]
    assert ({event["id"] for event in events}, done) == ({"reply-0"}, "[DONE]")
    assert "".join(delta.get("role", "") for delta in deltas) == "assistant"
    assert "".join(delta.get("reasoning", "") for delta in deltas) == "Two pears."
    assert "".join(each.get("id", "") for each in calls) == "first"
    assert "".join(each["function"].get("name", "") for each in calls) == "count"
    assert "".join(each["function"]["arguments"] for each in calls) == '{"n": 2}'
