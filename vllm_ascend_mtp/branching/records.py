"""What the scheduler knows of each family, and of each branch that has not ended."""

from dataclasses import dataclass, field

from vllm.v1.request import Request

from vllm_ascend_mtp.branching.family import ROOT, Family
from vllm_ascend_mtp.branching.trunk import Trunk


@dataclass(eq=False)
class Record:
    """A client's request, from its arrival until its last branch ends."""

    root: Request
    order: tuple[int, int]
    """Priority, then arrival."""
    family: Family
    trunk: Trunk
    starts_after_reasoning: bool
    """Whether the API server found that the prompt leaves no reasoning to do."""
    branch_ids: set[str] = field(default_factory=set)


@dataclass
class Branch:
    record: Record
    number: int
    shared_tokens: int
    """How many of the trunk's tokens it may resume from."""

    @property
    def is_root(self) -> bool:
        return self.number == ROOT
