"""The embedding and the logits, in fewer kernels than vLLM's versions, which rely on a compiler."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor
from typing_extensions import override
from vllm.distributed import get_tp_group
from vllm.model_executor.layers.logits_processor import LogitsProcessor
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding


class AscendEmbedding(VocabParallelEmbedding):
    @override
    def forward(self, input_: Tensor) -> Tensor:
        if self.tp_size == 1:
            return F.embedding(input_, self.weight)
        if self.num_added_embeddings or self.parallel_group or not self.reduce_results:
            return super().forward(input_)
        return get_tp_group().all_reduce(self.own_vectors(input_))

    def own_vectors(self, ids: Tensor) -> Tensor:
        """This rank's embeddings, with zeros for the ids that another rank holds."""
        places = ids - self.shard_indices.padded_org_vocab_start_index
        held = places.clamp(0, len(self.weight) - 1)
        return F.embedding(held, self.weight).masked_fill_((held != places)[..., None], 0)


class AscendLogitsProcessor(LogitsProcessor):
    @override
    def get_top_tokens(
        self,
        lm_head: VocabParallelEmbedding,
        hidden_states: Tensor,
        embedding_bias: Tensor | None = None,
    ) -> Tensor:
        """A positive scale and a soft cap keep the order, so neither is applied."""
        logits = self.own_logits(lm_head, hidden_states, embedding_bias)
        if lm_head.tp_size == 1:
            return logits.argmax(dim=-1)
        return winners(get_tp_group().all_gather(candidates(logits, lm_head)[None], dim=0))

    def own_logits(
        self, head: VocabParallelEmbedding, states: Tensor, bias: Tensor | None
    ) -> Tensor:
        logits = self._apply_head(head, states, bias)
        self._mask_outside_vocab(logits, head)
        return logits


def candidates(logits: Tensor, head: VocabParallelEmbedding) -> Tensor:
    """`[rows, 2]`: this shard's best logit and its token, which float32 holds exactly."""
    best, places = logits.max(dim=-1, keepdim=True)
    tokens = places.float() + head.shard_indices.org_vocab_start_index
    return torch.cat([best.float(), tokens], dim=-1)


def winners(by_shard: Tensor) -> Tensor:
    """The best token among `[shards, rows, 2]` candidates. A tie goes to the first shard."""
    logits, tokens = by_shard.permute(2, 1, 0).contiguous().unbind()
    return tokens.gather(1, logits.argmax(dim=1, keepdim=True)).flatten().int()
