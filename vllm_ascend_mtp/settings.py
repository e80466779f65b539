"""The plugin's own settings, given in `--additional-config`."""

from __future__ import annotations

import difflib
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, Literal, get_args

if TYPE_CHECKING:
    from vllm.config import VllmConfig

Lengths = Literal["bounded", "exact"]


@dataclass(frozen=True)
class Settings:
    lengths: Lengths = "bounded"
    """What attention learns from the host: a bound beside a mask, or lengths read back."""

    def __post_init__(self) -> None:
        if self.lengths not in get_args(Lengths):
            raise ValueError(
                f'--additional-config: "lengths" is {self.lengths!r}. Use "bounded" or "exact".'
            )

    @classmethod
    def of(cls, config: VllmConfig) -> Settings:
        given = config.additional_config or {}
        if not isinstance(given, dict):
            raise ValueError('--additional-config must be an object, like {"lengths": "exact"}.')
        known = [field.name for field in fields(cls)]
        for key in given:
            if key not in known:
                close = difflib.get_close_matches(key, known, n=1)
                remedy = f'Did you mean "{close[0]}"?' if close else "Remove it."
                raise ValueError(
                    f"--additional-config: unknown setting {key!r}. {remedy} "
                    f"The settings are: {', '.join(known)}."
                )
        return cls(**given)
