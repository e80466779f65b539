"""Computed weights for the two gated delta-rule layers.

One key head of each layer tells which slot comes next, and tells it from the token *before* the
current one. Its two value heads forget at different speeds, so that their difference is whatever
the state took in last. A state that lacks a token, or holds one too many, therefore gives a word of
the wrong kind at once. The layers are chained, and use different heads, so this holds for either
layer and on either rank of two.

The other key head is a memory that barely fades. The first layer's holds the previous line and the
voice, and the second's holds the goods for each number and the place for each kind of goods.

Most inputs are taken from one to three tokens back, through the convolution's window.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from vllm_ascend_mtp.reference.hybrid.language import TARGET_RULES
from vllm_ascend_mtp.reference.language import CHOICES, LINE_LENGTH, Slot
from vllm_ascend_mtp.tools.demo.hybrid import channels
from vllm_ascend_mtp.tools.demo.hybrid.channels import ONE, reading, reading_index, reading_slot

LEVEL = 6.0  # of an input that is on, where SiLU is nearly straight
# Log decays for each token. Were the first two cut off at -1, their heads would cancel.
INSTANT, FAST, SLOW = -20.0, -1.5, -5e-4
FAST_BETA = 0.05
# An unchanging value that dominates a head's output, which makes the norm after it nearly linear.
STEADY = 8.0
# Every query finds a little of one fixed entry, so the norm never magnifies an empty answer.
ANCHOR = 0.3

# How many tokens back a slot is recognised from. A name could be either of two slots.
_LAGS = dict(zip(Slot, (1, 2, 3, 3, 2, 3, 2, 3, 3, 3, 0), strict=True))
_WORD_SLOTS = [slot for slot in Slot if len(CHOICES[slot]) > 1]


class _Wiring:
    """Fills in one layer. A head's dimensions are shuffled, so that no two heads are alike."""

    def __init__(self, layer: Any) -> None:
        self.layer, self.width = layer, layer.head_v_dim
        self._keys = [torch.randperm(self.width) for _ in range(layer.num_k_heads)]
        self._values = [torch.randperm(self.width) for _ in range(layer.num_v_heads)]
        layer.norm.weight.uniform_(0.7, 1.3)

    def query(self, head: int, dimension: int, source: Tensor, lag: int = 0) -> None:
        self._feed(head * self.width + self._keys[head][dimension], source, lag)

    def key(self, head: int, dimension: int, source: Tensor, lag: int = 0) -> None:
        self._feed(
            self.layer.key_dim + head * self.width + self._keys[head][dimension], source, lag
        )

    def value(self, head: int, dimension: int, source: Tensor, lag: int = 0) -> None:
        row = head * self.width + self._values[head][dimension]
        self._feed(2 * self.layer.key_dim + row, source, lag)

    def output(self, head: int, targets: Sequence[int], gain: float = 1.0, gate: float = 2) -> None:
        """Adds the head's first dimensions to `targets`, taking its output to be of length 1."""
        dimensions = self._values[head][: len(targets)]
        rows = head * self.width + dimensions
        self.layer.in_proj_z.weight[rows] = gate * reading(ONE)
        size = math.sqrt(self.width) * functional.silu(torch.tensor(float(gate)))
        self.layer.out_proj.weight[targets, rows] = gain / size / self.layer.norm.weight[dimensions]

    def decay(self, head: int, log_decay: float, restart_on: Tensor | None = None) -> None:
        self.layer.dt_bias[head] = 1.0
        self.layer.A_log[head] = math.log(-log_decay / math.log1p(math.e))
        if restart_on is not None:
            self.layer.in_proj_a.weight[head] = 16 * restart_on

    def write(self, head: int, when: Tensor) -> None:
        self.layer.in_proj_b.weight[head] = 20 * when - 14 * reading(ONE)

    def _feed(self, row: Tensor, source: Tensor, lag: int) -> None:
        tap = float(torch.empty(()).uniform_(0.5, 1.0))
        self.layer.conv1d.weight[row, 0, -1 - lag] = tap
        self.layer.in_proj_qkv.weight[row] = LEVEL / tap * source


def wire(first: Any, second: Any) -> None:
    """Both layers start with all weights zero."""
    wiring = _Wiring(first)
    _count_slots(wiring, 0, [_in_slot(slot) for slot in Slot], channels.ROUGH_SLOT[0], ahead=2)
    _remember_line(wiring, 1)
    wiring = _Wiring(second)
    found = [(reading(channel), 0) for channel in channels.NEXT_SLOT[0]]
    _count_slots(wiring, 1, found, channels.ROUGH_SLOT[1], ahead=1)
    _remember_by_cue(wiring, 0)


def _in_slot(slot: Slot) -> tuple[Tensor, int]:
    """A source and a lag that are on while the current token is in `slot`."""
    return reading_slot(Slot((slot - _LAGS[slot]) % LINE_LENGTH)), _LAGS[slot]


def _count_slots(
    wiring: _Wiring, head: int, sources: list[tuple[Tensor, int]], targets: list[int], ahead: int
) -> None:
    """Sets the target that is `ahead` of the source that was on for the previous token."""
    wiring.query(head, 0, reading(ONE))
    wiring.key(head, 0, reading(ONE))
    for value_head, log_decay, sign in (2 * head, INSTANT, -1), (2 * head + 1, FAST, 1):
        kept = math.exp(log_decay) * (1 - FAST_BETA)
        wiring.decay(value_head, log_decay, restart_on=reading(channels.OPENS))
        logit = math.log(FAST_BETA / (1 - FAST_BETA))
        wiring.layer.in_proj_b.weight[value_head] = logit * reading(ONE)
        for dimension, source in enumerate(sources):
            wiring.value(value_head, dimension, *source)
        # After a restart the steady value must reach at once the sum that it otherwise tends to.
        steady = (1 - kept) * reading(ONE) + kept * reading(channels.OPENS)
        wiring.value(value_head, len(sources), STEADY * steady)
        gain = sign * STEADY / (math.exp(FAST) * (1 - FAST_BETA))
        wiring.output(value_head, targets[ahead:] + targets[:ahead], gain, gate=2 * STEADY)


def _remember_line(wiring: _Wiring, head: int) -> None:
    """Each slot is a key, and a token asks for the slot that the next word follows from."""
    for slot in (*_WORD_SLOTS, Slot.LINE_END):
        wiring.key(head, slot, *_in_slot(slot))
    follows = {Slot.GIVER: Slot.RECEIVER, Slot.RECEIVER: Slot.GIVER}
    for slot in _WORD_SLOTS:
        source, lag = _in_slot(Slot((slot - 1) % LINE_LENGTH))
        if slot is Slot.PLACE:  # It also decides how its own line ends.
            source = source + _in_slot(Slot.FULL_STOP)[0]
        wiring.query(head, follows.get(slot, slot), source, lag)
    wiring.query(head, Slot.LINE_END, ANCHOR * reading(ONE))

    words, voices = 2 * head, 2 * head + 1
    _store(wiring, words, reading_index(_WORD_SLOTS), reading(ONE), channels.NEAR_WORD)
    wiring.value(words, channels.LONGEST_LIST, reading_slot(Slot.LINE_END))
    each_voice = torch.stack([reading(channel) for channel in channels.SETS_VOICE])
    _store(wiring, voices, each_voice, each_voice.sum(0), channels.VOICE)


def _remember_by_cue(wiring: _Wiring, head: int) -> None:
    """A word is stored under its cue, and the token before its slot asks with the new cue."""
    first = reading(channels.IS_FIRST)
    wiring.key(head, 0, first)
    wiring.query(head, 0, ANCHOR * reading(ONE))
    dimension = 0
    for value_head, (slot, cue) in enumerate(TARGET_RULES.cues.items(), start=2 * head):
        for word in CHOICES[cue]:
            dimension += 1
            wiring.key(head, dimension, reading(channels.WORD[word]), slot - cue)
            wiring.query(head, dimension, reading(channels.WORD[word]), slot - cue - 1)
        when = reading_slot(slot) + first
        _store(wiring, value_head, reading_index([slot]), when, channels.FAR_WORD)
        wiring.value(value_head, channels.LONGEST_LIST, first)


def _store(wiring: _Wiring, head: int, values: Tensor, when: Tensor, targets: list[int]) -> None:
    for dimension, source in enumerate(values):
        wiring.value(head, dimension, source)
    wiring.decay(head, SLOW)
    wiring.write(head, when)
    wiring.output(head, targets)
