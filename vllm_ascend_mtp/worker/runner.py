"""vLLM's model runner, with decode steps taken out of its hands."""

from __future__ import annotations

from typing import Any

import torch
from vllm.config import CUDAGraphMode, VllmConfig
from vllm.distributed import get_dp_group
from vllm.distributed.kv_transfer import get_kv_transfer_group, has_kv_transfer_group
from vllm.utils.mem_utils import DeviceMemoryProfiler
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.core.sched.output import GrammarOutput, SchedulerOutput
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.worker.gpu.async_utils import AsyncOutput
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.model_runner import BatchReqState, GPUModelRunner

from vllm_ascend_mtp.attention.builder import cache_shard
from vllm_ascend_mtp.attention.fused import causal_mask
from vllm_ascend_mtp.attention.visibility import Visibility
from vllm_ascend_mtp.compat.pcp import AscendPcpManager
from vllm_ascend_mtp.config.model_traits import is_sparse
from vllm_ascend_mtp.config.refusals import refuse_model
from vllm_ascend_mtp.config.settings import Settings
from vllm_ascend_mtp.graphs.sizes import covering, default_sizes
from vllm_ascend_mtp.step.batch import DecodeBatch, holds_prefill
from vllm_ascend_mtp.step.drafters.medusa import HeadSpeculator
from vllm_ascend_mtp.step.pipeline import DecodeStep
from vllm_ascend_mtp.worker.ledger import StepLedger
from vllm_ascend_mtp.worker.metrics import as_graph_statistics

# Under sequence parallelism vLLM's models tell scattered states from whole ones by their row count,
# and for one token the two are equal.
_MIN_SCATTERED_TOKENS = 2


class AscendRunner(GPUModelRunner):
    def __init__(self, vllm_config: VllmConfig, device: torch.device) -> None:
        super().__init__(vllm_config, device)
        self.settings = Settings.of(vllm_config)
        self.is_sparse = is_sparse(self.model_config)
        self.uses_graphs = self.compilation_config.cudagraph_mode != CUDAGraphMode.NONE
        self._decoding: tuple[DecodeBatch, SchedulerOutput] | None = None
        transfer = vllm_config.kv_transfer_config
        self._takes_arrivals = transfer is not None and transfer.is_kv_consumer

    @property
    def pcp_manager_cls(self) -> type[AscendPcpManager]:
        return AscendPcpManager

    def load_model(self, *args: Any, **kwargs: Any) -> None:
        super().load_model(*args, **kwargs)
        if isinstance(self.speculator, HeadSpeculator):
            with DeviceMemoryProfiler() as head:
                self.speculator.load_model(self.model)
            self.model_memory_usage += head.consumed_memory
        causal_mask(self.device)
        largest = min(self.max_num_reqs, self.max_num_tokens)
        asked = (
            self.settings.torchair_graph_config.graph_batch_sizes
            or self.compilation_config.decode_cudagraph_capture_request_sizes
        )
        sizes = covering(asked or default_sizes(largest), largest)
        if self.parallel_config.use_sequence_parallel_moe and self.decode_query_len == 1:
            sizes = covering(
                [size for size in sizes if size > 1], max(largest, _MIN_SCATTERED_TOKENS)
            )
        self.decode_step = DecodeStep(self, sizes, self._reads_lengths_back)
        self.ledger = StepLedger(self.decode_step)

    def make_visibility(self) -> Visibility:
        return Visibility(
            cache_shard(self.vllm_config),
            self.cache_config.block_size,
            self.max_model_len,
            self.max_num_reqs * self.decode_query_len,
            self._reads_lengths_back,
            self.device,
            self.is_sparse,
        )

    @property
    def _reads_lengths_back(self) -> bool:
        return self.settings.lengths == "exact" and not self.is_sparse

    def initialize_kv_cache(
        self, kv_cache_config: KVCacheConfig, *args: Any, **kwargs: Any
    ) -> None:
        if len(kv_cache_config.kv_cache_groups) != 1:
            refuse_model("layers with different kinds of cache")
        if has_kv_transfer_group():
            get_kv_transfer_group().identify(self.model)
        super().initialize_kv_cache(kv_cache_config, *args, **kwargs)
        visibility = self.make_visibility()
        self.decode_step.use_cache(visibility)
        for groups in self.attn_groups + getattr(self.speculator, "attn_groups", []):
            for group in groups:
                group.get_metadata_builder(0).visibility = visibility

    @torch.inference_mode()
    def execute_model(
        self,
        scheduler_output: SchedulerOutput,
        intermediate_tensors: None = None,
        dummy_run: bool = False,
        **kwargs: Any,
    ) -> ModelRunnerOutput | None:
        scheduled = scheduler_output
        if scheduled.total_num_scheduled_tokens and not dummy_run:
            prefills = holds_prefill(scheduled, self.req_states, self._takes_arrivals)
            prefills, requests = self._agree(prefills, len(scheduled.num_scheduled_tokens))
            if not prefills:
                with self.ledger:
                    self._start_decode_step(scheduled, requests)
                return None
            self.decode_step.forget_lengths()
        return super().execute_model(scheduled, intermediate_tensors, dummy_run, **kwargs)

    @torch.inference_mode()
    def sample_tokens(
        self, grammar_output: GrammarOutput | None
    ) -> AsyncOutput | ModelRunnerOutput | None:
        decoding, self._decoding = self._decoding, None
        if decoding is None:
            return super().sample_tokens(grammar_output)
        with self.ledger:
            output = self._finish_decode_step(*decoding, grammar_output)
        self.ledger.close_step()
        batch, scheduled = decoding
        output.model_runner_output.cudagraph_stats = as_graph_statistics(
            self.ledger.export(),
            scheduled.total_num_scheduled_tokens,
            batch.size * self.decode_query_len,
        )
        return output

    @torch.inference_mode()
    def run_idle_step(self) -> None:
        """Keep the busy DP ranks company in whatever step they take."""
        prefills, requests = self._agree(False, 0)
        if prefills:
            self._dummy_run(self.decode_query_len, uniform_decode=True)
        elif requests:
            with self.ledger:
                self.decode_step.idle(requests)
            self.ledger.close_step()

    def _agree(self, prefills: bool, requests: int) -> tuple[bool, int]:
        """Whether any DP rank has a prefill, and the largest batch. Only hosts take part."""
        if self.dp_size == 1:
            return prefills, requests
        votes = torch.tensor([prefills, requests], dtype=torch.int32)
        torch.distributed.all_reduce(
            votes, torch.distributed.ReduceOp.MAX, group=get_dp_group().cpu_group
        )
        return bool(votes[0]), int(votes[1])

    def _start_decode_step(self, scheduled: SchedulerOutput, requests: int) -> None:
        self.draft_tokens_handler.begin_step(scheduled)
        self.finish_requests(scheduled)
        self.free_states(scheduled)
        self.add_requests(scheduled)
        self.update_requests(scheduled)
        for req_id, updates in scheduled.encoder_input_updates.items():
            self.encoder_cache.update_encoder_inputs(req_id, updates)
        self.block_tables.apply_staged_writes()
        self.kv_connector.pre_forward(scheduled)
        batch = self.decode_step.batch(scheduled, requests)
        self.decode_step.verify(batch)
        self._decoding = batch, scheduled

    def _finish_decode_step(
        self, batch: DecodeBatch, scheduled: SchedulerOutput, grammar: GrammarOutput | None
    ) -> AsyncOutput:
        sampled = self.decode_step.sample(batch, grammar)
        rows = self.decode_step.live_rows(batch)
        verified = None
        if self.speculator is not None:
            verified = torch.from_numpy(batch.query_lens[: len(batch.req_ids)] - 1)
            drafts = rows.drafts  # Only their count matters unless a grammar must see them.
            if batch.has_structured_output_reqs:
                drafts = self.req_states.draft_tokens.index_select(0, rows.indices)
            self.draft_tokens_handler.set_draft_tokens(batch, drafts)
        result = ModelRunnerOutput(req_ids=batch.req_ids, sampled_token_ids=None)
        output = AsyncOutput(
            model_runner_output=result,
            sampler_output=sampled,
            num_sampled_tokens=sampled.num_sampled,
            main_stream=self.main_stream,
            # On a stream of its own the copy could still be reading when the next step writes.
            copy_stream=self.main_stream,
            check_ep_fault=False,
            pending_aux_output=None,
            num_drafted_tokens_per_req=verified,
            num_verified_tokens_per_req=verified,
            take_kv_transfer_results=self.kv_connector.transfer_results_taker(),
        )
        self.kv_connector.finish_forward()
        result.kv_connector_output = self.kv_connector.post_forward(scheduled.finished_req_ids)
        return output

    def gather_batch_req_state(
        self, scheduler_output: SchedulerOutput, dummy_run: bool
    ) -> tuple[BatchReqState | None, int | None]:
        """The token count given here is what DP ranks agree on and the batch is padded to."""
        state, uniform = super().gather_batch_req_state(scheduler_output, dummy_run)
        if state is not None and self.parallel_config.use_sequence_parallel_moe:
            state = state._replace(num_tokens=max(state.num_tokens, _MIN_SCATTERED_TOKENS))
        return state, uniform

    def prepare_inputs(
        self, scheduler_output: SchedulerOutput, state: BatchReqState, *args: Any
    ) -> InputBatch:
        unpadded = state._replace(num_tokens=scheduler_output.total_num_scheduled_tokens)
        return super().prepare_inputs(scheduler_output, unpadded, *args)

    def _get_num_drafted_and_verified(self, batch: InputBatch) -> tuple[torch.Tensor | None, ...]:
        """The scheduler pads a prompt's last token with placeholders, which are not drafts."""
        counts = super()._get_num_drafted_and_verified(batch)
        if counts[0] is None:
            return counts
        real = async_tensor_h2d(~batch.is_prefilling_np, device=self.device)
        return tuple(count * real for count in counts)
