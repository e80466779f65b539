"""Reads and writes vllm-ascend's two placement file formats, and the plugin's expert load file."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from vllm_ascend_mtp.balance.placement import Layout

_VERSION = 1
_MAP = "physical_to_logical_map"


class Load(NamedTuple):
    layout: Layout
    """The layout of the server that recorded the load."""
    tokens: np.ndarray
    steps: int


def read_placement(path: Path, layout: Layout) -> np.ndarray:
    """An MTP layer that the file leaves out keeps the default order."""
    with _reading(path, "placement") as content:
        layers, ranks = _either_form(content)
        if ranks != layout.ranks:
            raise ValueError(f"it is for {ranks} ranks, and this layout has {layout.ranks}")
        if len(layers) < layout.target_layers or len(layers) > layout.target_layers + 1:
            raise ValueError(
                f"its layer count is {len(layers)}, and the model has {layout.target_layers} with "
                "experts, before its MTP layer"
            )
        if "target" in content:
            _check_newer_counts(content, layout)
        placement = layout.in_order()
        for index, held in enumerate(layers[: layout.layers]):
            name = f"layer {index}" if index < layout.target_layers else "the MTP layer"
            _check_layer(name, held, layout)
            placement[index] = held
        return placement


def slots_in(path: Path) -> int:
    with _reading(path, "placement") as content:
        return len(_either_form(content)[0][0])


def write_placement(path: Path, placement: np.ndarray, layout: Layout, older: bool = False) -> None:
    if not older:
        counts = {
            "num_logical_experts": layout.experts,
            "num_redundant_experts": layout.slots - layout.experts,
        }
        parts = {name: counts | {_MAP: rows} for name, rows in _by_model(placement, layout).items()}
        _write(path, {"version": _VERSION, "ep_size": layout.ranks, **parts})
        return
    layers = [
        {
            "layer_id": index,
            "device_count": layout.ranks,
            "device_list": [{"device_id": r, "device_expert": own} for r, own in enumerate(ranks)],
        }
        for index, ranks in enumerate(placement.reshape(len(placement), layout.ranks, -1).tolist())
    ]
    _write(path, {"moe_layer_count": len(layers), "layer_list": layers})


def read_load(path: Path) -> Load:
    with _reading(path, "load") as content:
        _check_version(content)
        target = _field(content, "target_tokens", list)
        draft = _field(content, "draft_tokens", list) if "draft_tokens" in content else []
        for index, tokens in enumerate(target + draft):
            if not (_is_counts(tokens) and len(tokens) == len(target[0])):
                raise ValueError(f"layer {index} is not a count of tokens for each expert")
        experts, ranks = len(target[0]), _field(content, "ep_size", int)
        if not ranks:
            raise ValueError('"ep_size" is 0')
        slots = experts + _field(content, "num_redundant_experts", int)
        layout = Layout(experts, slots, ranks, len(target), len(draft))
        return Load(layout, np.array(target + draft), _field(content, "steps", int))


def write_load(path: Path, load: Load) -> None:
    layout = load.layout
    content = {
        "version": _VERSION,
        "ep_size": layout.ranks,
        "num_redundant_experts": layout.slots - layout.experts,
        "steps": load.steps,
    }
    parts = {f"{name}_tokens": rows for name, rows in _by_model(load.tokens, layout).items()}
    _write(path, content | parts)


def _by_model(layers: np.ndarray, layout: Layout) -> dict[str, list[list[int]]]:
    parts = zip(("target", "draft"), np.split(layers, [layout.target_layers]), strict=True)
    return {name: part.tolist() for name, part in parts if len(part)}


def _write(path: Path, content: dict[str, Any]) -> None:
    """Replace the file atomically, so that a reader never sees it half written."""
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    draft.write_text(json.dumps(content) + "\n")
    draft.replace(path)


@contextmanager
def _reading(path: Path, kind: str) -> Iterator[Any]:
    try:
        yield json.loads(path.read_bytes())
    except OSError as error:
        raise ValueError(f"The {kind} file {path} cannot be read: {error.strerror}.") from None
    except (json.JSONDecodeError, UnicodeError) as error:
        raise ValueError(f"The {kind} file {path} is not valid JSON: {error}.") from None
    except ValueError as error:
        raise ValueError(f"The {kind} file {path} cannot be used: {error}.") from None


def _either_form(content: Any) -> tuple[list[list[int]], int]:
    """Each layer's experts by slot, and the number of ranks."""
    if not isinstance(content, dict) or not content.keys() & {"layer_list", "target"}:
        raise ValueError('it has neither "target" nor "layer_list"')
    if "target" not in content:
        return _older_form(content)
    _check_version(content)
    layers = []
    for name in ("target", "draft") if content.get("draft") is not None else ("target",):
        for index, held in enumerate(_field(content[name], _MAP, list, f' of "{name}"')):
            if not _is_counts(held):
                raise ValueError(f'layer {index} of "{name}" is not a list of experts')
            layers.append(held)
    return layers, _field(content, "ep_size", int)


def _older_form(content: Any) -> tuple[list[list[int]], int]:
    """Parse the older format. Its ids are ignored, as vllm-ascend reads both lists by position."""
    layers: list[list[int]] = []
    listed = _field(content, "layer_list", list)
    if content.get("moe_layer_count", len(listed)) != len(listed):
        raise ValueError(f'"moe_layer_count" is not the {len(listed)} layers that it lists')
    ranks = len(_field(listed[0], "device_list", list, " of layer 0"))
    for index, layer in enumerate(listed):
        where = f" of layer {index}"
        devices = _field(layer, "device_list", list, where)
        if len(devices) != ranks:
            raise ValueError(f"layer {index} has {len(devices)} ranks, and layer 0 has {ranks}")
        held = [_field(device, "device_expert", list, where) for device in devices]
        for rank, own in enumerate(held):
            if not _is_counts(own):
                raise ValueError(f"rank {rank}{where} does not hold a list of experts")
            if len(own) != len(held[0]):
                raise ValueError(
                    f"rank {rank}{where} has {len(own)} experts, and rank 0 has {len(held[0])}"
                )
        layers.append([expert for own in held for expert in own])
    return layers, ranks


def _check_newer_counts(content: Any, layout: Layout) -> None:
    target = content["target"]
    if (layers := len(target[_MAP])) != layout.target_layers:
        raise ValueError(
            f'the layer count of "target" is {layers}, '
            f"and the model has {layout.target_layers} with experts"
        )
    if (experts := target.get("num_logical_experts", layout.experts)) != layout.experts:
        raise ValueError(f"it is for {experts} experts, and the model has {layout.experts}")


def _check_layer(name: str, held: list[int], layout: Layout) -> None:
    if max(held) >= layout.experts:
        raise ValueError(
            f"{name} holds expert {max(held)}, and the model's last is {layout.experts - 1}"
        )
    if missing := set(range(layout.experts)).difference(held):
        raise ValueError(f"{name} lacks expert {min(missing)}")
    if len(held) != layout.slots:
        raise ValueError(
            f"{name} has {len(held) - layout.experts} redundant experts, and the server has "
            f"{layout.slots - layout.experts} in every layer"
        )


def _check_version(content: Any) -> None:
    if (version := _field(content, "version", int)) != _VERSION:
        raise ValueError(f"it has version {version}, and this plugin reads version {_VERSION}")


def _field(content: Any, key: str, kind: Any, where: str = "") -> Any:
    value: Any = content.get(key) if isinstance(content, dict) else None
    if type(value) is not kind or (value < 0 if kind is int else not value):
        wanted = "a whole number" if kind is int else "a list with entries"
        raise ValueError(f'"{key}"{where} is missing, or is not {wanted}')
    return value


def _is_counts(values: Any) -> bool:
    is_list = isinstance(values, list) and bool(values)
    return is_list and all(type(value) is int and 0 <= value < 2**63 for value in values)
