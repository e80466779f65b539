"""A second model on the meta device, which start-up's own code loads one layer at a time.

Everything that start-up derives from a weight is therefore derived again, such as the absorbed
projections, the NZ layouts and the scales.
"""

from __future__ import annotations

import copy
import gc
from collections.abc import Iterator
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.nn import Module, ModuleDict, ModuleList, Parameter
from vllm.config import LoadConfig, ModelConfig, VllmConfig
from vllm.model_executor.model_loader import get_model_loader
from vllm.model_executor.model_loader.utils import process_weights_after_loading
from vllm.utils.torch_utils import set_default_torch_dtype

from vllm_ascend_mtp.attention.mla_cache import CacheLayer
from vllm_ascend_mtp.balance.slots import PlacedExperts
from vllm_ascend_mtp.config.refusals import refuse
from vllm_ascend_mtp.quantization.checkpoint import DAMAGED
from vllm_ascend_mtp.quantization.config import LOAD_FORMAT
from vllm_ascend_mtp.quantization.formats import is_nz
from vllm_ascend_mtp.worker.reload.writes import Writes, storage_of, view_like

RESTART = "Restart the server on that checkpoint"


class Twin:
    def __init__(
        self,
        config: VllmConfig,
        model: ModelConfig,
        folder: str,
        live: Module,
        lender: Module | None,
    ) -> None:
        """Checks the names and shapes in `folder`. `live` may share modules with `lender`."""
        self._config = copy.copy(model)
        if folder != model.model:
            self._config.model, self._config.model_weights, self._config.revision = folder, "", None
        self._live, self._device = live, next(live.parameters()).device
        self._writes = Writes()
        with set_default_torch_dtype(model.dtype):
            self._model = self._load(config)
        if lender is not None:
            self._drop_borrowed(set(lender.modules()))
        for name, parameter in self._model.named_parameters():
            if not self._writes.cover(parameter):
                refuse(f"{folder} lacks all or part of {name}", DAMAGED)
        for name, cache in self._model.named_modules():
            # The graphs have captured the scale as a constant.
            if isinstance(cache, CacheLayer) and cache.scale != live.get_submodule(name).scale:
                refuse(f"{folder} changes the scales for --kv-cache-dtype int8", RESTART)

    def rehearse(self) -> None:
        """A dry run of `write` on one layer of each kind. The twin is unusable afterwards."""
        kinds = {
            tuple((each.shape, each.dtype) for each in part.parameters()): (name, part)
            for name, part in _parts(self._model)
        }
        for name, part in kinds.values():
            self._load_part(name, part, writes=False)

    def write(self) -> None:
        for name, part in list(_parts(self._model)):
            self._load_part(name, part, writes=True)

    def _load(self, config: VllmConfig) -> Module:
        load_format = "safetensors" if config.quant_config is None else LOAD_FORMAT
        loader = get_model_loader(LoadConfig(load_format, safetensors_load_strategy="lazy"))
        # New layers register their names in these, and must not replace the running layers.
        registers: dict[str, Any] = {"static_forward_context": {}, "static_all_moe_layers": []}
        with patch.multiple(config.compilation_config, **registers), torch.device("meta"):
            model = loader.create_model(vllm_config=config, model_config=self._config)
        _move_to_meta(model)
        placed = {n: each for n, each in model.named_modules() if isinstance(each, PlacedExperts)}
        for name, experts in placed.items():
            live = self._live.get_submodule(name)
            if isinstance(live, PlacedExperts) and live.slots is not None:
                experts.load_as(live.slots.held)
        with self._writes:
            loader.load_weights(model, self._config)
            for experts in placed.values():
                experts.fill_further_copies()
        return model

    def _drop_borrowed(self, lent: set[Module]) -> None:
        for name, module in self._live.named_modules():
            if module in lent and list(module.parameters()):
                if name.endswith(".head") and getattr(self._model, "has_own_lm_head", False):
                    refuse(
                        "the new MTP layer has its own head, but the old one shares one", RESTART
                    )
                parent, _, child = name.rpartition(".")
                self._model.get_submodule(parent)._modules.pop(child, None)

    def _load_part(self, name: str, part: Module, writes: bool) -> None:
        self._fill(part)
        with set_default_torch_dtype(self._config.dtype):
            process_weights_after_loading(part, self._config, self._device)
        live = self._live.get_submodule(name)
        for where, new, old in _pairs(name, part, live, set()):
            if not isinstance(old, Tensor) or _form(new) != _form(old):
                refuse(f"the checkpoint changes the shape, dtype or layout of {where}", RESTART)
            if writes:
                _as_tiled(old).copy_(_as_tiled(new))
        # Models keep lists of their layers' modules, so dropping the part would free nothing.
        for module in set(part.modules()) - set(live.modules()):
            vars(module).clear()
            Module.__init__(module)
        gc.collect()

    def _fill(self, part: Module) -> None:
        """Allocates and loads by storage, because a fused weight may have several names."""
        memories: dict[int, Tensor] = {}
        for weight in part.parameters():
            if (key := storage_of(weight)) not in memories:
                size = weight.untyped_storage().nbytes() // weight.element_size()
                memories[key] = torch.empty(size, dtype=weight.dtype, device=self._device)
                for write in self._writes.by_storage[key]:
                    write.do(memories[key])
        for module in part.modules():
            holders: Any = module._parameters, module._buffers, vars(module)
            for holder in holders:
                for name, meta in holder.items():
                    if isinstance(meta, Tensor) and storage_of(meta) in memories:
                        real = view_like(meta, memories[storage_of(meta)]).data
                        real.__class__, real.__dict__ = type(meta), vars(meta).copy()
                        holder[name] = real


def _move_to_meta(model: Module) -> None:
    """Some layers name their weights' device themselves, such as a recurrent layer's norm."""
    for module in model.modules():
        for name, weight in module.named_parameters(recurse=False):
            if not weight.is_meta:
                meta = Parameter(torch.empty_like(weight, device="meta"), requires_grad=False)
                vars(meta).update(vars(weight))
                module._parameters[name] = meta


def _parts(module: Module, name: str = "") -> Iterator[tuple[str, Module]]:
    """Each layer of a stack, and each module with weights beside the stacks."""
    is_stack = isinstance(module, ModuleList | ModuleDict)
    for key, child in module.named_children():
        has_stack = any(isinstance(each, ModuleList | ModuleDict) for each in child.modules())
        if has_stack and not is_stack and not list(child.parameters(recurse=False)):
            yield from _parts(child, f"{name}{key}.")
        elif list(child.parameters()):
            yield name + key, child


def _pairs(name: str, new: Any, old: Any, seen: set[int]) -> Iterator[tuple[str, Tensor, Any]]:
    """Pairs each device tensor in `new`, parameter or not, with its counterpart in `old`."""
    if new is old or id(new) in seen:
        return
    seen.add(id(new))
    if isinstance(new, Tensor):
        if new.device.type == "npu" and new.numel():
            yield name, new, old
        return
    olds = _members(old)
    for key, member in _members(new).items():
        yield from _pairs(f"{name}.{key}", member, olds.get(key), seen)


def _members(holder: Any) -> dict[Any, Any]:
    if isinstance(holder, Module):
        return vars(holder) | holder._parameters | holder._buffers | holder._modules
    if isinstance(holder, list | tuple):
        return dict(enumerate(holder))
    is_ours = type(holder).__module__.startswith("vllm_ascend_mtp.")
    return getattr(holder, "__dict__", {}) if is_ours else {}


def _form(tensor: Tensor) -> tuple[object, ...]:
    return tensor.shape, tensor.dtype, is_nz(tensor)


def _as_tiled(tensor: Tensor) -> Tensor:
    """Views int4 as the bytes that it was tiled as.

    A copy between equal formats keeps the layout.
    """
    is_packed = tensor.dtype == torch.int32 and is_nz(tensor)
    return tensor.data.view(torch.int8) if is_packed else tensor.data
