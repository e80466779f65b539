"""What a preflight found. The fields are the keys of its JSON."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

from vllm_ascend_mtp.simulator.clock.estimate import Estimate
from vllm_ascend_mtp.simulator.clock.traffic import Collective


@dataclass
class Problem:
    kind: Literal["refused", "contract", "memory", "crash"]
    message: str
    during: str


@dataclass
class Memory:
    device_bytes: int
    budget_bytes: int
    weight_bytes: int
    working_bytes: int
    """Buffers, HCCL's too, and the room that start-up keeps for activations and graphs."""
    cache_bytes: int
    cache_blocks: int
    block_bytes: int
    block_tokens: int
    hccl_buffer_bytes: int = 0
    """They are outside torch's allocator, so they come on top of each step's peak."""
    state_blocks: int = 0
    """The blocks that a request holds for its recurrent states, whatever its length."""

    @property
    def cache_tokens(self) -> int:
        """vLLM gives its first block to no request."""
        return max(self.cache_blocks - 1, 0) * self.block_tokens

    @property
    def longest_request(self) -> int:
        return max(self.cache_tokens - self.state_blocks * self.block_tokens, 0)

    def requests_of(self, tokens: int) -> int:
        return self.cache_tokens // self.block_tokens // self._blocks_for(tokens)

    def bytes_for(self, requests: int, tokens: int) -> int:
        return (1 + requests * self._blocks_for(tokens)) * self.block_bytes

    def _blocks_for(self, tokens: int) -> int:
        return -(-tokens // self.block_tokens) + self.state_blocks


@dataclass
class Capacity:
    cache_tokens: int
    longest_context: int
    largest_batch: dict[int, int]
    """By context: the requests on each DP rank that the cache holds, whatever `--max-num-seqs`."""


@dataclass
class Graphs:
    count: int
    batch_sizes: list[int]
    pool_bytes: int
    streams: int
    stream_limit: int


@dataclass
class Floor:
    weight_bytes: int
    cache_bytes: int


@dataclass
class Projection:
    """A roofline bound from published peak figures. Collectives and the host cost nothing in it."""

    memory_ms: float
    compute_ms: float
    step_ms: float
    token_ms: float
    """For a prefill, per prompt token. For a decode step, per token if all drafts are accepted."""


@dataclass
class StepEstimate(Estimate):
    """The simulator's clock's figures, and what follows from them for a user."""

    tokens_per_second_per_card: float
    token_ms: float | None = None
    """For a decode step: from one of a request's tokens to the next, at the report's acceptance."""
    first_token_ms: float | None = None
    """For a prefill: all the steps of its prompts, on a server with nothing else to do."""
    unplaced_step_ms: float | None = None
    """With a load and a placement: `step_ms` with the same slots in the default order."""


@dataclass
class Step:
    kind: Literal["prefill", "decode"]
    batch: int
    context: int
    """Each request's cached tokens as the step begins."""
    tokens: int
    fits: bool
    peak_memory_bytes: int
    counts: dict[str, int]
    collectives: list[Collective]
    device_bytes: int
    bytes_by_operator: dict[str, int]
    projection: Projection
    estimate: StepEstimate
    floor: Floor | None = None
    bytes_over_floor: float | None = None


@dataclass
class Stage:
    """One stage of a pipeline, measured as if it ran alone."""

    first_layer: int
    layers: int
    memory: Memory
    prefill: Step


@dataclass
class Balance:
    skew: float
    """The load on the busiest rank's experts, over the mean."""
    unplaced_skew: float | None = None
    move_ms: float | None = None
    """With live rebalancing: the stall when every slot of the largest layer gets a new expert."""
    move_bytes: int | None = None


@dataclass
class EagerDrafter:
    """What the first decode step would save without `enforce_eager` in the speculative config."""

    launches: int
    host_ms: float
    step_ms: float


@dataclass
class Ignored:
    setting: str
    place: str
    reason: str


@dataclass
class Report:
    chip: str
    layout: str | None = None
    notes: list[str] = field(default_factory=list)
    problems: list[Problem] = field(default_factory=list)
    memory: Memory | None = None
    capacity: Capacity | None = None
    graphs: Graphs | None = None
    balance: Balance | None = None
    steps: list[Step] = field(default_factory=list)
    acceptance: float | None = None
    """The tokens that a decode step is assumed to give each request."""
    ignored: list[Ignored] = field(default_factory=list)
    stages: list[Stage] = field(default_factory=list)
    """In a pipeline, `memory` and `capacity` are the fullest stage's, and `steps` the slowest's."""
    built_in: list[str] = field(default_factory=list)
    eager_drafter: EagerDrafter | None = None
