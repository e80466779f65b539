"""Judges a branch under a regular expression, with `transformers` and the `regex` package."""

from typing import NamedTuple

import regex
import torch

from vllm_ascend_mtp.reference.judge import MARGIN
from vllm_ascend_mtp.reference.parser import tokens
from vllm_ascend_mtp.reference.parser.model import PAGE_GRID, TOKENS_A_TILE, cut_tiles

LAYOUT = r"<BLOCK>[a-z]+ \[[0-9,]+\]"


class Branch(NamedTuple):
    start: list
    generated: list


def branches(oracle, image, merged):
    """The root and its children, each of which must end in the end token."""
    image_tokens = len(cut_tiles(image, PAGE_GRID)) * TOKENS_A_TILE
    prompt = tokens.prompt_ids(oracle.tokenizer, tokens.FORKED_PROMPT, image_tokens)
    found = [writing := Branch(prompt, [])]
    root = writing.generated
    for token in merged:
        if token == tokens.CHILD:
            found.append(writing := Branch([*prompt, *root, token], []))
            root.append(tokens.FORK)
        else:
            writing.generated.append(token)
            writing = found[0] if token == tokens.EOS else writing
    return found


def check_branch(oracle, image, branch, pattern):
    """Each token is the reference's best of those that keep the text within the pattern."""
    parser, tokenizer = oracle.parser, oracle.tokenizer
    sequence = torch.tensor([branch.start + branch.generated[:-1]])
    inputs = parser.embed(sequence, cut_tiles(image, PAGE_GRID))
    states = parser.model.language_model(inputs_embeds=inputs).last_hidden_state[0]
    pieces = [tokenizer.decode(token, skip_special_tokens=True) for token in range(len(tokens.IDS))]
    pieces[tokens.FORK], text, overruled = "", "", False
    is_root = branch.start[-1] != tokens.CHILD
    rows = parser.lm_head(states[len(branch.start) - 1 :])
    for token, logits in zip(branch.generated, rows, strict=True):
        allowed = [bool(p and regex.fullmatch(pattern, text + p, partial=True)) for p in pieces]
        allowed[tokens.EOS] = bool(regex.fullmatch(pattern, text))
        allowed[tokens.FORK] = is_root or allowed[tokens.EOS]
        assert allowed[token], (text, pieces[token])
        assert logits[token] >= logits[allowed].max() - MARGIN, (text, pieces[token])
        overruled |= not allowed[logits.argmax()]
        text += pieces[token]
    assert branch.generated[-1] == tokens.EOS
    assert overruled, "the grammar made no difference"
