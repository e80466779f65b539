"""The lightning indexer, which chooses the cache entries that a sparse layer attends to."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
import torch_npu

from vllm_ascend_mtp.attention.mla_cache import CacheLayer

NO_ENTRY = -1


class IndexQueries(NamedTuple):
    """An entry scores the sum over heads of `weight * relu(query . key)`."""

    query: torch.Tensor
    weights: torch.Tensor


class Indexer:
    """Runs the weights of vLLM's indexer, whose own cache and kernels are FP8."""

    def __init__(self, stock: Any, rope: Any) -> None:
        del stock.indexer_op
        self.cache = stock.k_cache = CacheLayer(stock.k_cache.prefix, stock.head_dim)
        self.top_k = stock.topk_tokens
        self._stock = stock
        self._interleaved = not rope.is_neox_style

    def project(
        self, hidden_states: torch.Tensor, query_latent: torch.Tensor, cos_sin: list[torch.Tensor]
    ) -> tuple[IndexQueries, torch.Tensor]:
        """The tokens' queries, and their keys. vLLM's constant scales would change no ranking."""
        stock, width = self._stock, self.cache.width
        both = stock.wk_weights_proj(hidden_states)[0]
        key = self._rotate(stock.k_norm(both[:, :width])[:, None], *cos_sin)
        query = self._rotate(stock.wq_b(query_latent)[0].unflatten(1, (-1, width)), *cos_sin)
        return IndexQueries(query, both[:, width:].contiguous()), key

    def remember(self, keys: torch.Tensor, slots: torch.Tensor) -> None:
        # This operator cannot skip a token. Slot 0 is in the block that vLLM gives to no request.
        slots, block_size = slots[: len(keys)].clamp(min=0), self.cache.entries.shape[1]
        places = torch.stack([slots // block_size, slots % block_size], dim=1)
        torch_npu.npu_scatter_nd_update_(self.cache.entries, places, keys[: len(slots)])

    def best(
        self,
        queries: IndexQueries,
        block_table: torch.Tensor,
        query_ends: torch.Tensor,
        lengths: torch.Tensor,
    ) -> torch.Tensor:
        """`[tokens, 1, top k]`, best first. The tail may name entries that a query cannot see."""
        return torch_npu.npu_lightning_indexer(
            queries.query,
            self.cache.entries,
            queries.weights,
            actual_seq_lengths_query=query_ends,
            actual_seq_lengths_key=lengths,
            block_table=block_table,
            layout_query="TND",
            layout_key="PA_BSND",
            sparse_count=self.top_k,
        )[0]

    def _rotate(self, heads: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
        """Here the rope's channels come first."""
        width = cos.shape[-1]
        turning = heads[..., :width].contiguous()
        if self._interleaved:
            turned = torch_npu.npu_interleave_rope(turning[:, :, None], cos, sin)[:, :, 0]
        else:
            angles = cos.view(1, -1, 1, width), sin.view(1, -1, 1, width)
            turned = torch_npu.npu_rotary_mul(turning[None], *angles)[0]
        return torch.cat([turned, heads[..., width:]], dim=-1)
