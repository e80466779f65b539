"""The `medusa` method, which vLLM no longer has: P-MTP's head, or classic Medusa heads."""

from __future__ import annotations

from typing import Any, NoReturn

import torch
from typing_extensions import override
from vllm.config import SpeculativeConfig, VllmConfig
from vllm.v1.worker.gpu.spec_decode.speculator import BaseSpeculator
from vllm.v1.worker.gpu.spec_decode.speculator_config import SpeculatorConfig
from vllm.v1.worker.gpu.states import RequestState

from vllm_ascend_mtp.config.refusals import refuse
from vllm_ascend_mtp.step.buffers import StepBuffers
from vllm_ascend_mtp.step.drafters.base import Drafter, last_accepted
from vllm_ascend_mtp.step.drafters.heads import read_head
from vllm_ascend_mtp.step.lengths import DeviceLengths


class MedusaConfig(SpeculatorConfig):
    """The head's sizes come from its tensors and the target, so it needs no config.json."""

    speculator_class = f"{__name__}.HeadSpeculator"

    @classmethod
    @override
    def default_model(cls, spec: SpeculativeConfig) -> str:
        spec.revision = spec.revision or spec.target_model_config.revision
        return spec.target_model_config.model

    @classmethod
    @override
    def configure(cls, spec: SpeculativeConfig) -> None:
        super().configure(spec)
        if spec.num_speculative_tokens is None:
            refuse(
                "the medusa method needs num_speculative_tokens", "Add it to --speculative-config"
            )
        read_head(spec)  # A wrong head is refused before the target is loaded.


class HeadSpeculator(BaseSpeculator):
    """vLLM's runner requires a speculator. This one only holds the heads."""

    def __init__(self, config: VllmConfig, device: torch.device, req_states: RequestState) -> None:
        self.model = read_head(config.speculative_config)

    def load_model(self, target: Any) -> None:
        self.model.attach(getattr(target, "language_model", target))

    @override
    def init_cudagraph_manager(self, cudagraph_mode: object) -> None:
        """The pipeline's graphs hold the heads."""

    @override
    def capture(self) -> None:
        """The pipeline's graphs hold the heads."""

    @override
    def propose(self, *args: object, **kwargs: object) -> NoReturn:
        raise NotImplementedError("The plugin's step pipeline runs the drafting heads itself.")


class MedusaDrafter(Drafter):
    @override
    def draft(self, rows: StepBuffers, lengths: DeviceLengths) -> None:
        if rows.width == 1:
            return
        last_rows = rows.last_rows
        picked = last_accepted(last_rows)
        states = rows.hidden_states.flatten(0, 1).index_select(0, picked)
        tokens = last_rows.sampled.flatten().index_select(0, picked)
        self._store(last_rows, self._context.draft_model(states, tokens)[:, : rows.width - 1])
