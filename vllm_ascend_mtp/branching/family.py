"""Tracks where a root forks, and merges its branches' tokens into one response."""

from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from vllm_ascend_mtp.config.fork_markers import Markers

ROOT = 0
"""The root's number. Children count from 1, in the order of their forks."""


class Token(NamedTuple):
    id: int
    scores: Any = None


class Ending(NamedTuple):
    reason: str
    """`stop`, `length` or `repetition`."""
    stop_reason: int | str | None = None


class Fork(NamedTuple):
    number: int
    position: int
    """Where the root has the fork token, and the child has the child token."""


@dataclass
class _Stretch:
    """Consecutive tokens of the response, all from one branch."""

    tokens: list[Token] = field(default_factory=list)
    complete: bool = False


# If any branch hit a limit, the response reports that reason.
_PRECEDENCE = "length", "repetition", "stop"


class Family:
    def __init__(self, markers: Markers, prompt_length: int, max_children: int) -> None:
        self.children = 0
        self.overran = False
        """The root has forked more than `max_children` times, so its later tokens are dropped."""
        self._markers = markers
        self._max_children = max_children
        self._root_length = prompt_length
        self._unsent = deque([_Stretch()])
        self._writing = {ROOT: self._unsent[0]}
        self._endings: dict[int, Ending] = {}

    def add(self, number: int, tokens: Iterable[Token], ending: Ending | None = None) -> list[Fork]:
        """Take a branch's newly accepted tokens, and return the forks that need a child."""
        forks = []
        if number == ROOT:
            forks = self._add_to_root(tokens)
            ending = Ending("length") if self.overran else ending
        else:
            self._writing[number].tokens += (t for t in tokens if t.id != self._markers.fork)
        if ending is not None:
            self._writing.pop(number).complete = True
            self._endings[number] = ending
        return forks

    def take_ready(self) -> list[Token]:
        """The unsent tokens, up to the newest one of the first branch that is still writing."""
        ready: list[Token] = []
        while self._unsent and self._unsent[0].complete:
            ready += self._unsent.popleft().tokens
        if self._unsent:
            ready += self._unsent[0].tokens
            self._unsent[0].tokens.clear()
        return ready

    @property
    def ending(self) -> Ending | None:
        """None until every branch has ended."""
        if self._writing:
            return None
        in_order = (self._endings[number] for number in range(1 + self.children))
        return min(in_order, key=lambda ending: _PRECEDENCE.index(ending.reason))

    def _add_to_root(self, tokens: Iterable[Token]) -> list[Fork]:
        forks = []
        for token in tokens:
            stretch = self._writing[ROOT]
            if token.id != self._markers.fork:
                stretch.tokens.append(token)
            elif self.children == self._max_children:
                self.overran = True
                break
            else:
                stretch.tokens.append(token._replace(id=self._markers.child))
                stretch.complete = True
                self.children += 1
                for number in self.children, ROOT:
                    self._writing[number] = _Stretch()
                    self._unsent.append(self._writing[number])
                forks.append(Fork(self.children, self._root_length))
            self._root_length += 1
        return forks
