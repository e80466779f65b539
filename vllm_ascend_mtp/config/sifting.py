"""Applies the migration table to one group of settings, such as the environment."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from pydantic import TypeAdapter, ValidationError

from vllm_ascend_mtp.config.outcomes import Place, ignored, record
from vllm_ascend_mtp.config.refusals import refuse
from vllm_ascend_mtp.config.table import TABLE


def sift(place: Place, given: Mapping[str, Any]) -> dict[str, Any]:
    """Return the honoured and the unknown settings. The others are logged, dropped or refused."""
    kept = {}
    for name, value in given.items():
        rule = TABLE[place].get(name)
        if rule is None:
            kept[name] = value
        elif rule.outcome == "honoured":
            _keep(place, name, value, kept)
        elif not is_on(value):
            if rule.outcome == "built in":
                record(place, name, rule._replace(cost="Turning it off changes nothing"))
        elif rule.outcome == "refused":
            refuse(f"{name} in {place.value} is not supported", rule.note)
        else:
            record(place, name, rule)
    return kept


def rename(place: Place, given: Mapping[str, Any], additional: dict[str, Any]) -> None:
    """Move each value from its older name to its newer one, unless that is also given."""
    for name, value in given.items():
        if (rule := TABLE[place].get(name)) and rule.becomes:
            group, _, key = rule.becomes.rpartition(".")
            additional.pop(name, None)
            if not group:
                additional.setdefault(key, value)
            elif isinstance(nested := additional.get(group, {}), dict):
                additional[group] = {key: value} | nested


def is_on(value: Any) -> bool:
    if isinstance(value, dict):
        switch = next((key for key in ("enabled", "enable") if key in value), None)
        return is_on(value[switch]) if switch else any(map(is_on, value.values()))
    if isinstance(value, str):
        return value.strip().lower() not in ("", "0", "false")
    return bool(value)


def _keep(place: Place, name: str, value: Any, kept: dict[str, Any]) -> None:
    """Convert and keep a value. vllm-ascend's recipes also write true as "True" or 1."""
    rule = TABLE[place][name]
    if rule.kind is None:
        kept[name] = value
        return
    try:
        kept[name] = TypeAdapter(rule.kind.annotation).validate_python(str(value).strip())
    except ValidationError:
        if not rule.is_lenient:
            refuse(f"{name} in {place.value} is {value!r}", rule.kind.remedy)
        record(place, name, ignored(f"It is {value!r}, so the default is used", rule.kind.remedy))
