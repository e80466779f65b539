"""What only some requests ask of sampling. It runs between the graphs, on their logits."""

from __future__ import annotations

from types import SimpleNamespace

import numpy as np
import torch
from vllm.config.model import PROCESSED_LOGPROBS_MODES
from vllm.v1.core.sched.output import GrammarOutput
from vllm.v1.outputs import LogprobsTensors
from vllm.v1.worker.gpu.sample.logits_processor.interface import LogitsContext

from vllm_ascend_mtp.sampling.logprob import compute_topk_scores
from vllm_ascend_mtp.sampling.penalties import count_tokens_
from vllm_ascend_mtp.step.batch import Batch
from vllm_ascend_mtp.step.buffers import StepBuffers
from vllm_ascend_mtp.step.context import StepContext


class SamplingExtras:
    """For one step. `rows` are the requests' last rows, without padding."""

    def __init__(self, context: StepContext, batch: Batch, rows: StepBuffers) -> None:
        self._context = context
        self._sampler = context.sampler
        self._batch = batch
        self._rows = rows
        self._logits = self._reported = rows.logits.flatten(0, 1)
        self._logprob_sizes = self._sampler.get_logprobs_dims(batch.indices)

    def before_sampling(self, grammar: GrammarOutput | None) -> None:
        sampler = self._sampler
        if grammar is not None:
            self._apply(grammar)
        if self._logprob_sizes and sampler.logprobs_mode not in PROCESSED_LOGPROBS_MODES:
            self._reported = self._logits.clone()
        if sampler.may_mask_logits[self._batch.indices].any():
            self._run_processors()

    def after_sampling(self) -> LogprobsTensors | None:
        rows, penalties = self._rows, self._sampler.penalties_state
        if penalties.use_penalty[self._batch.indices].any():
            # Not in a graph, since torchair would copy the whole table to change it.
            stands = rows.columns < rows.num_sampled[:, None]
            count_tokens_(penalties.output_bin_counts, rows.inputs.indices, rows.sampled, stands)
        if self._logprob_sizes is None:
            return None
        top, chosen = self._logprob_sizes
        return compute_topk_scores(
            self._reported,
            top,
            self._rows.sampled.flatten(),
            list(range(0, len(self._logits) + 1, self._context.width)),
            logprob_token_ids_state=self._sampler.logprob_token_ids_state,
            expanded_idx_mapping=self._index_by_query() if chosen else None,
            max_per_req_token_ids=chosen,
            logits_mode=self._sampler.logprobs_mode.endswith("_logits"),
        )

    def _apply(self, grammar: GrammarOutput) -> None:
        queries, width, device = len(self._logits), self._context.width, self._context.device
        firsts = torch.arange(0, queries + 1, width, dtype=torch.int32, device=device)
        self._context.grammars.apply_grammar_bitmask(
            self._logits,
            SimpleNamespace(req_ids=self._batch.req_ids, cu_num_logits=firsts),
            grammar.structured_output_request_ids,
            grammar.grammar_bitmask,
        )

    def _run_processors(self) -> None:
        rows, batch = self._rows, self._batch
        ends = batch.computed + batch.leading + batch.query_lens
        context = LogitsContext(
            expanded_idx_mapping=self._index_by_query(),
            idx_mapping=rows.inputs.indices,
            idx_mapping_np=batch.indices,
            expanded_local_pos=(rows.positions - rows.positions[:, :1]).flatten(),
            input_ids=rows.input_ids.flatten(),
            pos=rows.positions.flatten().long(),
            seq_lens_upper_bound_np=ends.astype(np.int32),
        )
        logits = self._logits
        for processor in self._sampler.logits_processors:
            logits = processor.apply(logits, context)
        self._sampler.thinking_budget_state.apply(logits, context)
        if logits is not self._logits:
            self._logits.copy_(logits)

    def _index_by_query(self) -> torch.Tensor:
        return self._rows.inputs.indices[:, None].expand_as(self._rows.positions).flatten()
