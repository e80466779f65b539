"""MLA's fused prolog, at the smallest sizes that it takes."""

from dataclasses import dataclass
from typing import Any, Literal

import torch
import torch_npu
from torch import Tensor

from vllm_ascend_mtp.attention.shard import NO_SLOT
from vllm_ascend_mtp.quantization.formats import to_nz
from vllm_ascend_mtp.tools.doctor.case import Case, Inputs, Outputs, Weights, half
from vllm_ascend_mtp.tools.doctor.cases.formulas import (
    angles,
    from_strips,
    packed,
    rms_norm,
    rotate_interleaved,
    unpacked,
)
from vllm_ascend_mtp.tools.doctor.cases.quantized import int8_matrix

_TOKENS, _HEADS, _HIDDEN, _RANK, _NOPE, _PAGES = 4, 2, 1024, 1536, 128, (2, 128, 1)
_SHAPES = {
    "dq": (_RANK, _HIDDEN),
    "uq_qr": (_HEADS * (_NOPE + 64), _RANK),
    "dkv_kr": (576, _HIDDEN),
}
_INT8_MATRICES = {"bf16": (), "partly int8": ("uq_qr",), "int8": tuple(_SHAPES)}
_LEVELS_A_UNIT = 24.0
_TURN_OFF = """Serve with --additional-config '{"enable_mlapo": false}', or upgrade CANN."""


@dataclass(frozen=True)
class Prolog:
    weights: Literal["bf16", "partly int8", "int8"]
    cache: Literal["bf16", "packed int8", "dense int8"] = "bf16"

    def case(self) -> Case:
        name = f"MLA prolog, {self.weights}" + f", {self.cache} cache" * (self.cache != "bf16")
        rounds = self.weights != "bf16"
        return Case(
            name, self.inputs, self.run, self.reference, remedy=_TURN_OFF, rounds_to_int8=rounds
        )

    def inputs(self, _: int) -> Inputs:
        weights = tuple(part for shape in _SHAPES.values() for part in int8_matrix(*shape))
        latents, ropes = half(*_PAGES, 512), half(*_PAGES, 64)
        if self.cache == "packed int8":
            latents, ropes = packed(*_PAGES), half(0)
        elif self.cache == "dense int8":
            latents = (latents * _LEVELS_A_UNIT).to(torch.int8)
        return {
            "x": half(_TOKENS, _HIDDEN),
            "fixed": Weights(weights, self._prepare),
            "key_up": half(_HEADS, _NOPE, 512),
            "slots": torch.randperm(256)[:_TOKENS].index_fill(0, torch.tensor(1), NO_SLOT),
            "latents": latents,
            "ropes": ropes,
            **angles(_TOKENS, 64),
        }

    def _prepare(self, *tensors: Tensor) -> dict[str, Any]:
        """The arguments that no step changes."""
        one, in_int8 = tensors[1].new_ones(1), _INT8_MATRICES[self.weights]
        fixed: dict[str, Any] = {"weight_quant_mode": min(len(in_int8), 2)}
        for name, levels, scale in zip(_SHAPES, tensors[::2], tensors[1::2], strict=True):
            if name in in_int8:
                fixed[f"dequant_scale_w_{name}"] = scale[None]
            else:
                levels = (levels * scale[:, None]).bfloat16()
            fixed[f"weight_{name}"] = to_nz(levels.T)
        for name, width in ("cq", _RANK), ("ckv", 512):
            fixed[f"rmsnorm_gamma_{name}"] = one.new_ones(width, dtype=torch.bfloat16)
            fixed[f"rmsnorm_epsilon_{name}"] = 1e-6
        if self.cache == "packed int8":
            fixed |= {"kv_cache_quant_mode": 3, "ckvkr_repo_mode": 1, "quant_scale_repo_mode": 1}
            fixed |= {"k_nope_clip_alpha": one}
        elif self.cache == "dense int8":
            fixed |= {"kv_cache_quant_mode": 1, "query_quant_mode": 1, "cache_mode": "PA_NZ"}
            fixed |= {"quant_scale_ckv": one * _LEVELS_A_UNIT}
        return fixed

    def run(self, x: Tensor, fixed: dict[str, Any], **more: Tensor) -> Outputs:
        rows, scales = torch_npu.npu_dynamic_quant(x) if self.weights == "int8" else (x, None)
        query, query_rope, steps, latent, latent_steps = torch_npu.npu_mla_prolog_v3(
            token_x=rows,
            weight_uk=more["key_up"],
            rope_sin=more["sin"],
            rope_cos=more["cos"],
            kv_cache=more["latents"],
            kr_cache=more["ropes"],
            cache_index=more["slots"],
            dequant_scale_x=None if scales is None else scales[:, None],
            query_norm_flag=True,
            **fixed,
        )
        if self.weights != "bf16":
            latent = latent * latent_steps
        if self.cache == "dense int8":
            query, query_rope = query * steps, query_rope * steps / _LEVELS_A_UNIT
        return query, query_rope, latent, *self._read(more["latents"], more["ropes"])

    def _read(self, latents: Tensor, ropes: Tensor) -> tuple[Tensor, Tensor]:
        if self.cache == "packed int8":
            return unpacked(latents)
        if self.cache == "dense int8":
            return from_strips(latents, 32).float() / _LEVELS_A_UNIT, from_strips(ropes, 16)
        return latents, ropes

    def reference(self, x: Tensor, fixed: tuple[Tensor, ...], **more: Tensor) -> Outputs:
        down, up, entry_down = (fixed[at].T * fixed[at + 1] for at in (0, 2, 4))
        latent, turn = (
            rms_norm(x @ down, torch.ones(1)),
            (more["cos"][:, None], more["sin"][:, None]),
        )
        entry, rope = (x @ entry_down)[:, None].split([512, 64], -1)
        caches = [part.float() for part in self._read(more["latents"], more["ropes"])]
        entries = rms_norm(entry, torch.ones(1)), rotate_interleaved(rope, *turn)
        kept = more["slots"] != NO_SLOT
        for cache, rows in zip(caches, entries, strict=True):
            cache.flatten(0, 1)[more["slots"][kept]] = rows[kept]
        by_head = (latent @ up).unflatten(1, (_HEADS, -1))
        query = torch.einsum("thd,hdl->thl", by_head[..., :_NOPE], more["key_up"])
        return query, rotate_interleaved(by_head[..., _NOPE:], *turn), latent, *caches


CASES = [
    Prolog("bf16").case(),
    Prolog("partly int8").case(),
    Prolog("int8").case(),
    Prolog("partly int8", "packed int8").case(),
    Prolog("int8", "packed int8").case(),
    Prolog("int8", "dense int8").case(),
]
