"""vLLM's sampler, reduced to storing the sampling parameters and running logits processors."""

from typing import Any

import numpy as np
import torch
from typing_extensions import override
from vllm.sampling_params import SamplingParams
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.worker.gpu.buffer_utils import UvaBackedTensor
from vllm.v1.worker.gpu.sample.sampler import Sampler
from vllm.v1.worker.gpu.sample.states import SamplingStates

# Logit bias, penalties and bad words.
_STOCK_PROCESSORS = 3


class _FiltersInGraphs(SamplingStates):
    @override
    def masks_logits(self, req_idx: int) -> bool:
        """False, so that `may_mask_logits` means only that a request has a logits processor."""
        return False

    @override
    def apply_staged_writes(self) -> None:
        """Do nothing: the step pipeline uploads these parameters together with its rows."""


class _FixedTensor(UvaBackedTensor):
    """Keeps one device address for graphs to read. vLLM's version changes it with each upload."""

    @override
    def copy_to_uva(self, n: int | None = None) -> torch.Tensor:
        return async_tensor_h2d(self.cpu, out=self.gpu)


class StepSampler(Sampler):
    @override
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        states = self.req_states
        self.sampling_states = _FiltersInGraphs(states.max_num_reqs, states.vocab_size)
        self.logit_bias_state = self.logits_processors[0]
        for state in self.logit_bias_state, self.penalties_state:
            for value in vars(state).values():
                if isinstance(value, UvaBackedTensor):
                    value.__class__ = _FixedTensor
        self.has_eager_processor = np.zeros(states.max_num_reqs, bool)

    @override
    def add_request(self, req_idx: int, sampling_params: SamplingParams) -> None:
        super().add_request(req_idx, sampling_params)
        # `may_mask_logits` does not say which processor applies, so any custom one is assumed to.
        self.has_eager_processor[req_idx] = self.may_mask_logits[req_idx] and bool(
            len(self.logits_processors) > _STOCK_PROCESSORS
            or sampling_params.bad_words_token_ids
            or sampling_params.thinking_token_budget is not None
        )

    @override
    def apply_staged_writes(self) -> None:
        """Upload only if a request needs it, since every new request would cost a dozen uploads."""
        present = np.fromiter(self.req_states.index_to_req_id, np.int64)
        if len(present) and (
            self.may_mask_logits[present].any() or self.get_logprobs_dims(present)
        ):
            self.upload()

    def upload(self) -> None:
        super().apply_staged_writes()
