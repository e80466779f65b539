"""Pages for the demo parser, and the vendor's way of sending one."""

import base64
import io
import json
import random
from concurrent.futures import ThreadPoolExecutor

from tests.harness.layouts import FEW_GRAPHS
from tests.harness.server import Server
from vllm_ascend_mtp.reference.parser.pages import box, draw_page, random_blocks
from vllm_ascend_mtp.reference.parser.tokens import FORKED_PROMPT

TILING = {"MAX_PATCHES_WITH_RESIZE": "true"}
FEW_SLOTS = "--max-model-len", 1024, "--max-num-seqs", 4, *FEW_GRAPHS


def serve(model, *flags, env=None):
    return Server(model, "--trust-remote-code", *flags, env=TILING | (env or {}))


def medusa(drafts, head=None):
    config = {"method": "medusa", "num_speculative_tokens": drafts}
    return "--speculative-config", json.dumps(config | ({"model": str(head)} if head else {}))


def page(blocks, seed):
    return draw_page(random_blocks(random.Random(seed), blocks))


def messages(image, prompt=FORKED_PROMPT):
    file = io.BytesIO()
    image.save(file, "PNG")
    url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
    parts = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": prompt}]
    return [{"role": "user", "content": parts}]


def body(image, prompt=FORKED_PROMPT, **options):
    usual = {"temperature": 0, "max_tokens": 512, "return_token_ids": True}
    return {"messages": messages(image, prompt)} | usual | options


def parse(server, *page_and_prompt, **options):
    reply = server.post("/v1/chat/completions", **body(*page_and_prompt, **options))
    assert reply.ok, reply.text
    return reply.json()


def transcript(blocks):
    """What a faultless parser answers."""
    return "".join(
        f"<BLOCK>{block.type}{box(field)}"
        + "".join(["<CHILD>", *block.content] * bool(block.content))
        for field, block in enumerate(blocks)
    )


def check_pages(server, oracle, sizes, seed):
    forms = [random_blocks(random.Random(seed + index), size) for index, size in enumerate(sizes)]
    images = list(map(draw_page, forms))
    with ThreadPoolExecutor(len(images)) as pool:
        replies = list(pool.map(lambda image: parse(server, image), images))
    for form, image, reply in zip(forms, images, replies, strict=True):
        expected, (choice,) = oracle.parse(image), reply["choices"]
        assert expected.children
        assert expected.text == transcript(form)
        assert choice["token_ids"] == expected.merged
        assert (choice["message"]["content"], choice["finish_reason"]) == (expected.text, "stop")
        assert reply["usage"]["completion_tokens"] == len(expected.merged)
