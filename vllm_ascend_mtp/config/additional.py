"""Turns vllm-ascend's keys in `--additional-config` into the plugin's settings and vLLM's."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from vllm_ascend_mtp.config import sharding
from vllm_ascend_mtp.config.model_traits import (
    is_sparse,
    splits_tokens_for_experts,
    why_experts_stay,
)
from vllm_ascend_mtp.config.outcomes import Place, ignored, record
from vllm_ascend_mtp.config.pool import hands_over
from vllm_ascend_mtp.config.sifting import is_on, rename, sift
from vllm_ascend_mtp.config.spelling import remedy_for
from vllm_ascend_mtp.config.table import GROUPS, PREFILL_INTERVAL, TABLE

if TYPE_CHECKING:
    from vllm.config import VllmConfig


def migrate_additional(config: VllmConfig, variables: dict[str, Any]) -> None:
    kept = config.additional_config = sift(Place.ADDITIONAL, _ungrouped(config.additional_config))
    rename(Place.ADDITIONAL, dict(kept), kept)
    if (tiled := kept.pop("enable_weight_nz_layout", None)) is not None:
        kept.setdefault("weight_nz_mode", int(tiled))
    if kept.pop("enable_mc2_hierarchy_comm", False):
        kept.setdefault("mc2_comm_alg", "hierarchy")
    rename(Place.ENVIRONMENT, variables, kept)
    if isinstance(torchair := kept.get(Place.TORCHAIR.value), dict):
        kept[Place.TORCHAIR.value] = sift(Place.TORCHAIR, torchair)
    for migrate in (_sharding, _sequence_parallelism, _dsa_cp, _experts, _prefills, _chunks):
        migrate(config, kept)


def _ungrouped(given: dict[str, Any]) -> dict[str, Any]:
    flat = dict(given)
    known = [key for key, rule in TABLE[Place.ADDITIONAL].items() if rule.outcome != "refused"]
    for group in GROUPS:
        for key, value in _object(group, flat.pop(group, None)).items():
            if key in known:
                flat[key] = value
            else:
                _ignore_unknown(f"{group}.{key}", remedy_for(key, known))
    return flat


def _object(key: str, value: Any) -> dict[str, Any]:
    if not isinstance(value, dict) and is_on(value):
        _ignore(key, f"It is {value!r}", "Use an object")
    return value if isinstance(value, dict) else {}


def _ignore(key: str, *reason_and_cost: str) -> None:
    record(Place.ADDITIONAL, key, ignored(*reason_and_cost))


def _ignore_unknown(key: str, remedy: str) -> None:
    """Warn instead of refusing, since these keys only tune speed and change between releases."""
    _ignore(key, "The plugin does not know it", remedy.removesuffix("."))


def _sharding(config: VllmConfig, kept: dict[str, Any]) -> None:
    sharding.nest_older_spellings(kept)
    if sharding.KEY in kept and (reason := sharding.why_without_effect(config.parallel_config)):
        del kept[sharding.KEY]
        _ignore(sharding.KEY, reason)


def _sequence_parallelism(config: VllmConfig, kept: dict[str, Any]) -> None:
    key, shared = "enable_flashcomm1", "enable_shared_expert_dp"
    asked = [name for name in (key, shared) if kept.pop(name, False)]
    if not asked or config.parallel_config.tensor_parallel_size == 1:
        return  # Each rank has its own tokens, and the whole shared expert.
    kept[key] = True
    if not splits_tokens_for_experts(config):
        del kept[key]
        for name in asked:
            _ignore(
                name,
                "It needs EP and a DeepSeek or GLM-5 model",
                "Every TP rank routes all the tokens, and has a slice of the shared expert",
            )


def _dsa_cp(config: VllmConfig, kept: dict[str, Any]) -> None:
    key, alone = "enable_dsa_cp", config.parallel_config.tensor_parallel_size == 1
    if kept.get(key) and (alone or not is_sparse(config.model_config)):
        del kept[key]
        _ignore(key, "It needs TP and a model with sparse attention")


def _experts(config: VllmConfig, kept: dict[str, Any]) -> None:
    key = Place.BALANCE.value
    if not isinstance(kept.get(key), dict):
        return
    kept[key] = sift(Place.BALANCE, kept[key])
    if kept[key] and (reason := why_experts_stay(config)):
        del kept[key]
        _ignore(key, reason)


def _prefills(config: VllmConfig, kept: dict[str, Any]) -> None:
    key, scheduler = "enable_balance_scheduling", config.scheduler_config
    if not kept.pop(key, False):
        return
    if config.parallel_config.data_parallel_size == 1 or not config.model_config.is_moe:
        _ignore(key, "No other DP rank waits for this one's prefills")
    elif hands_over(config):
        _ignore(key, "This server does not mix prefills with decode steps")
    elif scheduler.prefill_schedule_interval == 1:
        scheduler.prefill_schedule_interval = PREFILL_INTERVAL


def _chunks(config: VllmConfig, kept: dict[str, Any]) -> None:
    key = Place.CHUNKS.value
    if not is_on(given := _object(key, kept.pop(key, None))):
        return
    if config.parallel_config.pipeline_parallel_size == 1:
        _ignore(key, "It needs pipeline parallelism")
        return
    for name, value in sift(Place.CHUNKS, given).items():
        if name != "min_chunk":
            _ignore_unknown(f"{key}.{name}", remedy_for(name, TABLE[Place.CHUNKS]))
        else:
            config.scheduler_config.pp_microbatch_min_tokens = value
