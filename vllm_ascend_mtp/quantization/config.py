"""Chooses each layer's quantization method from the checkpoint's description file."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from typing_extensions import override
from vllm.model_executor.layers.quantization import register_quantization_config
from vllm.model_executor.layers.quantization.base_config import (
    QuantizationConfig,
    QuantizeMethodBase,
)

from vllm_ascend_mtp.config.refusals import refuse
from vllm_ascend_mtp.quantization.description import DESCRIPTION, Description, Form

if TYPE_CHECKING:
    from vllm.config import VllmConfig

METHOD: Any = "ascend"
LOAD_FORMAT = "modelslim"


@register_quantization_config(METHOD)
class ModelSlimConfig(QuantizationConfig):
    description: Description
    only_decodes = False
    """True on the decode side of a disaggregated pair, where W8A8_MIX runs static."""

    @override
    def get_name(self) -> Any:
        return METHOD

    @override
    def get_supported_act_dtypes(self) -> list[torch.dtype]:
        return [torch.bfloat16, torch.float16]

    @classmethod
    @override
    def get_min_capability(cls) -> int:
        return 0

    @staticmethod
    @override
    def get_config_filenames() -> list[str]:
        """No files: the plugin reads the description itself, since vLLM's reader fails on a BOM."""
        return []

    @classmethod
    @override
    def from_config(cls, config: dict[str, Any]) -> ModelSlimConfig:
        return cls()

    @override
    def maybe_update_config(
        self, model_name: str, hf_config: object = None, revision: str | None = None
    ) -> None:
        description = Description.find(model_name, revision)
        if description is None:
            refuse(
                f"{model_name} has no {DESCRIPTION}, so it is not a ModelSlim checkpoint",
                "Remove --quantization, or quantize the model with ModelSlim",
            )
        self.description = description

    @override
    def get_quant_method(self, layer: torch.nn.Module, prefix: str) -> QuantizeMethodBase | None:
        from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
        from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod

        from vllm_ascend_mtp.quantization.experts import QuantizedExperts, projections
        from vllm_ascend_mtp.quantization.linear import DynamicLinear, StaticLinear

        if isinstance(layer, LinearBase):
            form = self.description.linear_form(prefix, self.only_decodes)
            methods = {Form.STATIC: StaticLinear, Form.DYNAMIC: DynamicLinear}
            return methods.get(form, UnquantizedLinearMethod)()
        if isinstance(layer, RoutedExperts):
            forms = {
                matrix: self.description.experts_form(names)
                for matrix, names in projections(layer).items()
            }
            if set(forms.values()) != {Form.FLOAT}:
                return QuantizedExperts(layer.moe_config, forms)
        return None


def configure_quantization(config: VllmConfig) -> None:
    """Detect a ModelSlim checkpoint even without --quantization, and select the plugin's loader."""
    model, spec = config.model_config, config.speculative_config
    if model is None:
        return
    if model.quantization is None and (found := Description.find(model.model, model.revision)):
        config.quant_config = ModelSlimConfig()
        config.quant_config.description = found
        model.quantization = METHOD
    if not isinstance(config.quant_config, ModelSlimConfig):
        return
    role = getattr(config.kv_transfer_config, "kv_role", None)
    config.quant_config.only_decodes = role == "kv_consumer"
    for load in filter(None, (config.load_config, spec and spec.draft_load_config)):
        if load.load_format in ("auto", "hf", "safetensors"):
            load.load_format = LOAD_FORMAT
        elif load.load_format not in (LOAD_FORMAT, "dummy"):
            refuse(
                f"the load format {load.load_format!r} cannot read a ModelSlim checkpoint",
                "Remove --load-format",
            )
