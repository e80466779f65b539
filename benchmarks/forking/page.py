"""The page that is assumed: what its branches say, and how many drafts are accepted."""

from typing import NamedTuple

from vllm_ascend_mtp.reference.parser.tokens import CHILD, EOS, FORK, IDS

BLOCKS = 32
LAYOUT_TOKENS = 19
"""For `<BLOCK>text [x1,y1,x2,y2]`, with a token for each digit."""
CONTENT_TOKENS = (6, 10, 16, 22, 30, 40, 56, 100)
"""Repeated down the page. The page then has 1,761 tokens, and the paper's average 1,773."""
IMAGE_SIZE = 1344, 2688
"""18 tiles and a thumbnail make 4,864 tokens. The paper's prompts average 4,809."""
DRAFTS = 6
ACCEPTED_LENGTH = 6.6
"""The paper's mean of the tokens that a step gives a branch, taken to include the bonus token."""


class Script(NamedTuple):
    root: list[int]
    children: list[list[int]]
    accepted_length: float


def script(forked: bool, blocks: int, accepted_length: float) -> Script:
    layout = [IDS["0"]] * LAYOUT_TOKENS
    contents = [[IDS["a"]] * CONTENT_TOKENS[n % len(CONTENT_TOKENS)] for n in range(blocks)]
    if forked:
        children = [[*content, EOS] for content in contents]
        return Script([*layout, FORK] * blocks + [EOS], children, accepted_length)
    text = [token for content in contents for token in (*layout, CHILD, *content)]
    return Script([*text, EOS], [], accepted_length)
