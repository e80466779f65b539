"""MoE routing on one rank: choose experts, sort tokens by expert, and sum the results back."""

import torch
from torch import Tensor

from vllm_ascend_mtp.simulator.operators.contract import (
    FLOAT,
    FP32,
    INT8,
    INT32,
    Contract,
    align,
    undefined,
)
from vllm_ascend_mtp.simulator.operators.quantization import quantize_rows
from vllm_ascend_mtp.simulator.operators.registry import operator

NO_ROW = -1
_SIGMOID = 1
_AS_IS, _ROWS_TO_INT8 = -1, 1
_GATING = "ops-transformer, moe/moe_gating_top_k, and torch_npu-npu_moe_gating_top_k.md"
_SORTING = "ops-transformer, moe_init_routing_v3_tiling.cpp, and op-plugin's MoeInitRoutingV2 call"
_SUMMING = "ops-transformer, moe/moe_finalize_routing_v2, and torch_npu-npu_moe_finalize_routing.md"
# With more than this, moe_finalize_routing_v2_tiling_membase.cpp cuts a bf16 row into slices.
_WIDEST_WHOLE_ROW = 9728


def _best(scores: Tensor, count: int) -> Tensor:
    """Indices of the highest scores; ties go to the lower index."""
    return scores.argsort(dim=-1, descending=True, stable=True)[:, :count]


@operator(
    "npu_moe_gating_top_k(Tensor x, int k, *, Tensor? bias=None, Tensor? input_ids=None,"
    " Tensor? tid2eid=None, int k_group=1, int group_count=1, int group_select_mode=0,"
    " int renorm=0, int norm_type=0, bool out_flag=False, float routed_scaling_factor=1.0,"
    " float eps=1e-20) -> (Tensor, Tensor, Tensor)",
    source=_GATING,
)
def moe_gating_top_k(
    check: Contract,
    x: Tensor,
    k: int,
    bias: Tensor | None,
    k_group: int,
    group_count: int,
    group_select_mode: int,
    renorm: int,
    norm_type: int,
    out_flag: bool,
    routed_scaling_factor: float,
    eps: float,
) -> tuple[Tensor, Tensor, Tensor]:
    check.tensor("x", x, FLOAT, (None, None), nonempty=True)
    tokens, experts = x.shape
    if bias is not None:
        check.tensor("bias", bias, (x.dtype,), (experts,))
    check.one_of("group_select_mode", group_select_mode, (0, 1))
    check.one_of("renorm", renorm, (0,))
    check.one_of("norm_type", norm_type, (0, 1))
    check.require(
        group_count > 0 and experts % group_count == 0,
        "group_count must divide the {} experts, got {}",
        experts,
        group_count,
    )
    group_size = experts // group_count
    check.require(group_size > 2, "a group must hold more than 2 experts, got {}", group_size)
    check.between("align32(group size) * group_count", align(group_size, 32) * group_count, 1, 2048)
    check.between("k_group", k_group, 1, group_count)
    check.between("k", k, 1, k_group * group_size)
    out, ids = x.new_empty((tokens, k)), x.new_empty((tokens, k), dtype=torch.int32)
    if check.shapes_only:
        return out, ids, x.new_empty(x.shape, dtype=torch.float32)

    logits = x.float().contiguous()
    scores = logits.sigmoid() if norm_type == _SIGMOID else logits.softmax(-1)
    ranking = scores if bias is None else scores + bias
    if k_group < group_count:
        groups = ranking.view(tokens, group_count, group_size)
        group_scores = groups.topk(2).values.sum(-1) if group_select_mode else groups.amax(-1)
        closed = torch.ones_like(group_scores, dtype=torch.bool)
        closed.scatter_(1, _best(group_scores, k_group), False)
        ranking = groups.masked_fill(closed.unsqueeze(-1), -torch.inf).view(tokens, experts)
    chosen = _best(ranking, k)
    weights = scores.gather(1, chosen)
    if norm_type == _SIGMOID:
        weights /= weights.sum(-1, keepdim=True).add_(eps)
    out.copy_(weights.mul_(routed_scaling_factor))
    # The kernels sort the scores together with padding, and NaN has no defined place in the order.
    # A row with NaN may therefore get a padding index as an expert id (op_kernel/*_generalized.h).
    chosen.masked_fill_(ranking.isnan().any(-1, keepdim=True), torch.iinfo(torch.int32).max)
    return out, ids.copy_(chosen), scores if out_flag else undefined(scores, x.shape)


@operator(
    "npu_moe_init_routing_v2(Tensor x, Tensor expert_idx, *, Tensor? scale=None,"
    " Tensor? offset=None, int active_num=-1, int expert_capacity=-1, int expert_num=-1,"
    " int drop_pad_mode=0, int expert_tokens_num_type=0, bool expert_tokens_num_flag=False,"
    " int quant_mode=-1, int[2] active_expert_range=[], int row_idx_type=0, int? x_dtype=None)"
    " -> (Tensor, Tensor, Tensor, Tensor)",
    source=_SORTING,
)
def moe_init_routing_v2(
    check: Contract,
    x: Tensor,
    expert_idx: Tensor,
    scale: Tensor | None,
    active_num: int,
    expert_num: int,
    expert_tokens_num_type: int,
    expert_tokens_num_flag: bool,
    quant_mode: int,
    active_expert_range: list[int],
    row_idx_type: int,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    check.simulated("quant_mode", quant_mode, (_AS_IS, _ROWS_TO_INT8))
    quantizes = quant_mode == _ROWS_TO_INT8
    check.require(not (quantizes and scale is not None), "a smoothing scale is not simulated")
    check.tensor("x", x, FLOAT if quantizes else (*FLOAT, *INT8), (None, None))
    tokens, hidden = x.shape
    check.tensor("expert_idx", expert_idx, INT32, (tokens, None))
    choices = expert_idx.shape[1]
    pairs = tokens * choices
    if scale is not None:
        check.tensor("scale", scale, FP32, (tokens,))
    check.require(active_num >= -1, "active_num must be -1 or more, got {}", active_num)
    room = min(active_num, pairs) if active_num > 0 else pairs
    check.between("expert_num", expert_num, 1, 10240)
    check.simulated("expert_tokens_num_type", expert_tokens_num_type, (0, 1))
    check.one_of("row_idx_type", row_idx_type, (0, 1))
    bounds = active_expert_range or [0, expert_num]
    check.require(
        len(bounds) == 2 and 0 <= bounds[0] < bounds[1] <= expert_num,
        "active_expert_range must be [start, end) within {} experts, got {}",
        expert_num,
        bounds,
    )
    low, high = bounds
    rows = undefined(x, (room, hidden), torch.int8 if quantizes else None)
    row_index = undefined(expert_idx, (pairs,))
    counts = undefined(x, (high - low,) if expert_tokens_num_flag else (), torch.int64)
    row_scales = undefined(x, (room,), torch.float32)
    if check.shapes_only:
        return rows, row_index, counts, row_scales

    ids = expert_idx.reshape(-1)
    check.indices("expert_idx", ids.tolist(), 0, expert_num - 1)
    per_expert = ids.bincount(minlength=expert_num)
    sizes = per_expert.tolist()
    order = ids.argsort(stable=True)[sum(sizes[:low]) : sum(sizes[:high])]
    kept = len(order)
    # The kernels drop rows beyond `active_num`, but still return indices (moe_v3_gather_out.h).
    check.require(
        kept <= room, "active_num={} is not simulated: it would drop some of {} rows", room, kept
    )
    sources = order // choices
    if quantizes:
        x, scale = quantize_rows(x)
    torch.index_select(x, 0, sources, out=rows[:kept])
    if scale is not None:
        row_scales[:kept] = scale[sources]
    if row_idx_type == 0:
        places = torch.arange(kept, dtype=torch.int32, device=x.device)
        row_index.fill_(NO_ROW).scatter_(0, order, places)
    else:
        row_index[:kept] = order
    if expert_tokens_num_flag:
        local = per_expert[low:high]
        counts.copy_(local if expert_tokens_num_type == 1 else local.cumsum(0))
    return rows, row_index, counts, row_scales


@operator(
    "npu_moe_finalize_routing(Tensor expanded_permuted_rows, Tensor? skip1, Tensor? skip2,"
    " Tensor? bias, Tensor? scales, Tensor expanded_src_to_dst_row,"
    " Tensor? export_for_source_row, int? drop_pad_mode=0, int? k=1) -> Tensor",
    source=_SUMMING,
)
def moe_finalize_routing(
    check: Contract,
    expanded_permuted_rows: Tensor,
    skip1: Tensor | None,
    skip2: Tensor | None,
    scales: Tensor | None,
    expanded_src_to_dst_row: Tensor,
    export_for_source_row: Tensor | None,
    drop_pad_mode: int | None,
) -> Tensor:
    rows, row_index = expanded_permuted_rows, expanded_src_to_dst_row
    check.simulated("drop_pad_mode", drop_pad_mode, (0, 2, 3))
    drops = drop_pad_mode == 3
    check.tensor("expanded_permuted_rows", rows, FLOAT, [None] * (2 + drops), nonempty=True)
    hidden = rows.shape[-1]
    # The kernel for sliced rows and four choices loses the second (op_kernel/*_bf16_cuth_k4.h).
    check.between("the hidden size, as far as it is simulated,", hidden, 1, _WIDEST_WHOLE_ROW)
    check.tensor("expanded_src_to_dst_row", row_index, INT32, (None if drops else rows.shape[0],))
    pairs = row_index.shape[0]
    tokens, choices = pairs, 1
    if scales is not None:
        check.tensor("scales", scales, (rows.dtype,), (None, None))
        tokens, choices = scales.shape
        check.require(
            tokens * choices == pairs, "scales must weigh {} rows, got {}", pairs, scales.shape
        )
    check.require(skip1 is not None or skip2 is None, "skip2 needs skip1")
    skips = [skip for skip in (skip1, skip2) if skip is not None]
    for skip in skips:
        check.tensor("skip1 and skip2", skip, (rows.dtype,), (tokens, hidden))
    if export_for_source_row is not None:
        # Its values only select rows of bias.
        check.tensor("export_for_source_row", export_for_source_row, INT32, (tokens, choices))
    out = rows.new_empty((tokens, hidden))
    if check.shapes_only:
        return out

    rows, values = rows.reshape(-1, hidden), row_index.tolist()
    check.indices("expanded_src_to_dst_row", values, NO_ROW, len(rows) - 1)
    check.require(
        drops or NO_ROW not in values,
        "in drop_pad_mode {} a row of -1 is not skipped, and adds stale memory",
        drop_pad_mode,
        source="ops-transformer, moe_finalize_routing_v2_bf16_all_bias.h",
    )
    if drop_pad_mode == 0:
        row_index = row_index.reshape(choices, tokens).T.reshape(-1)
    terms = rows.index_select(0, row_index.clamp_min(0)).float()
    if NO_ROW in values:
        terms.masked_fill_((row_index == NO_ROW).unsqueeze(1), 0)
    # Some kernels multiply a missing row's weight by zero, so that weight must be finite.
    if scales is not None:
        terms *= scales.reshape(pairs, 1)
    total = terms.view(tokens, choices, hidden).sum(1)
    for skip in skips:
        total += skip
    return out.copy_(total)
