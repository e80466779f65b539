"""What the checks share: this rank's sizes, seeded inputs, small layers and the comparison."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from vllm.config import VllmConfig
from vllm.model_executor.layers.linear import MergedColumnParallelLinear

from vllm_ascend_mtp.config.forms import Form, withdrawn
from vllm_ascend_mtp.config.model_traits import gqa_head_size, splits_tokens_for_experts
from vllm_ascend_mtp.config.recurrent import attention_block_size
from vllm_ascend_mtp.config.settings import Settings
from vllm_ascend_mtp.kernel_check.plain import Matrix
from vllm_ascend_mtp.layers.norm import AscendRMSNorm

TOKENS = 8
# Rounding to bf16 has a relative error of at most 2^-8, and no check rounds more than 8 times.
_FLOAT_TOLERANCE = 8 * 2.0**-8


class Bench:
    """Inputs are made on the host in fp32, with values that the model's dtype holds exactly."""

    def __init__(self, config: VllmConfig, device: torch.device) -> None:
        self.config, self.device, self.settings = config, device, Settings.of(config)
        self.model, self.parallel = config.model_config, config.parallel_config
        self.text, self.dtype = self.model.hf_text_config, self.model.dtype
        self.hidden, self.block_size = self.model.get_hidden_size(), attention_block_size(config)
        self.head_size = gqa_head_size(self.model.get_head_size())
        self.heads = self.model.get_num_attention_heads(self.parallel)
        ranks = self.parallel.tensor_parallel_size
        width = getattr(self.text, "intermediate_size", 4 * self.hidden)
        self.shards = self.settings.finegrained_tp_config.by_part
        self.mlp_width = width // ranks // self.shards.get("mlp", 1)
        self.expert_width = getattr(self.text, "moe_intermediate_size", None) or width
        shared = self.expert_width * (getattr(self.text, "n_shared_experts", None) or 0)
        self.shared_width = shared // (1 if splits_tokens_for_experts(config) else ranks)
        self.generator = torch.Generator().manual_seed(0)
        self.moe: Any = None
        self.subject = "The device"
        self.suspect: Form | None = None
        """The fused form to disable if the current check fails."""
        self.forms: dict[Form, str | None] = dict.fromkeys(withdrawn, "withdrawn")
        """The forms that apply to this model, each with the reason if it is not in use."""

    def begin(self, subject: str, form: Form | None = None, fits: bool = True) -> bool:
        """Name the next check. Return whether it uses the fused `form`."""
        self.subject, self.suspect = subject, None
        if form is None or form in withdrawn:
            return False
        if self.settings.switches_off(form):
            self.forms[form] = "switched off"
        elif not fits:
            self.forms.setdefault(form, "the sizes do not fit")
        else:
            self.forms[form], self.suspect = None, form
        return self.suspect is not None

    def expect(self, got: Tensor, wanted: Tensor, *rounded_to_int8: Tensor) -> None:
        """Compare row by row. Each activation in `rounded_to_int8` widens the tolerance."""
        if got.shape != wanted.shape:
            raise RuntimeError(
                f"the result has the shape {list(got.shape)}, not {list(wanted.shape)}"
            )
        tolerance = _FLOAT_TOLERANCE + sum(map(_int8_error, rounded_to_int8))
        errors = (got.cpu().float() - wanted).norm(dim=-1) / wanted.norm(dim=-1).clamp(min=1e-20)
        if not (worst := errors.max().item()) <= tolerance:  # NaN fails too.
            raise RuntimeError(f"the result has a relative error of {worst:.3g}")

    def random(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self.generator).to(self.dtype).float()

    def put(self, tensor: Tensor) -> Tensor:
        dtype = self.dtype if tensor.is_floating_point() else tensor.dtype
        return tensor.to(dtype).contiguous().to(self.device)

    def angles(self, width: int) -> list[Tensor]:
        """Cosines and sines, `[tokens, 1, width]`."""
        angles = self.random(TOKENS, 1, width // 2).repeat(1, 1, 2)
        return [angles.cos(), angles.sin()]

    def norm(self, width: int) -> Any:
        norm = AscendRMSNorm(width, dtype=self.dtype).to(self.device)
        norm.weight.copy_(self.put(1 + self.random(width) / 4))
        return norm

    def linear(self, name: str, inputs: int, *outputs: int) -> tuple[Any, Matrix]:
        """Return a linear layer, quantized like the checkpoint's `name`, and its fp32 reference."""
        matrix = Matrix(inputs, sum(outputs), self.generator, bits=8)
        options = {"params_dtype": self.dtype, "quant_config": self.config.quant_config}
        with self.device:
            layer = MergedColumnParallelLinear(
                inputs, list(outputs), bias=False, prefix=name, disable_tp=True, **options
            )
        is_int8 = layer.weight.dtype == torch.int8
        layer.weight.copy_(matrix.levels() if is_int8 else matrix.floats().to(self.dtype))
        loaded = {"weight_scale": matrix.scale, "input_scale": 1 / 32, "input_offset": 3}
        for part, parameter in layer.named_parameters():
            if part != "weight":
                parameter.copy_(torch.as_tensor(loaded.get(part, 0)))
        layer.quant_method.process_weights_after_loading(layer)
        return layer, matrix

    def layers_unlike_in(self, *names: str) -> Iterable[str]:
        """A decoder layer's prefix for each way in which the checkpoint quantizes these parts."""
        if (quantization := self.config.quant_config) is None:
            return [""]
        stored = quantization.description
        prefixes = {found[0] for name in stored.types if (found := re.match(r".*?\.\d+\.", name))}
        return {
            tuple(stored.type_of(part) for name in names for part in stored.parts_of(at + name)): at
            for at in sorted(prefixes)
        }.values()


def _int8_error(rows: Tensor) -> float:
    """The largest relative error of quantizing a row to int8: half a step in every entry."""
    return (rows.abs().amax(-1) / 254 / rows.square().mean(-1).sqrt()).max().item()
