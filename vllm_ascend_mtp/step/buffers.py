"""The device memory that a step's graphs read and write."""

from __future__ import annotations

import math
from dataclasses import dataclass, fields

import numpy as np
import torch
from vllm.utils.math_utils import round_up
from vllm.utils.torch_utils import async_tensor_h2d

from vllm_ascend_mtp.step.batch import Batch
from vllm_ascend_mtp.step.context import StepContext

_ALIGNMENT = 64
# The most top logprobs that a graph computes, which is vLLM's default limit.
_GRAPH_LOGPROBS = 20
_DTYPES = {
    "indices": torch.int64,
    "seeds": torch.int64,
    "samples": torch.bool,
    **dict.fromkeys(("temperature", "top_p", "min_p"), torch.float32),
}


@dataclass
class RowInputs:
    """The host's description of each row. All values are 0 for padding."""

    indices: torch.Tensor
    owners: torch.Tensor
    offsets: torch.Tensor
    query_lens: torch.Tensor
    capacity: torch.Tensor
    """Positions from here on have no cache slot."""
    samples: torch.Tensor
    advance: torch.Tensor
    """How much the request's computed tokens grow, not counting the tokens that the row samples."""
    # vLLM's device copies of these change address between steps, so a graph cannot read them.
    temperature: torch.Tensor
    top_k: torch.Tensor
    top_p: torch.Tensor
    min_p: torch.Tensor
    seeds: torch.Tensor

    def first(self, count: int) -> RowInputs:
        return RowInputs(*(getattr(self, field.name)[:count] for field in fields(self)))


class Uploader:
    """Sends one graph size's inputs in one copy, and only when they differ from the last ones."""

    def __init__(self, context: StepContext, size: int) -> None:
        self._sampling = context.sampler and context.sampler.sampling_states
        names = [field.name for field in fields(RowInputs)]
        self._host = torch.zeros(len(names), round_up(8 * size, _ALIGNMENT), dtype=torch.int8)
        self._device = torch.zeros_like(self._host, device=context.device)
        self._bytes = self._host.numpy()
        self._sent = self._bytes.tobytes()

        def columns(memory: torch.Tensor) -> dict[str, torch.Tensor]:
            return {
                name: column.view(_DTYPES.get(name, torch.int32))[:size]
                for name, column in zip(names, memory, strict=True)
            }

        self._columns = {name: column.numpy() for name, column in columns(self._host).items()}
        self.inputs = RowInputs(**columns(self._device))

    def upload(self, batch: Batch, capacity: np.ndarray) -> None:
        rows = batch.rows
        values = {
            "indices": batch.indices.take(rows.owners),
            "capacity": capacity.take(rows.owners),
            **rows._asdict(),
            "samples": batch.samples,
            "advance": batch.leading + batch.query_lens * ~batch.samples,
        }
        for name in ("temperature", "top_k", "top_p", "min_p", "seeds") if self._sampling else ():
            values[name] = getattr(self._sampling, name).np.take(batch.indices)
        self._bytes.fill(0)
        for name, value in values.items():
            self._columns[name][: len(value)] = value
        if (content := self._bytes.tobytes()) != self._sent:
            async_tensor_h2d(self._host, out=self._device)
            self._sent = content


@dataclass
class StepBuffers:
    """The buffers for one graph size. A second dimension has one entry per query."""

    inputs: RowInputs
    # These have one entry per row.
    positions: torch.Tensor
    input_ids: torch.Tensor
    hidden_states: torch.Tensor
    # One entry for each row that can be a request's last.
    logits: torch.Tensor
    nans: torch.Tensor
    """How many of the request's tokens gave a NaN."""
    results: torch.Tensor
    """The sampled tokens, how many are kept, and `nans`, packed for one copy to the host."""
    # Logprobs: of the sampled token and then of the best ones, and the sampled token's rank.
    top_ids: torch.Tensor
    top_scores: torch.Tensor
    ranks: torch.Tensor

    @classmethod
    def allocate(cls, context: StepContext, inputs: RowInputs) -> StepBuffers:
        model, width = context.config.model_config, context.width
        rows = len(inputs.indices)
        requests = min(rows, context.states.max_num_reqs)
        top = min(_GRAPH_LOGPROBS, model.get_vocab_size())

        def zeros(dtype: torch.dtype, *shape: int) -> torch.Tensor:
            return torch.zeros(shape, dtype=dtype, device=context.device)

        return cls(
            inputs,
            positions=zeros(torch.int32, rows, width),
            input_ids=zeros(torch.int32, rows, width),
            hidden_states=zeros(model.dtype, rows, width, model.get_hidden_size()),
            logits=zeros(torch.float32, requests, width, model.get_vocab_size()),
            nans=zeros(torch.int32, requests),
            results=zeros(torch.int32, requests, width + 2),
            top_ids=zeros(torch.int32, requests, width, 1 + top),
            top_scores=zeros(torch.float32, requests, width, 1 + top),
            ranks=zeros(torch.int32, requests, width),
        )

    def under(self, inputs: RowInputs) -> StepBuffers:
        """The same memory, for as many rows as `inputs` has."""
        count = len(inputs.indices)
        return StepBuffers(inputs, *(getattr(self, f.name)[:count] for f in fields(self)[1:]))

    def narrowed(self, width: int) -> StepBuffers:
        """The same memory, for rows of fewer queries."""

        def narrow(whole: torch.Tensor) -> torch.Tensor:
            if whole.dim() == 1:
                return whole
            shape = len(whole), whole.shape[1] - (self.width - width), *whole.shape[2:]
            return whole.view(-1)[: math.prod(shape)].view(shape)

        return StepBuffers(self.inputs, *(narrow(getattr(self, f.name)) for f in fields(self)[1:]))

    def first(self, count: int) -> StepBuffers:
        return self.under(self.inputs.first(count))

    def by_query(self, values: torch.Tensor) -> torch.Tensor:
        """Each row's value, once for each of its queries."""
        return values[:, None].expand_as(self.positions).flatten()

    @property
    def width(self) -> int:
        return self.positions.shape[1]

    @property
    def last_rows(self) -> StepBuffers:
        return self.first(len(self.logits))

    @property
    def sampled(self) -> torch.Tensor:
        return self.results[:, :-2]

    @property
    def num_sampled(self) -> torch.Tensor:
        return self.results[:, -2]

    @property
    def columns(self) -> torch.Tensor:
        return torch.arange(self.width, dtype=torch.int32, device=self.positions.device)

    @property
    def in_query(self) -> torch.Tensor:
        return self.columns < self.inputs.query_lens[:, None]
