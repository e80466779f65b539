"""Writes that the host staged for a persistent device tensor."""

import torch.nn.functional as F
from torch import Tensor

from vllm_ascend_mtp.sampling.indexing import locate


def apply_write(
    output: Tensor,
    output_stride: int,
    rows: Tensor,
    starts: Tensor,
    contents: Tensor,
    cu_lens: Tensor,
    group_ids: Tensor | None,
    BLOCK_SIZE: int,
    MULTI_GROUP: bool,
) -> None:
    if MULTI_GROUP:
        raise ValueError("Fused writes go through raw pointers: use TensorBlockTables.")
    writes, offsets = locate(F.pad(cu_lens, (1, 0)), len(contents))
    origins = rows.long() * output_stride + starts
    output.view(-1).index_put_((origins[writes] + offsets,), contents)
