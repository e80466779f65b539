"""The runner of one stage in a prefill server's pipeline. Only the last stage samples and drafts.

vLLM's handler takes its tokens and drafts back to the other stages. It skips a step whose requests
all end with their first token, as hand-overs do, so those never stall the pipeline.
"""

from __future__ import annotations

from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from typing_extensions import override
from vllm.config import VllmConfig
from vllm.distributed import get_pp_group
from vllm.distributed.pp_transport import PPTransport
from vllm.v1.core.sched.output import GrammarOutput
from vllm.v1.outputs import ModelRunnerOutput

from vllm_ascend_mtp.compat.process_groups import SMALLEST_BUFFER_MB, with_buffers
from vllm_ascend_mtp.sampling.indexing import arange, put_where_
from vllm_ascend_mtp.step.batch import Batch
from vllm_ascend_mtp.step.pipeline import Step
from vllm_ascend_mtp.worker.runner import AscendRunner


class UnusedPPTransport(PPTransport):
    """Turns off vLLM's transport, which skips steps without requests. `StageLink` replaces it."""

    @override
    def send(self, tensors: dict, pp_group: Any) -> None:
        raise AssertionError("StageLink sends the hidden states, so the worker must not send any.")

    @override
    def recv(self, pp_group: Any) -> None:
        return None


class StageRunner(AscendRunner):
    @override
    def __init__(self, vllm_config: VllmConfig, device: torch.device) -> None:
        with with_buffers(SMALLEST_BUFFER_MB):  # For the handler's own group.
            super().__init__(vllm_config, device)

    @override
    def load_model(self, *args: Any, **kwargs: Any) -> None:
        super().load_model(*args, **kwargs)
        self.intermediate_tensors = None  # Only graphs need states at a fixed address.
        if self.speculative_config is not None:
            self._give_the_drafter_its_embedding()

    @torch.inference_mode()
    @override
    def profile_run(self, *args: Any, **kwargs: Any) -> None:
        """HCCL takes its buffers at a group's first use, so the profile must use them all."""
        context, size = self.pipeline.context, self.pipeline.sizes[-1]
        tokens = torch.zeros(self.max_num_reqs, context.width, dtype=torch.long, device=self.device)
        handler = self.pp_handler
        torch.distributed.broadcast(tokens, handler.last_rank, handler.broadcast_group)
        assert context.link is not None
        # TP's split of the packed tokens can repeat four of each request.
        packed = self.max_num_tokens + 4 * self.max_num_reqs
        context.link.warm_up(max(packed, size * context.width), self.device)
        super().profile_run(*args, **kwargs)
        if not self.is_last_pp_rank:  # The last stage runs one more pass, to sample from.
            self.pipeline.run_target(Step(Batch.blank(), size, context.width))

    @torch.inference_mode()
    @override
    def sample_tokens(self, grammar_output: GrammarOutput | None) -> Any:
        if self.is_last_pp_rank or self._started is None:
            return super().sample_tokens(grammar_output)
        (step, scheduled), self._started = self._started, None
        with self.ledger:
            inputs = self.pipeline.live_rows(step).inputs
            self.req_states.num_computed_tokens.gpu.index_add_(0, inputs.indices, inputs.advance)
            self.pp_handler.receive(self._for_handler(step), self.num_speculative_steps > 0)
            transfers = self.kv_connector.post_forward(scheduled.finished_req_ids)
        self.ledger.close_step(step)
        return ModelRunnerOutput.with_kv_conn_output_only(transfers)

    @override
    def postprocess_sampled(
        self,
        idx_mapping: torch.Tensor,
        sampled_tokens: torch.Tensor,
        num_sampled: torch.Tensor,
        num_rejected: torch.Tensor,
        query_start_loc: torch.Tensor | None = None,
        draft_tokens: torch.Tensor | None = None,
    ) -> None:
        """Applies the last stage's commit on an earlier stage. An index of -1 means no request."""
        states, history = self.req_states, self.req_states.all_token_ids.gpu
        indices, counts = idx_mapping.clamp(min=0), num_sampled * (idx_mapping >= 0)
        columns = arange(sampled_tokens.shape[1], counts)
        places = states.total_len.gpu.index_select(0, indices)[:, None] + columns
        is_committed = (columns < counts[:, None]) & (places < history.shape[1])
        index = indices[:, None], places.clamp(max=history.shape[1] - 1)
        put_where_(history, index, is_committed, sampled_tokens)
        states.total_len.gpu.index_add_(0, indices, counts)
        states.num_computed_tokens.gpu.index_add_(0, indices, counts)
        if draft_tokens is not None:
            index = indices[:, None], columns[:-1]
            put_where_(states.draft_tokens, index, counts[:, None] > 0, draft_tokens)

    @override
    def _run_target(self, step: Step) -> None:
        if not (self.is_last_pp_rank or step.batch.is_prefilling.all()):
            # The last stage does this before drafting.
            self.pipeline.host_lengths.read_back(step.batch)
        super()._run_target(step)

    @override
    def _publish_step(self, step: Step, count: int) -> None:
        """The handler's stream reads these while the next step runs, so each is a copy."""
        super()._publish_step(step, count)
        rows, drafts = self.pipeline.live_rows(step), self.num_speculative_steps
        sampled = F.pad(rows.sampled, (0, 1 + drafts - rows.width)).long()
        rejected = rows.inputs.query_lens - rows.num_sampled
        batch = self._for_handler(step)
        self.pp_handler.broadcast(sampled, rows.num_sampled.clone(), rejected, batch)
        if drafts:
            drafted = self.req_states.draft_tokens.index_select(0, rows.inputs.indices)
            self.pp_handler.broadcast_drafts(drafted.long())

    def _for_handler(self, step: Step) -> SimpleNamespace:
        """The fields of vLLM's `InputBatch` that the PP handler reads."""
        batch, states = step.batch, self.req_states
        return SimpleNamespace(
            num_reqs=len(batch),
            num_draft_tokens=self.num_speculative_steps,
            idx_mapping=self.pipeline.live_rows(step).inputs.indices.clone(),
            idx_mapping_np=batch.indices,
            is_prefilling_np=batch.is_prefilling,
            num_computed_tokens_np=batch.computed,
            num_scheduled_tokens=batch.leading + batch.query_lens,
            prefill_len_np=states.prefill_len.np[batch.indices],
            max_seq_len_np=states.max_seq_len[batch.indices],
        )

    def _give_the_drafter_its_embedding(self) -> None:
        """Sends the target's embedding to the drafter, which shares it on a decode server too.

        The checkpoint's own copy for the MTP layer may differ or be missing.
        """
        stages = get_pp_group()
        if stages.is_first_rank:
            table = self.model.model.embed_tokens.weight.data
            torch.distributed.send(table, stages.last_rank, stages.device_group)
        elif stages.is_last_rank:
            table = self.speculator.model.model.embed_tokens.weight.data
            torch.distributed.recv(table, stages.first_rank, stages.device_group)
