"""Sends a page to an HPD-Parsing server, and prints its blocks as they arrive.

Without an image it draws a form that the demo parser can read.
"""

import argparse
import base64
import io
import random
import re
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

from openai import OpenAI, OpenAIError

from vllm_ascend_mtp.reference.parser.pages import draw_page, random_blocks

BLOCK = re.compile(r"(?P<type>\S+) (?P<box>\[[\d, ]+\])(?:<CHILD>(?P<content>.*))?", re.DOTALL)


def demo_page() -> bytes:
    file = io.BytesIO()
    draw_page(random_blocks(random.Random(0), 8)).save(file, "PNG")
    return file.getvalue()


def stream_text(url: str, image: bytes, max_tokens: int) -> Iterator[str]:
    client = OpenAI(base_url=f"{url}/v1", api_key="unused")
    # The server goes by the file's contents, whatever type is claimed here.
    source = {"url": f"data:image/png;base64,{base64.b64encode(image).decode()}"}
    content = [
        {"type": "image_url", "image_url": source},
        {"type": "text", "text": "document parsing with fork."},
    ]
    for chunk in client.chat.completions.create(
        model=client.models.list().data[0].id,
        messages=[{"role": "user", "content": content}],
        max_tokens=max_tokens,
        temperature=0,
        stream=True,
    ):
        yield chunk.choices[0].delta.content or ""
        if chunk.choices[0].finish_reason == "length":
            print("A branch was cut short. Raise --max-tokens.", file=sys.stderr)


def split_blocks(pieces: Iterable[str]) -> Iterator[str]:
    unfinished = ""
    for piece in pieces:
        *finished, unfinished = (unfinished + piece).split("<BLOCK>")
        yield from finished
    yield unfinished


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("image", nargs="?", type=Path)
    parser.add_argument("--url", default="http://127.0.0.1:8000")
    parser.add_argument("--max-tokens", type=int, default=8000, help="for each branch")
    given = parser.parse_args()
    try:
        image = given.image.read_bytes() if given.image else demo_page()
        for text in filter(None, split_blocks(stream_text(given.url, image, given.max_tokens))):
            block = BLOCK.fullmatch(text)
            print("\t".join(block.groups("")) if block else text, flush=True)
    except (OSError, OpenAIError) as error:
        sys.exit(f"{given.image or 'The demo page'} was not parsed at {given.url}: {error}")


if __name__ == "__main__":
    main()
