"""Forked decoding and P-MTP done plainly, in fp32: each branch alone, one token at a time."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from PIL import Image
from torch import Tensor
from transformers import PreTrainedTokenizerFast

from vllm_ascend_mtp.reference.parser import tokens
from vllm_ascend_mtp.reference.parser.checkpoint import read_checkpoint
from vllm_ascend_mtp.reference.parser.model import PAGE_GRID, TOKENS_A_TILE, cut_tiles


@dataclass
class Branch:
    start: list[int]
    generated: list[int]
    states: Tensor  # The final, normed state that gave each generated token.


@dataclass
class Parse:
    root: Branch
    children: list[Branch]
    merged: list[int]  # With every branch's end token.
    text: str
    margin: float  # The least lead of a chosen token's logit over the next best.


class Oracle:
    def __init__(self, directory: Path) -> None:
        self.parser = read_checkpoint(directory)
        self.tokenizer = PreTrainedTokenizerFast.from_pretrained(directory)

    def parse(
        self,
        image: Image.Image,
        prompt: str = tokens.FORKED_PROMPT,
        max_tokens: int = 512,
        grid: tuple[int, int] = PAGE_GRID,
    ) -> Parse:
        """Greedy. Each branch has `max_tokens` of its own."""
        tiles = cut_tiles(image, grid)
        start = tokens.prompt_ids(self.tokenizer, prompt, len(tiles) * TOKENS_A_TILE)
        root = self._decode(start, tiles, max_tokens, ends={tokens.EOS})
        children, merged = [], []
        for index, token in enumerate(root.generated):
            if token != tokens.FORK:
                merged.append(token)
                continue
            prefix = [*start, *root.generated[:index], tokens.CHILD]
            children.append(self._decode(prefix, tiles, max_tokens, ends={tokens.EOS, tokens.FORK}))
            merged += [tokens.CHILD, *(t for t in children[-1].generated if t != tokens.FORK)]
        states = torch.cat([branch.states for branch in (root, *children)])
        best, second = self.parser.lm_head(states).topk(2).values.T
        text = str(self.tokenizer.decode(merged, skip_special_tokens=True))
        return Parse(root, children, merged, text, float((best - second).min()))

    def draft(
        self, branch: Branch, index: int, count: int, forced: Sequence[int] = ()
    ) -> tuple[list[int], Tensor]:
        """The head's drafts after `branch.generated[index]`, and the logits of each.

        With `forced`, the chain follows those drafts and not its own.
        """
        state, chain, logits = branch.states[index], [branch.generated[index]], []
        for step in range(count):
            state = self.parser.head(state, self.parser.embed(torch.tensor(chain[-1])))
            logits.append(self.parser.lm_head(state))
            chain.append(forced[step] if forced else int(logits[-1].argmax()))
        return chain[1:], torch.stack(logits)

    def _decode(self, start: list[int], tiles: Tensor, max_tokens: int, ends: set[int]) -> Branch:
        inputs, cache = self.parser.embed(torch.tensor([start]), tiles), None
        generated: list[int] = []
        states = []
        while len(generated) < max_tokens and not ends.intersection(generated[-1:]):
            out = self.parser.model.language_model(
                inputs_embeds=inputs, cache=cache, use_cache=True
            )
            states.append(out.last_hidden_state[0, -1])
            generated.append(int(self.parser.lm_head(states[-1]).argmax()))
            inputs, cache = self.parser.embed(torch.tensor([generated[-1:]])), out.cache
        return Branch(start, generated, torch.stack(states))
