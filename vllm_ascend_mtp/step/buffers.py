"""The device memory that a decode step's graphs read and write."""

from __future__ import annotations

from dataclasses import dataclass, fields

import numpy as np
import torch
from vllm.config import VllmConfig
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.worker.gpu.sample.states import SamplingStates

from vllm_ascend_mtp.step.batch import DecodeBatch


@dataclass
class StepBuffers:
    """One row a request. Those with a second dimension of 1 + K have one entry a query."""

    # From the host.
    integers: torch.Tensor
    reals: torch.Tensor
    # From the target.
    positions: torch.Tensor
    input_ids: torch.Tensor
    drafts: torch.Tensor
    """The drafts under verification, -1 where there is none."""
    hidden_states: torch.Tensor
    logits: torch.Tensor
    # From sampling.
    sampled: torch.Tensor
    num_sampled: torch.Tensor

    @classmethod
    def allocate(cls, config: VllmConfig, requests: int, device: torch.device) -> StepBuffers:
        model, drafts = config.model_config, config.num_speculative_tokens
        width = 1 + drafts

        def rows(dtype: torch.dtype, *shape: int) -> torch.Tensor:
            return torch.zeros(requests, *shape, dtype=dtype, device=device)

        return cls(
            integers=rows(torch.int64, 5),
            reals=rows(torch.float32, 3),
            positions=rows(torch.int64, width),
            input_ids=rows(torch.int64, width),
            drafts=rows(torch.int64, drafts),
            hidden_states=rows(model.dtype, width, model.get_hidden_size()),
            logits=rows(torch.float32, width, model.get_vocab_size()),
            sampled=rows(torch.int64, width),
            num_sampled=rows(torch.int32),
        )

    def first(self, requests: int) -> StepBuffers:
        return StepBuffers(*(getattr(self, field.name)[:requests] for field in fields(self)))

    @property
    def indices(self) -> torch.Tensor:
        return self.integers[:, 0]

    @property
    def query_lens(self) -> torch.Tensor:
        return self.integers[:, 1]

    @property
    def capacity(self) -> torch.Tensor:
        """Positions from here on have no cache slot. 0 for padding."""
        return self.integers[:, 2]

    @property
    def top_k(self) -> torch.Tensor:
        return self.integers[:, 3]

    @property
    def seeds(self) -> torch.Tensor:
        return self.integers[:, 4]

    @property
    def temperature(self) -> torch.Tensor:
        return self.reals[:, 0]

    @property
    def top_p(self) -> torch.Tensor:
        return self.reals[:, 1]

    @property
    def min_p(self) -> torch.Tensor:
        return self.reals[:, 2]


class Uploader:
    """Sends a step's numbers when they differ from the last step's, which is seldom.

    vLLM's device copies of the sampling parameters move, so a graph cannot read those.
    """

    def __init__(self, sampling: SamplingStates) -> None:
        self._sampling = sampling
        self._integers = self._reals = b""

    def upload(self, rows: StepBuffers, batch: DecodeBatch, capacity: np.ndarray) -> None:
        sampling, at = self._sampling, batch.indices
        integers = np.array(
            [at, batch.query_lens, capacity, sampling.top_k.np.take(at), sampling.seeds.np.take(at)]
        )
        reals = np.array(
            [each.np.take(at) for each in (sampling.temperature, sampling.top_p, sampling.min_p)]
        )
        self._integers = _send(integers, rows.integers, self._integers)
        self._reals = _send(reals, rows.reals, self._reals)


def _send(columns: np.ndarray, to: torch.Tensor, sent_before: bytes) -> bytes:
    if (content := columns.tobytes()) != sent_before:
        async_tensor_h2d(columns.T, out=to)
    return content
