"""The tower's attention: every patch of a tile sees the whole tile."""

import torch
import torch.nn.functional as F
import torch_npu
from typing_extensions import override
from vllm.model_executor.layers.attention.mm_encoder_attention import MMEncoderAttention

_HEAD_SIZE_STEP = 16


def attend_within_tiles(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, scale: float
) -> torch.Tensor:
    """All `[tiles, patches, heads, head size]`.

    Tiles are equally long, so they go as a plain batch. Packed as TND with no mask, the operator
    is reported to return a uniform average (vllm-ascend issue 13699).
    """
    heads, size = query.shape[2:]
    padding = -size % _HEAD_SIZE_STEP
    out, _ = torch_npu.npu_fused_infer_attention_score_v2(
        *(F.pad(part, (0, padding)).contiguous() for part in (query, key, value)),
        num_query_heads=heads,
        num_key_value_heads=key.shape[2],
        softmax_scale=scale,
        input_layout="BSND",
    )
    return out[..., :size]


class AscendTowerAttention(MMEncoderAttention):
    @override
    def forward_oot(
        self,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        cu_seqlens: torch.Tensor | None = None,
        max_seqlen: torch.Tensor | None = None,
        sequence_lengths: torch.Tensor | None = None,
    ) -> torch.Tensor:
        if cu_seqlens is not None:
            raise NotImplementedError("The vision tower's attention needs equally long sequences.")
        query, key, value = (x.unflatten(-1, (-1, self.head_size)) for x in (query, key, value))
        return attend_within_tiles(query, key, value, self.scale).flatten(2)
