"""The plugin's own settings, given in `--additional-config` or the environment."""

from __future__ import annotations

import math
import os
import platform
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, fields, replace
from typing import TYPE_CHECKING, Any, Literal, get_args

from vllm_ascend_mtp.config import sharding
from vllm_ascend_mtp.config.forms import Form, withdrawn
from vllm_ascend_mtp.config.outcomes import RECORD, Place
from vllm_ascend_mtp.config.sharding import ShardSizes
from vllm_ascend_mtp.config.spelling import remedy_for
from vllm_ascend_mtp.config.table import TABLE

if TYPE_CHECKING:
    from vllm.config import VllmConfig

Lengths = Literal["bounded", "exact"]
Algorithm = Literal["", "fullmesh", "hierarchy"]
Exchange = Literal["auto", "gather", "all_to_all"]

AREA_TILING = "MAX_PATCHES_WITH_RESIZE"
FORK_VARIABLES = {
    "root_cache_threshold": "VLLM_FORK_PARENT_KV_CACHE_THRESHOLD",
    "child_overflow": "VLLM_FORK_CHILD_RUNNING_OVERFLOW",
}
_FLAG = "--additional-config"
_FORKING = f'{_FLAG}: "forking"'
_TORCHAIR = f'{_FLAG}: "torchair_graph_config"'
_PLAIN_SETTINGS: dict[Form, dict[str, Any]] = {
    Form.MASKED_ATTENTION: {"lengths": "exact"},
    Form.PROLOG: {"enable_mlapo": False},
    Form.NZ_WEIGHTS: {"weight_nz_mode": 0},
}


def _check_switches(settings: Any, where: str) -> None:
    for field in fields(settings):
        if field.type == "bool" and not isinstance(value := getattr(settings, field.name), bool):
            raise ValueError(f'{where}: "{field.name}" is {value!r}. Use true or false.')


@dataclass(frozen=True)
class TorchairSettings:
    enabled: bool = False
    """Compile decode steps with torchair, in place of capturing ACL graphs."""
    graph_batch_sizes: Sequence[int] = ()
    """The batch sizes that get a graph, in addition to the largest batch."""
    use_cached_graph: bool = False
    """Keep the compiled graphs on disk for the next start."""

    def __post_init__(self) -> None:
        _check_switches(self, _TORCHAIR)
        sizes = self.graph_batch_sizes
        if not isinstance(sizes, list | tuple) or any(type(n) is not int or n < 1 for n in sizes):
            raise ValueError(
                f'{_TORCHAIR}: "graph_batch_sizes" is {sizes!r}. '
                "Use a list of positive request counts, like [1, 8, 32]."
            )
        if not self.enabled and (sizes or self.use_cached_graph):
            raise ValueError(f'{_TORCHAIR} has settings but is not on. Add "enabled": true.')

    @classmethod
    def of(cls, given: object) -> TorchairSettings:
        return cls(**_known(cls, given, _TORCHAIR, '{"enabled": true}', TABLE[Place.TORCHAIR]))


@dataclass(frozen=True)
class ForkSettings:
    root_cache_threshold: float = 0.2
    """No root request is admitted while more than this fraction of the KV cache is in use."""
    child_overflow: int = 0
    """Extra sequence slots beyond `--max-num-seqs`, which only child requests may use."""
    max_children: int = 2048
    """A request that forks more often than this finishes with the reason `length`."""

    def __post_init__(self) -> None:
        for name, kinds, least, most, rule in (
            ("root_cache_threshold", (int, float), 0, 1, "a number from 0 to 1"),
            ("child_overflow", (int,), 0, math.inf, "a whole number, 0 or more"),
            ("max_children", (int,), 1, math.inf, "a whole number, 1 or more"),
        ):
            if type(value := getattr(self, name)) not in kinds or not least <= value <= most:
                alias = f" (or {FORK_VARIABLES[name]})" if name in FORK_VARIABLES else ""
                raise ValueError(f'{_FORKING}: "{name}"{alias} is {value!r}. Use {rule}.')

    @classmethod
    def of(cls, given: object) -> ForkSettings:
        values = dict(_known(cls, given, _FORKING, '{"child_overflow": 64}'))
        for name, variable in FORK_VARIABLES.items():
            if name not in values and (text := os.environ.get(variable, "").strip()):
                try:
                    values[name] = type(getattr(cls, name))(text)
                except ValueError:
                    values[name] = text  # `__post_init__` refuses it, and names the variable.
        return cls(**values)


@dataclass(frozen=True)
class Settings:
    lengths: Lengths = "bounded"
    """Whether attention gets upper bounds and a mask, or exact lengths read from the device."""
    torchair_graph_config: TorchairSettings = TorchairSettings()
    forking: ForkSettings = ForkSettings()
    finegrained_tp_config: ShardSizes = ShardSizes()  # noqa: RUF009 - it is frozen
    eplb_config: dict[str, Any] | None = None
    """`balance/config.py` checks it."""
    enable_cpu_binding: bool = platform.machine() == "aarch64"
    mc2_comm_alg: Algorithm = ""
    """How A2 dispatches tokens. Without it, HCCL's variables decide."""
    recompute_scheduler_enable: bool = False
    """A decode server hands a preempted request back to its router."""
    enable_mlapo: bool = True
    """Run MLA's projections, norms, rope and cache write as one operator, if the shapes allow."""
    enable_dsa_cp: bool = True
    """In a sparse model's prefill, split the packed tokens across TP ranks instead of the heads."""
    enable_flashcomm1: bool = False
    """Make MoE sequence-parallel under TP alone, as it always is with DP."""
    enable_sparse_li_c8: bool = False
    enable_sparse_sfa_c8: bool = False
    multistream_overlap_shared_expert: bool = True
    weight_nz_mode: int = 1
    """Which weights are tiled: 0 for none, 1 for int8 ones, 2 for float experts too."""
    graph_prefill_tokens: int = 256
    """How many prompt tokens the largest graph has room for, in addition to a full batch."""
    prefill_exchange: Exchange = "auto"
    """How tokens reach their experts in a pass that is too large for a graph or for dispatch."""
    absorbed_prefill_tokens: int = 256
    """A prefill chunk of up to this many tokens attends to its context with absorbed MLA."""
    prefill_workspace_mib: int = 1024
    """The memory for expanding one chunk of cached context, or for absorbed prefill attention."""
    micro_batch_tokens: int = 0
    """A decode step of at least this many tokens runs as two micro-batches.

    Set by `--enable-dbo`.
    """
    micro_batch_prefill_tokens: int = 0
    """The same threshold for an eager step, counted in prompt tokens on the busiest DP rank."""

    def __post_init__(self) -> None:
        _check_switches(self, _FLAG)
        if type(self.weight_nz_mode) is not int or not 0 <= self.weight_nz_mode <= 2:
            raise ValueError(
                f'{_FLAG}: "weight_nz_mode" is {self.weight_nz_mode!r}. Use 0, 1 or 2.'
            )
        for name in (field.name for field in fields(self) if field.type == "int"):
            if type(count := getattr(self, name)) is not int or count < 0:
                raise ValueError(f'{_FLAG}: "{name}" is {count!r}. Use a whole number, 0 or more.')
        if self.lengths not in get_args(Lengths):
            raise ValueError(f'{_FLAG}: "lengths" is {self.lengths!r}. Use "bounded" or "exact".')
        if self.mc2_comm_alg not in get_args(Algorithm):
            raise ValueError(
                f'{_FLAG}: "mc2_comm_alg" is {self.mc2_comm_alg!r}. Use "fullmesh" or "hierarchy".'
            )
        if self.prefill_exchange not in get_args(Exchange):
            raise ValueError(
                f'{_FLAG}: "prefill_exchange" is {self.prefill_exchange!r}. '
                'Use "auto", "gather" or "all_to_all".'
            )

    @classmethod
    def of(cls, config: VllmConfig) -> Settings:
        from vllm.config import CUDAGraphMode

        tiles_by_area()  # A bad value is refused before any weight is loaded.
        given = {key: value for key, value in config.additional_config.items() if key != RECORD}
        given = _known(cls, given, _FLAG, '{"lengths": "exact"}', TABLE[Place.ADDITIONAL])
        torchair = TorchairSettings.of(given.get("torchair_graph_config", {}))
        no_graphs = config.compilation_config.cudagraph_mode == CUDAGraphMode.NONE
        if torchair.enabled and (no_graphs or getattr(config.model_config, "enforce_eager", False)):
            raise ValueError(
                f"{_TORCHAIR} asks for graphs, and --enforce-eager or a cudagraph_mode of NONE "
                "forbids them. Remove one of the two."
            )
        forking = ForkSettings.of(given.get("forking", {}))
        sizes, example = given.get(sharding.KEY, {}), '{"lmhead_tensor_parallel_size": 8}'
        sizes = _known(ShardSizes, sizes, sharding.WHERE, example)
        given = given | {sharding.KEY: ShardSizes(**sizes)}
        if (transfer := config.kv_transfer_config) is not None and not transfer.is_kv_producer:
            # A decode server gets no prompts, and a larger graph needs a larger HCCL buffer.
            given = {"graph_prefill_tokens": 0} | given
        settings = replace(cls(**given), torchair_graph_config=torchair, forking=forking)
        for form in withdrawn:
            settings = replace(settings, **_PLAIN_SETTINGS.get(form, {}))
        return settings

    def switches_off(self, form: Form) -> bool:
        plain = _PLAIN_SETTINGS.get(form, {})
        return any(getattr(self, name) == value for name, value in plain.items())


def tiles_by_area() -> bool:
    value = os.environ.get(AREA_TILING, "").strip().lower()
    if value not in ("", "0", "false", "1", "true"):
        raise ValueError(f"{AREA_TILING} is {value!r}. Set it to true or false, or unset it.")
    return value in ("1", "true")


def _known(
    settings: type, given: object, where: str, example: str, migrated: Iterable[str] = ()
) -> dict[str, Any]:
    if not isinstance(given, dict):
        raise ValueError(f"{where} must be an object, like {example}.")
    known = [field.name for field in fields(settings)]
    for key in given:
        if key not in known:
            remedy = remedy_for(key, [*known, *migrated])
            raise ValueError(
                f"{where}: unknown setting {key!r}. {remedy} The settings are: {', '.join(known)}."
            )
    return given
