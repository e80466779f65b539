"""What the pipeline takes from vLLM's runner."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from vllm.config import VllmConfig
from vllm.v1.worker.gpu.model_states.interface import ModelState
from vllm.v1.worker.gpu.sample.prompt_logprob import PromptLogprobsWorker
from vllm.v1.worker.gpu.states import RequestState
from vllm.v1.worker.gpu.structured_outputs import StructuredOutputsWorker

from vllm_ascend_mtp.balance.tally import Tally
from vllm_ascend_mtp.compat.sampler import StepSampler
from vllm_ascend_mtp.step.link import StageLink


@dataclass(frozen=True)
class StepContext:
    config: VllmConfig
    device: torch.device
    model: Any
    draft_model: Any
    """The MTP layer, the Medusa heads, or None."""
    model_state: ModelState
    states: RequestState
    sampler: StepSampler
    """This and the next two are None on every pipeline stage except the last."""
    grammars: StructuredOutputsWorker
    prompt_logprobs: PromptLogprobsWorker
    link: StageLink | None
    tally: Tally | None

    @property
    def width(self) -> int:
        """The tokens in the widest row."""
        return 1 + self.config.num_speculative_tokens
