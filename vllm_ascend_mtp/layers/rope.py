"""Rotary embedding for GQA. MLA rotates as it writes its cache."""

import torch
import torch_npu
from typing_extensions import override
from vllm.model_executor.layers.rotary_embedding import RotaryEmbedding

from vllm_ascend_mtp.config.forms import Form, withdrawn


class AscendRotaryEmbedding(RotaryEmbedding):
    @override
    def forward_oot(
        self, positions: torch.Tensor, query: torch.Tensor, key: torch.Tensor | None = None
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        if not self.is_neox_style or key is None or Form.ROPE in withdrawn:
            return self.forward_native(positions, query, key)
        angles = self.cos_sin_cache.index_select(0, positions.flatten())[None, :, None]
        cos, sin = (torch.cat([half, half], dim=-1) for half in angles.chunk(2, dim=-1))
        return self._rotate(query, cos, sin), self._rotate(key, cos, sin)

    def _rotate(self, tokens: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
        heads = tokens.reshape(1, cos.shape[1], -1, self.head_size)
        rotated = torch_npu.npu_rotary_mul(heads[..., : self.rotary_dim].contiguous(), cos, sin)
        if self.rotary_dim < self.head_size:
            rotated = torch.cat([rotated, heads[..., self.rotary_dim :]], dim=-1)
        return rotated.view(tokens.shape)
