"""Choosing experts, and running those on this rank."""

import math
from dataclasses import replace
from typing import Any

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


def routed_tokens(hidden: int, tokens: int = TOKENS) -> Inputs:
    """With one square matrix for each expert."""
    return {
        "tokens": half(tokens, hidden),
        "ids": torch.rand(tokens, EXPERTS).topk(TOP_K).indices.int(),
        "weights": torch.rand(tokens, TOP_K),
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


def sort_rows(
    tokens: Tensor, ids: Tensor, experts: int, **options: Any
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    counted = {"active_num": ids.numel(), "expert_tokens_num_type": 1}
    return torch_npu.npu_moe_init_routing_v2(
        tokens, ids, expert_num=experts, expert_tokens_num_flag=True, **counted | options
    )


def sum_rows(rows: Tensor, places: Tensor, weights: Tensor | None = None) -> Tensor:
    weights = None if weights is None else weights.to(rows.dtype)
    return torch_npu.npu_moe_finalize_routing(
        rows[None], None, None, None, weights, places, None, 3
    )


def _local_experts(
    name: str, first: int, end: int, int8: bool = False, counted: bool = False
) -> Case:
    def run(tokens: Tensor, ids: Tensor, weights: Tensor, matrices: Tensor) -> Outputs:
        options: dict[str, Any] = {"active_expert_range": [first, end]}
        if int8:
            tokens, options["scale"] = torch_npu.npu_dynamic_quant(tokens)
        if counted:
            options["active_num"] = int(((ids >= first) & (ids < end)).sum(dtype=torch.int32))
        rows, row_of_choice, counts, scales = sort_rows(tokens, ids, EXPERTS, **options)
        if int8:
            rows = (rows * scales[:, None]).to(matrices.dtype)
        out = multiply_by_expert(rows, matrices[first:end], counts)
        return sum_rows(out, row_of_choice, weights)

    def reference(tokens: Tensor, ids: Tensor, weights: Tensor, matrices: Tensor) -> Outputs:
        """A choice of another rank's expert has row -1, and must add nothing."""
        return weighted_sum(tokens, ids, weights * ((first <= ids) & (ids < end)), matrices)

    # From 256 tokens on, another kernel sorts rows that it need not quantize.
    tokens = 320 if int8 or counted else TOKENS
    case = Case(f"experts, {name}", lambda _: routed_tokens(128, tokens), run, reference)
    return replace(case, graphs=() if counted else case.graphs, rounds_to_int8=int8)


CASES = [
    _gating("sigmoid with bias and groups", True, _GROUPS, _KEPT_GROUPS),
    _gating("softmax with groups", False, _GROUPS, _KEPT_GROUPS),
    _gating("softmax", False, 1, 1),
    _local_experts("all on this rank", 0, EXPERTS),
    _local_experts("some on this rank", 4, 12),
    _local_experts("one on this rank", 5, 6),
    _local_experts("gathered in int8", 4, 8, int8=True),
    _local_experts("counted", 4, 8, counted=True),
    _local_experts("counted and gathered in int8", 4, 8, int8=True, counted=True),
]
