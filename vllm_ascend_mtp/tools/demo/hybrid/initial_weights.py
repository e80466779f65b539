"""Starting weights of the hybrid demo, which already bring each rule's inputs to the last MLP.

Gradient descent would need many minutes to find them, and would find shortcuts that let a faulty
engine pass. So they are computed and held fixed, and training learns the rules themselves.
"""

import math
from typing import Any

import torch
from torch import Tensor

from vllm_ascend_mtp.reference.hybrid.language import NEWLINE, VOICE_AFTER, Voice
from vllm_ascend_mtp.reference.hybrid.tokens import FORK
from vllm_ascend_mtp.reference.language import LINE_LENGTH, Slot
from vllm_ascend_mtp.reference.vocabulary import ASSISTANT, BOS, EOS
from vllm_ascend_mtp.tools.demo.hybrid import attention_weights, channels, recurrent_weights
from vllm_ascend_mtp.tools.demo.hybrid.channels import ONE, reading, reading_index, reading_slot
from vllm_ascend_mtp.tools.demo.hybrid.model import HybridModel


def initialise(model: HybridModel) -> None:
    for weight in model.parameters():
        weight.zero_()
    body = model.target.model
    first, second, last = body.layers
    _embed(body.embed_tokens.weight)
    recurrent_weights.wire(first.linear_attn, second.linear_attn)
    for index, layer in enumerate((first, second)):
        _round(layer.mlp, channels.ROUGH_SLOT[index], channels.NEXT_SLOT[index])
    attention_weights.aim(last.self_attn, attention_weights.TARGET_HEADS)
    attention_weights.aim(model.drafter.layers[0].self_attn, attention_weights.DRAFTER_HEADS)
    _join(*model.drafter.fc.weight.chunk(2, dim=1))


def vary_gains(model: HybridModel) -> None:
    """Gives the norms uneven gains and undoes them in their readers, so a skipped norm shows."""
    body, drafter = model.target.model, model.drafter
    from_embedding, from_state = drafter.fc.weight.chunk(2, dim=1)
    _vary([drafter.pre_fc_norm_embedding], [from_embedding])
    _vary([drafter.pre_fc_norm_hidden], [from_state])
    _vary([body.norm, drafter.norm], [from_state, model.target.lm_head.weight])
    for layer in (*body.layers, *drafter.layers):
        weights = dict(layer.named_parameters())
        inputs = ".in_proj", ".q_proj", ".k_proj", ".v_proj"
        readers = [weight for name, weight in weights.items() if any(p in name for p in inputs)]
        _vary([layer.input_layernorm], readers)
        mlp = layer.mlp
        _vary([layer.post_attention_layernorm], [mlp.gate_proj.weight, mlp.up_proj.weight])


def _vary(norms: list[Any], readers: list[Tensor]) -> None:
    gains = torch.empty(channels.HIDDEN).uniform_(0.7, 1.3)
    for norm in norms:
        norm.weight.copy_(gains - 1)
    for weight in readers:
        weight /= gains


def _embed(table: Tensor) -> None:
    table[:, [ONE, channels.IS_LATER]] = 1
    table[BOS, channels.IS_LATER], table[BOS, channels.IS_FIRST] = 0, 1
    table[:, channels.BALLAST] = torch.randn(len(table), len(channels.BALLAST)).sign()
    tokens = torch.arange(len(table))
    table[tokens, torch.tensor(channels.EXPERT_GROUP)[tokens % len(channels.EXPERT_GROUP)]] = 1
    table[list(channels.WORD), list(channels.WORD.values())] = 1
    table[[BOS, ASSISTANT, EOS, FORK, *VOICE_AFTER], channels.WORD[NEWLINE]] = 1
    for token, voice in (dict.fromkeys((BOS, ASSISTANT), Voice.STORY) | VOICE_AFTER).items():
        table[token, channels.SETS_VOICE[voice]] = 1
    for channel in (channels.OPENS, *(slots[Slot.ADJECTIVE] for slots in channels.ROUGH_SLOT)):
        table[[BOS, ASSISTANT], channel] = 1


def _round(mlp: Any, sources: list[int], targets: list[int]) -> None:
    """Each pair of units is a ramp from 0 to 1, and a channel's pairs are averaged."""
    low, high = 0.4, 0.7
    pairs = torch.arange(len(mlp.gate_proj.weight)).view(-1, 2)
    for source, target, own in zip(sources, targets, pairs.tensor_split(len(sources)), strict=True):
        for units in own:
            slope = float(torch.empty(()).uniform_(25, 35))
            for unit, knee, sign in zip(units, (low, high), (1, -1), strict=True):
                mlp.gate_proj.weight[unit] = slope * (reading(source) - knee * reading(ONE))
                mlp.up_proj.weight[unit] = reading(ONE)
                mlp.down_proj.weight[target, unit] = sign / (slope * (high - low) * len(own))


def _join(from_embedding: Tensor, from_state: Tensor) -> None:
    """The drafter has no recurrent layer, so it tells the next slot from its last two tokens."""
    copied = [ONE, *channels.WORD.values(), *channels.SETS_VOICE]
    copied += [*channels.EXPERT_GROUP, *channels.BALLAST]
    # An embedding has fewer channels set than a state, so its norm makes them larger.
    shrink = math.sqrt((len(channels.BALLAST) + 4) / channels.HIDDEN) * channels.AFTER_NORM
    for channel in copied:
        from_embedding[channel] = shrink * reading(channel)
    for channel in (channels.IS_FIRST, channels.IS_LATER, *channels.VOICE):
        from_state[channel] = reading(channel)
    from_state[channels.LAST_WORD] = reading_index([Slot.GIVER, Slot.PLACE])
    for slot, channel in zip(Slot, channels.NEXT_SLOT[1], strict=True):
        before = Slot((slot - 1) % LINE_LENGTH)
        if before in (Slot.GIVER, Slot.RECEIVER):
            from_state[channel] = reading_slot(Slot(slot - 2))
        else:
            from_embedding[channel] = shrink * reading_slot(before)
