"""A demo that thinks and calls a tool, in the markup of one of DeepSeek's or GLM's models.

The reply is fixed. Each of its tokens takes a spare id and a new channel of the hidden state,
from which the head and the drafter read the token that follows. Other tokens leave those channels
at zero, so the stories stay as they were.
"""

import json
import math
from itertools import pairwise

import torch
from tokenizers import AddedToken, Tokenizer, pre_tokenizers
from torch.nn import functional
from transformers import PreTrainedTokenizerFast

from vllm_ascend_mtp.reference import vocabulary
from vllm_ascend_mtp.tools.demo.checkpoint import Checkpoint

THOUGHT = "They", " want", " some", " tale", " from", " our", " shelf"
REMARK = "Let", " us", " look"


def _marker(name: str) -> str:
    return f"<{_BAR}{name.replace(' ', chr(0x2581))}{_BAR}>"


_BAR = "\N{FULLWIDTH VERTICAL LINE}"
_DSML = f"{_BAR}DSML{_BAR}"
_NAME, _HERO = ("find", "_story"), ("Cl", "ara")
_JSON = '{"', "hero", '": "', *_HERO, '"}'
_OPEN = _marker("tool calls begin"), _marker("tool call begin")
_CLOSE = _marker("tool call end"), _marker("tool calls end")
_SEPARATOR = _marker("tool sep")
_GLM = "<tool_call>", "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>", "</tool_call>"
_MARKERS = {"<think>", "</think>", *_OPEN, *_CLOSE, _SEPARATOR, *_GLM}
# Each token has exactly one successor, so no token may appear twice in a reply.
CALLS = {
    "deepseek-v3": (
        *(*_OPEN, "function", _SEPARATOR, *_NAME),
        *("\n```", "json\n", *_JSON[:-1], '"}\n', "```", *_CLOSE),
    ),
    "deepseek-v3.1": (*_OPEN, *_NAME, _SEPARATOR, *_JSON, *_CLOSE),
    "deepseek-v3.2": (
        *(f"\n\n<{_DSML}", "function_calls>\n", f"<{_DSML}invoke", ' name="', *_NAME, '">\n'),
        *(f"<{_DSML}parameter", ' name="hero"', ' string="true">', *_HERO),
        *(f"</{_DSML}parameter>\n", f"</{_DSML}invoke>\n", f"</{_DSML}function", "_calls>"),
    ),
    "glm": (_GLM[0], *_NAME, _GLM[1], "hero", *_GLM[2:4], *_HERO, *_GLM[4:]),
}
_TEMPLATE = """\
{{- bos_token }}
{%- for tool in tools or [] %}<|user|>Tool: {{ tool.function.name }}{% endfor %}
{%- for message in messages %}
  {%- if message.role == 'assistant' %}<|assistant|>{{ message.content or '' }}
    {%- for call in message.tool_calls or [] %} {{ call.function.name }}{% endfor %}{{ eos_token }}
  {%- else %}<|user|>{{ message.content }}
  {%- endif %}
{%- endfor %}
{%- if add_generation_prompt %}<|assistant|>
  {%- set calls = tools and messages[-1].role != 'tool' %}
  {%- if thinking | default(enable_thinking | default(calls)) %}<think>{{ thought | default('') }}
  {%- elif calls %}</think>
  {%- endif %}
{%- endif %}"""

_CHANNELS = 64
_EMBEDDING_GAIN = 1024.0  # Large enough that what the layers add to the state is negligible.
_LOGIT_GAIN = 2.0
_NORMS = "norm", "enorm", "hnorm", "input_layernorm", "post_attention_layernorm"
_WRITERS = "o_proj", "down_proj", "eh_proj"
_READERS = (
    *("q_a_proj", "kv_a_proj_with_mqa", "q_proj", "k_proj", "v_proj", "wk", "weights_proj"),
    *("gate", "gate_proj", "up_proj", "embed_tokens", "lm_head", "head"),
)


def add_chat(model: Checkpoint, markup: str) -> None:
    reply = "<think>", *THOUGHT, "</think>", *REMARK, *CALLS[markup]
    ids = range(vocabulary.SIZE - len(reply), vocabulary.SIZE)
    model.tokenizer = _tokenizer_with(model, dict(zip(ids, reply, strict=True)))
    first = model.config["hidden_size"]
    _add_channels(model)
    for name, tensor in model.tensors.items():
        module = name.split(".")[-2]
        for channel, (token, following) in enumerate(pairwise([*ids, vocabulary.EOS]), first):
            if module == "embed_tokens":
                tensor[token] = 0
                tensor[token, channel] = _EMBEDDING_GAIN
            elif module in ("lm_head", "head"):
                tensor[following, channel] = _LOGIT_GAIN
            elif module == "eh_proj":  # The first half of its input is the embedding.
                tensor[channel, channel] = _EMBEDDING_GAIN


def _add_channels(model: Checkpoint) -> None:
    width = model.config["hidden_size"]
    model.config["hidden_size"] += _CHANNELS
    gain = math.sqrt(width / (width + _CHANNELS))  # A norm's mean now includes the zeros.
    for name, tensor in model.tensors.items():
        module, kind = name.split(".")[-2:]
        if kind != "weight":
            continue
        if module in _NORMS:
            tensor = functional.pad(gain * tensor, (0, _CHANNELS), value=1)
        if module in _READERS:
            tensor = functional.pad(tensor, (0, _CHANNELS))
        if module in _WRITERS:
            tensor = functional.pad(tensor, (0, 0, 0, _CHANNELS))
        if module == "eh_proj":
            tensor = torch.cat([functional.pad(x, (0, _CHANNELS)) for x in tensor.chunk(2, 1)], 1)
        model.tensors[name] = tensor


def _tokenizer_with(model: Checkpoint, texts: dict[int, str]) -> PreTrainedTokenizerFast:
    plain = vocabulary.build_tokenizer(model.config["max_position_embeddings"])
    stored = json.loads(plain.backend_tokenizer.to_str())
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False).pre_tokenize_str
    ids = stored["model"]["vocab"]
    for token, text in texts.items():
        ids[text if text in _MARKERS else as_bytes(text)[0][0]] = ids.pop(f"<unused{token}>")
    assert len(ids) == vocabulary.SIZE, "a token of the reply is spelt like another"
    tokenizer = Tokenizer.from_str(json.dumps(stored))
    markers = [text for text in texts.values() if text in _MARKERS]
    tokenizer.add_tokens([AddedToken(marker, normalized=False) for marker in markers])
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        chat_template=_TEMPLATE,
        model_max_length=plain.model_max_length,
        **plain.special_tokens_map,
    )
