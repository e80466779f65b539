"""GLM-4's grouped-query attention, from latent attention.

A latent's norm is taken for a constant factor, which makes queries, keys and values linear in the
layer's input. Each head then becomes a group of two, which write half of its output each.
"""

import math
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from vllm_ascend_mtp.reference.language import prompt_ids
from vllm_ascend_mtp.tools.demo.checkpoint import Checkpoint
from vllm_ascend_mtp.tools.demo.families.glm import use_plain_rope
from vllm_ascend_mtp.tools.demo.model import DemoModel

_WIDTH = 128
# In the last channel of each query and key. It dwarfs the others, so their norm is a constant too.
_BALLAST, _GAIN = 16.0, 64.0
_LATENT_SIZES = "q_lora_rank", "kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim"


def expand_latents(model: Checkpoint) -> None:
    factors = _norm_factors(model)
    use_plain_rope(model)
    config, tensors = model.config, model.tensors
    heads, nope, rope = (
        config[name] for name in ("num_attention_heads", "qk_nope_head_dim", "qk_rope_head_dim")
    )
    for prefix in model.attention_prefixes():
        old = {
            name.removeprefix(prefix).removesuffix(".weight"): tensors.pop(name)
            for name in list(tensors)
            if name.startswith(prefix)
        }
        to_latent, to_rope_key = old["kv_a_proj_with_mqa"].tensor_split([-rope])
        to_queries = old["q_b_proj"] * factors[f"{prefix}q_a_layernorm"] @ old["q_a_proj"]
        to_queries *= math.sqrt(_WIDTH / (nope + rope))
        to_entries = old["kv_b_proj"] * factors[f"{prefix}kv_a_layernorm"] @ to_latent
        to_nope, to_rope = to_queries.unflatten(0, (heads, -1)).tensor_split([nope], dim=1)
        to_keys, to_values = to_entries.unflatten(0, (heads, -1)).tensor_split([nope], dim=1)
        to_nope, to_keys = _narrow(to_nope, to_keys, _WIDTH - rope - 1)
        halves = torch.eye(2).repeat_interleave(_WIDTH // 2, dim=1)
        new = {
            **_normed(
                "q", to_rope.repeat_interleave(2, dim=0), to_nope.repeat_interleave(2, dim=0)
            ),
            **_normed("k", to_rope_key.expand(heads, -1, -1), to_keys),
            "v_proj.weight": to_values.flatten(0, 1),
            "v_proj.bias": torch.zeros(heads * _WIDTH),
            "o_proj.weight": (old["o_proj"].unflatten(1, (heads, 1, -1)) * halves).flatten(1),
        }
        tensors |= {prefix + name: tensor for name, tensor in new.items()}
    for name in _LATENT_SIZES:
        del config[name]
    config |= {
        "architectures": ["Glm4MoeForCausalLM"],
        "model_type": "glm4_moe",
        "num_attention_heads": 2 * heads,
        "num_key_value_heads": heads,
        "head_dim": _WIDTH,
        "partial_rotary_factor": rope / _WIDTH,
        "attention_bias": True,
        "use_qk_norm": True,
    }


def _norm_factors(model: Checkpoint) -> dict[str, Tensor]:
    """What each latent's norm multiplies its channels by, on average over a story."""
    demo, factors = DemoModel(), {}
    weights = {name.removeprefix("model."): tensor for name, tensor in model.tensors.items()}
    demo.load_state_dict(weights, strict=False)  # The drafter is there under two names.

    def measure(name: str, norm: torch.nn.RMSNorm, inputs: tuple[Tensor]) -> None:
        factors[name] = norm.weight * inputs[0].square().mean(-1).rsqrt().mean()

    for name, module in demo.layers.named_modules(prefix="model.layers"):
        if name.endswith("_a_layernorm"):
            module.register_forward_pre_hook(partial(measure, name))
    tokens = torch.tensor([prompt_ids(512, seed=0)])
    demo.drafter(tokens, demo(tokens), torch.arange(511), num_drafts=1)
    return factors


def _narrow(to_queries: Tensor, to_keys: Tensor, width: int) -> tuple[Tensor, Tensor]:
    """The nearest scores that `width` channels a head can give."""
    left, sizes, right = torch.linalg.svd(to_queries.mT @ to_keys)
    roots = sizes[:, :width, None].sqrt()
    return roots * left.mT[:, :width], roots * right[:, :width]


def _normed(part: str, to_pairs: Tensor, to_nope: Tensor) -> dict[str, Tensor]:
    """A projection and the norm after it, whose uneven gains together change nothing."""
    heads = torch.cat([to_pairs[:, 0::2], to_pairs[:, 1::2], to_nope], dim=1)
    gains = torch.empty(_WIDTH - 1).uniform_(0.7, 1.3) * _GAIN
    weight = heads / gains[:, None] * _BALLAST / math.sqrt(_WIDTH)
    bias = functional.pad(torch.zeros(heads.shape[:2]), (0, 1), value=_BALLAST)
    return {
        f"{part}_proj.weight": functional.pad(weight, (0, 0, 0, 1)).flatten(0, 1),
        f"{part}_proj.bias": bias.flatten(),
        f"{part}_norm.weight": functional.pad(gains, (0, 1)),
    }
