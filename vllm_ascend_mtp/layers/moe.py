"""A mixture of experts on the routing and grouped-matmul operators."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
import torch_npu
from vllm.distributed import get_dp_group, get_ep_group, get_pcp_group
from vllm.distributed.parallel_state import GroupCoordinator
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner

from vllm_ascend_mtp.layers.exchange import MoeShape, can_dispatch, dispatch_group_name, is_a3
from vllm_ascend_mtp.layers.routing import check_routing, route
from vllm_ascend_mtp.support import refuse_model

_COUNTS = 1
"""The operators' code for "tokens per expert", as against a running sum."""
_BY_TOKEN = 2
"""The order of `npu_moe_finalize_routing`'s indices that `npu_moe_init_routing_v2` produces."""


class AscendMoERunner(MoERunner):
    """vLLM still scales the result, adds the shared experts' and sums over the TP ranks."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        config, experts = self.moe_config, self.routed_experts
        check_routing(experts)
        if config.activation.value != "silu" or config.has_bias or experts.swiglu_limit:
            refuse_model("experts other than plain SwiGLU")
        if experts.apply_router_weight_on_input or self._fse_fuse_gate:
            refuse_model("routing weights that do not apply to the experts' outputs")
        self._chip = torch_npu.npu.get_device_name()
        self._shape = MoeShape(
            config.ep_size, config.num_experts, config.experts_per_token, config.hidden_dim
        )
        # Lower ranks take one more expert each where the ranks do not divide them.
        even, extra = divmod(config.num_experts, config.ep_size)
        first = config.ep_rank * even + min(config.ep_rank, extra)
        self._local_experts = [first, first + config.num_local_experts]
        self._token_holders = self._groups_with_other_tokens()
        holders = math.prod(group.world_size for group in self._token_holders)
        every_rank_differs = config.use_ep and holders == config.ep_size
        self._dispatch_group = dispatch_group_name() if every_rank_differs else None

    def warm_up_dispatch(self, max_tokens: int) -> None:
        """Send the largest batch that takes the fused route, which no other warm-up need hit."""
        fitting = [n for n in range(1, max_tokens + 1) if self._dispatches(n)]
        if fitting:
            tokens = self.routed_experts.w2_weight.new_zeros(fitting[-1], self._shape.hidden)
            self._dispatch_and_combine(tokens, tokens.new_zeros(len(tokens), self._shape.experts))

    def _dispatches(self, tokens: int) -> bool:
        return self._dispatch_group is not None and can_dispatch(self._chip, self._shape, tokens)

    def _groups_with_other_tokens(self) -> list[GroupCoordinator]:
        if self.moe_config.is_sequence_parallel:
            return [get_ep_group()]
        return [group for group in (get_pcp_group(), get_dp_group()) if group.world_size > 1]

    def _select_forward(self) -> Callable[..., Any]:
        return self._run

    def _run(
        self, tokens: torch.Tensor, router_logits: torch.Tensor, shared_input: torch.Tensor, *_: Any
    ) -> torch.Tensor | tuple[torch.Tensor, torch.Tensor]:
        if self.gate is not None:
            router_logits = self.gate(tokens)[0]
        if self._token_holders:
            routed = self._run_across_ranks(tokens, router_logits)
        else:
            routed = self._run_local_experts(tokens, router_logits)
        if self._shared_experts is None:
            return routed
        return self._shared_experts._layer(shared_input), routed

    def _run_across_ranks(self, tokens: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
        own = padded = len(tokens)
        if (across := get_forward_context().dp_metadata) is not None:
            padded = -(-int(across.num_tokens_across_dp_cpu.max()) // self.moe_config.sp_size)
        if padded > own:
            tokens, logits = (F.pad(part, (0, 0, 0, padded - own)) for part in (tokens, logits))
        if self._dispatches(padded):
            return self._dispatch_and_combine(tokens, logits)[:own]
        for group in self._token_holders:
            tokens, logits = group.all_gather(tokens, dim=0), group.all_gather(logits, dim=0)
        out = self._run_local_experts(tokens, logits)
        for group in reversed(self._token_holders):
            out = group.reduce_scatter(out, dim=0)
        return out[:own]

    def _run_local_experts(self, tokens: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
        weights, ids = route(self.routed_experts, logits)
        rows, row_of_choice, counts, _ = torch_npu.npu_moe_init_routing_v2(
            tokens.contiguous(),
            ids,
            active_num=ids.numel(),
            expert_num=self._shape.experts,
            expert_tokens_num_type=_COUNTS,
            expert_tokens_num_flag=True,
            active_expert_range=self._local_experts,
        )
        out = self._swiglu_by_expert(rows, counts)
        return torch_npu.npu_moe_finalize_routing(
            out, None, None, None, weights.to(out.dtype), row_of_choice, ids, _BY_TOKEN
        )

    def _dispatch_and_combine(self, tokens: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
        weights, ids = route(self.routed_experts, logits)
        layout = (
            self._dispatch_group,
            self._shape.ranks,
            self.moe_config.ep_rank,
            self._shape.experts,
        )
        # A2 weighs the experts' outputs by what dispatch carried along; A3 has no use for that.
        carried = None if is_a3(self._chip) else weights
        rows, _, assist, counts, sent, _, scales = torch_npu.npu_moe_distribute_dispatch_v2(
            tokens.contiguous(), ids, *layout, expert_scales=carried, expert_token_nums_type=_COUNTS
        )
        out = self._swiglu_by_expert(rows, counts)
        return torch_npu.npu_moe_distribute_combine_v2(
            out,
            ids,
            assist,
            sent,
            weights,
            *layout,
            expand_scales=None if carried is None else scales,
        )

    def _swiglu_by_expert(self, rows: torch.Tensor, counts: torch.Tensor) -> torch.Tensor:
        def multiply(inputs: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
            return torch_npu.npu_grouped_matmul(
                [inputs],
                [weight.transpose(1, 2)],
                group_list=counts,
                split_item=2,
                group_type=0,
                # The operator wants a running sum for one expert, and there it equals the count.
                group_list_type=_COUNTS if len(counts) > 1 else 0,
            )[0]

        experts = self.routed_experts
        return multiply(torch_npu.npu_swiglu(multiply(rows, experts.w13_weight)), experts.w2_weight)
