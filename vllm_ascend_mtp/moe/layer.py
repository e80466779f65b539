"""A mixture of experts on the routing and grouped-matmul operators."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
import torch_npu
from typing_extensions import override
from vllm.config import VllmConfig, get_current_vllm_config
from vllm.distributed import get_dp_group, get_ep_group, get_pcp_group
from vllm.distributed.parallel_state import GroupCoordinator
from vllm.forward_context import get_forward_context
from vllm.logger import init_logger
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner

from vllm_ascend_mtp.config.forms import Form, withdrawn
from vllm_ascend_mtp.config.refusals import refuse_model
from vllm_ascend_mtp.config.settings import Settings
from vllm_ascend_mtp.graphs.streams import side_by_side
from vllm_ascend_mtp.moe.exchange import Dispatch, dispatch_group_name, is_a3
from vllm_ascend_mtp.moe.experts import COUNTS, Experts, matrices
from vllm_ascend_mtp.moe.routing import check_routing, route, sort_by_expert, sum_by_token
from vllm_ascend_mtp.moe.shared_expert import is_fusable, run_fused

logger = init_logger("vllm.ascend_mtp")

MOST_GATHERED_TOKENS = 16384
"""From all ranks at a time. It bounds the workspace, and still gives an expert hundreds of rows."""


class AscendMoERunner(MoERunner):
    """vLLM still sums over the TP ranks, and adds a shared expert that combine has not."""

    routed_scaling_factor: float

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        config, experts = self.moe_config, self.routed_experts
        check_routing(experts)
        if config.activation.value != "silu" or config.has_bias or experts.swiglu_limit:
            refuse_model("experts other than plain SwiGLU")
        if experts.apply_router_weight_on_input or self._fse_fuse_gate:
            refuse_model("routing weights that do not apply to the experts' outputs")
        if (
            experts.params_dtype != torch.float16
        ):  # There vLLM's own scaling guards against overflow.
            experts.routed_scaling_factor *= self.routed_scaling_factor
            self.routed_scaling_factor = 1.0
        # Lower ranks take one more expert each where the ranks do not divide them.
        even, extra = divmod(config.num_experts, config.ep_size)
        first = config.ep_rank * even + min(config.ep_rank, extra)
        self._local_experts = [first, first + config.num_local_experts]
        self._token_holders = self._groups_with_other_tokens()
        holders = math.prod(group.world_size for group in self._token_holders)
        self._gathered_run = max(_gathered_at_once(get_current_vllm_config()) // holders, 1)
        self._most_dispatched, self._combine_adds = 0, False
        dispatch = Dispatch.of(get_current_vllm_config(), torch_npu.npu.get_device_name())
        # Ranks that shared a token would each get its whole result, which vLLM would then add up.
        if dispatch and holders == dispatch.ranks and Form.DISPATCH not in withdrawn:
            self._prepare_dispatch(dispatch)
        self._settings = Settings.of(get_current_vllm_config())
        shared = self._shared_experts
        self._fuses_shared = shared is not None and is_fusable(shared._layer)

    @override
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

    def warm_up(self, max_tokens: int) -> None:
        """Send the largest batch that takes the fused route, which no other warm-up need hit."""
        if count := min(max_tokens, self._most_dispatched):
            config, experts = self.moe_config, self.routed_experts
            tokens = experts.w2_weight.new_zeros(
                count, config.hidden_dim, dtype=experts.params_dtype
            )
            self._dispatch_and_combine(tokens, tokens.new_zeros(count, config.num_experts))

    def _prepare_dispatch(self, dispatch: Dispatch) -> None:
        self._most_dispatched, reason = dispatch.limit()
        if self._most_dispatched < dispatch.graph_tokens:
            logger.warning_once(
                "Graphs of %d to %d tokens a rank gather all ranks' tokens, which is slower than "
                "dispatching them to their experts: %s.",
                self._most_dispatched + 1,
                dispatch.graph_tokens,
                reason,
            )
        if self._most_dispatched:
            rank, self._algorithm = self.moe_config.ep_rank, dispatch.algorithm
            self._layout = dispatch_group_name(), dispatch.ranks, rank, dispatch.experts
            # Only A3's combine takes the shared expert's rows, and it adds them unscaled.
            fits = is_a3(dispatch.chip) and self.routed_scaling_factor == 1
            self._combine_adds = fits and Form.SHARED_IN_COMBINE not in withdrawn

    def _groups_with_other_tokens(self) -> list[GroupCoordinator]:
        if self.moe_config.is_sequence_parallel:
            return [get_ep_group()]
        return [group for group in (get_pcp_group(), get_dp_group()) if group.world_size > 1]

    @override
    def _select_forward(self) -> Callable[..., Any]:
        return self._run

    def _run(
        self, tokens: torch.Tensor, router_logits: torch.Tensor, shared_input: torch.Tensor, *_: Any
    ) -> torch.Tensor | tuple[torch.Tensor, torch.Tensor]:
        def routed() -> torch.Tensor:
            if self._token_holders:
                return self._run_across_ranks(*inputs)
            return self._run_local_experts(*inputs)

        def shared() -> torch.Tensor:
            mlp = self._shared_experts._layer
            return run_fused(mlp, shared_input) if self._fuses_shared else mlp(shared_input)

        # Where the gate is ours, only the tokens are padded and travel, and it runs after.
        inputs = (tokens, router_logits) if self.gate is None else (tokens,)
        if self._shared_experts is None:
            return routed()
        across = get_forward_context().dp_metadata  # With it, the ranks' tokens may need padding.
        if self._combine_adds and across is None and len(tokens) <= self._most_dispatched:
            return self._dispatch_and_combine(*inputs, shared=shared)
        return self._beside(shared, routed)

    def _beside(self, shared: Callable[[], Any], routed: Callable[[], Any]) -> tuple[Any, Any]:
        if self._settings.multistream_overlap_shared_expert:
            return side_by_side(shared, routed)
        return shared(), routed()

    def _run_across_ranks(self, *inputs: torch.Tensor) -> torch.Tensor:
        own = padded = len(inputs[0])
        if (across := get_forward_context().dp_metadata) is not None:
            padded = -(-int(across.num_tokens_across_dp_cpu.max()) // self.moe_config.sp_size)
        if padded > own:
            inputs = tuple(F.pad(part, (0, 0, 0, padded - own)) for part in inputs)
        if padded <= self._most_dispatched:
            return self._dispatch_and_combine(*inputs)[:own]
        if padded <= self._gathered_run:
            return self._gather_and_scatter(self._run_local_experts, *inputs)[:own]
        # Routed once, where they are, and not by every rank in every run.
        routed = inputs[0], *self._route(*inputs)
        # Not evenly: the longest step, which the memory profile runs, must have the longest run.
        runs = zip(*(part.split(self._gathered_run) for part in routed), strict=True)
        return torch.cat([self._gather_and_scatter(self._run_routed, *run) for run in runs])[:own]

    def _gather_and_scatter(
        self, run_experts: Callable[..., torch.Tensor], *inputs: torch.Tensor
    ) -> torch.Tensor:
        for group in self._token_holders:
            inputs = tuple(group.all_gather(part, dim=0) for part in inputs)
        out = run_experts(*inputs)
        for group in reversed(self._token_holders):
            out = group.reduce_scatter(out, dim=0)
        return out

    def _route(self, tokens: torch.Tensor, *logits: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return route(self.routed_experts, (logits or self.gate(tokens))[0])

    def _run_local_experts(self, tokens: torch.Tensor, *logits: torch.Tensor) -> torch.Tensor:
        return self._run_routed(tokens, *self._route(tokens, *logits))

    def _run_routed(
        self, tokens: torch.Tensor, weights: torch.Tensor, ids: torch.Tensor
    ) -> torch.Tensor:
        rows, row_of_choice, counts, row_scales = sort_by_expert(
            tokens,
            ids,
            self.moe_config.num_experts,
            self._local_experts,
            self._experts.up.takes_int8,
        )
        return sum_by_token(self._experts(rows, row_scales, counts), row_of_choice, weights)

    def _dispatch_and_combine(
        self, *inputs: torch.Tensor, shared: Callable[[], torch.Tensor] | None = None
    ) -> torch.Tensor:
        if shared is None:
            return self._dispatch(*inputs)()
        rows, combine = self._beside(shared, partial(self._dispatch, *inputs))
        return combine(shared_expert_x=rows)

    def _dispatch(self, tokens: torch.Tensor, *logits: torch.Tensor) -> Callable[..., torch.Tensor]:
        """Runs the experts where they are. Returns the call that brings their results back."""
        weights, ids = self._route(tokens, *logits)
        # A2 weighs the experts' outputs by what dispatch carried along; A3 has no use for that.
        on_a2 = bool(self._algorithm)
        rows, row_scales, assist, counts, sent, _, scales = (
            torch_npu.npu_moe_distribute_dispatch_v2(
                tokens.contiguous(),
                ids,
                *self._layout,
                expert_scales=weights if on_a2 else None,
                quant_mode=2 if self._experts.up.takes_int8 else 0,
                expert_token_nums_type=COUNTS,
                comm_alg=self._algorithm,
            )
        )
        return partial(
            torch_npu.npu_moe_distribute_combine_v2,
            self._experts(rows, row_scales, counts),
            ids,
            assist,
            sent,
            weights,
            *self._layout,
            expand_scales=scales if on_a2 else None,
            comm_alg=self._algorithm,
        )


def _gathered_at_once(config: VllmConfig) -> int:
    """Steps that take several runs anyway take short ones, which leaves the cache 2 GiB more."""
    ranks, tokens = (
        config.parallel_config.data_parallel_size,
        config.scheduler_config.max_num_batched_tokens,
    )
    run = MOST_GATHERED_TOKENS // (1 if ranks * tokens <= MOST_GATHERED_TOKENS else 2)
    return run + run // 8  # A step's rows come on top of its prompts' tokens.
