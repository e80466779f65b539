"""Stands in for the scheduler, so that a batch can start at any context."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from vllm.sampling_params import SamplingParams
from vllm.v1.core.sched.output import CachedRequestData, NewRequestData, SchedulerOutput
from vllm.v1.outputs import AsyncModelRunnerOutput

from vllm_ascend_mtp.tools.preflight.options import Options
from vllm_ascend_mtp.tools.preflight.rank import ShapesWorker


class Batch:
    """Requests of one length, whose first `cached` tokens come as from the prefix cache.

    On shapes alone every token is 0, so every draft is accepted.
    """

    def __init__(self, worker: ShapesWorker, requests: int, cached: int, options: Options):
        self.ids = [f"request-{number}" for number in range(requests)]
        self.length = cached
        self._worker = worker
        self._drafts = worker.vllm_config.num_speculative_tokens
        self._sampling = SamplingParams(
            temperature=options.temperature, top_p=options.top_p, max_tokens=1 << 30
        )
        self._outputs = 0
        self._pending: Any = None

    def prefill(self, tokens: int, room: int) -> None:
        """The prompts' last `tokens`, with blocks for `room` tokens in all."""
        prompt = [0] * (self.length + tokens)
        config, cache = self._worker.vllm_config, self._worker.model_runner.kv_cache_config
        counts = [-(-room // self._worker.blocks.tokens)]
        counts += [
            group.max_num_blocks_per_req(config, room) for group in cache.kv_cache_groups[1:]
        ]
        # A batch that does not fit shares blocks. Block 0 belongs to no request.
        free = itertools.cycle(range(1, self._worker.cache_config.num_gpu_blocks))
        step = self._step(tokens)
        step.scheduled_new_reqs = [
            NewRequestData(
                req_id=name,
                prompt_token_ids=prompt,
                prefill_token_ids=prompt,
                num_computed_tokens=self.length,
                block_ids=tuple(list(itertools.islice(free, count)) for count in counts),
                sampling_params=self._sampling,
                mm_features=[],
                pooling_params=None,
                lora_request=None,
            )
            for name in self.ids
        ]
        self._run(step, tokens, outputs=1)

    def decode(self) -> None:
        requests, width = len(self.ids), 1 + self._drafts
        step = self._step(width)
        step.scheduled_cached_reqs = CachedRequestData(
            req_ids=self.ids,
            new_token_ids=[],
            new_block_ids=[None] * requests,
            num_computed_tokens=[self.length] * requests,
            num_output_tokens=[self._outputs] * requests,
        )
        if self._drafts:
            step.scheduled_spec_decode_tokens = dict.fromkeys(self.ids, [0] * self._drafts)
        self._run(step, width, outputs=width)

    def _step(self, tokens: int) -> SchedulerOutput:
        step = SchedulerOutput.make_empty()
        step.num_scheduled_tokens = dict.fromkeys(self.ids, tokens)
        step.total_num_scheduled_tokens = tokens * len(self.ids)
        step.num_spec_tokens_to_schedule = self._drafts
        return step

    def _run(self, step: SchedulerOutput, tokens: int, outputs: int) -> None:
        self.collect()
        self._worker.execute_model(step)
        self._pending = self._worker.sample_tokens(None)
        self.length += tokens
        self._outputs += outputs

    def collect(self) -> None:
        """Wait for the previous step's tokens. The engine also does this outside the step."""
        if isinstance(self._pending, AsyncModelRunnerOutput):  # Only the last stage has tokens.
            self._pending.get_output()
        self._pending = None


@contextmanager
def running(worker: ShapesWorker, requests: int, cached: int, options: Options) -> Iterator[Batch]:
    batch = Batch(worker, requests, cached, options)
    yield batch
    batch.collect()
    last = SchedulerOutput.make_empty()
    last.finished_req_ids = set(batch.ids)
    worker.execute_model(last)
