"""The layout of the recurrent states in the KV cache's memory, and its description for vLLM.

vLLM's hybrid manager gives a block either to attention or to a group of recurrent layers. Its own
pages put a state next to its convolution window, but the recurrent operator needs an array of
states alone. Here the memory of all attention layers' keys and values doubles as that array, and
the windows follow in a second array. A slot is an index into both.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np
import torch
from typing_extensions import override
from vllm.config import VllmConfig
from vllm.utils.math_utils import cdiv, round_up
from vllm.v1.core.kv_cache_planning import DefaultKVCacheConfigBuilder
from vllm.v1.kv_cache_interface import (
    KVCacheConfig,
    KVCacheGroup,
    KVCacheLayerConfig,
    KVCacheTensor,
    MambaSpec,
)

from vllm_ascend_mtp.config.recurrent import StateShapes
from vllm_ascend_mtp.graphs.sizes import largest_graph_tokens

SCRATCH, ZEROS = 0, 1
"""Two reserved slots. Padding reads and writes `SCRATCH`, and a new prompt starts from `ZEROS`."""
_RESERVED = 2
_ITEM = torch.bfloat16.itemsize


@dataclass(frozen=True)
class StateSpec(MambaSpec):
    @property
    @override
    def has_layer_views(self) -> bool:
        return False


class Layout:
    def __init__(self, config: VllmConfig, groups: list[KVCacheGroup], blocks: int) -> None:
        attention, *self._groups = groups
        self._shapes, self._blocks = StateShapes.of(config), blocks
        self._state, self._window = (math.prod(shape) for shape in self._shapes)
        in_block = attention.page_size_bytes // _ITEM // self._state
        self.stride = in_block // (2 * len(attention.layer_names))
        """The slots in one layer's keys, or values, of one block."""
        windows = round_up(max(len(group.layer_names) for group in self._groups), self.stride)
        self.block_bytes = attention.page_size_bytes + windows * self._window * _ITEM
        # The recurrent operator refuses more tokens than the array has slots.
        self._states = max(_RESERVED + in_block * blocks, largest_graph_tokens(config))
        self._windows = _RESERVED + windows * blocks
        self.attention_offset = _RESERVED * self._state * _ITEM
        self.size = (self._states * self._state + self._windows * self._window) * _ITEM

    def layers(self) -> tuple[list[str], np.ndarray, np.ndarray]:
        """Each recurrent layer's name, its group, and its slot in block 0."""
        names = [name for group in self._groups for name in group.layer_names]
        counts = [len(group.layer_names) for group in self._groups]
        parts, within = np.divmod(np.concatenate(list(map(np.arange, counts))), self.stride)
        firsts = _RESERVED + parts * self._blocks * self.stride + within
        return names, np.repeat(np.arange(len(counts)), counts), firsts

    def arrays(self, memory: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """The states and the windows, by slot."""
        values, middle = memory.view(torch.bfloat16), self._states * self._state
        matrices, window = self._shapes
        return values[:middle].view(-1, *matrices), values[middle:].view(-1, *window)


class HybridCacheBuilder(DefaultKVCacheConfigBuilder):
    @override
    def get_kv_cache_groups(
        self, vllm_config: VllmConfig, layer_configs: dict[str, KVCacheLayerConfig]
    ) -> list[KVCacheGroup]:
        """The attention group, then the fewest groups of recurrent layers that fit a block."""
        recurrent = [name for name, c in layer_configs.items() if isinstance(c.spec, StateSpec)]
        attention = KVCacheGroup.from_layers(
            {name: each for name, each in layer_configs.items() if name not in recurrent}
        )
        state_bytes = math.prod(StateShapes.of(vllm_config).matrices) * _ITEM
        count = cdiv(len(recurrent), attention.page_size_bytes // state_bytes)
        groups = ({name: layer_configs[name] for name in recurrent[i::count]} for i in range(count))
        return [attention, *map(KVCacheGroup.from_layers, groups)]

    @override
    def get_kv_cache_config_from_groups(
        self, vllm_config: VllmConfig, kv_cache_groups: list[KVCacheGroup], num_blocks: int
    ) -> KVCacheConfig:
        layout = Layout(vllm_config, kv_cache_groups, num_blocks)
        plan = super().get_kv_cache_config_from_groups(vllm_config, kv_cache_groups[:1], num_blocks)
        tensors = [
            replace(tensor, size=layout.size, offset=tensor.offset + layout.attention_offset)
            for tensor in plan.kv_cache_tensors
        ]
        tensors += [KVCacheTensor(layout.size, g.layer_names, 0, 0) for g in kv_cache_groups[1:]]
        return replace(plan, kv_cache_tensors=tensors, kv_cache_groups=kv_cache_groups)

    @override
    def _get_pool_bytes_per_block(
        self, vllm_config: VllmConfig, kv_cache_groups: list[KVCacheGroup]
    ) -> int:
        return Layout(vllm_config, kv_cache_groups, 1).block_bytes
