"""Cases for collectives between two ranks. Both draw the same inputs, and each takes its part."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
import torch.distributed as dist
import torch_npu
from torch import Tensor

from vllm_ascend_mtp.graphs.streams import second_stream
from vllm_ascend_mtp.moe.exchange import is_a3
from vllm_ascend_mtp.tools.doctor.case import Case, Inputs, Outputs, half
from vllm_ascend_mtp.tools.doctor.cases.experts import (
    EXPERTS,
    TOP_K,
    multiply_by_expert,
    routed_tokens,
    sort_rows,
    sum_rows,
    weighted_sum,
)
from vllm_ascend_mtp.tools.doctor.pair import RANKS

# The smallest hidden size that dispatch accepts on an A3.
_HIDDEN = 1024


def _mine(tensor: Tensor) -> Tensor:
    return tensor.chunk(RANKS)[dist.get_rank()]


def _exchange(x: Tensor) -> tuple[Tensor, ...]:
    own = _mine(x)
    total, gathered = own.clone(), torch.empty_like(x)
    share, swapped = torch.empty_like(_mine(own)), torch.empty_like(own, dtype=torch.float32)
    dist.all_reduce(total)
    dist.all_gather_into_tensor(gathered, own)
    dist.reduce_scatter_tensor(share, own)
    dist.all_to_all_single(swapped, own.float())
    return total, gathered, share, swapped


def _expect_exchange(x: Tensor) -> tuple[Tensor, ...]:
    total = x.unflatten(0, (RANKS, -1)).sum(0)
    return total, x, _mine(total), torch.cat([_mine(part) for part in x.chunk(RANKS)])


@cache
def _dispatch_group() -> str:
    group: Any = dist.new_group(backend="hccl")
    return group._get_backend(torch.device("npu")).get_hccl_comm_name(dist.get_rank())


def _dispatch(tokens: Tensor, ids: Tensor, weights: Tensor, matrices: Tensor, int8: bool) -> Tensor:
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


def _other_types(x: Tensor, ids: Tensor, levels: Tensor) -> Outputs:
    """The dtypes that sharded weights send, and those of tokens that are routed and quantized."""
    swapped, results = torch.empty_like(_mine(x)), []
    dist.all_to_all_single(swapped, _mine(x))
    for whole in ids, ids.long(), levels, x.float():
        results.append(torch.empty_like(whole))
        dist.all_gather_into_tensor(results[-1], _mine(whole))
    return swapped, *results


def _typed_inputs(_: int) -> Inputs:
    ids = torch.randint(1 << 30, (16, 8), dtype=torch.int32)
    return {"x": half(16, 256), "ids": ids, "levels": (40 * half(16, 256)).to(torch.int8)}


def _on_a_second_stream(**inputs: Tensor) -> Outputs:
    """As in a decode step's micro-batches, where the first stream multiplies meanwhile."""
    first, tokens = torch_npu.npu.current_stream(), inputs["tokens"]
    second = second_stream(first)
    second.wait_stream(first)
    with torch_npu.npu.stream(second):
        exchanged = *_exchange(tokens), _dispatch(**inputs, int8=False)
    product = tokens @ inputs["matrices"][0]
    first.wait_event(second.record_event())
    return *exchanged, product


def _expect_dispatch(**inputs: Tensor) -> Tensor:
    return _mine(weighted_sum(**inputs) + inputs["tokens"])


def _expect_both_streams(**inputs: Tensor) -> Outputs:
    tokens = inputs["tokens"]
    return *_expect_exchange(tokens), _expect_dispatch(**inputs), tokens @ inputs["matrices"][0]


def _send(part: Tensor, sent: list[int], received: list[int]) -> Tensor:
    arrival = part.new_empty(sum(received), *part.shape[1:])
    work = dist.all_to_all_single(arrival, part, received, sent, async_op=True)
    assert work is not None
    work.wait()
    return arrival


def _all_to_all(
    tokens: Tensor, ids: Tensor, weights: Tensor, matrices: Tensor, int8: bool
) -> Outputs:
    rank, local = dist.get_rank(), EXPERTS // RANKS
    chosen = tokens.new_zeros(len(ids), EXPERTS, dtype=torch.float32).scatter_(1, ids.long(), 1)
    table = chosen.unflatten(0, (RANKS, -1)).sum(1).cpu().long().view(RANKS, RANKS, local)
    sent, received = table[rank].sum(1).tolist(), table[:, rank].sum(1).tolist()
    rows, row_of_choice, _, scales = sort_rows(
        _mine(tokens), _mine(ids), EXPERTS, quant_mode=1 if int8 else -1
    )
    rows, carried = _send(rows, sent, received), _send(scales, sent, received) if int8 else None
    if len(rows):
        owners = torch.arange(local).repeat(RANKS).repeat_interleave(table[:, rank].flatten())
        rows, places, counts, scales = sort_rows(
            rows, owners[:, None].int().to(rows.device), local, scale=carried
        )
        rows = (rows * scales[:, None]).to(tokens.dtype) if int8 else rows
        rows = sum_rows(multiply_by_expert(rows, _mine(matrices), counts), places)
    return sum_rows(_send(rows.to(tokens.dtype), received, sent), row_of_choice, _mine(weights))


def _all_for_the_first_rank(_: int) -> Inputs:
    ids = torch.rand(8, EXPERTS // RANKS).topk(TOP_K).indices.int()
    return routed_tokens(128, len(ids)) | {"ids": ids}


def _all_to_all_case(name: str, inputs: Callable[[int], Inputs], int8: bool) -> Case:
    return Case(
        f"two NPUs: experts by all-to-all{name}",
        inputs,
        partial(_all_to_all, int8=int8),
        lambda **inputs: _mine(weighted_sum(**inputs)),
        graphs=(),
        remedy='Set "prefill_exchange": "gather" in --additional-config, or upgrade CANN.',
        rounds_to_int8=int8,
    )


CASES = [
    Case("two NPUs: collectives", lambda _: {"x": half(16, 256)}, _exchange, _expect_exchange),
    *(
        Case(
            "two NPUs: expert dispatch and combine" + ", int8" * int8,
            lambda _: routed_tokens(_HIDDEN),
            partial(_dispatch, int8=int8),
            _expect_dispatch,
            remedy="Use expert parallelism with tensor parallelism only, or upgrade CANN.",
        )
        for int8 in (False, True)
    ),
    Case(
        "two NPUs: sharded weights' and int8 collectives",
        _typed_inputs,
        _other_types,
        lambda x, ids, levels: (_expect_exchange(x)[-1], ids, ids, levels, x),
    ),
    Case(
        "two NPUs: micro-batches on two streams",
        lambda _: routed_tokens(_HIDDEN),
        _on_a_second_stream,
        _expect_both_streams,
        graphs=("acl",),
        remedy="Remove --enable-dbo, or upgrade CANN.",
    ),
    _all_to_all_case("", lambda _: routed_tokens(128, 640), int8=False),
    _all_to_all_case(", int8", lambda _: routed_tokens(128, 640), int8=True),
    _all_to_all_case(", no row for one", _all_for_the_first_rank, int8=True),
]
