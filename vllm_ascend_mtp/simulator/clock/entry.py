"""One line of the cost table."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Literal

from vllm_ascend_mtp.simulator.clock.forms import Work

ChipName = Literal["A2", "A3"]
Unit = Literal["cube", "mixed", "vector", "link", "ai_cpu", "dma"]

PEAK_TFLOPS: dict[ChipName, float] = {"A2": 313, "A3": 376}
"""Published, in bf16, for a 910B3 and for one die of an A3."""
MEMORY_GBPS = 1360
"""The best that a long kernel was seen to stream: 1.41 GB of experts in 1,038 microseconds."""


@dataclass(frozen=True)
class Entry:
    form: Callable[..., float]
    unit: Unit
    constants: Mapping[str, float]
    source: str
    error: float
    """The median on rows left out of the fit. Where there are too few rows, it is assumed."""
    measured: bool
    scale: float = 1.0
    shift: float = 0.0

    def microseconds(self, work: Work) -> float:
        """Short kernels were measured on data in the L2 cache, which long ones must not inherit."""
        time = max(self.form(work, **self.constants), work.bytes / MEMORY_GBPS / 1e3)
        return self.scale * time + self.shift
