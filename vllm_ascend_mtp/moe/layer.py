"""A mixture of experts on the routing and grouped-matmul operators."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
import torch_npu
from vllm.config import get_current_vllm_config
from vllm.distributed import get_dp_group, get_ep_group, get_pcp_group
from vllm.distributed.parallel_state import GroupCoordinator
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner

from vllm_ascend_mtp.config.forms import Form, withdrawn
from vllm_ascend_mtp.config.refusals import refuse_model
from vllm_ascend_mtp.config.settings import Settings
from vllm_ascend_mtp.moe.exchange import MoeShape, can_dispatch, dispatch_group_name, is_a3
from vllm_ascend_mtp.moe.experts import COUNTS, Experts, matrices
from vllm_ascend_mtp.moe.routing import check_routing, route
from vllm_ascend_mtp.moe.shared_expert import is_fusable, run_fused, side_by_side

MOST_GATHERED_TOKENS = 16384
"""From all ranks at a time. It bounds the workspace, and still gives an expert hundreds of rows."""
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
        self._gathered_run = max(MOST_GATHERED_TOKENS // holders, 1)
        every_rank_differs = config.use_ep and holders == config.ep_size
        may_dispatch = every_rank_differs and Form.DISPATCH not in withdrawn
        self._dispatch_group = dispatch_group_name() if may_dispatch else None
        self._settings = Settings.of(get_current_vllm_config())
        shared = self._shared_experts
        self._fuses_shared = shared is not None and is_fusable(shared._layer)

    def process_weights_after_loading(self) -> None:
        loaded = self.routed_experts
        up, down = (
            matrices(
                getattr(loaded, f"{name}_weight"),
                getattr(loaded, f"{name}_weight_scale", None),
                loaded.params_dtype,
                self._settings.weight_nz_mode,
            )
            for name in ("w13", "w2")
        )
        self._experts = Experts(up, down)

    def warm_up_dispatch(self, max_tokens: int) -> None:
        """Send the largest batch that takes the fused route, which no other warm-up need hit."""
        fitting = [n for n in range(1, max_tokens + 1) if self._dispatches(n)]
        if fitting:
            shape, experts = (fitting[-1], self._shape.hidden), self.routed_experts
            tokens = experts.w2_weight.new_zeros(shape, dtype=experts.params_dtype)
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
        def routed() -> torch.Tensor:
            logits = router_logits if self.gate is None else self.gate(tokens)[0]
            if self._token_holders:
                return self._run_across_ranks(tokens, logits)
            return self._run_local_experts(tokens, logits)

        def shared() -> torch.Tensor:
            mlp = self._shared_experts._layer
            return run_fused(mlp, shared_input) if self._fuses_shared else mlp(shared_input)

        if self._shared_experts is None:
            return routed()
        if self._settings.multistream_overlap_shared_expert:
            return side_by_side(shared, routed)
        return shared(), routed()

    def _run_across_ranks(self, tokens: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
        own = padded = len(tokens)
        if (across := get_forward_context().dp_metadata) is not None:
            padded = -(-int(across.num_tokens_across_dp_cpu.max()) // self.moe_config.sp_size)
        if padded > own:
            tokens, logits = (F.pad(part, (0, 0, 0, padded - own)) for part in (tokens, logits))
        if self._dispatches(padded):
            return self._dispatch_and_combine(tokens, logits)[:own]
        if padded <= self._gathered_run:
            return self._gather_and_scatter(tokens, logits)[:own]
        runs = tokens.split(self._gathered_run), logits.split(self._gathered_run)
        return torch.cat(list(map(self._gather_and_scatter, *runs)))[:own]

    def _gather_and_scatter(self, tokens: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
        for group in self._token_holders:
            tokens, logits = group.all_gather(tokens, dim=0), group.all_gather(logits, dim=0)
        out = self._run_local_experts(tokens, logits)
        for group in reversed(self._token_holders):
            out = group.reduce_scatter(out, dim=0)
        return out

    def _run_local_experts(self, tokens: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
        weights, ids = route(self.routed_experts, logits)
        rows, row_of_choice, counts, row_scales = torch_npu.npu_moe_init_routing_v2(
            tokens.contiguous(),
            ids,
            active_num=ids.numel(),
            expert_num=self._shape.experts,
            expert_tokens_num_type=COUNTS,
            expert_tokens_num_flag=True,
            quant_mode=1 if self._experts.up.takes_int8 else -1,
            active_expert_range=self._local_experts,
        )
        out = self._experts(rows, row_scales, counts)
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
        rows, row_scales, assist, counts, sent, _, scales = (
            torch_npu.npu_moe_distribute_dispatch_v2(
                tokens.contiguous(),
                ids,
                *layout,
                expert_scales=carried,
                quant_mode=2 if self._experts.up.takes_int8 else 0,
                expert_token_nums_type=COUNTS,
            )
        )
        out = self._experts(rows, row_scales, counts)
        return torch_npu.npu_moe_distribute_combine_v2(
            out,
            ids,
            assist,
            sent,
            weights,
            *layout,
            expand_scales=None if carried is None else scales,
        )
