"""The visibility rule for int8 attention, whose mask covers only the last few keys.

That mask covers as many keys as a request has queries. All heads read the same latents, so some
heads are passed as extra queries, which widens the mask at no cost. The host overestimates a length
by at most the drafts of the earlier steps in flight, and start-up checks that the mask is wide
enough for them. So every key that must be hidden lies under the mask.
"""

from __future__ import annotations

import numpy as np
import torch
from vllm.config import VllmConfig
from vllm.utils.torch_utils import async_tensor_h2d

from vllm_ascend_mtp.config.caches import int8_head_folds
from vllm_ascend_mtp.graphs.acl import HostLengths
from vllm_ascend_mtp.graphs.sizes import graph_sizes


class Window(HostLengths):
    def __init__(self, width: int, heads: int, rows: int, limit: int, device: torch.device) -> None:
        super().__init__()
        folds = int8_head_folds(width, heads)
        self._width, self._size, self._limit = width, width * folds, limit
        self._ends = torch.full((rows, 1, 1, 1), self._size, dtype=torch.int32, device=device)
        self._behind = torch.arange(-self._size, 0, dtype=torch.int32).repeat(folds, 1).to(device)

    @classmethod
    def of(cls, config: VllmConfig, limit: int, device: torch.device) -> Window:
        heads = config.model_config.get_num_attention_heads(config.parallel_config)
        rows = graph_sizes(config)[-1]
        return cls(1 + config.num_speculative_tokens, heads, rows, limit, device)

    def place(self, starts: np.ndarray) -> None:
        """Sets the lengths for rows whose first positions are at most `starts`."""
        ends = (starts + self._width).clip(self._size, self._limit)
        self.values = ends.tolist()
        uploaded = async_tensor_h2d(ends, device=self._ends.device, dtype=torch.int32)
        self._ends[: len(ends)].view(-1).copy_(uploaded)

    def mask(self, positions: torch.Tensor) -> torch.Tensor:
        """`[rows, size, size]`, true where a key is hidden."""
        held = self._ends[: len(positions)] + self._behind
        return (held > positions.int()[:, :, None, None]).flatten(1, 2)
