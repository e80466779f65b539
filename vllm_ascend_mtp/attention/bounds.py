"""Bounds on the requests' lengths that hold for many steps, since moving one rebinds a graph."""

import numpy as np

HEADROOM = 128
"""Cache entries. A request reads about half as many more than it needs."""


class Bounds:
    """When one row outgrows its bound, all get new headroom, and so last about equally long."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._by_size: dict[int, tuple[np.ndarray, list[int]]] = {}

    def covering(self, needed: np.ndarray) -> list[int]:
        """The same list for as long as it covers `needed` and is not wastefully far above it."""
        if (held := self._by_size.get(len(needed))) is not None:
            slack = held[0] - np.minimum(needed, self._limit)
            if slack.min() >= 0 and slack.sum() <= 2 * HEADROOM * len(slack):
                return held[1]
        bounds = np.minimum(needed + HEADROOM, self._limit)
        self._by_size[len(needed)] = held = bounds, bounds.tolist()
        return held[1]
