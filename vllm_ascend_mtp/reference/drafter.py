"""The MTP drafter in fp32, run for many rounds at once.

The draft row at position p joins the target's final, normed state at p to the token at p + 1, and
predicts the token at p + 2. A further step moves one position on, and joins the drafter's own
normed output to the token it drafted. Rows of verified tokens are always redone from the target's
states, so a round sees those up to its start, and after them only its own steps.

In a sparse model a step sees only those that its indexer chooses. With
`index_share_for_mtp_iteration`, later steps keep the first step's choice, and so do not see their
own rows.
"""

import math
from functools import partial
from pathlib import Path
from typing import Any, Self

import torch
from safetensors import safe_open
from torch import Tensor, nn
from torch.nn import functional

from vllm_ascend_mtp.reference.layers import Config, DecoderLayer, Entries, linear, norm


class Drafter(DecoderLayer):
    def __init__(self, config: Config) -> None:
        super().__init__(config, config.num_hidden_layers)
        hidden = config.hidden_size
        self.shares_selection = getattr(config, "index_share_for_mtp_iteration", False)
        self.embed_tokens = nn.Embedding(config.vocab_size, hidden)
        self.enorm = norm(config)
        self.hnorm = norm(config)
        self.eh_proj = linear(2 * hidden, hidden)
        self.shared_head = nn.ModuleDict(
            {"norm": norm(config), "head": linear(hidden, config.vocab_size)}
        )

    @classmethod
    def load(cls, directory: Path, config: Config) -> Self:
        drafter = cls(config)
        weights = read_tensors(directory, f"model.layers.{config.num_hidden_layers}.")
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
        entries = [self.entries(rows, context_positions)]
        index_keys = [self._index_keys(rows, context_positions)]
        unseen = context_positions > starts[:, None]

        rows, positions = rows[:, starts], starts
        hidden = self._unchosen(rows, positions, index_keys, unseen)
        logits: list[Tensor] = []
        while True:
            attend = partial(_attend, entries, hidden)
            states = self.shared_head["norm"](self.transform(rows, positions, attend))
            logits.append(self.shared_head["head"](states))
            step = len(logits)
            if step == num_drafts:
                return torch.stack(logits, dim=2)
            drafts = tokens[:, starts + step + 1] if teacher_forced else logits[-1].argmax(-1)
            positions = starts + step
            rows = self.join(drafts, states, positions)
            entries.append(self.entries(rows, positions))
            if self.shares_selection:
                hidden = functional.pad(hidden, (0, 1), value=True)
            else:
                index_keys.append(self._index_keys(rows, positions))
                unseen = functional.pad(unseen, (0, 1), value=False)
                hidden = self._unchosen(rows, positions, index_keys, unseen)

    def join(self, tokens: Tensor, states: Tensor, positions: Tensor) -> Tensor:
        # vLLM blanks the embedding at position 0, although that row holds the second token.
        embeddings = self.embed_tokens(tokens) * (positions != 0)[:, None]
        return self.eh_proj(torch.cat([self.enorm(embeddings), self.hnorm(states)], dim=-1))

    def _index_keys(self, rows: Tensor, positions: Tensor) -> Any:
        indexer = self.self_attn.indexer
        return indexer and indexer.keys(self.input_layernorm(rows), positions)

    def _unchosen(
        self, rows: Tensor, positions: Tensor, index_keys: list[Tensor], unseen: Tensor
    ) -> Tensor:
        if (indexer := self.self_attn.indexer) is None:
            return unseen
        x = self.input_layernorm(rows)
        queries = indexer.queries(self.self_attn.query_latent(x), positions)
        return ~indexer.choose(x, _match(queries, index_keys), unseen)


def read_tensors(directory: Path, prefix: str) -> dict[str, Tensor]:
    """The MTP layer's tensors, named without their `prefix`."""
    weights: dict[str, Tensor] = {}
    for path in directory.glob("*.safetensors"):
        with safe_open(path, framework="pt") as shard:
            names = [name for name in shard.offset_keys() if name.startswith(prefix)]
            weights |= {name.removeprefix(prefix): shard.get_tensor(name) for name in names}
    if not weights:
        raise ValueError(f"{directory} has no MTP layer ({prefix}*), so it cannot draft.")
    return weights


def _match(queries: Tensor, keys: list[Tensor]) -> Tensor:
    """Products with the shared context's keys, then with each round's own from every later step."""
    context, *own_steps = keys
    own = [(queries * step).sum(-1, keepdim=True) for step in own_steps]
    return torch.cat([queries @ context.mT, *own], dim=-1)


def _attend(entries: list[Entries], hidden: Tensor, queries: Tensor) -> Tensor:
    context, *own_steps = entries
    scores = _match(queries, [part.keys for part in entries]).masked_fill(hidden, -math.inf)
    weights = scores.softmax(-1).split([context.keys.shape[2], *[1] * len(own_steps)], dim=-1)
    attended = weights[0] @ context.values
    for weight, step in zip(weights[1:], own_steps, strict=True):
        attended = attended + weight * step.values
    return attended
