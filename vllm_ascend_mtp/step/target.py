"""The device's side of verification: run the target, then sample and commit."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F

from vllm_ascend_mtp.compat import input_batch, rejection_sampler
from vllm_ascend_mtp.graphs.acl import HostLengths
from vllm_ascend_mtp.sampling import draw, min_p, topk_topp
from vllm_ascend_mtp.step.buffers import StepBuffers
from vllm_ascend_mtp.step.forward import RowsForward, as_on_first_pcp_rank

if TYPE_CHECKING:
    from vllm.v1.worker.gpu.model_runner import GPUModelRunner


class Verifier:
    def __init__(self, runner: GPUModelRunner, forward: RowsForward) -> None:
        self.lengths = HostLengths()
        self._model = runner.model
        self._states = runner.req_states
        self._token_counts = runner.sampler.penalties_state.output_bin_counts
        self._never_sampled = None
        if (token_ids := runner.masked_token_ids) is not None:
            vocabulary = token_ids.new_zeros(runner.model_config.get_vocab_size(), dtype=torch.bool)
            self._never_sampled = vocabulary.index_fill_(0, token_ids, True)
        self._forward = forward
        self._columns = torch.arange(runner.decode_query_len, device=runner.device)

    def run_target(self, rows: StepBuffers) -> None:
        states, indices = self._states, rows.indices
        in_query = self._columns < rows.query_lens[:, None]
        starts = states.num_computed_tokens.gpu.index_select(0, indices) * in_query[:, 0]
        rows.positions.copy_(starts[:, None] + self._columns)
        history = states.all_token_ids.gpu
        newest = history[indices, starts.clamp(max=history.shape[1] - 1).long()][:, None].long()
        if rows.drafts.shape[1]:
            drafts = states.draft_tokens.index_select(0, indices)
            rows.drafts.copy_(drafts.masked_fill(~in_query[:, 1:], -1))
            newest = torch.cat([newest, rows.drafts.clamp(min=0)], dim=1)
        rows.input_ids.copy_(newest)

        plan = self._forward.plan(rows, self.lengths, rows.positions)
        hidden = self._forward(self._model, plan, rows.input_ids, rows.positions)
        rows.hidden_states.flatten(0, 1).copy_(hidden)
        rows.logits.flatten(0, 1).copy_(self._model.compute_logits(hidden))
        if self._never_sampled is not None:
            rows.logits.masked_fill_(self._never_sampled, float("-inf"))

    def sample(self, rows: StepBuffers, random: bool) -> None:
        """Drafts are greedy, so accepting those that equal the target's own draw is exact."""
        sampled = self._draw(rows) if random else rows.logits.argmax(dim=-1)
        rows.sampled.copy_(as_on_first_pcp_rank(sampled))
        live = rows.query_lens > 0
        if rows.drafts.shape[1]:
            accepted = rejection_sampler.count_accepted(rows.sampled, rows.drafts)
            rows.num_sampled.copy_((accepted + 1) * live)
        else:
            rows.num_sampled.copy_(live)

        states, query_lens = self._states, rows.query_lens.int()
        input_batch.post_update(
            rows.indices,
            states.num_computed_tokens.gpu,
            states.last_sampled_tokens,
            self._token_counts,
            rows.sampled,
            rows.num_sampled,
            query_lens - rows.num_sampled,
            F.pad(query_lens.cumsum(0, dtype=torch.int32), (1, 0)),
            states.all_token_ids.gpu,
            states.total_len.gpu,
        )

    def _draw(self, rows: StepBuffers) -> torch.Tensor:
        def per_query(values: torch.Tensor) -> torch.Tensor:
            return values[:, None].expand_as(rows.positions).flatten()

        logits, temperature = rows.logits.flatten(0, 1), per_query(rows.temperature)
        draw.scale_rows_(logits, temperature)
        min_p.mask_rows_(logits, per_query(rows.min_p))
        topk_topp.mask_rows_(logits, per_query(rows.top_k), per_query(rows.top_p))
        drawn = draw.sample_rows(
            logits, temperature == 0, per_query(rows.seeds), rows.positions.flatten()
        )
        return drawn.view_as(rows.positions)
