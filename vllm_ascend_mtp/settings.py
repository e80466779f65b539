"""The plugin's own settings, given in `--additional-config` or the environment."""

from __future__ import annotations

import difflib
import os
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import TYPE_CHECKING, Any, Literal, get_args

if TYPE_CHECKING:
    from vllm.config import VllmConfig

Lengths = Literal["bounded", "exact"]

AREA_TILING = "MAX_PATCHES_WITH_RESIZE"
_FLAG = "--additional-config"
_TORCHAIR = f'{_FLAG}: "torchair_graph_config"'


@dataclass(frozen=True)
class TorchairSettings:
    enabled: bool = False
    """Compile decode steps with torchair, in place of capturing ACL graphs."""
    graph_batch_sizes: Sequence[int] = ()
    """The request counts that get a graph, beside the largest batch."""
    use_cached_graph: bool = False
    """Keep the compiled graphs on disk for the next start."""

    def __post_init__(self) -> None:
        for name in ("enabled", "use_cached_graph"):
            if not isinstance(value := getattr(self, name), bool):
                raise ValueError(f'{_TORCHAIR}: "{name}" is {value!r}. Use true or false.')
        sizes = self.graph_batch_sizes
        if not isinstance(sizes, list | tuple) or any(type(n) is not int or n < 1 for n in sizes):
            raise ValueError(
                f'{_TORCHAIR}: "graph_batch_sizes" is {sizes!r}. '
                "Use a list of positive request counts, like [1, 8, 32]."
            )
        if not self.enabled and (sizes or self.use_cached_graph):
            raise ValueError(f'{_TORCHAIR} has settings but is not on. Add "enabled": true.')


@dataclass(frozen=True)
class Settings:
    lengths: Lengths = "bounded"
    """What attention learns from the host: a bound beside a mask, or lengths read back."""
    torchair_graph_config: TorchairSettings = TorchairSettings()

    def __post_init__(self) -> None:
        if self.lengths not in get_args(Lengths):
            raise ValueError(f'{_FLAG}: "lengths" is {self.lengths!r}. Use "bounded" or "exact".')

    @classmethod
    def of(cls, config: VllmConfig) -> Settings:
        from vllm.config import CUDAGraphMode

        given = _known(cls, config.additional_config or {}, _FLAG, '{"lengths": "exact"}')
        nested = given.get("torchair_graph_config", {})
        torchair = TorchairSettings(
            **_known(TorchairSettings, nested, _TORCHAIR, '{"enabled": true}')
        )
        no_graphs = config.compilation_config.cudagraph_mode == CUDAGraphMode.NONE
        if torchair.enabled and (no_graphs or getattr(config.model_config, "enforce_eager", False)):
            raise ValueError(
                f"{_TORCHAIR} asks for graphs, and --enforce-eager or a cudagraph_mode of NONE "
                "forbids them. Remove one of the two."
            )
        return replace(cls(**given), torchair_graph_config=torchair)


def tiles_by_area() -> bool:
    value = os.environ.get(AREA_TILING, "").strip().lower()
    if value not in ("", "0", "false", "1", "true"):
        raise ValueError(f"{AREA_TILING} is {value!r}. Set it to true or false, or unset it.")
    return value in ("1", "true")


def _known(settings: type, given: object, where: str, example: str) -> dict[str, Any]:
    if not isinstance(given, dict):
        raise ValueError(f"{where} must be an object, like {example}.")
    known = [field.name for field in fields(settings)]
    for key in given:
        if key not in known:
            close = difflib.get_close_matches(key, known, n=1)
            remedy = f'Did you mean "{close[0]}"?' if close else "Remove it."
            raise ValueError(
                f"{where}: unknown setting {key!r}. {remedy} The settings are: {', '.join(known)}."
            )
    return given
