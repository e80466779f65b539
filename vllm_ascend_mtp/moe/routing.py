"""Routes tokens to experts, and sorts the rows by expert and back on one rank."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
import torch_npu

from vllm_ascend_mtp.config.refusals import refuse_model
from vllm_ascend_mtp.moe.experts import COUNTS

if TYPE_CHECKING:
    from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts

_NORM_TYPES = {"softmax": 0, "sigmoid": 1}
_BY_TOKEN_WITH_GAPS = 3
"""Mode 2 has the same order, but adds stale memory where a row is -1 (another rank's expert)."""
_WIDEST_ROW = 9728


def check_routing(experts: RoutedExperts) -> None:
    if experts.custom_routing_function is not None or experts.scoring_func not in _NORM_TYPES:
        refuse_model("its own way of routing tokens to experts")
    if experts.scoring_func == "sigmoid" and not experts.renormalize:
        refuse_model("sigmoid routing weights that are not renormalised")
    if experts.moe_config.num_logical_experts <= 2 * _groups(experts)[1]:
        refuse_model("fewer than 3 experts in a routing group")
    if experts.moe_config.hidden_dim > _WIDEST_ROW:
        refuse_model(f"experts with a hidden size above {_WIDEST_ROW}")


def route(experts: RoutedExperts, logits: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """fp32 weights and int32 expert ids, both `[tokens, top k]`."""
    bias = experts.e_score_correction_bias
    kept_groups, groups = _groups(experts)
    weights, ids, _ = torch_npu.npu_moe_gating_top_k(
        # For NaN the operator may name an expert that does not exist. The token itself stays NaN.
        logits.float().nan_to_num(0.0, 0.0, 0.0),
        experts.top_k,
        bias=None if bias is None else bias.float(),
        k_group=kept_groups,
        group_count=groups,
        # With a bias, a group scores its two best experts; without, its best.
        group_select_mode=int(bias is not None),
        norm_type=_NORM_TYPES[experts.scoring_func],
        routed_scaling_factor=experts.routed_scaling_factor,
    )
    if experts.scoring_func == "softmax" and experts.renormalize:
        weights = weights * (experts.routed_scaling_factor / weights.sum(dim=-1, keepdim=True))
    return weights, ids


def sort_by_expert(
    tokens: torch.Tensor,
    ids: torch.Tensor,
    experts: int,
    local: list[int],
    in_int8: bool,
    scales: torch.Tensor | None = None,
    rows: int | None = None,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor]:
    """For the experts in `[first, end)`: rows, each choice's row or -1, counts and scales.

    Tokens that come with `scales` are int8 already. Every choice gets room for a row, unless the
    caller has counted the `rows` that these experts get.
    """
    return torch_npu.npu_moe_init_routing_v2(
        tokens.contiguous(),
        ids,
        scale=scales,
        active_num=rows or ids.numel(),
        expert_num=experts,
        expert_tokens_num_type=COUNTS,
        expert_tokens_num_flag=True,
        quant_mode=1 if in_int8 and scales is None else -1,
        active_expert_range=local,
    )


def sum_by_token(
    rows: torch.Tensor, row_of_choice: torch.Tensor, weights: torch.Tensor | None
) -> torch.Tensor:
    """Without weights a token has one choice, so this only undoes the sort."""
    weights = None if weights is None else weights.to(rows.dtype)
    return torch_npu.npu_moe_finalize_routing(
        rows[None], None, None, None, weights, row_of_choice, None, _BY_TOKEN_WITH_GAPS
    )


def first_experts(experts: int, ranks: int) -> list[int]:
    """Each rank's first expert, followed by the total.

    Lower ranks take one each of any remainder.
    """
    even, extra = divmod(experts, ranks)
    return [rank * even + min(rank, extra) for rank in range(ranks + 1)]


def _groups(experts: RoutedExperts) -> tuple[int, int]:
    if not experts.use_grouped_topk:
        return 1, 1
    return experts.topk_group or 1, experts.num_expert_group or 1
