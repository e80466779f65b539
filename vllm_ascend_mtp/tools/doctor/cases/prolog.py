"""MLA's fused prolog, at the smallest sizes that it takes."""

from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from vllm_ascend_mtp.attention.prolog import Prolog
from vllm_ascend_mtp.attention.shard import NO_SLOT
from vllm_ascend_mtp.tools.doctor.case import Case, Inputs, Outputs, Weights, half
from vllm_ascend_mtp.tools.doctor.cases.formulas import angles, rms_norm, rotate_interleaved
from vllm_ascend_mtp.tools.doctor.cases.quantized import int8_matrix

_TOKENS, _HEADS, _HIDDEN, _RANK, _NOPE = 4, 2, 1024, 1536, 128
_TURN_OFF = """Serve with --additional-config '{"enable_mlapo": false}', or upgrade CANN."""


def _prolog(name: str, int8_layers: int) -> Case:
    def layer(levels: Tensor, scale: Tensor, is_int8: bool, **sizes: Any) -> SimpleNamespace:
        weight = levels.T.contiguous() if is_int8 else (levels * scale[:, None]).bfloat16()
        return SimpleNamespace(weight=weight, weight_scale=scale, **sizes)

    def prepare(down: Tensor, down_scale: Tensor, up: Tensor, up_scale: Tensor) -> Prolog:
        def norm(width: int) -> SimpleNamespace:
            gain = down.new_ones(width, dtype=torch.bfloat16)
            return SimpleNamespace(weight=gain, variance_epsilon=1e-6)

        parts = SimpleNamespace(
            fused_qkv_a_proj=layer(down, down_scale, int8_layers > 1, output_sizes=[_RANK, 576]),
            q_b_proj=layer(up, up_scale, int8_layers > 0, output_size_per_partition=len(up)),
            q_a_layernorm=norm(_RANK),
            kv_a_layernorm=norm(512),
        )
        return Prolog(parts)

    def inputs(_: int) -> Inputs:
        weights = *int8_matrix(_RANK + 576, _HIDDEN), *int8_matrix(_HEADS * (_NOPE + 64), _RANK)
        return {
            "x": half(_TOKENS, _HIDDEN),
            "prolog": Weights(weights, prepare),
            "key_up": half(_HEADS, _NOPE, 512),
            "slots": torch.randperm(256)[:_TOKENS].index_fill(0, torch.tensor(1), NO_SLOT),
            "latents": half(2, 128, 1, 512),
            "ropes": half(2, 128, 1, 64),
            **angles(_TOKENS, 1, 64),
        }

    def run(x: Tensor, prolog: Prolog, key_up: Tensor, slots: Tensor, **more: Tensor) -> Outputs:
        cache = more["latents"], more["ropes"]
        queries, latent = prolog(x, key_up, [more["cos"], more["sin"]], slots, cache, True)
        return *queries, latent, *cache

    def reference(x: Tensor, prolog: Any, key_up: Tensor, slots: Tensor, **more: Tensor) -> Outputs:
        down, down_scale, up, up_scale = prolog
        latent, entry, rope = (x @ down.float().T * down_scale).split([_RANK, 512, 64], -1)
        latent, turn = rms_norm(latent, torch.ones(1)), (more["cos"], more["sin"])
        by_head = (latent @ up.float().T * up_scale).unflatten(1, (_HEADS, -1))
        kept = slots != NO_SLOT
        more["latents"].flatten(0, 1)[slots[kept]] = rms_norm(entry, torch.ones(1))[kept, None]
        more["ropes"].flatten(0, 1)[slots[kept]] = rotate_interleaved(rope[:, None], *turn)[kept]
        query = torch.einsum("thd,hdl->thl", by_head[..., :_NOPE], key_up)
        query_rope = rotate_interleaved(by_head[..., _NOPE:], *turn)
        return query, query_rope, latent, more["latents"], more["ropes"]

    return Case(
        f"MLA prolog, {name}",
        inputs,
        run,
        reference,
        remedy=_TURN_OFF,
        rounds_to_int8=int8_layers > 0,
    )


CASES = [_prolog("bf16", 0), _prolog("partly int8", 1), _prolog("int8", 2)]
