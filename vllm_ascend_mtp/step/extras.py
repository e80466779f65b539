"""Optional sampling features. They run in graph 2 where possible, and otherwise eagerly."""

from __future__ import annotations

from collections.abc import Callable
from types import SimpleNamespace

import numpy as np
import torch
from vllm.config.model import PROCESSED_LOGPROBS_MODES
from vllm.v1.core.sched.output import GrammarOutput
from vllm.v1.outputs import LogprobsTensors
from vllm.v1.worker.gpu.sample.logits_processor.interface import LogitsContext

from vllm_ascend_mtp.sampling.logit_bias import apply_logit_bias
from vllm_ascend_mtp.sampling.logprob import compute_topk_scores
from vllm_ascend_mtp.sampling.penalties import apply_penalties, count_tokens_
from vllm_ascend_mtp.step.batch import Batch
from vllm_ascend_mtp.step.buffers import StepBuffers
from vllm_ascend_mtp.step.context import StepContext


def with_extras(context: StepContext, rows: StepBuffers, sample: Callable[[], None]) -> None:
    """Logit bias, penalties and logprobs for the last `rows`. Capturable."""
    sampler, logits = context.sampler, rows.logits.flatten(0, 1)
    bias, penalties = sampler.logit_bias_state, sampler.penalties_state
    requests = rows.by_query(rows.inputs.indices)
    reported = logits if sampler.logprobs_mode in PROCESSED_LOGPROBS_MODES else logits.clone()
    apply_logit_bias(
        logits,
        requests,
        rows.positions.flatten(),
        bias.num_allowed_token_ids.gpu,
        bias.allowed_token_ids.gpu,
        bias.num_logit_bias.gpu,
        bias.logit_bias_token_ids.gpu,
        bias.logit_bias.gpu,
        bias.min_lens.gpu,
        bias.num_stop_token_ids.gpu,
        bias.restore_when_all_masked.gpu,
        bias.stop_token_ids.gpu,
    )
    apply_penalties(
        logits,
        requests,
        rows.input_ids.flatten(),
        _drafts_before(rows),
        penalties.repetition_penalty.gpu,
        penalties.frequency_penalty.gpu,
        penalties.presence_penalty.gpu,
        penalties.prompt_bin_mask,
        penalties.output_bin_counts,
    )
    sample()
    _count_for_penalties(context, rows)
    top, is_logits = rows.top_ids.shape[2] - 1, sampler.logprobs_mode.endswith("_logits")
    found = compute_topk_scores(reported, top, rows.sampled.flatten(), logits_mode=is_logits)
    for kept, values in zip(_logprobs(rows), found[:3], strict=True):
        kept.copy_(values)


class SamplingExtras:
    """Handles one step. `rows` are the requests' last rows, without padding.

    If any request needs a feature that no graph contains, all extras run eagerly to keep their
    order.
    """

    def __init__(
        self, context: StepContext, batch: Batch, rows: StepBuffers, grammar: GrammarOutput | None
    ) -> None:
        self._context = context
        self._sampler = sampler = context.sampler
        self._batch = batch
        self._rows = rows
        self._grammar = grammar
        self._logits = self._reported = rows.logits.flatten(0, 1)
        self._logprob_sizes = sampler.get_logprobs_dims(batch.indices)
        self._has_processors = bool(sampler.may_mask_logits[batch.indices].any())
        top, chosen = self._logprob_sizes or (0, 0)
        self.in_graph = (self._has_processors or self._logprob_sizes is not None) and not (
            grammar is not None
            or chosen
            or top >= rows.top_ids.shape[2]
            or sampler.has_eager_processor[batch.indices].any()
        )

    def before_sampling(self) -> None:
        if self.in_graph:
            return
        if self._grammar is not None:
            self._apply(self._grammar)
        if self._logprob_sizes and self._sampler.logprobs_mode not in PROCESSED_LOGPROBS_MODES:
            self._reported = self._logits.clone()
        if self._has_processors:
            self._run_processors()

    def after_sampling(self) -> LogprobsTensors | None:
        rows, sampler = self._rows, self._sampler
        if not self.in_graph and sampler.penalties_state.use_penalty[self._batch.indices].any():
            _count_for_penalties(self._context, rows)
        if self._logprob_sizes is None:
            return None
        top, chosen = self._logprob_sizes
        firsts = list(range(0, len(self._logits) + 1, rows.width))
        if self.in_graph:
            ids, scores, ranks = _logprobs(rows)
            return LogprobsTensors(ids[:, : 1 + top], scores[:, : 1 + top], ranks, firsts)
        return compute_topk_scores(
            self._reported,
            top,
            rows.sampled.flatten(),
            firsts,
            logprob_token_ids_state=sampler.logprob_token_ids_state,
            expanded_idx_mapping=rows.by_query(rows.inputs.indices) if chosen else None,
            max_per_req_token_ids=chosen,
            logits_mode=sampler.logprobs_mode.endswith("_logits"),
        )

    def _apply(self, grammar: GrammarOutput) -> None:
        queries, width, device = len(self._logits), self._rows.width, self._context.device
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
            expanded_idx_mapping=rows.by_query(rows.inputs.indices),
            idx_mapping=rows.inputs.indices,
            idx_mapping_np=batch.indices,
            expanded_local_pos=_drafts_before(rows),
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


def _drafts_before(rows: StepBuffers) -> torch.Tensor:
    return (rows.positions - rows.positions[:, :1]).flatten()


def _count_for_penalties(context: StepContext, rows: StepBuffers) -> None:
    is_committed = rows.columns < rows.num_sampled[:, None]
    counts = context.sampler.penalties_state.output_bin_counts
    count_tokens_(counts, rows.inputs.indices, rows.sampled, is_committed)


def _logprobs(rows: StepBuffers) -> tuple[torch.Tensor, ...]:
    return rows.top_ids.flatten(0, 1), rows.top_scores.flatten(0, 1), rows.ranks.flatten()
