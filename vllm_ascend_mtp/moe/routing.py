"""Which experts each token goes to, and with what weight."""

from __future__ import annotations

import torch
import torch_npu
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts

from vllm_ascend_mtp.config.refusals import refuse_model

_NORM_TYPES = {"softmax": 0, "sigmoid": 1}


def check_routing(experts: RoutedExperts) -> None:
    if experts.custom_routing_function is not None or experts.scoring_func not in _NORM_TYPES:
        refuse_model("its own way of routing tokens to experts")
    if experts.scoring_func == "sigmoid" and not experts.renormalize:
        refuse_model("sigmoid routing weights that are not renormalised")
    if experts.global_num_experts <= 2 * _groups(experts)[1]:
        refuse_model("fewer than 3 experts in a routing group")


def route(experts: RoutedExperts, logits: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """fp32 weights and int32 expert ids, both `[tokens, top k]`."""
    bias = experts.e_score_correction_bias
    kept_groups, groups = _groups(experts)
    weights, ids, _ = torch_npu.npu_moe_gating_top_k(
        logits.float(),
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


def _groups(experts: RoutedExperts) -> tuple[int, int]:
    if not experts.use_grouped_topk:
        return 1, 1
    return experts.topk_group or 1, experts.num_expert_group or 1
