"""The MTP drafter in fp32, run for many rounds at once.

The draft row at position p joins the target's final, normed state at p to the token at p + 1, and
predicts the token at p + 2. A further step moves one position on, and joins the drafter's own
normed output to the token it drafted. Rows of verified tokens are always redone from the target's
states, so a round sees those up to its start, and after them only its own steps.
"""

import math
from functools import partial
from pathlib import Path
from typing import Self

import torch
from safetensors import safe_open
from torch import Tensor, nn

from vllm_ascend_mtp.reference.layers import Config, DecoderLayer, Entries, linear, norm


class Drafter(DecoderLayer):
    def __init__(self, config: Config) -> None:
        super().__init__(config, config.num_hidden_layers)
        hidden = config.hidden_size
        self.embed_tokens = nn.Embedding(config.vocab_size, hidden)
        self.enorm = norm(config)
        self.hnorm = norm(config)
        self.eh_proj = linear(2 * hidden, hidden)
        self.shared_head = nn.ModuleDict(
            {"norm": norm(config), "head": linear(hidden, config.vocab_size)}
        )

    @classmethod
    def load(cls, directory: Path, config: Config) -> Self:
        prefix = f"model.layers.{config.num_hidden_layers}."
        weights: dict[str, Tensor] = {}
        for path in directory.glob("*.safetensors"):
            with safe_open(path, framework="pt") as shard:
                names = [name for name in shard.offset_keys() if name.startswith(prefix)]
                weights |= {name.removeprefix(prefix): shard.get_tensor(name) for name in names}
        if not weights:
            raise ValueError(f"{directory} has no MTP layer ({prefix}*), so it cannot draft.")
        drafter = cls(config)
        drafter.load_state_dict(weights)
        return drafter

    def forward(
        self,
        tokens: Tensor,
        target_states: Tensor,
        starts: Tensor,
        num_drafts: int,
        teacher_forced: bool = False,
    ) -> Tensor:
        """Draft logits `[batch, starts, num_drafts, vocabulary]`.

        `tokens` is `[batch, length]` and `target_states` is `[batch, length, hidden]`. The round
        that starts at position p knows the tokens up to p + 1. Its later steps take its own greedy
        drafts, or what follows in `tokens` if `teacher_forced`.
        """
        context_positions = torch.arange(tokens.shape[1] - 1)
        rows = self.join(tokens[:, 1:], target_states[:, :-1], context_positions)
        context = self.entries(rows, context_positions)
        unseen = self.unseen_context(starts, context_positions)

        rows, positions = rows[:, starts], starts
        own_steps: list[Entries] = []
        logits: list[Tensor] = []
        while True:
            attend = partial(_attend, context, unseen, own_steps)
            states = self.shared_head["norm"](self.transform(rows, positions, attend))
            logits.append(self.shared_head["head"](states))
            step = len(logits)
            if step == num_drafts:
                return torch.stack(logits, dim=2)
            drafts = tokens[:, starts + step + 1] if teacher_forced else logits[-1].argmax(-1)
            positions = self.step_positions(starts, step)
            rows = self.join(drafts, states, positions)
            own_steps.append(self.entries(rows, positions))

    def join(self, tokens: Tensor, states: Tensor, positions: Tensor) -> Tensor:
        # vLLM blanks the embedding at position 0, although that row holds the second token.
        embeddings = self.embed_tokens(tokens) * (positions != 0)[:, None]
        return self.eh_proj(torch.cat([self.enorm(embeddings), self.hnorm(states)], dim=-1))

    def step_positions(self, starts: Tensor, step: int) -> Tensor:
        return starts + step

    def unseen_context(self, starts: Tensor, context_positions: Tensor) -> Tensor:
        return context_positions > starts[:, None]


def _attend(context: Entries, unseen: Tensor, own_steps: list[Entries], queries: Tensor) -> Tensor:
    """One softmax over the shared context and each round's own entry from every later step."""
    scores = [(queries @ context.keys.mT).masked_fill(unseen, -math.inf)]
    scores += [(queries * step.keys).sum(-1, keepdim=True) for step in own_steps]
    weights = torch.cat(scores, dim=-1).softmax(-1).split([s.shape[-1] for s in scores], dim=-1)
    attended = weights[0] @ context.values
    for weight, step in zip(weights[1:], own_steps, strict=True):
        attended = attended + weight * step.values
    return attended
