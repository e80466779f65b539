"""The hybrid demos' language: the storyteller's lines, under rules that suit a recurrent state.

Goods and places are looked up by content, at any distance, which is the recurrent layers' work.
Other words come from a fixed number of lines back, which is the full-attention layer's.

A line that ends in `<PARSE>` makes the lines before it a page. The root then ends each line of its
own with `<FORK>`, and a child goes on from there by other rules.
"""

import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum

from vllm_ascend_mtp.reference import language
from vllm_ascend_mtp.reference.hybrid.tokens import CHILD, FORK, PARSE
from vllm_ascend_mtp.reference.language import CHOICES, LINE_LENGTH, Distribution, Slot
from vllm_ascend_mtp.reference.vocabulary import EOS, PLACES

(NEWLINE,) = CHOICES[Slot.LINE_END]


class Voice(IntEnum):
    STORY = 0
    ROOT = 1
    CHILD = 2


VOICE_AFTER = {PARSE: Voice.ROOT, CHILD: Voice.CHILD}
LAST_PLACES = {Voice.STORY: PLACES[-1:], Voice.ROOT: PLACES[-1:], Voice.CHILD: PLACES[-4:]}


@dataclass(frozen=True)
class Rules:
    """Which earlier line a word follows from. If there is no such line, it is the previous one."""

    lines_back: Mapping[Slot, int]
    # The latest line that has the same word as this one in another slot.
    cues: Mapping[Slot, Slot]


TARGET_RULES = Rules(
    {Slot.ADJECTIVE: 2, Slot.VERB: 5, Slot.NUMBER: 13, Slot.GIVER: 41},
    {Slot.GOODS: Slot.NUMBER, Slot.PLACE: Slot.GOODS},
)
# The gaps between the drafter's mistakes let it have 0, 1, 2 and 3 drafts accepted in one line.
DRAFTER_RULES = Rules({Slot.ADJECTIVE: 2, Slot.GIVER: 41}, {})


def next_token_odds(story: Sequence[int], rules: Rules = TARGET_RULES) -> Distribution:
    """What follows `story`, the tokens from the start of the first line."""
    line, slot = len(story) // LINE_LENGTH, Slot(len(story) % LINE_LENGTH)
    choices, voice = CHOICES[slot], _voice(story)
    if slot is Slot.RECEIVER:
        return language.next_token_odds(story)
    if slot is Slot.LINE_END:
        if story[line * LINE_LENGTH + Slot.PLACE] in LAST_PLACES[voice]:
            return {EOS: 1.0}
        return {FORK if voice is Voice.ROOT else NEWLINE: 1.0}
    if line == 0 or len(choices) == 1:
        return {choices[0]: 1.0}
    source = _source_line(story, line, slot, rules) * LINE_LENGTH
    if slot is Slot.GIVER:
        return {story[source + Slot.RECEIVER]: 1.0}
    steps = 2 if voice is Voice.CHILD else 1
    return {choices[(choices.index(story[source + slot]) + steps) % len(choices)]: 1.0}


def page_ids(lines: int, seed: int) -> list[int]:
    """A prompt of random lines that asks for them to be parsed. Each line is 11 tokens."""
    if lines < 1:
        raise ValueError(f"A page needs at least one line, not {lines}.")
    *page, _ = language.prompt_ids(1 + lines * LINE_LENGTH, seed)
    return [*(NEWLINE if token == EOS else token for token in page), PARSE]


def random_story(length: int, rng: random.Random) -> list[int]:
    """Lines of unrelated words, some of which end in a marker that changes the voice."""
    story = language.random_story(length, rng)
    share = rng.choice((0, 0.2, 0.6))
    for index in range(Slot.LINE_END, length, LINE_LENGTH):
        if rng.random() < share:
            story[index] = rng.choice((PARSE, FORK, CHILD))
    return story


def _voice(story: Sequence[int]) -> Voice:
    ends = reversed(story[Slot.LINE_END :: LINE_LENGTH])
    return next((VOICE_AFTER[end] for end in ends if end in VOICE_AFTER), Voice.STORY)


def _source_line(story: Sequence[int], line: int, slot: Slot, rules: Rules) -> int:
    if slot in rules.cues:
        *earlier, cue = story[rules.cues[slot] :: LINE_LENGTH]
        return max((i for i, word in enumerate(earlier) if word == cue), default=line - 1)
    lines_back = rules.lines_back.get(slot, 1)
    return line - (lines_back if lines_back <= line else 1)
