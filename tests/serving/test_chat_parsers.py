"""vLLM's reasoning and tool parsers for DeepSeek and GLM, when a step yields several tokens."""

import json
from typing import NamedTuple

import pytest
from openai import DefaultHttpxClient, OpenAI
from transformers import AutoTokenizer
from vllm.plugins import load_general_plugins
from vllm.tool_parsers import ToolParserManager

from tests.harness.server import Server, mtp
from tests.harness.trial import draft_counters
from vllm_ascend_mtp import cli
from vllm_ascend_mtp.reference.judge import Judge
from vllm_ascend_mtp.reference.vocabulary import ids_of
from vllm_ascend_mtp.tools.demo.chat import CALLS, REMARK, THOUGHT

DRAFTS = 3
SMALL = (
    *("--max-model-len", 256, "--max-num-seqs", 1, "--max-num-batched-tokens", 256),
    *("--num-gpu-blocks-override", 8, "--served-model-name", "demo"),
    *("--reasoning-config", '{"reasoning_start_str": "<think>", "reasoning_end_str": "</think>"}'),
    *("--additional-config", '{"graph_prefill_tokens": 0}'),
)
# By the markup: the family, the reasoning parser and the tool parser.
SERVERS = {
    "deepseek-v3": ("deepseek-v3", "deepseek_r1", "deepseek_v3"),
    "deepseek-v3.1": ("deepseek-v3", "deepseek_v3", "deepseek_v31"),
    "deepseek-v3.2": ("deepseek-v3", "deepseek_v3", "deepseek_v32"),
    "glm": ("glm-4-lite", "glm45", "glm47"),
}
TOOL, ARGUMENTS = "find_story", {"hero": "Clara"}
QUESTION = {"role": "user", "content": "Tell me a story about Clara."}


def tool(name, hero, strict=False):
    schema = {"type": "object", "properties": {"hero": hero}, "required": ["hero"]}
    return {"type": "function", "function": {"name": name, "parameters": schema, "strict": strict}}


TOOLS = [tool(TOOL, {"type": "string"})]


class Reply(NamedTuple):
    reasoning: str
    content: str
    calls: list
    finish_reason: str


class Chat:
    def __init__(self, server, model, markup):
        self.server, self.judge, self.markup = server, Judge(model), markup
        direct = DefaultHttpxClient(trust_env=False)
        self._client = OpenAI(base_url=f"{server.url}/v1", api_key="none", http_client=direct)

    def ask(self, stream, template, messages=(QUESTION,), extra=None, **options):
        """Also keeps the prompt and the output as `sample`."""
        body = {"chat_template_kwargs": template, "return_token_ids": True, **(extra or {})}
        options = {"temperature": 0, "max_tokens": 100, "extra_body": body} | options
        answer = self._client.chat.completions.create(
            model="demo", messages=messages, stream=stream, **options
        )
        chunks = list(answer) if stream else [answer]
        choices = [chunk.choices[0] for chunk in chunks]
        parts = [choice.delta if stream else choice.message for choice in choices]
        output = [token for each in choices for token in getattr(each, "token_ids", None) or ()]
        self.sample = chunks[0].prompt_token_ids, output
        calls = {}
        for call in (call for part in parts for call in part.tool_calls or ()):
            texts = calls.setdefault(call.index if stream else call.id, ["", ""])
            texts[0] += call.function.name or ""
            texts[1] += call.function.arguments or ""
        return Reply(
            "".join(getattr(part, "reasoning", None) or "" for part in parts),
            "".join(part.content or "" for part in parts).strip(),
            [(name, as_json(arguments)) for name, arguments in calls.values()],
            choices[-1].finish_reason,
        )


def as_json(text):
    try:
        return json.loads(text)
    except ValueError:
        return text


@pytest.fixture(scope="module", params=SERVERS)
def chat(request, demo_model, tmp_path_factory):
    family, reasoning, tools = SERVERS[request.param]
    model = tmp_path_factory.mktemp("chat") / "model"
    flags = ["--base", str(demo_model), "--family", family, "--chat", request.param]
    assert cli.main(["demo-model", str(model), *flags]) == 0
    parsers = "--reasoning-parser", reasoning, "--tool-call-parser", tools
    with Server(model, *mtp(DRAFTS), *SMALL, *parsers, "--enable-auto-tool-choice") as server:
        yield Chat(server, model, request.param)


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
def test_a_thought_and_a_call_with_the_markers_at_every_place_in_a_step(chat, stream):
    replies, wanted = [], []
    for begun in range(1 + DRAFTS):
        before = draft_counters(chat.server)
        template = {"thinking": True, "thought": "".join(THOUGHT[:begun])}
        replies.append(chat.ask(stream, template, tools=TOOLS))
        thought, remark = "".join(THOUGHT[begun:]), "".join(REMARK)
        wanted.append(Reply(thought, remark, [(TOOL, ARGUMENTS)], "tool_calls"))
        assert chat.judge.verdict([chat.sample]).within_margin == 1
        rounds, accepted = (
            now - then for now, then in zip(draft_counters(chat.server), before, strict=True)
        )
        assert accepted >= DRAFTS * (rounds - 1) > 0  # Only the last round is cut short.
    assert replies == wanted


def test_a_tools_result_is_followed_by_a_story(chat):
    function = {"name": TOOL, "arguments": json.dumps(ARGUMENTS)}
    call = {"id": "one", "type": "function", "function": function}
    messages = [
        QUESTION,
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "one", "content": "Tell it by hand."},
    ]
    reply = chat.ask(True, {"thinking": False}, messages, tools=TOOLS, max_tokens=22)
    # R1's parser takes any text before the end of a thought for reasoning.
    story = reply.reasoning if chat.markup == "deepseek-v3" else reply.content
    assert story.startswith("Little Clara gave"), reply
    assert not reply.calls
    assert chat.judge.verdict([chat.sample]).within_margin == 1


def test_a_named_tools_grammar_overrules_the_drafts_after_the_thought(chat):
    other = tool("wake", {"type": "string", "enum": ["Zoe"]}, strict=True)
    choice = {"type": "function", "function": {"name": "wake"}}
    # The grammar allows any amount of space, and off its script the demo has no better idea.
    terse = {str(ids_of(space)[0]): -100 for space in " \t\r\n"}
    options = {"tools": [*TOOLS, other], "tool_choice": choice, "logit_bias": terse}
    reply = chat.ask(False, {"thinking": True}, **options)
    assert reply.reasoning == "".join(THOUGHT)
    assert reply.calls == [("wake", {"hero": "Zoe"})]


def test_a_budget_ends_the_thought_inside_a_step(chat):
    reply = chat.ask(False, {"thinking": True}, extra={"thinking_token_budget": 3}, tools=TOOLS)
    assert reply.reasoning == "".join(THOUGHT[:3])
    assert reply.calls == [(TOOL, ARGUMENTS)]


@pytest.mark.parametrize("markup", ["deepseek-v3", "deepseek-v3.1"])
def test_two_calls_stream_whole_in_steps_of_any_length(demo_model, tmp_path, markup):
    """The demo cannot repeat itself, so here the parser is fed by hand."""
    assert cli.main(["demo-model", str(tmp_path), "--base", str(demo_model), "--chat", markup]) == 0
    tokenizer = AutoTokenizer.from_pretrained(tmp_path)
    begin, *call, end = CALLS[markup]
    ids = tokenizer.encode("".join(["Now", begin, *call, *call, end]), add_special_tokens=False)
    load_general_plugins()
    for length in range(1, 17):
        parser = ToolParserManager.get_tool_parser(SERVERS[markup][2])(tokenizer)
        content, calls = "", [["", ""], ["", ""]]
        for start in range(0, len(ids), length):
            spans = ids[:start], ids[: start + length], ids[start : start + length]
            delta = parser.extract_tool_calls_streaming(*map(tokenizer.decode, spans), *spans, None)
            content += (delta and delta.content) or ""
            for part in (delta and delta.tool_calls) or ():
                calls[part.index][0] += part.function.name or ""
                calls[part.index][1] += part.function.arguments or ""
        assert (content, calls) == ("Now", 2 * [[TOOL, json.dumps(ARGUMENTS)]]), length
