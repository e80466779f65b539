"""The host's side of a step: agree on its size, upload a few numbers, and run its stages."""

from __future__ import annotations

from bisect import bisect_left
from dataclasses import dataclass

import numpy as np
import torch
from vllm.forward_context import DPMetadata
from vllm.v1.core.sched.output import GrammarOutput, SchedulerOutput
from vllm.v1.outputs import LogprobsTensors

from vllm_ascend_mtp.attention.budget import Budget
from vllm_ascend_mtp.config.micro_batches import micro_batched_sizes
from vllm_ascend_mtp.config.model_traits import is_recurrent, is_sparse, splits_tokens_for_experts
from vllm_ascend_mtp.config.settings import Settings
from vllm_ascend_mtp.graphs.acl import AclGraphs
from vllm_ascend_mtp.graphs.base import Graphs
from vllm_ascend_mtp.graphs.cache import GraphCache
from vllm_ascend_mtp.graphs.sizes import graph_sizes, graph_widths
from vllm_ascend_mtp.graphs.torchair import TorchairGraphs
from vllm_ascend_mtp.step.batch import Batch
from vllm_ascend_mtp.step.buffers import StepBuffers, Uploader
from vllm_ascend_mtp.step.context import StepContext
from vllm_ascend_mtp.step.extras import SamplingExtras
from vllm_ascend_mtp.step.forward import Forward, PagedCache
from vllm_ascend_mtp.step.lengths import BoundedLengths, DeviceLengths, ReadBackLengths
from vllm_ascend_mtp.step.packed import Packed
from vllm_ascend_mtp.step.prefill_halves import Halving
from vllm_ascend_mtp.step.prompts import has_images, scores_prompts
from vllm_ascend_mtp.step.sampling import EVERYTHING, Sampling, cheapest
from vllm_ascend_mtp.step.stages import Stage, Stages
from vllm_ascend_mtp.step.target import EagerWork
from vllm_ascend_mtp.step.vote import Vote, agree


@dataclass
class Step:
    batch: Batch
    size: int
    """Its rows with their padding, the same on every DP rank."""
    width: int
    eager: EagerWork | None = None
    holds_prefill: bool = False
    """Whether any DP rank has a prefill. An arrival from a prefill server does not count."""
    in_halves: bool = False

    @property
    def tokens(self) -> int:
        """The number of tokens in the target's pass, including padding."""
        in_rows, packed = self.size * self.width, self.eager and self.eager.packed
        return packed.size + in_rows * (not packed.is_alone) if packed else in_rows

    @property
    def samples(self) -> bool:
        return self.eager is None or self.eager.samples


class Pipeline:
    def __init__(self, context: StepContext, cache: PagedCache | None) -> None:
        """Without a cache, the pipeline is used only to profile memory."""
        self.context = context
        self.cache = cache
        self.sizes = graph_sizes(context.config)
        self._rows_for_prompts = 0 if is_recurrent(context.config.model_config) else self.sizes[-1]
        self._budget = Budget.of(context.config)
        config, self._token_shares = context.config, 1
        if splits_tokens_for_experts(config) and not is_sparse(config.model_config):
            self._token_shares = config.parallel_config.tensor_parallel_size
        self._halved_sizes = micro_batched_sizes(context.config, self.sizes)
        self._halving = Halving(context, cache)
        self._uploaders = {size: Uploader(context, size) for size in self.sizes}
        largest = StepBuffers.allocate(context, self._uploaders[self.sizes[-1]].inputs)
        self._widths = graph_widths(context.config)
        self._rows = {
            (size, width): largest.under(uploader.inputs).narrowed(width)
            for size, uploader in self._uploaders.items()
            for width in self._widths[size]
        }
        self._live_rows: dict[tuple[int, int, int], StepBuffers] = {}

        # An eager pass takes its lengths from the host, even where torchair's graphs do not.
        self.host_lengths = graph_lengths = DeviceLengths()
        if cache is not None and not cache.visibility.sparse:
            kind = ReadBackLengths if cache.visibility.exact else BoundedLengths
            self.host_lengths = kind(context, cache.visibility)
        graphs: Graphs
        if (torchair := Settings.of(context.config).torchair_graph_config).enabled:
            graphs = TorchairGraphs(
                GraphCache(context.config) if torchair.use_cached_graph else None
            )
        else:
            graph_lengths = self.host_lengths
            graphs = AclGraphs(rebinds_every_step=isinstance(graph_lengths, ReadBackLengths))
        self._graph_lengths = graph_lengths
        forward = Forward(context.config, cache, context.tally)
        self.stages = Stages(context, forward, graph_lengths, graphs)
        transfer = context.config.kv_transfer_config
        self._takes_arrivals = transfer is not None and transfer.is_kv_consumer

    def prepare(self, scheduled: SchedulerOutput) -> Step | None:
        """None if no DP rank has a token to run."""
        context, parallel = self.context, self.context.config.parallel_config
        batch = Batch.of(scheduled, context.states, self._rows_for_prompts)
        packed_tokens, alone = ([0] * parallel.data_parallel_size for _ in range(2))
        work, is_eager = None, False
        if holds_prefill := bool(batch.is_prefilling.any()):
            packed = Packed(batch, self._budget)
            packed.fill_up(self._token_shares, context.states.max_num_batched_tokens)
            work = EagerWork(packed, scores_prompts=scores_prompts(context, batch))
            if has_images(context, batch, scheduled):
                work.images = scheduled.scheduled_encoder_inputs
            packed_tokens[parallel.data_parallel_rank] = packed.size
            alone[parallel.data_parallel_rank] = packed.is_alone
            is_eager = bool(packed.size or work.scores_prompts or work.images is not None)
            only_arrivals = self._takes_arrivals and batch.samples.all() and not batch.leading.any()
            holds_prefill = is_eager or not only_arrivals
        rows, samples = len(batch.rows.owners), bool(batch.samples.any())
        stays_whole = work is not None and not self._halving.suits(work.packed)
        own = Vote(rows, is_eager, holds_prefill, samples, stays_whole, packed_tokens, alone)
        vote = agree(own, parallel)
        if not vote.rows:
            return None
        size = self.sizes[bisect_left(self.sizes, vote.rows)]
        step = Step(batch, size, context.width, None, vote.holds_prefill)
        # vLLM disables the draft schedule when DP ranks run in lockstep, so this needs no vote.
        if len(widths := self._widths[size]) > 1 and not vote.holds_prefill:
            # The rows hold the last step's drafts, and their width decides how many the next gets.
            needed = max(batch.query_lens.max(), 1 + scheduled.num_spec_tokens_to_schedule)
            step.width = widths[bisect_left(widths, needed)]
        step.in_halves = step.size in self._halved_sizes and not vote.holds_prefill
        if vote.is_eager:
            step.eager = work or EagerWork(Packed(batch))
            step.eager.samples = vote.samples
            if parallel.data_parallel_size > 1:
                in_rows = (1 - torch.tensor(vote.packed_alone)) * step.size * context.width
                step.eager.across_dp = DPMetadata(in_rows + torch.tensor(vote.packed_tokens))
                step.eager.halves = self._halving.tokens(vote, in_rows)
        return step

    def run_target(self, step: Step) -> None:
        batch, rows = step.batch, self._rows[step.size, step.width]
        capacity = np.zeros(len(batch))
        if self.cache is not None:
            _, tables, zeroer, recurrent = self.cache
            zeroer.zero(tables.take_blocks_to_zero(batch.indices, batch.computed, batch.leading))
            if recurrent is not None:
                recurrent.before_step(batch, step.width)
            capacity = tables.capacity(batch.indices).clip(max=self.context.states.max_model_len)
        self._uploaders[step.size].upload(batch, capacity)
        if step.eager is None:
            self._graph_lengths.before_target(batch, step.size, step.width)
            self.stages.run(rows, (Stage.TARGET_HALVES if step.in_halves else Stage.TARGET,))
            return
        if self.host_lengths is not self._graph_lengths:
            self.host_lengths.read_back(batch)
        self.host_lengths.before_target(batch, step.size, step.width)
        self.stages.eager_passes += 1
        lengths = self.host_lengths.of_pass(0)
        self.stages.target.run_eagerly(rows, lengths, step.eager, self.stages.drafter)

    def sample_and_draft(
        self, step: Step, grammar: GrammarOutput | None
    ) -> tuple[torch.Tensor, LogprobsTensors | None]:
        """The requests' `StepBuffers.results`, which the next step overwrites, and logprobs."""
        live = self.live_rows(step)
        if not step.samples:
            live.results.zero_()[:, -1].copy_(live.nans)
            computed = self.context.states.num_computed_tokens.gpu
            computed.index_add_(0, live.inputs.indices, live.inputs.advance)
            return live.results, None
        extras = SamplingExtras(self.context, step.batch, live, grammar)
        extras.before_sampling()
        forms, states = self.stages.samplings, self.context.sampler.sampling_states
        self.finish(step, cheapest(forms, states, step.batch.indices, extras.in_graph))
        return live.results, extras.after_sampling()

    def finish(self, step: Step, sampling: Sampling) -> None:
        for program in self.stages.after_target(sampling) if step.samples else ():
            if program == (Stage.DRAFT,):
                self._graph_lengths.before_drafting(step.batch, step.size)
            self.stages.run(self._rows[step.size, step.width], program)

    def live_rows(self, step: Step) -> StepBuffers:
        """The requests' last rows, without padding."""
        if (key := (step.size, step.width, len(step.batch))) not in self._live_rows:
            self._live_rows[key] = self._rows[step.size, step.width].first(len(step.batch))
        return self._live_rows[key]

    def run_padding(self, size: int, capture: bool = False) -> None:
        """Runs an all-padding step, which has a real step's collectives and memory use."""
        for width in reversed(self._widths[size]):
            step = Step(Batch.blank(), size, width)
            self.run_target(step)
            self.finish(step, EVERYTHING)
            if capture:
                self.stages.capture(self._rows[size, width], size in self._halved_sizes)
