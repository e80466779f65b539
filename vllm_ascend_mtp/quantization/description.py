"""`quant_model_description.json`, which gives each tensor's type, and what follows from a type."""

from __future__ import annotations

import json
from collections.abc import Iterable
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import Any

from vllm.transformers_utils.repo_utils import file_or_path_exists, get_hf_file_bytes

from vllm_ascend_mtp.config.refusals import refuse

DESCRIPTION = "quant_model_description.json"
FUSED_PARTS = {
    "qkv_proj": ("q_proj", "k_proj", "v_proj"),
    "gate_up_proj": ("gate_proj", "up_proj"),
    "fused_qkv_a_proj": ("q_a_proj", "kv_a_proj_with_mqa"),
    "in_proj_qkvz": ("in_proj_qkv", "in_proj_z"),
    "in_proj_ba": ("in_proj_b", "in_proj_a"),
}
BESIDE_A_TOWER = "model.language_model."
"""The prefix that replaces `model.` in a checkpoint that also has a vision tower."""
# Scales for a quantized cache, which change no weight.
_CACHE_TYPES = "C8", "FAQuant"


class Type(StrEnum):
    """How a tensor is stored."""

    FLOAT = "FLOAT"
    W8A8 = "W8A8"
    W8A8_DYNAMIC = "W8A8_DYNAMIC"
    W8A8_MIX = "W8A8_MIX"
    W4A8_DYNAMIC = "W4A8_DYNAMIC"


class Form(StrEnum):
    """How a matmul runs. Static int8 uses a fixed input scale, and dynamic int8 one per token."""

    FLOAT = "float"
    STATIC = "static"
    DYNAMIC = "dynamic"
    INT4 = "int4"


@dataclass(frozen=True)
class Description:
    types: dict[str, Type]
    """The type of each layer's weight, by layer name. A layer that is not listed is float."""
    is_rotated: bool
    scaled_caches: frozenset[str] = frozenset()
    """The attention layers that have a scale for an int8 latent."""
    int8_indexers: frozenset[str] = frozenset()
    """The attention layers whose indexers are marked as fit for int8."""

    @classmethod
    def parse(cls, entries: dict[str, Any]) -> Description:
        types = {}
        for name, value in entries.items():
            layer, _, part = name.rpartition(".")
            if not layer or part == "quant_type" or value in _CACHE_TYPES:
                continue
            if value not in tuple(Type):
                refuse(
                    f"the tensor {name} has the type {value!r}, which is not supported",
                    f"Quantize the model to {', '.join(Type)}",
                )
            if part == "weight_scale_second":
                refuse(
                    f"{name} is for W4A8_DYNAMIC with a scale per group, which is not supported",
                    "Use a checkpoint with a scale per channel",
                )
            if part == "weight":
                types[_as_text_model(layer)] = Type(value)
        if not isinstance(rotated := entries.get("is_rot_used", False), bool):
            refuse(f"is_rot_used in {DESCRIPTION} is {rotated!r}", "Make it true or false")
        marked = [name for name, value in entries.items() if value == "INT8_DYNAMIC"]
        indexers = _layers_with(".indexer.quant_type", marked)
        return cls(types, rotated, _layers_with(".fa_k.scale", entries), indexers)

    @classmethod
    def find(cls, model: str, revision: str | None) -> Description | None:
        name = description_file(model, revision)
        if name is None:
            return None
        try:
            entries = json.loads(get_hf_file_bytes(name, model, revision) or b"")
        except ValueError as error:
            refuse(f"{name} in {model} is not JSON ({error})", "Fetch it again")
        if not isinstance(entries, dict):
            refuse(f"{name} in {model} does not map tensors to types", "Fetch it again")
        return cls.parse(entries)

    def type_of(self, layer: str) -> Type:
        return self.types.get(_as_text_model(layer), Type.FLOAT)

    def parts_of(self, layer: str) -> list[str]:
        """The names of the checkpoint's layers that vLLM fuses into `layer`."""
        parent, _, name = layer.rpartition(".")
        if _as_text_model(layer) in self.types or name not in FUSED_PARTS:
            return [layer]
        return [f"{parent}.{part}" for part in FUSED_PARTS[name]]

    def linear_form(self, layer: str, only_decodes: bool) -> Form:
        """Choose a form that can represent every part of a fused layer without requantizing it."""
        types = set(map(self.type_of, self.parts_of(layer)))
        if Type.FLOAT in types:
            return Form.FLOAT
        static = {Type.W8A8, Type.W8A8_MIX} if only_decodes else {Type.W8A8}
        return Form.STATIC if types <= static else Form.DYNAMIC

    def experts_form(self, layers: Iterable[str]) -> Form:
        """The grouped operators take a scale for each token, so no expert runs static."""
        types = set(map(self.type_of, layers))
        if Type.FLOAT in types:
            return Form.FLOAT
        return Form.INT4 if types == {Type.W4A8_DYNAMIC} else Form.DYNAMIC


def _as_text_model(name: str) -> str:
    return name.replace(BESIDE_A_TOWER, "model.")


def _layers_with(suffix: str, names: Iterable[str]) -> frozenset[str]:
    return frozenset(name.removesuffix(suffix) for name in names if name.endswith(suffix))


def description_file(model: str, revision: str | None) -> str | None:
    if file_or_path_exists(model, DESCRIPTION, revision):
        return DESCRIPTION
    # ModelSlim's first interface put the type in the name.
    older = sorted(path.name for path in Path(model).glob("quant_model_description_*.json"))
    if len(older) > 1:
        refuse(f"{model} has several descriptions: {', '.join(older)}", "Keep one")
    return older[0] if older else None
