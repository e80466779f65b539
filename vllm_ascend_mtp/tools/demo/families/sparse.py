"""Indexers that choose the first token, the distances that the heads aim at, then the most recent.

Every token has the same key and query before rotation, from the constant in channel 0, so a head
of the indexer can fire at one distance and at no other. Rounding may change which recent tokens
fill the rest of the choice, but no head is aimed at those.

Each selection omits one position that attention would use, so an engine that attends to too much
gives different text. The model then takes that word from the previous line, as it does early in a
story. A head with a negative weight fires at that position, so int8 rounding cannot select it.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from vllm_ascend_mtp.reference.language import LINE_LENGTH, LINES_BACK
from vllm_ascend_mtp.reference.layers import Rope
from vllm_ascend_mtp.tools.demo.checkpoint import Checkpoint
from vllm_ascend_mtp.tools.demo.initial_weights import AIMING_PAIRS, CONSTANT

_SIZES = {"index_topk": 32, "index_n_heads": 32, "index_head_dim": 128}
_LINE = range(LINE_LENGTH + 1)
_ADJECTIVE, _VERB, _GOODS, _PLACE = (lines * LINE_LENGTH - 1 for lines in LINES_BACK.values())
# Pairs of a key's channels, after the rope's. Ballast keeps the norm from magnifying the first
# token's constant, which is nearly 0.
_HAS_CONSTANT, _ALWAYS_ONE, _BALLAST = 32, 33, slice(34, None)
_BALLAST_SIZE = 6.0
_FIRST_TOKEN_BELOW = 0.6
_RECENCY_WEIGHT = 0.1
_PASSES = 5


def as_deepseek(model: Checkpoint) -> None:
    """Every layer has its own indexer, and none of them selects the verb five lines back."""
    model.config |= _SIZES | {
        "architectures": ["DeepseekV32ForCausalLM"],
        "model_type": "deepseek_v32",
    }
    choices = [_GOODS], [_ADJECTIVE, _PLACE], [_GOODS, _PLACE]
    for prefix, distances in zip(model.attention_prefixes(), choices, strict=True):
        _add_indexer(model, prefix, [*_LINE, *distances], left_out=[_VERB])


def as_glm(model: Checkpoint) -> None:
    """The first layer chooses for the second, and the first draft pass for the later ones.

    That shared selection has the place for the first three passes, but the goods only for one.
    """
    model.config |= _SIZES | {
        "architectures": ["GlmMoeDsaForCausalLM"],
        "model_type": "glm_moe_dsa",
        "indexer_rope_interleave": True,
        "index_topk_freq": 4,
        "index_skip_topk_offset": 1,
        "index_share_for_mtp_iteration": True,
    }
    first, _, drafter = model.attention_prefixes()
    _add_indexer(model, first, [*_LINE, _ADJECTIVE, _VERB, _GOODS, _PLACE])
    places = [_PLACE - later for later in range(_PASSES)]
    goods = [_GOODS - later for later in range(_PASSES)]
    _add_indexer(model, drafter, [*_LINE, goods[0], *places[:3]], [*goods[1:], *places[3:]])


def _add_indexer(
    model: Checkpoint, prefix: str, chosen: Sequence[int], left_out: Sequence[int] = ()
) -> None:
    """Pairs of channels are complex numbers here. A key's are (x, -x), whose mean is 0."""
    config = model.parsed_config()
    heads, pairs = config.index_n_heads, config.index_head_dim // 2
    frequencies = Rope(config, config.qk_rope_head_dim).frequencies
    slow = int((frequencies * config.max_position_embeddings > math.pi).sum())

    to_key = torch.zeros(pairs, config.hidden_size)
    to_key[[*range(AIMING_PAIRS), slow, _HAS_CONSTANT], 0] = 1
    to_key[_BALLAST, 1:].normal_(std=_BALLAST_SIZE / math.sqrt(config.hidden_size))
    bias = torch.zeros(pairs)
    bias[_ALWAYS_ONE] = 1

    queries = torch.zeros(heads, pairs, dtype=torch.complex64)
    fast = frequencies[:AIMING_PAIRS]
    for query, distance in zip(queries, [*left_out, *chosen], strict=False):
        query[:AIMING_PAIRS] = torch.exp(-1j * distance * fast)
        # Halfway from the peak to its neighbours.
        query[_HAS_CONSTANT] = -(AIMING_PAIRS + fast.cos().sum()) / 2
    queries[-2, [_ALWAYS_ONE, _HAS_CONSTANT]] = torch.tensor([_FIRST_TOKEN_BELOW, -1 + 0j])
    queries[-1, [_ALWAYS_ONE, slow]] = torch.tensor([2, 1j]) * _RECENCY_WEIGHT
    signs = torch.where(torch.arange(heads) < len(left_out), -1.0, 1.0)

    def channels(numbers: Tensor) -> Tensor:
        """`[..., pairs]` to `[..., width]`, in the order that the family's rope pairs them."""
        turning, still = torch.view_as_real(numbers * (1 - 1j)).tensor_split([len(frequencies)], -2)
        if not model.config.get("indexer_rope_interleave"):
            turning = turning.mT
        return torch.cat([turning.flatten(-2), still.flatten(-2)], dim=-1)

    def from_constant(values: Tensor, inputs: int) -> Tensor:
        return torch.outer(values.flatten(), torch.eye(inputs)[0] / CONSTANT)

    weights = {
        "wq_b.weight": from_constant(channels(queries), config.q_lora_rank),
        "weights_proj.weight": from_constant(signs, config.hidden_size),
        "wk.weight": channels(to_key.T).T,
        "k_norm.weight": torch.ones(2 * pairs),
        "k_norm.bias": channels(bias),
    }
    model.tensors |= {f"{prefix}indexer.{name}": tensor for name, tensor in weights.items()}
