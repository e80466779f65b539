"""Merging partial attention results by their log-sum-exp."""

import torch
from torch import Tensor

from vllm_ascend_mtp.simulator.operators.contract import FLOAT, FP32, Contract, undefined
from vllm_ascend_mtp.simulator.operators.registry import operator


@operator(
    "npu_attention_update(Tensor[] lse, Tensor[] local_out, int update_type) -> (Tensor, Tensor)"
)
def attention_update(
    check: Contract, lse: list[Tensor], local_out: list[Tensor], update_type: int
) -> tuple[Tensor, Tensor]:
    check.one_of("update_type", update_type, (0, 1))
    check.between("the number of parts", len(lse), 1, 16)
    check.require(
        len(local_out) == len(lse),
        "lse and local_out must be equally long, got {} and {}",
        len(lse),
        len(local_out),
    )
    first = local_out[0]
    # decode_update_tiling.cpp divides by the number of rows.
    check.tensor("local_out", first, FLOAT, (None, None), nonempty=True)
    rows, width = first.shape
    check.require(
        8 <= width <= 512 and width % 8 == 0,
        "the head size must be a multiple of 8 in 8..512, got {}",
        width,
    )
    for part_lse, part_out in zip(lse, local_out, strict=True):
        check.tensor("lse", part_lse, FP32, (rows,))
        check.tensor("local_out", part_out, (first.dtype,), first.shape)
    if check.shapes_only:
        return first.new_empty(first.shape), lse[0].new_empty(rows)
    # +inf marks an empty part (CANN, attention/attention_update/op_kernel/decode_update.h).
    # Its output is still multiplied by zero, and a row with only empty parts comes out NaN.
    parts = torch.stack(lse)
    parts.masked_fill_(parts == torch.inf, -torch.inf)
    weights = parts.softmax(0)
    out = (torch.stack(local_out) * weights.unsqueeze(-1)).sum(0).to(first.dtype)
    if update_type == 0:
        return out, undefined(parts, (rows,))
    return out, log_sum_exp(parts, weights, 0)


def log_sum_exp(scores: Tensor, softmax: Tensor, axis: int) -> Tensor:
    """Recovered from the softmax, which makes it NaN where every score is -inf."""
    return scores.amax(axis).sub_(softmax.amax(axis).log_())
