"""Computed weights for the gated full-attention layers, whose heads each look a fixed way back.

Every token has the same query and key before rotation, so a score depends on distance alone, and
no head can look a word up by its content. The first position has a key of its own that does not
rotate, and a head rests on it while the sequence is shorter than the head's distance.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from vllm_ascend_mtp.reference.hybrid.language import DRAFTER_RULES, TARGET_RULES
from vllm_ascend_mtp.reference.language import LINE_LENGTH, Slot
from vllm_ascend_mtp.tools.demo.hybrid import channels
from vllm_ascend_mtp.tools.demo.hybrid.channels import ONE, reading, reading_index
from vllm_ascend_mtp.tools.demo.hybrid.model import CONFIG

AIMING_PAIRS = 10  # the fastest of the rope's pairs of channels
# One position from the peak, the score is about 10 lower.
PEAK, RESTING = 140.0, 135.0


class Head(NamedTuple):
    """Before a token in one of `slots`, copies to `targets` the word that it follows from."""

    slots: Sequence[Slot]
    lines_back: int
    targets: list[int]


def _far_heads(lines_back: Any) -> list[Head]:
    return [Head([slot], lines, channels.FAR_WORD) for slot, lines in lines_back.items()]


TARGET_HEADS = _far_heads(TARGET_RULES.lines_back)
DRAFTER_HEADS = [
    Head([Slot.VERB, Slot.NUMBER, Slot.GOODS, Slot.PLACE], 1, channels.NEAR_WORD),
    *_far_heads(DRAFTER_RULES.lines_back),
    Head([Slot.GIVER], 1, channels.NEAR_WORD),
]


def aim(attention: Any, heads: list[Head]) -> None:
    """The layer starts with all weights zero."""
    width, rope = attention.head_dim, CONFIG["rope_parameters"]
    half = int(width * rope["partial_rotary_factor"]) // 2
    pairs = torch.arange(AIMING_PAIRS)
    frequencies = rope["rope_theta"] ** -(pairs / half)
    to_queries, to_gates = attention.q_proj.weight.unflatten(0, (len(heads), 2, width)).unbind(1)
    to_keys, to_values = (
        part.weight.unflatten(0, (-1, width)) for part in (attention.k_proj, attention.v_proj)
    )
    to_keys[:, pairs] = reading(channels.IS_LATER)
    to_keys[:, -1] = reading(channels.IS_FIRST)
    # The norms leave only directions, so the size of the scores comes from their gains.
    gain = math.sqrt(math.hypot(PEAK, RESTING) / math.sqrt(width))
    attention.q_norm.weight.fill_(gain * 0.8 - 1)
    attention.k_norm.weight.fill_(gain / 0.8 - 1)

    places = torch.randperm(width).split(channels.LONGEST_LIST)
    for index, head in enumerate(heads):
        # A giver follows from a receiver, two tokens later in its line.
        distance = head.lines_back * LINE_LENGTH - 1 - 2 * (Slot.GIVER in head.slots)
        query = torch.zeros(width)
        query[pairs] = (distance * frequencies).cos()
        query[pairs + half] = -(distance * frequencies).sin()
        query[-1] = math.sqrt(AIMING_PAIRS) * RESTING / PEAK
        to_queries[index] = query[:, None] * reading(ONE)

        place, group = places[index], index // attention.num_key_value_groups
        wanted = reading(*(channels.NEXT_SLOT[1][slot] for slot in head.slots))
        to_gates[index] = 16 * wanted - 8 * reading(ONE)
        to_values[group, place] = reading_index(head.slots)
        attention.o_proj.weight[head.targets, index * width + place] = 1.0
