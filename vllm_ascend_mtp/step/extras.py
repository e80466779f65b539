"""What only some requests ask of sampling. It runs between the graphs, on their logits."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
import torch
from vllm.config.model import PROCESSED_LOGPROBS_MODES
from vllm.v1.core.sched.output import GrammarOutput
from vllm.v1.outputs import LogprobsTensors
from vllm.v1.worker.gpu.metrics import logits as logits_metrics
from vllm.v1.worker.gpu.sample.logits_processor.interface import LogitsContext
from vllm.v1.worker.gpu.sample.logprob import compute_topk_scores

from vllm_ascend_mtp.step.batch import DecodeBatch
from vllm_ascend_mtp.step.buffers import StepBuffers

if TYPE_CHECKING:
    from vllm.v1.worker.gpu.model_runner import GPUModelRunner


class SamplingExtras:
    """For one step. `rows` are the batch's without its padding."""

    def __init__(self, runner: GPUModelRunner, batch: DecodeBatch, rows: StepBuffers) -> None:
        self._runner = runner
        self._sampler = runner.sampler
        self._batch = batch
        self._rows = rows
        self._logits = self._reported = rows.logits.flatten(0, 1)
        self._logprob_sizes = self._sampler.get_logprobs_dims(batch.live_indices)
        self.num_nans: torch.Tensor | None = None

    def before_sampling(self, grammar: GrammarOutput | None) -> None:
        sampler, batch = self._sampler, self._batch
        if sampler.compute_nans:
            by_query = logits_metrics.get_num_nans(self._logits)
            self.num_nans = by_query.view_as(self._rows.positions).sum(dim=1)
        if grammar is not None:
            self._runner.structured_outputs_worker.apply_grammar_bitmask(
                self._logits, batch, grammar.structured_output_request_ids, grammar.grammar_bitmask
            )
        if self._logprob_sizes and sampler.logprobs_mode not in PROCESSED_LOGPROBS_MODES:
            self._reported = self._logits.clone()
        if sampler.may_mask_logits[batch.live_indices].any():
            self._run_processors()

    def logprobs(self) -> LogprobsTensors | None:
        if self._logprob_sizes is None:
            return None
        top, chosen = self._logprob_sizes
        queries, width = self._rows.sampled.numel(), self._rows.sampled.shape[1]
        return compute_topk_scores(
            self._reported,
            top,
            self._rows.sampled.flatten(),
            list(range(0, queries + 1, width)),
            logprob_token_ids_state=self._sampler.logprob_token_ids_state,
            expanded_idx_mapping=self._index_by_query(),
            max_per_req_token_ids=chosen,
            logits_mode=self._sampler.logprobs_mode.endswith("_logits"),
        )

    def _run_processors(self) -> None:
        rows, indices = self._rows, self._batch.live_indices
        computed = self._runner.req_states.num_computed_tokens_np[indices]
        context = LogitsContext(
            expanded_idx_mapping=self._index_by_query(),
            idx_mapping=rows.indices.contiguous(),
            idx_mapping_np=indices,
            expanded_local_pos=(rows.positions - rows.positions[:, :1]).flatten().int(),
            input_ids=rows.input_ids.flatten().int(),
            pos=rows.positions.flatten(),
            seq_lens_upper_bound_np=computed + np.int32(rows.positions.shape[1]),
        )
        logits = self._logits
        for processor in self._sampler.logits_processors:
            logits = processor.apply(logits, context)
        self._sampler.thinking_budget_state.apply(logits, context)
        if logits is not self._logits:
            self._logits.copy_(logits)

    def _index_by_query(self) -> torch.Tensor:
        return self._rows.indices[:, None].expand_as(self._rows.positions).flatten()
