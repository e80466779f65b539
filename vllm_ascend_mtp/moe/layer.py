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
from vllm.utils.math_utils import cdiv

from vllm_ascend_mtp.balance import tally
from vllm_ascend_mtp.config.forms import Form, withdrawn
from vllm_ascend_mtp.config.refusals import refuse_model
from vllm_ascend_mtp.config.settings import Settings
from vllm_ascend_mtp.graphs.sizes import largest_graph_tokens
from vllm_ascend_mtp.graphs.streams import side_by_side
from vllm_ascend_mtp.moe.all_to_all import AllToAll, Stages, to_the_end
from vllm_ascend_mtp.moe.exchange import Dispatch, dispatch_group_name, is_a3
from vllm_ascend_mtp.moe.experts import COUNTS, Experts, matrices
from vllm_ascend_mtp.moe.gather import Gather
from vllm_ascend_mtp.moe.routing import check_routing, route
from vllm_ascend_mtp.moe.shared_expert import is_fusable, run_fused

logger = init_logger("vllm.ascend_mtp")


class AscendMoERunner(MoERunner):
    """vLLM still reduces over the TP ranks, and adds the shared expert unless combine did."""

    routed_scaling_factor: float

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        config, experts = self.moe_config, self.routed_experts
        check_routing(experts)
        if config.activation.value != "silu" or config.has_bias or experts.swiglu_limit:
            refuse_model("experts other than plain SwiGLU")
        if experts.apply_router_weight_on_input or self._fse_fuse_gate:
            refuse_model("routing weights that do not apply to the experts' outputs")
        # In fp16, vLLM's own scaling guards against overflow.
        if experts.params_dtype != torch.float16:
            experts.routed_scaling_factor *= self.routed_scaling_factor
            self.routed_scaling_factor = 1.0
        self._settings = Settings.of(get_current_vllm_config())
        self._choose_exchanges(get_current_vllm_config())
        shared = self._shared_experts
        self._fuses_shared = shared is not None and is_fusable(shared._layer)

    @override
    def process_weights_after_loading(self) -> None:
        loaded = self.routed_experts
        loaded.fill_further_copies()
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

    @property
    def fewest_sent_tokens(self) -> float:
        """The fewest tokens on a DP rank with which a pass uses the all-to-all."""
        return self._most_gathered * self.moe_config.sp_size + 1

    def in_stages(self, tokens: torch.Tensor) -> Stages[torch.Tensor]:
        """The whole layer, gate and shared expert included. Only an all-to-all yields."""
        if self._most_tokens(tokens) <= self._most_gathered:
            return self(tokens, tokens)
        results = yield from self._send_to_experts(tokens, tokens)
        shared, routed = self._maybe_apply_routed_scale_to_output(*results)
        return routed if shared is None else shared + routed

    def warm_up(self, max_tokens: int) -> None:
        """Sends each exchange's largest message, which the other warm-up steps may not reach."""
        if count := min(max_tokens, self._most_dispatched):
            self._dispatch_and_combine(*self._blank_inputs(count))
        self._run_worst_cases(cdiv(max_tokens, self.moe_config.sp_size))

    def _choose_exchanges(self, config: VllmConfig) -> None:
        """Sets thresholds on the largest token count of any rank, so that all ranks choose alike.

        Counting makes the host wait, so it is used only for passes that are too large for any
        graph.
        """
        moe, setting = self.moe_config, self._settings.prefill_exchange
        gather = self._gather = Gather(self._groups_with_other_tokens(), moe, config)
        in_graphs = cdiv(largest_graph_tokens(config), moe.sp_size)
        longest = in_graphs + cdiv(config.scheduler_config.max_num_batched_tokens, moe.sp_size)
        if (slots := self.routed_experts.slots) is not None:
            slots.reserve(max(longest + gather.ranks, gather.run_tokens * gather.ranks))
        self._most_dispatched, self._combine_adds = 0, False
        self._most_uncounted = self._most_gathered = math.inf
        dispatch = Dispatch.of(config, torch_npu.npu.get_device_name())
        # Ranks that shared a token would each get its whole result, which vLLM would then add up.
        if dispatch and gather.ranks == dispatch.ranks:
            # A pipeline stage runs long passes, so the dispatch buffer is better used as KV cache.
            is_stage = config.parallel_config.pipeline_parallel_size > 1
            if Form.DISPATCH not in withdrawn and not is_stage:
                self._prepare_dispatch(dispatch)
            by_setting = {"auto": dispatch.most_gathered(), "gather": math.inf, "all_to_all": 0}
            most = max(in_graphs, self._most_dispatched, by_setting[setting])
            if most < longest and Form.ALL_TO_ALL not in withdrawn:
                # This group has the same ranks as EP's, and saves another communicator's buffers.
                group = gather.groups[0] if len(gather.groups) == 1 else get_ep_group()
                self._all_to_all = AllToAll(group, dispatch.experts, dispatch.top_k, longest)
                self._most_gathered = longest = int(most)
        elif setting == "all_to_all":
            logger.warning_once(
                '"prefill_exchange" has no effect: an all-to-all needs expert parallelism, and '
                "ranks that each have their own tokens."
            )
        most = max(in_graphs, self._most_dispatched, gather.most_uncounted * (setting != "gather"))
        if gather.is_lean and most < longest:
            self._most_uncounted = most
        self._gathers_leanly = gather.is_lean and min(most, gather.most_unrouted) < longest

    def _prepare_dispatch(self, dispatch: Dispatch) -> None:
        self._most_dispatched, reason = dispatch.limit()
        if self._most_dispatched < dispatch.graph_tokens:
            logger.warning_once(
                "Graphs of %d to %d tokens per rank gather all ranks' tokens, which is slower than "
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
        # If this layer owns the gate, only the tokens are padded and sent, and the gate runs later.
        inputs = (tokens, router_logits) if self.gate is None else (tokens,)
        if self._most_tokens(tokens) > self._most_gathered:
            results = to_the_end(self._send_to_experts(shared_input, *inputs))
            return results[1] if results[0] is None else results

        def routed() -> torch.Tensor:
            if self._gather.groups:
                return self._run_across_ranks(*inputs)
            return self._run_local_experts(*inputs)

        if self._shared_experts is None:
            return routed()
        shared = partial(self._run_shared, shared_input)
        across = get_forward_context().dp_metadata  # With it, the ranks' tokens may need padding.
        if self._combine_adds and across is None and len(tokens) <= self._most_dispatched:
            return self._dispatch_and_combine(*inputs, shared=shared)
        return self._beside(shared, routed)

    def _beside(self, shared: Callable[[], Any], routed: Callable[[], Any]) -> tuple[Any, Any]:
        if self._settings.multistream_overlap_shared_expert:
            return side_by_side(shared, routed)
        return shared(), routed()

    def _run_shared(self, tokens: torch.Tensor) -> torch.Tensor:
        mlp = self._shared_experts._layer
        return run_fused(mlp, tokens) if self._fuses_shared else mlp(tokens)

    def _most_tokens(self, tokens: torch.Tensor) -> int:
        if (across := get_forward_context().dp_metadata) is None:
            return len(tokens)
        return cdiv(int(across.num_tokens_across_dp_cpu.max()), self.moe_config.sp_size)

    def _send_to_experts(
        self, shared_input: torch.Tensor, *inputs: torch.Tensor
    ) -> Stages[tuple[Any, torch.Tensor]]:
        """By all-to-all. Returns the shared expert's results, if any, and the routed ones'."""
        most = self._most_tokens(inputs[0])
        self._profile_worst_cases(most)
        stages = self._all_to_all.run(self._experts, most, inputs[0], *self._route(*inputs))
        next(stages)
        # The shared expert runs while the first rows are in transit.
        shared = None if self._shared_experts is None else self._run_shared(shared_input)
        yield
        return shared, (yield from stages)

    def _run_across_ranks(self, *inputs: torch.Tensor) -> torch.Tensor:
        own, padded = len(inputs[0]), self._most_tokens(inputs[0])
        if padded > own:
            inputs = tuple(F.pad(part, (0, 0, 0, padded - own)) for part in inputs)
        if padded <= self._most_dispatched:
            return self._dispatch_and_combine(*inputs)[:own]
        if padded > self._most_uncounted:
            self._profile_worst_cases(padded)
        return self._gather_and_scatter(*inputs)[:own]

    def _gather_and_scatter(self, *inputs: torch.Tensor, fullest: bool = False) -> torch.Tensor:
        gather, tokens = self._gather, inputs[0]
        counted = len(tokens) > self._most_uncounted
        if len(tokens) <= gather.most_unrouted and not counted:
            return gather.run(self._run_local_experts, *inputs)
        routed = *self._route(*inputs), tokens
        return gather.run_routed(self._experts, *routed, counted=counted, fullest=fullest)

    def _profile_worst_cases(self, count: int) -> None:
        """The profile's tokens all choose the same experts, so it would miss most ranks' peak."""
        if get_forward_context().attn_metadata is None:
            self._run_worst_cases(count)

    def _run_worst_cases(self, count: int) -> None:
        """Runs each exchange that an eager pass of up to `count` tokens per rank may use."""
        if count > self._most_gathered:
            # This stands in for the results of the shared expert and of earlier rounds.
            results = self._blank_inputs(2 * count)[0]
            passes = 2 if self._settings.micro_batch_prefill_tokens else 1
            self._all_to_all.run_fullest(self._experts, results, passes)
            count = int(self._most_gathered)
        if self._gather.groups and count > self._most_dispatched:
            self._gather_and_scatter(*self._blank_inputs(count), fullest=True)

    def _blank_inputs(self, count: int) -> tuple[torch.Tensor, ...]:
        config, experts = self.moe_config, self.routed_experts
        tokens = experts.w2_weight.new_zeros(count, config.hidden_dim, dtype=experts.params_dtype)
        logits = tokens.new_zeros(count, config.num_logical_experts)
        return (tokens, logits)[: 1 + (self.gate is None)]

    def _route(
        self, tokens: torch.Tensor, *logits: torch.Tensor, gathered: bool = False
    ) -> tuple[torch.Tensor, ...]:
        """Weights and slots. Every rank must choose the same slots for `gathered` tokens."""
        weights, ids = route(self.routed_experts, (logits or self.gate(tokens))[0])
        if (slots := self.routed_experts.slots) is not None:
            place = self._gather.place
            ids = slots.choose(ids, 0 if gathered else place)
            tally.note(slots.layer, ids[len(ids) // self._gather.ranks * place * gathered :])
        return weights, ids

    def _run_local_experts(self, tokens: torch.Tensor, *logits: torch.Tensor) -> torch.Tensor:
        choices = self._route(tokens, *logits, gathered=True)
        return self._gather.run_local(self._experts, *choices, tokens)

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
        # A2's combine takes the routing weights from dispatch. A3's does not need them.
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
