"""The `medusa` method, which vLLM no longer has: P-MTP's head, or classic Medusa heads."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from vllm.config import SpeculativeConfig, VllmConfig
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.spec_decode.speculator import BaseSpeculator
from vllm.v1.worker.gpu.spec_decode.speculator_config import SpeculatorConfig
from vllm.v1.worker.gpu.states import RequestState

from vllm_ascend_mtp.attention.visibility import Visibility
from vllm_ascend_mtp.config.refusals import refuse
from vllm_ascend_mtp.step.buffers import StepBuffers
from vllm_ascend_mtp.step.drafters.common import last_accepted, store_drafts
from vllm_ascend_mtp.step.drafters.heads import read_head


class MedusaConfig(SpeculatorConfig):
    """The head's sizes come from its tensors and the target, so it needs no config.json."""

    speculator_class = f"{__name__}.HeadSpeculator"

    @classmethod
    def default_model(cls, spec: SpeculativeConfig) -> str:
        spec.revision = spec.revision or spec.target_model_config.revision
        return spec.target_model_config.model

    @classmethod
    def configure(cls, spec: SpeculativeConfig) -> None:
        super().configure(spec)
        if spec.num_speculative_tokens is None:
            refuse(
                "the medusa method needs num_speculative_tokens", "Add it to --speculative-config"
            )
        read_head(spec)  # A wrong head is refused before the target is loaded.


class HeadSpeculator(BaseSpeculator):
    """vLLM's speculator in steps with a prefill, and the decode step's drafter in the others."""

    def __init__(self, config: VllmConfig, device: torch.device, req_states: RequestState) -> None:
        self.model = read_head(config.speculative_config)
        self._draft_tokens = req_states.draft_tokens

    def load_model(self, target: Any) -> None:
        self.model.attach(getattr(target, "language_model", target))

    def init_cudagraph_manager(self, cudagraph_mode: object) -> None:
        """The decode step's graphs hold the head."""

    def capture(self) -> None:
        """The decode step's graphs hold the head."""

    def propose(
        self,
        input_batch: InputBatch,
        attn_metadata: object,
        slot_mappings: object,
        last_hidden_states: torch.Tensor,
        aux_hidden_states: object,
        num_sampled: torch.Tensor,
        num_rejected: torch.Tensor,
        last_sampled: torch.Tensor,
        *args: object,
        **kwargs: object,
    ) -> torch.Tensor:
        ends = input_batch.query_start_loc[1 : input_batch.num_reqs + 1]
        states = last_hidden_states.index_select(0, ends - 1 - num_rejected)
        return self.model(states, last_sampled.index_select(0, input_batch.idx_mapping)[:, 0])

    def set_lengths(self, visibility: Visibility, verified: list[int], ends: np.ndarray) -> None:
        """A head attends to nothing."""

    def draft(self, rows: StepBuffers) -> None:
        picked = last_accepted(rows)
        states = rows.hidden_states.flatten(0, 1).index_select(0, picked)
        tokens = rows.sampled.flatten().index_select(0, picked)
        store_drafts(self._draft_tokens, rows, self.model(states, tokens))
