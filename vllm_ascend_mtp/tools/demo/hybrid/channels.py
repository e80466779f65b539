"""What each channel of the hybrid demo's residual stream stands for. A channel is 0 or about 1."""

import math
from collections.abc import Iterable
from itertools import count, islice

import torch
from torch import Tensor

from vllm_ascend_mtp.reference.hybrid.language import Voice
from vllm_ascend_mtp.reference.language import CHOICES, LINE_LENGTH, Slot
from vllm_ascend_mtp.tools.demo.hybrid.model import CONFIG

HIDDEN: int = CONFIG["hidden_size"]
LONGEST_LIST = max(map(len, CHOICES.values()))
_free = count()


def _take(width: int) -> list[int]:
    return list(islice(_free, width))


# Set by the embedding. A token that opens a story restarts the count of slots.
ONE, IS_FIRST, IS_LATER, OPENS = _take(4)
WORD = {word: next(_free) for word in sorted({w for words in CHOICES.values() for w in words})}
SETS_VOICE = _take(len(Voice))
EXPERT_GROUP = _take(4)

# The slot of the next token, as each recurrent layer finds it and as the MLP after it rounds it.
ROUGH_SLOT = _take(LINE_LENGTH), _take(LINE_LENGTH)
NEXT_SLOT = _take(LINE_LENGTH), _take(LINE_LENGTH)
VOICE = _take(len(Voice))
# The word that the next one may follow from, by its place in its list.
NEAR_WORD, FAR_WORD = _take(LONGEST_LIST), _take(LONGEST_LIST)
# In the drafter, the token before the row's own, which it knows only from the state it is given.
LAST_WORD = _take(LONGEST_LIST)
# The output head reads nothing else, and only the last MLP writes them.
ANSWER = _take(64)

# The rest are always 1 in size, so that a norm scales every token nearly alike.
BALLAST = list(range(next(_free), HIDDEN))
_TYPICALLY_SET = 9
AFTER_NORM = math.sqrt(HIDDEN / (len(BALLAST) + _TYPICALLY_SET))


def reading(*channels: int) -> Tensor:
    """The weights that give the sum of `channels` from a normed state."""
    weights = torch.zeros(HIDDEN)
    weights[list(channels)] = 1 / AFTER_NORM
    return weights


def reading_slot(slot: Slot) -> Tensor:
    """Whether the token is one that may fill `slot`."""
    return reading(*(WORD[word] for word in CHOICES[slot]))


def reading_index(slots: Iterable[Slot]) -> Tensor:
    """`[LONGEST_LIST, HIDDEN]`: a word's place in its list, for the words of `slots`."""
    weights = torch.zeros(LONGEST_LIST, HIDDEN)
    for slot in slots:
        for index, word in enumerate(CHOICES[slot]):
            weights[index, WORD[word]] = 1 / AFTER_NORM
    return weights
