"""Checks a layer's stored ModelSlim tensors, and converts them on the host for loading."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from vllm_ascend_mtp.config.refusals import refuse
from vllm_ascend_mtp.quantization.checkpoint import DAMAGED, FLOATS, Checkpoint
from vllm_ascend_mtp.quantization.description import Form, Type
from vllm_ascend_mtp.quantization.linear import offset_products
from vllm_ascend_mtp.quantization.manifest import Need

_INPUT_RANGE = "input_scale", "input_offset"
# ModelSlim's versions differ in which of these they write. `scale_bias` is never read.
SCALE_NAMES = (
    *_INPUT_RANGE,
    "deq_scale",
    "quant_bias",
    "weight_scale",
    "weight_offset",
    "scale_bias",
)


@dataclass(frozen=True)
class Stored:
    checkpoint: Checkpoint
    need: Need
    type: Type

    @property
    def _uses_static_set(self) -> bool:
        return self.type is Type.W8A8 or self.need.form is Form.STATIC

    def check(self) -> None:
        need, width = self.need, self.need.shape[:1]
        if self.type is Type.FLOAT:
            label = "a tensor that is described as FLOAT, or not described,"
            self.checkpoint.require(need.name, need.shape, FLOATS, label)
        else:
            rows = width[0] // 2 if self.type is Type.W4A8_DYNAMIC else width[0]
            self._require("weight", (rows, *need.shape[1:]), "I8")
        if self._uses_static_set:
            self._require("input_scale", (1,), *FLOATS)
            self._require("input_offset", (1,), *FLOATS, "I8", "I32")
            self._require("deq_scale", width, "F32", "I64")
            self._require("quant_bias", width, "I32")
        elif self.type is not Type.FLOAT:
            self._require("weight_scale", width, *FLOATS)
            self._require("weight_offset", width, *FLOATS, "I8", "I32")
        if need.has_bias and not self._uses_static_set:
            self._require("bias", width, *FLOATS)

    def convert(self, weight: Tensor) -> dict[str, Tensor]:
        """The tensors to load, by name, given the stored weight."""
        need, form = self.need, self.need.form
        if self.type is Type.FLOAT:
            parts = {"bias": self._read("bias")} if need.has_bias else {}
            return {need.name: weight.reshape(need.shape)} | self._named(parts)
        if self.type is Type.W4A8_DYNAMIC and form is not Form.INT4:
            weight = torch.stack([weight << 4 >> 4, weight >> 4], dim=1).flatten(0, 1)
        parts = self._static_set(weight) if self._uses_static_set else self._dynamic_set()
        if form is Form.FLOAT:
            weight = weight * parts.pop("weight_scale")[:, None]
        return self._named({"weight": weight} | parts)

    def _dynamic_set(self) -> dict[str, Tensor]:
        if self._read("weight_offset").any():
            refuse(
                f"{self.need.layer}.weight_offset is not zero, and the operators take no offset",
                "Quantize the weights symmetrically",
            )
        names = ("weight_scale", "bias") if self.need.has_bias else ("weight_scale",)
        return {name: self._read(name).float() for name in names}

    def _static_set(self, weight: Tensor) -> dict[str, Tensor]:
        scale, offset = (self._read(name).float() for name in _INPUT_RANGE)
        if not 0 < scale < torch.inf:
            refuse(f"{self.need.layer}.input_scale is {scale.item()}", DAMAGED)
        joint = self._read("deq_scale")
        # An fp16 model stores the bits of an fp32 scale in an int64.
        if joint.dtype == torch.int64:
            joint = joint.int().view(torch.float32)
        # The stored bias also undoes the input's offset, over all ranks' inputs at once.
        bias = self._read("quant_bias") + offset_products(weight, offset)
        parts = {"weight_scale": joint / scale}
        if self.need.has_bias:
            parts["bias"] = bias * joint
        if self.need.form is Form.STATIC:
            self._check_shared_range()
            parts |= {"quant_bias": bias, "input_scale": scale, "input_offset": offset}
        return parts

    def _check_shared_range(self) -> None:
        for name in _INPUT_RANGE:
            first = f"{self.need.fused_with}.{name}"
            if self._read(name).item() != self.checkpoint.read(first).item():
                refuse(
                    f"{self.need.layer}.{name} differs from {first}, but they share an input",
                    "Calibrate the two layers together",
                )

    def _require(self, part: str, shape: tuple[int, ...], *dtypes: str) -> None:
        self.checkpoint.require(f"{self.need.layer}.{part}", shape, dtypes, self.type)

    def _read(self, part: str) -> Tensor:
        return self.checkpoint.read(f"{self.need.layer}.{part}").flatten()

    def _named(self, parts: dict[str, Tensor]) -> dict[str, Tensor]:
        return {f"{self.need.layer}.{part}": tensor for part, tensor in parts.items()}
