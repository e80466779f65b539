"""One line of the cost table."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Literal

from vllm_ascend_mtp.simulator.clock.forms import Work

ChipName = Literal["A2", "A3"]
Unit = Literal["cube", "mixed", "vector", "link", "ai_cpu", "dma"]

PEAK_TFLOPS: dict[ChipName, float] = {"A2": 313, "A3": 376}
"""The published bf16 peaks of a 910B3 and of one die of an A3."""
MEMORY_GBPS = 1360
"""The highest measured bandwidth of a long kernel: 1.41 GB of experts in 1,038 microseconds."""


@dataclass(frozen=True)
class Entry:
    form: Callable[..., float]
    unit: Unit
    constants: Mapping[str, float]
    source: str
    error: float
    """The median relative error on held-out measurements, or an assumed one if there are few."""
    measured: bool
    scale: float = 1.0
    shift: float = 0.0

    def microseconds(self, work: Work) -> float:
        """The rate is capped, because short kernels were measured with their data in L2 cache."""
        time = max(self.form(work, **self.constants), work.bytes / MEMORY_GBPS / 1e3)
        return self.scale * time + self.shift
