"""The attention metadata of one forward pass, which all layers share."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from operator import itemgetter
from typing import Any, NamedTuple, TypeVar

import torch
from torch.utils._pytree import tree_map_only

from vllm_ascend_mtp.attention.fused import join
from vllm_ascend_mtp.attention.token_split import TokenSplit
from vllm_ascend_mtp.graphs.acl import HostLengths

Shared = TypeVar("Shared")


class CacheFilled(Exception):
    """Raised to end a forward pass that runs only to write the KV cache."""


@dataclass
class PagedMetadata:
    """A step's `[rows, width]` queries, which read the paged cache."""

    width: int
    block_table: torch.Tensor
    lengths: HostLengths | torch.Tensor
    mask: torch.Tensor | None
    """True where a slot is hidden. None when `lengths` are exact."""
    sees_nothing: torch.Tensor | None
    """`[rows, width]`, true where a query sees nothing in this rank's shard."""
    causal_mask: torch.Tensor
    window_mask: torch.Tensor | None = None
    """Replaces `mask` for an int8 cache."""

    @property
    def needs_own_keys(self) -> bool:
        """Under DCP without a mask, the cache supplies only the tokens from before this step."""
        return self.mask is None and self.sees_nothing is not None

    def to_rows(self, tokens: torch.Tensor) -> torch.Tensor:
        return tokens.contiguous().unflatten(0, (-1, self.width))


@dataclass
class ContextChunk:
    """As much cached context as the workspace holds, and the queries that attend to it."""

    block_table: torch.Tensor
    offsets: torch.Tensor
    counts: torch.Tensor
    size: int
    keep: torch.Tensor | None
    """Under DCP, which of the entries gathered from all ranks are context, request by request."""
    queries: slice
    query_ends: list[int]
    key_ends: list[int]
    blocks: torch.Tensor | None = None
    entries: torch.Tensor | None = None
    """For a cache that is read in whole blocks: the blocks, and the entries to take from them."""


@dataclass
class PrefillMetadata:
    """Packed prompt tokens, whose lengths the host knows."""

    query_ends: list[int]
    key_ends: list[int]
    """For this step's new keys. Under PCP, a piece of a prompt also sees the pieces before it."""
    context: list[ContextChunk]
    key_places: torch.Tensor | None = None
    """Under PCP, where those keys lie among the tokens of all ranks."""


class Padding(NamedTuple):
    """The indices that pad packed prompts to whole rows, and those that undo it."""

    sources: torch.Tensor
    places: torch.Tensor


@dataclass
class SparseMetadata:
    """Requests with any number of queries, whose lengths only the device needs to know."""

    num_tokens: int
    block_table: torch.Tensor
    query_ends: torch.Tensor
    lengths: torch.Tensor
    owners: torch.Tensor | None
    """Each token's request. It is set only if attention reads the DCP shards in place."""
    gathered: torch.Tensor | None = None
    """Otherwise under DCP, the blocks to gather from all shards.

    `block_table` indexes that copy.
    """
    selection: torch.Tensor | None = None
    """`[tokens, 1, top k]` cache entries from the latest indexer, padded with -1."""
    keeps_selection: bool = False
    """An earlier draft pass made the selection, and no indexer runs."""
    to_copy: list[tuple[torch.Tensor, ...]] | None = None
    """Under DCP, the slots and masks derived from `selection`, for the layers that share it."""


@dataclass
class SparsePrefill:
    """A sparse model's packed tokens."""

    tokens: slice
    runs: list[SparseMetadata]
    """This rank's share of the tokens, split into runs that each gather a bounded context."""
    split: TokenSplit | None = None
    selection: torch.Tensor | None = None
    """The latest indexer's selection for the whole share."""

    def own(self, tokens: torch.Tensor) -> torch.Tensor:
        packed = tokens[self.tokens]
        return packed if self.split is None else self.split.own(packed)


@dataclass
class AttentionPlan:
    """For tokens that take one attention path: a step's rows, or a part of its packed tokens."""

    slot_mapping: torch.Tensor
    paged: PagedMetadata | None = None
    prefill: PrefillMetadata | None = None
    sparse: SparseMetadata | None = None
    sparse_prefill: SparsePrefill | None = None
    split: bool = False
    """The tokens are one PCP rank's share, and `slot_mapping` covers those of all ranks."""
    kept: torch.Tensor | None = None
    """If set, only these tokens are written, because attention reads only the sharded cache."""
    padding: Padding | None = None
    packed: tuple[tuple[slice, AttentionPlan], ...] = ()
    """The parts that follow the rows in an eager pass, each with its tokens."""
    only_fills: bool = False
    """The layer writes its caches, and ends the pass with `CacheFilled`."""
    real_rows: torch.Tensor | None = None
    """Which of the rows' tokens count in the experts' load."""
    real_packed: int = 0
    """How many of the packed tokens count in it."""
    recurrent: Any = None
    """The `RecurrentPlan`, if the target has recurrent layers."""
    _shared: dict[Hashable, Any] = field(default_factory=dict, init=False)

    @property
    def parts(self) -> list[tuple[slice, AttentionPlan]]:
        """A pass of packed tokens alone has no rows."""
        rows = len(self.slot_mapping)
        return [(slice(0, rows), self), *self.packed] if rows else list(self.packed)

    def attend_by_parts(
        self, begin: Callable[..., Callable[[], torch.Tensor]], *inputs: Any
    ) -> torch.Tensor:
        """`begin` takes a part and its inputs, writes the cache, and returns a call that attends.

        All parts write before any attends, because a prompt may share blocks that another fills in
        this step. The rows begin last, because a sparse layer selects their entries in `begin`.
        """
        if not self.packed:
            return begin(self, *inputs)()
        begun = [
            begin(part, *tree_map_only(torch.Tensor, itemgetter(tokens), inputs))
            for tokens, part in reversed(self.parts)
        ]
        return join([begun.pop()() for _ in self.parts], len(inputs[0]))

    def pad(self, tokens: torch.Tensor) -> torch.Tensor:
        return tokens if self.padding is None else tokens.index_select(0, self.padding.sources)

    def once(self, key: Hashable, make: Callable[[], Shared]) -> Shared:
        """Calls `make` for the first layer that asks, and gives the others the same result."""
        if key not in self._shared:
            self._shared[key] = make()
        return self._shared[key]

    def to_keep(self, tokens: torch.Tensor) -> torch.Tensor:
        return tokens if self.kept is None else tokens.index_select(0, self.kept)

    def places(self, block_size: int) -> torch.Tensor:
        """Each slot's block and offset, for an operator that cannot skip a token.

        Padding goes to the null block, which vLLM never gives to a request.
        """

        def split() -> torch.Tensor:
            slots = self.slot_mapping.clamp(min=0)
            return torch.stack([slots // block_size, slots % block_size], dim=1)

        return self.once("places", split)

    @property
    def reads_only_the_cache(self) -> bool:
        needs_own_keys = self.paged is not None and self.paged.needs_own_keys
        return not (needs_own_keys or self.split or self.prefill or self.sparse_prefill)
