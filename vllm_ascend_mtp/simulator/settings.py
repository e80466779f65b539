"""The simulated machine, as the environment describes it."""

import math
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

_PREFIX = "VLLM_ASCEND_MTP_SIM_"
_CHIP_FAMILIES = ("Ascend910B", "Ascend910_93")
_MOST_DEVICES = 127

Number = TypeVar("Number", int, float)


@dataclass(frozen=True)
class Settings:
    devices: int
    memory_bytes: int
    chip: str
    streams: int
    hccl_timeout_s: float
    late_seed: int
    """0 for a device that runs work as soon as it can."""

    @classmethod
    def from_environment(cls) -> "Settings":
        chip = os.environ.get(f"{_PREFIX}CHIP", "Ascend910B3")
        if not chip.startswith(_CHIP_FAMILIES):
            raise ValueError(
                f"{_PREFIX}CHIP must name an A2 chip, such as Ascend910B3, or an A3 chip, such as "
                f"Ascend910_9391; got {chip!r}."
            )
        devices = _positive("DEVICES", int, 16)
        if devices > _MOST_DEVICES:
            raise ValueError(f"{_PREFIX}DEVICES must be at most {_MOST_DEVICES}; got {devices}.")
        return cls(
            devices=devices,
            memory_bytes=_positive("MEMORY_MB", int, 2048) << 20,
            chip=chip,
            streams=_positive("STREAMS", int, 2048),
            hccl_timeout_s=_positive("HCCL_TIMEOUT_S", float, 120.0),
            late_seed=_positive("LATE_SEED", int, 1) if f"{_PREFIX}LATE_SEED" in os.environ else 0,
        )


def _positive(name: str, parse: Callable[[str], Number], default: Number) -> Number:
    text = os.environ.get(_PREFIX + name)
    if text is None:
        return default
    problem = ValueError(f"{_PREFIX}{name} must be a positive number like {default}; got {text!r}.")
    try:
        value = parse(text)
    except ValueError:
        raise problem from None
    if not 0 < value < math.inf:
        raise problem
    return value
