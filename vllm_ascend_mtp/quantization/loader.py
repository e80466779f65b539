"""Loads a ModelSlim checkpoint, after checking all of it against what the model needs."""

from __future__ import annotations

import re
from collections.abc import Generator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from typing_extensions import override
from vllm.config import LoadConfig, ModelConfig, VllmConfig
from vllm.config import replace as replace_config
from vllm.model_executor.model_loader import register_model_loader
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader
from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader
from vllm.model_executor.models.utils import is_pp_missing_parameter

from vllm_ascend_mtp.config.model_traits import MTP_ARCHITECTURES, is_recurrent
from vllm_ascend_mtp.config.refusals import refuse
from vllm_ascend_mtp.quantization.checkpoint import DAMAGED, FLOATS, Checkpoint
from vllm_ascend_mtp.quantization.config import LOAD_FORMAT, ModelSlimConfig
from vllm_ascend_mtp.quantization.description import BESIDE_A_TOWER
from vllm_ascend_mtp.quantization.manifest import needs_of
from vllm_ascend_mtp.quantization.stored import Stored
from vllm_ascend_mtp.quantization.strays import refuse_strays

_ROTATION, _HEAD, _EMBEDDING = "rot.weight", "lm_head.weight", "model.embed_tokens.weight"
_LAYER = re.compile(r"model\.layers\.(\d+)\.")


def register_loaders(config: VllmConfig) -> None:
    if isinstance(config.quant_config, ModelSlimConfig):
        register_model_loader(LOAD_FORMAT)(ModelSlimLoader)
        if config.quant_config.description.is_rotated and config.load_config.load_format == "dummy":
            register_model_loader("dummy")(_RotatedDummyLoader)


class ModelSlimLoader(DefaultModelLoader):
    """Converts the stored tensors. vLLM still reads the files and shards the weights."""

    def __init__(self, load_config: LoadConfig) -> None:
        super().__init__(replace_config(load_config, load_format="safetensors"))
        self.enable_weights_track = True

    @override
    def create_model(self, vllm_config: Any, *args: Any, **kwargs: Any) -> torch.nn.Module:
        self._description = vllm_config.quant_config.description
        self._depth = vllm_config.model_config.hf_text_config.num_hidden_layers
        self._is_qwen = is_recurrent(vllm_config.model_config)
        return super().create_model(vllm_config, *args, **kwargs)

    @override
    def load_weights(self, model: Any, model_config: ModelConfig) -> None:
        place = model_config.model, None, model_config.revision
        self._folder = super()._prepare_weights(*place, False, ["*.safetensors"])[0]
        checkpoint = Checkpoint(Path(self._folder))
        drafts = model_config.architecture in MTP_ARCHITECTURES
        self._plan(model, checkpoint, drafts)
        here = (name for name in checkpoint.own_names if not is_pp_missing_parameter(name, model))
        ours = [name for name in here if self._is_ours(name, drafts)]
        refuse_strays(checkpoint, ours, self._stored)
        _load_cache_scales(model, checkpoint)
        self._files = checkpoint.files_with(self._stored)
        super().load_weights(model, model_config)
        if drafts:
            self._finish_drafter(model, checkpoint)
        # vLLM keeps the loader alive, and these entries would keep the files mapped.
        del self._stored

    @override
    def get_all_weights(self, *args: Any) -> Generator[tuple[str, torch.Tensor]]:
        for name, weight in super().get_all_weights(*args):
            if name in self._stored:
                for part, tensor in self._stored[name].convert(weight).items():
                    yield self._stands_for.get(part, part), tensor

    @override
    def _prepare_weights(self, *source: Any, **more: Any) -> tuple[str, list[str], bool, str]:
        return self._folder, self._files, True, ""

    def _plan(self, model: torch.nn.Module, checkpoint: Checkpoint, drafts: bool) -> None:
        self._stored: dict[str, Stored] = {}
        self._stands_for: dict[str, str] = {}
        layer = f"model.layers.{self._depth}"
        tables = {f"{layer}.embed_tokens.weight": _EMBEDDING, self._drafters_head: _HEAD}
        text = "model." if _EMBEDDING in checkpoint else BESIDE_A_TOWER
        rename = partial(_qwens_name, text, drafts) if self._is_qwen else _deepseeks_name
        for need in needs_of(model, self._description, rename, checkpoint):
            name = (
                f"{layer}.embed_tokens.weight"
                if drafts and need.name == _EMBEDDING and not self._is_qwen
                else need.name
            )
            if name in tables and name not in checkpoint:  # Fall back to the target's tensor.
                self._stands_for[tables[name]], name = name, tables[name]
            need = replace(need, name=name)
            self._stored[name] = Stored(checkpoint, need, self._description.type_of(need.layer))
            self._stored[name].check()
        if drafts and self._description.is_rotated:
            width = self._stored[f"{layer}.hnorm.weight"].need.shape[0]
            checkpoint.require(_ROTATION, (width, width), FLOATS, "a rotation")

    def _is_ours(self, name: str, drafts: bool) -> bool:
        if self._is_qwen:
            return name.startswith("mtp.") == drafts and not name.startswith("model.visual.")
        index = int(found[1]) if (found := _LAYER.match(name)) else 0
        return index == self._depth if drafts else index < self._depth

    def _finish_drafter(self, model: Any, checkpoint: Checkpoint) -> None:
        if self._description.is_rotated:
            _rotate_before_norm(model).copy_(checkpoint.read(_ROTATION))
        # vLLM would share the target's LM head, but a rotation folds a different norm into each
        # head.
        if self._drafters_head in checkpoint and _HEAD in checkpoint:
            heads = map(checkpoint.read, (self._drafters_head, _HEAD))
            model.has_own_lm_head = not torch.equal(*heads)

    @property
    def _drafters_head(self) -> str:
        return f"model.layers.{self._depth}.shared_head.head.weight"


class _RotatedDummyLoader(DummyModelLoader):
    """Adds the MTP layer's rotation, so that dummy weights cost as much as real ones."""

    @override
    def load_weights(self, model: Any, model_config: ModelConfig) -> None:
        if model_config.architecture in MTP_ARCHITECTURES:
            _rotate_before_norm(model)
            model.has_own_lm_head = True
        super().load_weights(model, model_config)


def _deepseeks_name(parameter: str) -> str:
    return parameter.replace(".mtp_block.", ".")


def _qwens_name(text_model: str, drafts: bool, parameter: str) -> str:
    """The MTP layer shares the target's embedding and LM head. Its other tensors are in `mtp.`."""
    prefix = "mtp." if drafts and parameter != _EMBEDDING else text_model
    return re.sub(r"^model\.", prefix, parameter)


def _load_cache_scales(model: torch.nn.Module, checkpoint: Checkpoint) -> None:
    caches: list[Any] = [module for module in model.modules() if hasattr(module, "load_scale")]
    for cache in caches:
        name, offset = f"{cache.stored_as}.scale", f"{cache.stored_as}.offset"
        checkpoint.require(name, (1,), FLOATS, "a cache's scale")
        if not 0 < (scale := checkpoint.read(name).item()) < torch.inf:
            refuse(f"{name} is {scale}", DAMAGED)
        if offset in checkpoint and checkpoint.read(offset).any():
            refuse(
                f"{offset} is not zero, and int8 attention takes no offset",
                "Quantize the cache symmetrically, or remove --kv-cache-dtype",
            )
        cache.load_scale(scale)


def _rotate_before_norm(drafter: Any) -> torch.Tensor:
    """Insert a rotation before the MTP layer's `hnorm`, and return its uninitialized weight."""
    (layer,) = drafter.model.layers.values()
    gain = layer.hnorm.weight
    rotation = torch.nn.Linear(len(gain), len(gain), bias=False, device="meta", dtype=gain.dtype)
    layer.hnorm = torch.nn.Sequential(rotation.to_empty(device=gain.device), layer.hnorm)
    return rotation.requires_grad_(False).weight
