"""The MTP drafter of Qwen3.5 and Qwen3-Next, around `transformers`' own decoder layer.

Rounds see what they see in `reference.drafter`. Unlike DeepSeek's, this drafter keeps the embedding
at position 0, and has no tables of its own. Its one layer is full attention, never recurrent.
"""

import copy
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn
from transformers import DynamicCache

from vllm_ascend_mtp.reference.drafter import read_tensors
from vllm_ascend_mtp.reference.hybrid.experts import stacked
from vllm_ascend_mtp.reference.layers import linear

PREFIX = "mtp."


class HybridDrafter(nn.Module):
    def __init__(self, target: Any) -> None:
        """`target` is the causal model, which lends its classes, its rope and its two tables."""
        super().__init__()
        config, body = copy.deepcopy(target.config), target.model
        config.layer_types = ["full_attention"]
        hidden = config.hidden_size
        self.pre_fc_norm_embedding, self.pre_fc_norm_hidden, self.norm = (
            type(body.norm)(hidden, eps=config.rms_norm_eps) for _ in range(3)
        )
        self.fc = linear(2 * hidden, hidden)
        self.layers = nn.ModuleList([type(body.layers[0])(config, 0)])
        # A tuple keeps them out of this module's parameters.
        self._borrowed = body.embed_tokens, body.rotary_emb, target.lm_head

    @classmethod
    def load(cls, directory: Path, target: Any) -> Self:
        drafter = cls(target)
        drafter.load_state_dict(stacked(read_tensors(directory, PREFIX)))
        return drafter.eval()

    def forward(
        self, tokens: Tensor, target_states: Tensor, starts: Tensor, num_drafts: int
    ) -> Tensor:
        """Draft logits `[batch, starts, num_drafts, vocabulary]`, as `Drafter` gives them."""
        *_, head = self._borrowed
        cache, positions = DynamicCache(), torch.arange(tokens.shape[1] - 1)
        causal = positions <= positions[:, None]
        states = self._step(tokens[:, 1:], target_states[:, :-1], positions, causal, cache)
        states, seen = states[:, starts], causal[starts]
        logits = [head(states)]
        for step in range(1, num_drafts):
            # The cache gains one entry for each round, and only that round sees it.
            seen = torch.cat([seen, torch.eye(len(starts), dtype=torch.bool)], dim=1)
            states = self._step(logits[-1].argmax(-1), states, starts + step, seen, cache)
            logits.append(head(states))
        return torch.stack(logits, dim=2)

    def _step(
        self, tokens: Tensor, states: Tensor, positions: Tensor, seen: Tensor, cache: DynamicCache
    ) -> Tensor:
        embed, rope, _ = self._borrowed
        parts = self.pre_fc_norm_embedding(embed(tokens)), self.pre_fc_norm_hidden(states)
        rows = self.fc(torch.cat(parts, dim=-1))
        mask = torch.zeros(seen.shape).masked_fill(~seen, -torch.inf)[None, None]
        turns = rope(rows, positions[None])
        return self.norm(self.layers[0](rows, turns, attention_mask=mask, cache=cache))
