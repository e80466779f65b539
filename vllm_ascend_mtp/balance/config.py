"""Merges vLLM's EPLB flags and vllm-ascend's `eplb_config` into one set of settings."""

from __future__ import annotations

import copy
import os
from dataclasses import asdict, dataclass
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from vllm_ascend_mtp.balance.files import read_placement, slots_in
from vllm_ascend_mtp.balance.placement import Layout
from vllm_ascend_mtp.config.model_traits import (
    MTP_ARCHITECTURES,
    expert_slots,
    ranks_of_a_stage,
    why_experts_stay,
)
from vllm_ascend_mtp.config.outcomes import Place
from vllm_ascend_mtp.config.refusals import refuse
from vllm_ascend_mtp.config.spelling import remedy_for
from vllm_ascend_mtp.config.table import TABLE

if TYPE_CHECKING:
    from vllm.config import VllmConfig

_KEY = Place.BALANCE.value
_WHERE = f'--additional-config: "{_KEY}"'
_OLDER_NAMES = {
    "expert_map_path": "expert_placement_path",
    "eplb_heat_collection_stage": "load_collection_phase",
}
_CHOICES = {"mode": ("static", "dynamic"), "load_collection_phase": ("all", "prefill", "decode")}
_LEAST = {
    "num_redundant_experts": 0,
    "expert_heat_collection_interval": 1,
    "algorithm_execution_interval": 0,
}
_OLDER_INTERVALS = {"expert_heat_collection_interval": 600, "algorithm_execution_interval": 50}


@dataclass(frozen=True)
class BalanceSettings:
    """What vLLM's own `EPLBConfig` has no field for."""

    mode: str
    expert_placement_path: str | None = None
    expert_map_record_path: str | None = None
    load_record_path: str | None = None
    load_collection_phase: str = "all"

    @classmethod
    def of(cls, config: VllmConfig) -> BalanceSettings:
        return cls(**config.additional_config[_KEY])


def configure_balance(config: VllmConfig) -> None:
    """Set `enable_eplb` for static and dynamic balance alike. It is safe to run this again."""
    parallel, additional = config.parallel_config, config.additional_config
    if config.model_config is None or not isinstance(additional, dict):
        return
    given = _checked(additional.pop(_KEY, {}))
    if not (parallel.enable_eplb or any(given.values())):
        return
    _check_deployment(config)
    # The object may be the argument parser's shared default.
    parallel.eplb_config = copy.copy(parallel.eplb_config)
    if "dynamic_eplb" in given or "expert_map_record_path" in given:
        moves = given.pop("dynamic_eplb", False) or "expert_map_record_path" in given
        if given.setdefault("mode", "dynamic" if moves else "static") == "static" and moves:
            refuse(f"{_WHERE} asks both to move experts and to keep them static", 'Remove "mode"')
    given.setdefault("mode", "dynamic" if parallel.enable_eplb else "static")
    if given.keys() & _OLDER_INTERVALS.keys():
        window, wait = (given.pop(key, usual) for key, usual in _OLDER_INTERVALS.items())
        parallel.eplb_config.window_size, parallel.eplb_config.step_interval = window, window + wait
    _count_slots(config, given.pop("num_redundant_experts", 0), given.get("expert_placement_path"))
    parallel.enable_eplb = True
    additional[_KEY] = asdict(BalanceSettings(**given))
    starting_placement(config)
    layout_of(config).check()


def moe_layers(config: VllmConfig) -> list[int]:
    """The indices of the MoE layers, with the MTP layer last."""
    text, drafting = config.model_config.hf_text_config, config.speculative_config
    draft = drafting and drafting.draft_model_config
    depth = text.num_hidden_layers + bool(draft and draft.architecture in MTP_ARCHITECTURES)
    every = getattr(text, "moe_layer_freq", 1)
    return [layer for layer in range(text.first_k_dense_replace, depth) if layer % every == 0]


def layout_of(config: VllmConfig) -> Layout:
    model, layers = config.model_config, moe_layers(config)
    experts, drafts = model.get_num_experts(), layers.count(model.hf_text_config.num_hidden_layers)
    slots = expert_slots(config)
    return Layout(experts, slots, ranks_of_a_stage(config), len(layers) - drafts, drafts)


def starting_placement(config: VllmConfig) -> np.ndarray:
    if (name := BalanceSettings.of(config).expert_placement_path) is None:
        return layout_of(config).in_order()
    changed = os.path.exists(name) and os.stat(name).st_mtime_ns
    return _read_once(name, changed, layout_of(config)).copy()


@cache
def _read_once(name: str, changed: int, layout: Layout) -> np.ndarray:
    return read_placement(Path(name), layout)


def _checked(given: Any) -> dict[str, Any]:
    """Validate the settings, and return them under their newer names, without null values."""
    if not isinstance(given, dict):
        raise ValueError(f'{_WHERE} must be an object, like {{"mode": "dynamic"}}.')
    known, checked = list(TABLE[Place.BALANCE]), dict[str, Any]()
    for key, value in given.items():
        if key not in known:
            raise ValueError(f"{_WHERE}: unknown setting {key!r}. {remedy_for(key, known)}")
        if value is not None:
            name = _OLDER_NAMES.get(key) or key
            value = _checked_value(name, value, f'{_WHERE}: "{key}" is {value!r}')
            if checked.setdefault(name, value) != value:
                refuse(f'{_WHERE} gives "{name}" two values, one by its older name', "Remove one")
    return checked


def _checked_value(name: str, value: Any, problem: str) -> Any:
    if name == "dynamic_eplb":  # vllm-ascend's own guides also put it in quotes.
        if str(value).lower() not in ("true", "false"):
            refuse(problem, "Use true or false")
        return str(value).lower() == "true"
    if name in _CHOICES and value not in _CHOICES[name]:
        refuse(problem, "Use " + " or ".join(f'"{choice}"' for choice in _CHOICES[name]))
    if name in _LEAST and (type(value) is not int or value < _LEAST[name]):
        refuse(problem, f"Use a whole number, {_LEAST[name]} or more")
    if not name.endswith("_path"):
        return value
    if not isinstance(value, str) or not value:
        refuse(problem, "Use the name of a file")
    path = Path(value).expanduser().absolute()
    folder = next(parent for parent in (*path.parents, path) if parent.exists())
    can_write = folder.is_dir() and os.access(folder, os.W_OK) and not path.is_dir()
    if name.endswith("record_path") and not can_write:
        refuse(problem, "Use a file in a folder that can be written to")
    return str(path)


def _check_deployment(config: VllmConfig) -> None:
    remedy = f"Remove --enable-eplb and {_KEY}"
    if reason := why_experts_stay(config):
        refuse(f"experts cannot be balanced. {reason}", remedy)
    if config.parallel_config.pipeline_parallel_size > 1:
        refuse(
            "expert balance is not supported with pipeline parallelism",
            f"{remedy}, or --pipeline-parallel-size",
        )
    if (drafting := config.speculative_config) and not drafting.draft_enable_eplb:
        refuse("the MTP layer is always balanced with the other layers", "Remove draft_enable_eplb")


def _count_slots(config: VllmConfig, asked: int, path: str | None) -> None:
    parallel, experts = config.parallel_config, config.model_config.get_num_experts()
    eplb, least = parallel.eplb_config, -experts % ranks_of_a_stage(config)
    # If no count was given, vLLM has filled in the smallest one that divides among the ranks.
    flag = eplb.num_redundant_experts if eplb.num_redundant_experts != least else 0
    if flag and asked and flag != asked:
        refuse(f"--eplb-config has {flag} redundant experts, but {_KEY} has {asked}", "Remove one")
    in_file = max(slots_in(Path(path)) - experts, 0) if path else 0
    eplb.num_redundant_experts = count = asked or flag or in_file or least
    if eplb.draft_num_redundant_experts not in (None, count):
        refuse(
            f"the MTP layer must have {count} redundant experts, like the other layers",
            "Remove draft_num_redundant_experts",
        )
    if config.speculative_config is not None:
        config.speculative_config.resolved_draft_num_redundant_experts = count
    if path and parallel.enable_ep_weight_filter:
        refuse(
            "--enable-ep-weight-filter would skip experts that the placement file gives a rank",
            "Remove it",
        )
