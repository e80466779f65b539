"""A page and its answer as one training sequence, in which each branch sees only its own past."""

import random
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from vllm_ascend_mtp.reference.parser import pages, tokens

NO_LABEL = -100
DRAFT_DEPTH = 4
ROOT = -1
# Most of a text follows from the token before, so an example holds only this share of those tokens.
_SHARE_KEPT = 0.08
_PREDICTABLE = {tokens.IDS[piece] for piece in pages.Block(letter="A").content[1:-2]}


class Token(NamedTuple):
    id: int
    position: int
    labels: list[int]  # The next token, and the drafts after it.
    field: int  # Whose box the branch wrote last, or -1.
    fork: int  # The position at which its branch left the root, or ROOT.


def make_example(
    prompt: list[int], blocks: Sequence[pages.Block], forked: bool, generator: random.Random
) -> list[Token]:
    """The prompt, the root and then the children. Tokens that are left out keep their positions."""
    root: list[int] = []
    children: list[Token] = []
    for field, block in enumerate(blocks):
        root += [tokens.BLOCK, tokens.IDS[block.type], tokens.BOXES[field]]
        content = [tokens.CHILD, *(tokens.IDS[piece] for piece in block.content)]
        if block.content and forked:
            fork = len(prompt) + len(root)
            children += _branch(content, fork, field, fork)
            root.append(tokens.FORK)
        elif block.content:
            root += content
    unlabelled = [NO_LABEL] * (1 + DRAFT_DEPTH)
    given = [Token(token, at, unlabelled, -1, ROOT) for at, token in enumerate(prompt[:-1])]
    answer = [*_branch([prompt[-1], *root], len(given), -1, ROOT), *children]
    return given + [
        token
        for token in answer
        if token.id not in _PREDICTABLE or generator.random() < _SHARE_KEPT
    ]


def _branch(ids: list[int], start: int, field: int, fork: int) -> Iterator[Token]:
    labels = [*ids[1:], tokens.EOS, *[NO_LABEL] * DRAFT_DEPTH]
    for index, token in enumerate(ids):
        field += token in tokens.BOXES
        yield Token(token, start + index, labels[index : index + 1 + DRAFT_DEPTH], field, fork)
