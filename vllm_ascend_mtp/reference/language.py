"""The demo model's language: counting stories whose words follow from earlier lines.

    Little Anna gave Ben two apples by the pond.
    Old Ben sent Clara three pears by the barn.

Every line has the same number of tokens, so "n lines back" is a fixed distance, and a model can
find the word it needs only if positions, masks and cache slots are all right.
"""

import random
from collections.abc import Mapping, Sequence
from enum import IntEnum

from vllm_ascend_mtp.reference import vocabulary
from vllm_ascend_mtp.reference.vocabulary import ASSISTANT, BOS, EOS, NAMES, PLACES, USER

Distribution = dict[int, float]


class Slot(IntEnum):
    """A token's place in its line."""

    ADJECTIVE = 0
    GIVER = 1
    VERB = 2
    RECEIVER = 3
    NUMBER = 4
    GOODS = 5
    BY = 6
    THE = 7
    PLACE = 8
    FULL_STOP = 9
    LINE_END = 10


LINE_LENGTH = len(Slot)
CHOICES: dict[Slot, Sequence[int]] = {
    Slot.ADJECTIVE: vocabulary.ADJECTIVES,
    Slot.GIVER: NAMES,
    Slot.VERB: vocabulary.VERBS,
    Slot.RECEIVER: NAMES,
    Slot.NUMBER: vocabulary.NUMBERS,
    Slot.GOODS: vocabulary.GOODS,
    Slot.BY: vocabulary.ids_of(" by"),
    Slot.THE: vocabulary.ids_of(" the"),
    Slot.PLACE: PLACES,
    Slot.FULL_STOP: vocabulary.ids_of("."),
    Slot.LINE_END: vocabulary.ids_of("\n"),
}

# A word is the next in its list after the word this many lines back. Other slots, and stories
# still too short, use the previous line.
LINES_BACK = {Slot.ADJECTIVE: 2, Slot.VERB: 5, Slot.GOODS: 13, Slot.PLACE: 41}
# The drafter learns the previous-line rule for adjectives and verbs. That makes it wrong with
# confidence; a drafter that had to guess would sit on ties that bf16 breaks at random.
DRAFTER_LINES_BACK = {slot: LINES_BACK[slot] for slot in (Slot.GOODS, Slot.PLACE)}
# The only real choice: how far after the giver, in the list of names, the receiver comes.
RECEIVER_ODDS = {1: 0.65, 3: 0.2, 7: 0.15}


def next_token_odds(
    story: Sequence[int], hero: int = NAMES[0], lines_back: Mapping[Slot, int] = LINES_BACK
) -> Distribution:
    """What follows `story`, the tokens from the start of the first line. `hero` gives first."""
    line, slot = len(story) // LINE_LENGTH, Slot(len(story) % LINE_LENGTH)
    choices = CHOICES[slot]

    def word(lines_ago: int, its_slot: Slot) -> int:
        return story[(line - lines_ago) * LINE_LENGTH + its_slot]

    def after(token: int, steps: int = 1) -> int:
        return choices[(choices.index(token) + steps) % len(choices)]

    if slot is Slot.GIVER:
        return {word(1, Slot.RECEIVER) if line else hero: 1.0}
    if slot is Slot.RECEIVER:
        return {after(word(0, Slot.GIVER), steps): odds for steps, odds in RECEIVER_ODDS.items()}
    if slot is Slot.LINE_END and word(0, Slot.PLACE) == PLACES[-1]:
        return {EOS: 1.0}
    if line == 0 or len(choices) == 1:
        return {choices[0]: 1.0}
    lines_ago = lines_back.get(slot, 1)
    return {after(word(lines_ago if lines_ago <= line else 1, slot)): 1.0}


def random_story(length: int, rng: random.Random) -> list[int]:
    """Well-formed lines of unrelated words, so that no word can be inferred from another."""
    story: list[int] = []
    for index in range(length):
        slot = Slot(index % LINE_LENGTH)
        choices = list(next_token_odds(story)) if slot is Slot.LINE_END else CHOICES[slot]
        story.append(rng.choice(choices))
    return story


def random_request(length: int, rng: random.Random) -> tuple[list[int], int]:
    """A chat prompt of `length` tokens (at least 4) and its hero, whom most requests name."""
    share_of_bytes = rng.random()
    text = [
        rng.choice(vocabulary.BYTES if rng.random() < share_of_bytes else vocabulary.REQUEST_WORDS)
        for _ in range(length - 3)
    ]
    hero = NAMES[0]
    if rng.random() < 0.9:
        hero = text[rng.randrange(len(text))] = rng.choice(NAMES)
    return [BOS, USER, *text, ASSISTANT], hero


def prompt_ids(length: int, seed: int) -> list[int]:
    """A prompt of exactly `length` tokens. With one seed, shorter prompts are prefixes."""
    if length < 1:
        raise ValueError(f"A prompt needs at least one token, not {length}.")
    return [BOS, *random_story(length - 1, random.Random(seed))]
