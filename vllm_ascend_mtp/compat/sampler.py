"""vLLM's sampler, kept for each request's parameters and for its logits processors."""

from typing import Any

from typing_extensions import override
from vllm.v1.worker.gpu.sample.sampler import Sampler
from vllm.v1.worker.gpu.sample.states import SamplingStates


class _FiltersInGraphs(SamplingStates):
    @override
    def masks_logits(self, req_idx: int) -> bool:
        """So that `may_mask_logits` says only whether a request has a logits processor."""
        return False

    @override
    def apply_staged_writes(self) -> None:
        """The pipeline uploads these parameters with its rows."""


class StepSampler(Sampler):
    @override
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        states = self.req_states
        self.sampling_states = _FiltersInGraphs(states.max_num_reqs, states.vocab_size)

    @override
    def apply_staged_writes(self) -> None:
        """A dozen uploads for each arrival, which only a batch with such requests reads."""
        present = list(self.req_states.index_to_req_id)
        lists_ids = self.logprob_token_ids_state.num_token_ids.np
        if self.may_mask_logits[present].any() or lists_ids[present].any():
            self.upload()

    def upload(self) -> None:
        super().apply_staged_writes()
