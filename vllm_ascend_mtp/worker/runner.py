"""vLLM's model runner. It keeps the requests' state, and our pipeline runs the steps."""

from __future__ import annotations

import copy
from types import SimpleNamespace
from typing import Any

import torch
from typing_extensions import override
from vllm.config import VllmConfig
from vllm.distributed.kv_transfer import get_kv_transfer_group, has_kv_transfer_group
from vllm.utils.mem_utils import DeviceMemoryProfiler
from vllm.v1.core.sched.output import GrammarOutput, SchedulerOutput
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.worker.gpu.async_utils import AsyncOutput
from vllm.v1.worker.gpu.model_runner import GPUModelRunner

from vllm_ascend_mtp.attention.builder import cache_shard
from vllm_ascend_mtp.attention.fused import causal_mask
from vllm_ascend_mtp.attention.visibility import Visibility
from vllm_ascend_mtp.balance.balancer import Balancer
from vllm_ascend_mtp.compat.pcp import UncheckedPcpManager
from vllm_ascend_mtp.compat.zeroer import ZEROED_AT_A_TIME, BlockZeroer
from vllm_ascend_mtp.config.model_traits import is_recurrent, is_sparse
from vllm_ascend_mtp.config.recurrent import attention_block_size
from vllm_ascend_mtp.config.refusals import refuse_model
from vllm_ascend_mtp.config.settings import Settings
from vllm_ascend_mtp.graphs.sizes import largest_graph_tokens
from vllm_ascend_mtp.step.context import StepContext
from vllm_ascend_mtp.step.drafters.medusa import HeadSpeculator
from vllm_ascend_mtp.step.forward import PagedCache
from vllm_ascend_mtp.step.link import StageLink
from vllm_ascend_mtp.step.output import start_copy
from vllm_ascend_mtp.step.pipeline import Pipeline, Step
from vllm_ascend_mtp.step.recurrent import RecurrentStates
from vllm_ascend_mtp.step.sampling import GREEDY
from vllm_ascend_mtp.worker import warmup
from vllm_ascend_mtp.worker.ledger import StepLedger


class AscendRunner(GPUModelRunner):
    pipeline: Pipeline

    @override
    def __init__(self, vllm_config: VllmConfig, device: torch.device) -> None:
        super().__init__(vllm_config, device)
        self.pcp_manager = None
        # The plugin's balancer replaces it.
        self.eplb.parallel_config = SimpleNamespace(enable_eplb=False)
        self.balancer: Balancer | None = None
        # On a separate stream, the copy could still be reading when the next step writes.
        self.output_copy_stream = self.main_stream
        # CANN would scatter int64 on the AI CPU.
        self.req_states.draft_tokens = self.req_states.draft_tokens.int()
        self.ledger = StepLedger(self.parallel_config, lambda: self.pipeline)
        self._started: tuple[Step, SchedulerOutput] | None = None

    @property
    @override
    def pcp_manager_cls(self) -> type[UncheckedPcpManager]:
        return UncheckedPcpManager

    @override
    def load_model(self, *args: Any, **kwargs: Any) -> None:
        super().load_model(*args, **kwargs)
        if isinstance(self.speculator, HeadSpeculator):
            with DeviceMemoryProfiler() as head:
                self.speculator.load_model(self.model)
            self.model_memory_usage += head.consumed_memory
        if self.parallel_config.enable_eplb:
            self.balancer = Balancer(self.vllm_config, self.device)
        causal_mask(self.device)
        specs = (layer.spec for layer in self.get_kv_cache_layer_configs().values())
        block = sum(spec.page_size_bytes for spec in specs if spec.has_layer_views)
        block //= self.dtype.itemsize * self._block_split
        self._zeros = torch.zeros(ZEROED_AT_A_TIME * block, dtype=self.dtype, device=self.device)
        self._context = StepContext(
            self.vllm_config,
            self.device,
            self.model,
            self.speculator and self.speculator.model,
            self.model_state,
            self.req_states,
            self.sampler,
            self.structured_outputs_worker,
            self.prompt_logprobs_worker,
            StageLink(self.vllm_config, self.model) if self.use_pp else None,
            self.balancer.tally if self.balancer else None,
        )
        self.pipeline = Pipeline(self._context, cache=None)

    @property
    def _block_split(self) -> int:
        return self.cache_config.block_size // attention_block_size(self.vllm_config)

    def make_visibility(self) -> Visibility:
        sparse = is_sparse(self.model_config)
        return Visibility(
            cache_shard(self.vllm_config),
            attention_block_size(self.vllm_config),
            self.max_model_len,
            largest_graph_tokens(self.vllm_config),
            Settings.of(self.vllm_config).lengths == "exact" and not sparse,
            self.device,
            sparse,
        )

    @override
    def initialize_kv_cache(
        self, kv_cache_config: KVCacheConfig, *args: Any, **kwargs: Any
    ) -> None:
        has_states = is_recurrent(self.model_config)
        if len(kv_cache_config.kv_cache_groups) != 1 and not has_states:
            refuse_model("layers with different kinds of cache")
        if has_kv_transfer_group():
            get_kv_transfer_group().identify(self.model)
        del self.pipeline
        super().initialize_kv_cache(kv_cache_config, *args, **kwargs)
        caches, states = self._split_caches() if has_states else (self.kv_caches, None)
        zeroer = BlockZeroer(caches, self._zeros)
        cache = PagedCache(self.make_visibility(), self.block_tables, zeroer, states)
        self.pipeline = Pipeline(self._context, cache)

    def _split_caches(self) -> tuple[list[torch.Tensor], RecurrentStates]:
        """Returns attention's caches, viewed in the operator's block size, and the states."""
        attention, *_, recurrent = self.kv_cache_config.kv_cache_groups
        layers = [self.compilation_config.static_forward_context[n] for n in attention.layer_names]
        for layer in layers:
            parts = layer.kv_cache.transpose(0, 1).unflatten(2, (self._block_split, -1))
            layer.kv_cache = parts.flatten(1, 2).transpose(0, 1)
        memory = self.kv_caches_by_layer[recurrent.layer_names[0]]
        states = RecurrentStates(self._context, self.kv_cache_config, memory, self.block_tables)
        return [layer.kv_cache for layer in layers], states

    @override
    def _init_kv_zero_meta(self) -> None:
        """vLLM wants caches of mixed dtypes zeroed. The pipeline does that for every cache."""
        self.kv_block_zeroer = SimpleNamespace(zero_block_ids=lambda blocks: None)

    @override
    def _dummy_run(self, num_tokens: int, *args: Any, **kwargs: Any) -> tuple[torch.Tensor, ...]:
        """Runs the largest prefill for vLLM's memory profile, and returns states to sample from."""
        if self.balancer is not None:
            self.balancer.rehearse()
        states = warmup.run_largest_prefill(self.pipeline, num_tokens)
        return states, states

    @override
    def _dummy_sampler_run(self, hidden_states: torch.Tensor) -> None:
        warmup.run_costliest_sampling(self.pipeline)

    @override
    @torch.inference_mode()
    def execute_model(
        self, scheduler_output: SchedulerOutput, *args: Any, **kwargs: Any
    ) -> ModelRunnerOutput | None:
        with self.ledger:
            if not scheduler_output.total_num_scheduled_tokens:
                return super().execute_model(scheduler_output)
            self._update_requests(scheduler_output)
            self.kv_connector.pre_forward(scheduler_output)
            step = self.pipeline.prepare(scheduler_output)
            assert step is not None
            self._run_target(step)
            self.kv_connector.finish_forward()
            self._started = step, scheduler_output
        return None

    @override
    @torch.inference_mode()
    def sample_tokens(self, grammar_output: GrammarOutput | None) -> AsyncOutput | None:
        if self._started is None:  # `execute_model` has failed, and its error is on its way.
            return None
        (step, scheduled), self._started = self._started, None
        prompt_logprobs = step.eager.prompt_logprobs if step.eager else {}
        output = ModelRunnerOutput(step.batch.req_ids, sampled_token_ids=None, **prompt_logprobs)
        with self.ledger:
            pending = start_copy(
                output,
                step.batch,
                *self.pipeline.sample_and_draft(step, grammar_output),
                main_stream=self.main_stream,
                copy_stream=self.output_copy_stream,
                take_kv_transfer_results=self.kv_connector.transfer_results_taker(),
            )
            self._publish_step(step, scheduled.num_spec_tokens_to_schedule)
            output.kv_connector_output = self.kv_connector.post_forward(scheduled.finished_req_ids)
        # `grammar_output` cannot tell, as it is None if the request ended during the wait.
        self.ledger.close_step(step, waited_for_grammar=step.batch.has_structured_output_reqs)
        output.cudagraph_stats = self.ledger.export(step, scheduled.total_num_scheduled_tokens)
        if self.balancer is not None:
            output.cudagraph_stats.experts.update(self.balancer.gauges)
        return pending

    @override
    def take_draft_token_ids(self) -> Any:
        with self.ledger.between_steps():
            return super().take_draft_token_ids()

    @torch.inference_mode()
    def run_idle_step(self) -> None:
        """Take part in the collectives of whatever step the busy DP ranks take."""
        with self.ledger:
            if (step := self.pipeline.prepare(SchedulerOutput.make_empty())) is not None:
                self._run_target(step)
                self.pipeline.finish(step, GREEDY)
        self.ledger.close_step(step)

    def _update_requests(self, scheduled: SchedulerOutput) -> None:
        """Given a step without tokens, vLLM updates the requests and skips the forward pass."""
        without_tokens = copy.copy(scheduled)
        without_tokens.total_num_scheduled_tokens = 0
        self.kv_connector.set_disabled(True)
        super().execute_model(without_tokens)
        self.kv_connector.set_disabled(False)

    def _run_target(self, step: Step) -> None:
        if self.balancer is not None:
            self.balancer.before_step(step.holds_prefill)
        self.pipeline.run_target(step)

    def _publish_step(self, step: Step, count: int) -> None:
        """The scheduler needs only the number of drafts, unless a grammar has to check them."""
        if self.speculator is None:
            return
        drafts = self.req_states.draft_tokens[:, :count]
        if step.batch.has_structured_output_reqs:
            drafts = drafts.index_select(0, self.pipeline.live_rows(step).inputs.indices)
        self.draft_tokens_handler.set_draft_tokens(step.batch, drafts)
