"""MoE dispatch and combine: an all-to-all of static shape, and its weighted inverse."""

import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from vllm_ascend_mtp.simulator.hccl import Communicator, find_communicator
from vllm_ascend_mtp.simulator.hccl.buffers import environment_mb
from vllm_ascend_mtp.simulator.operators.contract import FP32, HALF, INT32, Contract, undefined
from vllm_ascend_mtp.simulator.operators.expert_parallel_contract import SOURCE, ExpertExchange
from vllm_ascend_mtp.simulator.operators.quantization import quantize_rows
from vllm_ascend_mtp.simulator.operators.registry import operator

_NO_EXPERT = -1
_ASSIST_WIDTH = 128
_ROWS_TO_INT8 = 2

_own_exchanges: "weakref.WeakKeyDictionary[Communicator, int]" = weakref.WeakKeyDictionary()


@operator(
    "npu_moe_distribute_dispatch_v2(Tensor x, Tensor expert_ids, str group_ep, int ep_world_size,"
    " int ep_rank_id, int moe_expert_num, *, Tensor? scales=None, Tensor? x_active_mask=None,"
    " Tensor? expert_scales=None, Tensor? elastic_info=None, Tensor? performance_info=None,"
    ' str group_tp="", int tp_world_size=0, int tp_rank_id=0, int expert_shard_type=0,'
    " int shared_expert_num=1, int shared_expert_rank_num=0, int quant_mode=0, int global_bs=0,"
    ' int expert_token_nums_type=1, str comm_alg="", int zero_expert_num=0,'
    " int copy_expert_num=0, int const_expert_num=0, int? y_dtype=None, int? x_dtype=None,"
    " int? scales_dtype=None) -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)",
    source=SOURCE,
    forwards_to=ExpertExchange,
)
def dispatch(
    check: Contract,
    x: Tensor,
    expert_scales: Tensor | None,
    quant_mode: int,
    expert_token_nums_type: int,
    **arguments: Any,
) -> tuple[Tensor, ...]:
    """The opaque outputs hold the source rank of each row, then this rank's own routing."""
    check.tensor("x", x, HALF, (None, None))
    call = ExpertExchange(check, hidden=x.shape[1], **arguments)
    check.tensor("x", x, HALF, (call.tokens, None))
    check.one_of("quant_mode", quant_mode, (0, _ROWS_TO_INT8))
    check.one_of("expert_token_nums_type", expert_token_nums_type, (0, 1))
    ranks, experts = call.ep_world_size, call.moe_expert_num
    counts_size, scales_size = experts, 0
    if expert_scales is None:
        check.require(not call.hierarchical, "the hierarchy algorithm needs expert_scales")
    else:
        check.require(not call.on_a3, "A3's default algorithm takes no expert_scales")
        check.tensor("expert_scales", expert_scales, FP32, call.expert_ids.shape)
        counts_size += 2 * call.most_tokens * ranks * call.choices * (ranks // 8)
        scales_size = call.capacity
    rows = undefined(x, (call.capacity, call.hidden), torch.int8 if quant_mode else None)
    dynamic_scales = undefined(x, (call.capacity,), torch.float32)
    assist = undefined(x, (call.capacity * _ASSIST_WIDTH,), torch.int32)
    per_expert = undefined(x, (call.local_experts,), torch.int64)
    received = undefined(x, (counts_size,), torch.int32)

    if not check.shapes_only:
        routing = _routing(call)
        all_tokens, all_routing = _share_tokens(call, x, routing, rows.dtype)
        local_ids = all_routing - call.ep_rank_id * call.local_experts
        pairs = ((local_ids >= 0) & (local_ids < call.local_experts)).nonzero().view(-1)
        local_ids, order = local_ids[pairs].sort(stable=True)
        tokens = pairs[order] // call.choices
        sources = tokens // call.most_tokens
        if quant_mode:
            rows[: len(tokens)], dynamic_scales[: len(tokens)] = quantize_rows(all_tokens[tokens])
        else:
            rows[: len(tokens)] = all_tokens[tokens]
        assist[: len(tokens)] = sources
        assist[call.capacity :][: len(routing)] = routing
        counts = (local_ids * ranks + sources).bincount(minlength=experts)
        received[:experts] = counts.cumsum(0)
        counts = counts.view(call.local_experts, ranks).sum(1)
        per_expert.copy_(counts if expert_token_nums_type == 1 else counts.cumsum(0))

    tp_received = undefined(x, (0,), torch.int32)
    row_scales = undefined(x, (scales_size,), torch.float32)
    return rows, dynamic_scales, assist, per_expert, received, tp_received, row_scales


@operator(
    "npu_moe_distribute_combine_v2(Tensor expand_x, Tensor expert_ids,"
    " Tensor assist_info_for_combine, Tensor ep_send_counts, Tensor expert_scales, str group_ep,"
    " int ep_world_size, int ep_rank_id, int moe_expert_num, *, Tensor? tp_send_counts=None,"
    " Tensor? x_active_mask=None, Tensor? expand_scales=None, Tensor? shared_expert_x=None,"
    " Tensor? elastic_info=None, Tensor? ori_x=None, Tensor? const_expert_alpha_1=None,"
    " Tensor? const_expert_alpha_2=None, Tensor? const_expert_v=None,"
    ' Tensor? performance_info=None, str group_tp="", int tp_world_size=0, int tp_rank_id=0,'
    " int expert_shard_type=0, int shared_expert_num=1, int shared_expert_rank_num=0,"
    ' int global_bs=0, int comm_quant_mode=0, str comm_alg="", int zero_expert_num=0,'
    " int copy_expert_num=0, int const_expert_num=0) -> Tensor",
    source=SOURCE,
    forwards_to=ExpertExchange,
)
def combine(
    check: Contract,
    expand_x: Tensor,
    assist_info_for_combine: Tensor,
    ep_send_counts: Tensor,
    expert_scales: Tensor,
    expand_scales: Tensor | None,
    shared_expert_x: Tensor | None,
    **arguments: Any,
) -> Tensor:
    assist = assist_info_for_combine
    check.tensor("expand_x", expand_x, HALF, (None, None))
    call = ExpertExchange(check, hidden=expand_x.shape[1], **arguments)
    ranks, experts = call.ep_world_size, call.moe_expert_num
    check.require(not (call.on_a3 and call.comm_alg), "only dispatch takes {!r}", call.comm_alg)
    check.tensor("expand_x", expand_x, HALF, (call.capacity, None))
    check.tensor("assist_info_for_combine", assist, INT32, (call.capacity * _ASSIST_WIDTH,))
    check.tensor("ep_send_counts", ep_send_counts, INT32, (None,))
    check.require(
        ep_send_counts.shape[0] >= experts,
        "ep_send_counts must have at least {} entries, got {}",
        experts,
        ep_send_counts.shape[0],
    )
    check.tensor("expert_scales", expert_scales, FP32, call.expert_ids.shape)
    if expand_scales is None:
        check.require(call.on_a3, "A2 needs dispatch's expand_scales")
    else:
        check.tensor("expand_scales", expand_scales, FP32, (None,))
    out = expand_x.new_empty((call.tokens, call.hidden))
    if shared_expert_x is not None:
        check.require(call.on_a3, "A2 takes no shared_expert_x")
        check.tensor("shared_expert_x", shared_expert_x, (out.dtype,), out.shape)
    if check.shapes_only:
        return out

    routing = _routing(call)
    check.require(
        torch.equal(routing, assist[call.capacity :][: len(routing)]),
        "expert_ids, x_active_mask and assist_info_for_combine must be those of one dispatch",
    )
    row_count = int(ep_send_counts[experts - 1])
    check.between("the total of ep_send_counts", row_count, 0, call.capacity)
    sources = assist[:row_count]
    check.indices("the ranks in assist_info_for_combine", sources.tolist(), 0, ranks - 1)

    # Rows come back in the order in which dispatch laid them out: by expert, then by token.
    routed = routing != _NO_EXPERT
    ids, pairs = (tensor[int((~routed).sum()) :] for tensor in routing.sort(stable=True))
    returned = expand_x.new_empty((len(pairs), call.hidden))
    per_owner = (ids // call.local_experts).bincount(minlength=ranks).tolist()
    outgoing = [expand_x[:row_count][sources == rank] for rank in range(ranks)]
    _exchange(call, expand_x.dtype, outgoing, returned.split_with_sizes(per_owner))

    terms = expand_x.new_zeros((len(routing), call.hidden), dtype=torch.float32)
    terms[pairs] = returned * expert_scales.reshape(-1, 1)[pairs]
    total = terms.view(call.tokens, call.choices, call.hidden).sum(1)
    out.copy_(total if shared_expert_x is None else total.add_(shared_expert_x))
    inactive = ~routed.view(call.tokens, call.choices).any(1, keepdim=True)
    return out.masked_fill_(inactive, torch.nan)


def _routing(call: ExpertExchange) -> Tensor:
    """The checked expert of each (token, choice) pair, flat, with masked pairs sent nowhere."""
    check, ids, mask = call.check, call.expert_ids, call.x_active_mask
    for row in ids.tolist():
        check.indices("expert_ids", row, 0, call.moe_expert_num - 1)
        check.require(len(set(row)) == len(row), "a token's experts must differ, got {}", row)
    if mask is None:
        return ids.reshape(-1)
    check.require(
        call.global_bs == 0 or mask.all(),
        "no token may be masked with global_bs = {}",
        call.global_bs,
    )
    if mask.dim() == 1:
        active = mask.tolist()
        check.require(
            active == sorted(active, reverse=True),
            "x_active_mask must have every True before any False, got {}",
            active,
        )
        mask = mask.unsqueeze(1)
    return ids.masked_fill(~mask, _NO_EXPERT).reshape(-1)


def _share_tokens(
    call: ExpertExchange, x: Tensor, routing: Tensor, sent_as: torch.dtype
) -> tuple[Tensor, Tensor]:
    """Every rank's tokens and routing, each padded to the most tokens. One message carries both."""
    message = x.new_full((call.most_tokens, call.hidden + call.choices), -1, dtype=torch.int16)
    message[: call.tokens, : call.hidden] = x.view(torch.int16)
    message[: call.tokens, call.hidden :] = routing.view(call.tokens, call.choices)
    messages = message.new_empty((call.ep_world_size, *message.shape))
    _exchange(call, sent_as, [message] * call.ep_world_size, messages.unbind())
    tokens, ids = messages.flatten(0, 1).split_with_sizes((call.hidden, call.choices), 1)
    return tokens.view(x.dtype), ids.long().flatten()


def _exchange(
    call: ExpertExchange, dtype: torch.dtype, outgoing: Sequence[Tensor], incoming: Sequence[Tensor]
) -> None:
    check, communicator = call.check, find_communicator(call.group_ep)
    claimed, actual = (call.ep_rank_id, call.ep_world_size), (communicator.rank, communicator.size)
    check.require(
        claimed == actual,
        "(ep_rank_id, ep_world_size) must be the group's {}, got {}",
        actual,
        claimed,
    )
    check.require(
        communicator.buffer_mb == environment_mb(),
        "the group's buffer must be HCCL_BUFFSIZE, {} MB, since the tiling may use that, got {}",
        environment_mb(),
        communicator.buffer_mb,
        source="ops-transformer, mc2_hcom_topo_info.cpp",
    )
    own = _own_exchanges.get(communicator, 0)
    check.require(
        communicator.exchanges == own,
        "no other collective may use the group {}, but {} did",
        call.group_ep,
        communicator.exchanges - own,
    )
    _own_exchanges[communicator] = own + 1
    # The communicator fails the call unless every rank describes it in the same words.
    description = (
        f"{check.operator} of {dtype} [{call.most_tokens}, {call.hidden}] to {call.choices} of "
        f"{call.moe_expert_num} experts with global_bs {call.global_bs}"
        f"{', hierarchical' * call.hierarchical}"
    )
    communicator.exchange(description, dict(enumerate(outgoing)), dict(enumerate(incoming)))
