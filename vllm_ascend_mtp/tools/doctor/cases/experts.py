"""Choosing experts, and running those on this rank."""

import math

import torch
import torch.nn.functional as F
import torch_npu
from torch import Tensor

from vllm_ascend_mtp.tools.doctor.case import Case, Inputs, Outputs, half

TOKENS, EXPERTS, TOP_K = 8, 16, 4
_GROUPS, _KEPT_GROUPS, _SCALING = 4, 2, 2.5


def _gating(name: str, sigmoid: bool, groups: int, kept: int) -> Case:
    def inputs(_: int) -> Inputs:
        logits = {"logits": torch.randn(TOKENS, EXPERTS)}
        return logits | ({"bias": 0.3 * torch.randn(EXPERTS)} if sigmoid else {})

    def run(logits: Tensor, bias: Tensor | None = None) -> Outputs:
        weights, ids, _ = torch_npu.npu_moe_gating_top_k(
            logits,
            TOP_K,
            bias=bias,
            k_group=kept,
            group_count=groups,
            group_select_mode=int(sigmoid),
            norm_type=int(sigmoid),
            routed_scaling_factor=_SCALING,
        )
        # By expert, since the order of a token's choices does not matter.
        return torch.zeros_like(logits).scatter(1, ids.long(), weights)

    def reference(logits: Tensor, bias: Tensor | float = 0) -> Outputs:
        scores = logits.sigmoid() if sigmoid else logits.softmax(-1)
        ranked = (scores + bias).unflatten(1, (groups, -1))
        merit = ranked.topk(2 if sigmoid else 1).values.sum(-1)
        dropped = merit < merit.topk(kept).values[:, -1:]
        ranked = ranked.masked_fill(dropped[..., None], -math.inf).flatten(1)
        weights = scores * (ranked >= ranked.topk(TOP_K).values[:, -1:])
        return _SCALING * (F.normalize(weights, p=1) if sigmoid else weights)

    return Case(f"expert choice, {name}", inputs, run, reference)


def routed_tokens(hidden: int) -> Inputs:
    """With one square matrix for each expert."""
    return {
        "tokens": half(TOKENS, hidden),
        "ids": torch.rand(TOKENS, EXPERTS).topk(TOP_K).indices.int(),
        "weights": torch.rand(TOKENS, TOP_K),
        "matrices": half(EXPERTS, hidden, hidden),
    }


def multiply_by_expert(rows: Tensor, matrices: Tensor, counts: Tensor) -> Tensor:
    return torch_npu.npu_grouped_matmul(
        [rows],
        [matrices.transpose(1, 2)],
        group_list=counts,
        split_item=2,
        group_type=0,
        group_list_type=int(len(matrices) > 1),
    )[0]


def weighted_sum(tokens: Tensor, ids: Tensor, weights: Tensor, matrices: Tensor) -> Tensor:
    every_expert = torch.einsum("th,eoh->teo", tokens, matrices)
    shares = torch.zeros(len(tokens), len(matrices)).scatter(1, ids.long(), weights)
    return torch.einsum("teo,te->to", every_expert, shares)


def _local_experts(name: str, first: int, end: int) -> Case:
    def run(tokens: Tensor, ids: Tensor, weights: Tensor, matrices: Tensor) -> Outputs:
        rows, row_of_choice, counts, _ = torch_npu.npu_moe_init_routing_v2(
            tokens,
            ids,
            active_num=TOKENS * TOP_K,
            expert_num=EXPERTS,
            expert_tokens_num_type=1,
            expert_tokens_num_flag=True,
            active_expert_range=[first, end],
        )
        out = multiply_by_expert(rows, matrices[first:end], counts)
        return torch_npu.npu_moe_finalize_routing(
            out[None], None, None, None, weights.to(out.dtype), row_of_choice, None, 3
        )

    def reference(tokens: Tensor, ids: Tensor, weights: Tensor, matrices: Tensor) -> Outputs:
        """A choice of another rank's expert has row -1, and must add nothing."""
        return weighted_sum(tokens, ids, weights * ((first <= ids) & (ids < end)), matrices)

    return Case(f"experts, {name}", lambda _: routed_tokens(128), run, reference)


CASES = [
    _gating("sigmoid with bias and groups", True, _GROUPS, _KEPT_GROUPS),
    _gating("softmax with groups", False, _GROUPS, _KEPT_GROUPS),
    _gating("softmax", False, 1, 1),
    _local_experts("all on this rank", 0, EXPERTS),
    _local_experts("some on this rank", 4, 12),
    _local_experts("one on this rank", 5, 6),
]
