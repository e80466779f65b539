"""The vision tower's attention, at the sizes of InternViT's tiles and heads."""

from functools import partial

import torch
from torch import Tensor

from vllm_ascend_mtp.tools.doctor.case import Case, Inputs, Outputs, half
from vllm_ascend_mtp.tools.doctor.cases.formulas import attend
from vllm_ascend_mtp.vision.attention import attend_within_tiles

_TILES, _PATCHES, _HEADS, _SCALE = 2, 1025, 2, 0.3


def _tower(head_size: int) -> Case:
    def inputs(_: int) -> Inputs:
        shape = _TILES, _PATCHES, _HEADS, head_size
        return {name: half(*shape) for name in ("query", "key", "value")}

    def reference(query: Tensor, key: Tensor, value: Tensor) -> Outputs:
        seen = torch.tensor([_PATCHES])
        tiles = zip(query, key, value, strict=True)
        return torch.stack([attend(*tile, seen, _SCALE)[0] for tile in tiles])

    run = partial(attend_within_tiles, scale=_SCALE)
    return Case(f"vision attention, heads of {head_size}", inputs, run, reference, graphs=())


CASES = [_tower(64), _tower(128)]
