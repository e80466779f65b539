"""The compiler's options. Setting one that is not simulated is an AttributeError."""

from dataclasses import dataclass, field


@dataclass(slots=True)
class ExperimentalConfig:
    frozen_parameter: bool = field(default=False, init=False)
    tiling_schedule_optimize: bool = field(default=False, init=False)


@dataclass(slots=True)
class CompilerConfig:
    experimental_config: ExperimentalConfig = field(default_factory=ExperimentalConfig, init=False)
