"""The lightning indexer, which chooses the cache entries that a sparse layer attends to."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
import torch_npu
from torch import Tensor

from vllm_ascend_mtp.attention.mla_cache import CacheLayer
from vllm_ascend_mtp.quantization.linear import DynamicLinear, multiply_int8

NO_ENTRY = -1
_PER_TOKEN_AND_HEAD = 0
_LEVELS = 128
# The rope's kernel takes up to 38 rows of 64 channels at a time (interleave_rope_tiling.cpp).
_HEADS_TURNED_AT_ONCE = 16

Read = Callable[[Tensor], Tensor]
"""Maps a cache to the tensor of pages that the block table indexes."""


def in_place(cache: Tensor) -> Tensor:
    return cache


class Rows(NamedTuple):
    """Float vectors, or int8 ones with a scale for each."""

    values: Tensor
    scales: Tensor | None = None

    def some(self, take: Callable[[Tensor], Tensor]) -> Rows:
        return Rows(take(self.values), None if self.scales is None else take(self.scales))


class IndexQueries(NamedTuple):
    """An entry's score is the sum over heads of `weight * relu(query . key)`.

    Only the ranking matters, so any factor that is common to a token's heads is left out.
    """

    query: Tensor
    weights: Tensor


class Angles(NamedTuple):
    """Cosines and sines for whole heads. A head's second half has no RoPE, so its angle is zero."""

    of_keys: list[Tensor]
    of_queries: list[Tensor]

    @classmethod
    def of(cls, cos: Tensor, sin: Tensor, heads: int) -> Angles:
        pairs = (cos, torch.ones_like(cos)), (sin, torch.zeros_like(sin))
        one_head = [torch.cat(pair, dim=2) for pair in pairs]
        at_once = math.gcd(heads, _HEADS_TURNED_AT_ONCE)
        return cls(one_head, [part.repeat(1, 1, at_once, 1) for part in one_head])


def rotate(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Applies RoPE to `[tokens, heads * width]`, from `pairing` order to the cache's order."""
    return torch_npu.npu_interleave_rope(heads.view(len(heads), -1, *cos.shape[2:]), cos, sin)


def pairing(width: int, interleaved: bool) -> Tensor:
    """The order of a head's channels that lets one call of the RoPE operator handle all of them.

    That operator de-interleaves adjacent channels, so the two channels of each pair are made
    adjacent.
    """
    order = torch.arange(width, device="cpu").view(2, 2, -1).mT.reshape(2, -1)
    if interleaved:
        order[0] = order[0].sort().values
    return order.flatten()


class Indexer:
    """Caches the indexer's keys and ranks them. vLLM's own cache and kernels need FP8."""

    weights_dtype: torch.dtype | None = None

    def __init__(self, name: str, width: int, top_k: int, dtype: torch.dtype | None = None) -> None:
        self.cache = CacheLayer(name, width, dtype)
        self.top_k = top_k

    def remember(self, keys: Tensor, places: Tensor) -> None:
        torch_npu.npu_scatter_nd_update_(self.cache.entries, places, keys)

    def best(
        self,
        queries: IndexQueries,
        block_table: Tensor,
        query_ends: Tensor,
        lengths: Tensor,
        read: Read = in_place,
    ) -> Tensor:
        """`[tokens, 1, top k]`, best first. The tail may name entries that a query cannot see."""
        return torch_npu.npu_lightning_indexer(
            queries.query,
            read(self.cache.entries),
            queries.weights,
            **self._paging(block_table, query_ends, lengths),
        )[0]

    def scores(self, queries: IndexQueries, slots: Tensor) -> Tensor:
        """The fp32 scores of the entries in `[tokens, top k]` flat slots."""
        return _scores(queries.query, queries.weights, self.cache.at(slots))

    def _paging(self, block_table: Tensor, query_ends: Tensor, lengths: Tensor) -> dict[str, Any]:
        return {
            "actual_seq_lengths_query": query_ends,
            "actual_seq_lengths_key": lengths,
            "block_table": block_table,
            "layout_query": "TND",
            "layout_key": "PA_BSND",
            "sparse_count": self.top_k,
        }


class Int8Indexer(Indexer):
    """Keys and queries get the same Hadamard rotation, which reduces quantization error."""

    weights_dtype = torch.float16

    def __init__(self, name: str, width: int, top_k: int) -> None:
        super().__init__(name, width, top_k, torch.int8)
        self.scales = CacheLayer(f"{name}_scales", 1, torch.float16)
        signs = [
            [(-1) ** (row & column).bit_count() for column in range(width)] for row in range(width)
        ]
        self._turn = torch.tensor(
            np.array(signs) / math.sqrt(width), dtype=torch.get_default_dtype()
        )

    def remember(self, keys: Tensor, places: Tensor) -> None:
        levels, scales = self._rounded(keys)
        super().remember(levels, places)
        torch_npu.npu_scatter_nd_update_(self.scales.entries, places, scales[..., None])

    def best(
        self,
        queries: IndexQueries,
        block_table: Tensor,
        query_ends: Tensor,
        lengths: Tensor,
        read: Read = in_place,
    ) -> Tensor:
        levels, scales = self._rounded(queries.query)
        return torch_npu.npu_quant_lightning_indexer(
            levels,
            read(self.cache.entries),
            queries.weights,
            scales,
            read(self.scales.entries).squeeze(-1),
            _PER_TOKEN_AND_HEAD,
            _PER_TOKEN_AND_HEAD,
            **self._paging(block_table, query_ends, lengths),
        )

    def scores(self, queries: IndexQueries, slots: Tensor) -> Tensor:
        # The division keeps the products with the int8 keys within fp16's range.
        unscaled = _scores(
            queries.query @ self._turn / _LEVELS, queries.weights, self.cache.at(slots)
        )
        return unscaled * self.scales.at(slots).flatten(1).float()

    def _rounded(self, heads: Tensor) -> tuple[Tensor, Tensor]:
        levels, scales = torch_npu.npu_dynamic_quant(heads @ self._turn)
        return levels, scales.half()


def _scores(query: Tensor, weights: Tensor, keys: Tensor) -> Tensor:
    matches = (query @ keys[:, :, 0].to(query.dtype).mT).relu()
    return (weights[:, None].float() @ matches.float())[:, 0]


class Projections:
    """Computes the indexer's keys and queries from the weights of vLLM's indexer module."""

    def __init__(self, stock: Any, rope: Any) -> None:
        self._stock = stock
        self._width = stock.head_dim
        self._order = pairing(stock.head_dim, interleaved=not rope.is_neox_style)
        for part in stock.wq_b.parameters():
            if getattr(part, "output_dim", None) == 0:
                part.weight_loader = partial(self._load_paired, part.weight_loader)
        if stock.wq_b.weight.dtype == torch.int8:  # Its first row will run along the outputs.
            stock.wq_b.weight.stored_order = self._order.argsort()

    def process_weights_after_loading(self) -> None:
        keys, norm = self._stock.wk.weight, self._stock.k_norm
        order = self._order.to(keys.device)
        keys.data.copy_(keys.data.index_select(0, order))
        self._gain, self._bias = (
            part.data.index_select(0, order).to(keys.dtype) for part in (norm.weight, norm.bias)
        )

    def angles(self, cos: Tensor, sin: Tensor) -> Angles:
        return Angles.of(cos, sin, self._stock.n_head)

    def keys(self, hidden_states: Tensor, angles: Angles) -> Tensor:
        keys = F.linear(hidden_states, self._stock.wk.weight)
        keys = F.layer_norm(keys, (self._width,), self._gain, self._bias, self._stock.k_norm.eps)
        return rotate(keys, *angles.of_keys).view(len(keys), 1, self._width)

    def weights(self, hidden_states: Tensor) -> Tensor:
        return F.linear(hidden_states, self._stock.weights_proj.weight)

    def queries(self, latent: Rows, angles: Angles) -> Tensor:
        up, (values, scales) = self._stock.wq_b, latent
        if scales is None:
            heads = up(values)[0]
        elif type(up.quant_method) is DynamicLinear:
            heads = multiply_int8(up, values, scales)
        elif up.weight.dtype == torch.int8:  # A fixed input scale needs the true values.
            heads = up((values * scales[:, None]).to(up.params_dtype))[0]
        else:
            heads = up(values.to(up.params_dtype))[0]
        return rotate(heads, *angles.of_queries).view(len(heads), -1, self._width)

    def _load_paired(self, load: Any, parameter: Tensor, stored: Tensor) -> None:
        load(parameter, stored.unflatten(0, (-1, self._width))[:, self._order].flatten(0, 1))
