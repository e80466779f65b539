"""A reference for forked decoding. It runs the root, and then each child from its full prefix."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Markers(NamedTuple):
    fork: int
    child: int
    end: int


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
    margin: float  # The smallest gap between a chosen token's logit and the second best.


@dataclass
class GreedyForker:
    """`body` is a `transformers` decoder, and `embed` maps `[1, tokens]` to its inputs."""

    body: Any
    embed: Callable[[Tensor], Tensor]
    head: Callable[[Tensor], Tensor]
    tokenizer: Any
    markers: Markers

    @torch.no_grad()
    def parse(self, start: list[int], max_tokens: int) -> Parse:
        """Each branch has `max_tokens` of its own."""
        fork, child, end = self.markers
        root = self._decode(start, max_tokens, ends={end})
        children, merged = [], []
        for index, token in enumerate(root.generated):
            if token != fork:
                merged.append(token)
                continue
            prefix = [*start, *root.generated[:index], child]
            children.append(self._decode(prefix, max_tokens, ends={end, fork}))
            merged += [child, *(t for t in children[-1].generated if t != fork)]
        states = torch.cat([branch.states for branch in (root, *children)])
        best, second = self.head(states).topk(2).values.T
        text = str(self.tokenizer.decode(merged, skip_special_tokens=True))
        return Parse(root, children, merged, text, float((best - second).min()))

    def _decode(self, start: list[int], max_tokens: int, ends: set[int]) -> Branch:
        unread, cache = start, None
        generated: list[int] = []
        states = []
        while len(generated) < max_tokens and not ends.intersection(generated[-1:]):
            inputs = self.embed(torch.tensor([unread]))
            out = self.body(inputs_embeds=inputs, cache=cache, use_cache=True)
            states.append(out.last_hidden_state[0, -1])
            generated.append(int(self.head(states[-1]).argmax()))
            unread, cache = generated[-1:], out.cache
        return Branch(start, generated, torch.stack(states))
