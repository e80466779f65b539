"""What two ranks exchange. Both draw the same inputs, and each takes its own part."""

from functools import cache, partial
from typing import Any

import torch
import torch.distributed as dist
import torch_npu
from torch import Tensor

from vllm_ascend_mtp.moe.exchange import is_a3
from vllm_ascend_mtp.tools.doctor.case import Case, Outputs, half
from vllm_ascend_mtp.tools.doctor.cases.experts import (
    EXPERTS,
    multiply_by_expert,
    routed_tokens,
    weighted_sum,
)
from vllm_ascend_mtp.tools.doctor.pair import RANKS

# The least that an A3 dispatches.
_HIDDEN = 1024


def _mine(tensor: Tensor) -> Tensor:
    return tensor.chunk(RANKS)[dist.get_rank()]


def _exchange(x: Tensor) -> Outputs:
    own = _mine(x)
    total, gathered = own.clone(), torch.empty_like(x)
    share, swapped = torch.empty_like(_mine(own)), torch.empty_like(own, dtype=torch.float32)
    dist.all_reduce(total)
    dist.all_gather_into_tensor(gathered, own)
    dist.reduce_scatter_tensor(share, own)
    dist.all_to_all_single(swapped, own.float())
    return total, gathered, share, swapped


def _expect_exchange(x: Tensor) -> Outputs:
    total = x.unflatten(0, (RANKS, -1)).sum(0)
    return total, x, _mine(total), torch.cat([_mine(part) for part in x.chunk(RANKS)])


@cache
def _dispatch_group() -> str:
    group: Any = dist.new_group(backend="hccl")
    return group._get_backend(torch.device("npu")).get_hccl_comm_name(dist.get_rank())


def _dispatch(
    tokens: Tensor, ids: Tensor, weights: Tensor, matrices: Tensor, int8: bool
) -> Outputs:
    tokens, ids, weights, matrices = map(_mine, (tokens, ids, weights, matrices))
    layout = _dispatch_group(), RANKS, dist.get_rank(), EXPERTS
    on_a3 = is_a3(torch_npu.npu.get_device_name())
    carried = None if on_a3 else weights
    named: dict[str, Any] = {} if on_a3 else {"comm_alg": "fullmesh"}
    rows, row_scales, assist, counts, sent, _, scales = torch_npu.npu_moe_distribute_dispatch_v2(
        tokens, ids, *layout, expert_scales=carried, quant_mode=2 * int8, **named
    )
    if int8:
        rows = (rows * row_scales[:, None]).to(tokens.dtype)
    out = multiply_by_expert(rows, matrices, counts)
    # The tokens stand for a shared expert's results, which only A3's operator adds.
    named |= {"shared_expert_x": tokens} if on_a3 else {"expand_scales": scales}
    out = torch_npu.npu_moe_distribute_combine_v2(out, ids, assist, sent, weights, *layout, **named)
    return out if on_a3 else out + tokens


CASES = [
    Case("two NPUs: collectives", lambda _: {"x": half(16, 256)}, _exchange, _expect_exchange),
    *(
        Case(
            "two NPUs: expert dispatch and combine" + ", int8" * int8,
            lambda _: routed_tokens(_HIDDEN),
            partial(_dispatch, int8=int8),
            lambda **inputs: _mine(weighted_sum(**inputs) + inputs["tokens"]),
            remedy="Use expert parallelism only with tensor parallelism alone, or upgrade CANN.",
        )
        for int8 in (False, True)
    ),
]
