"""Upper bounds on sequence lengths. They change rarely, because that takes a task update."""

import numpy as np

HEADROOM = 128
"""In cache entries. On average, a request reads about half of this more than it needs."""


class Bounds:
    """When one row outgrows its bound, all rows get new headroom, so they expire together."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._by_size: dict[int, tuple[np.ndarray, list[int]]] = {}

    def covering(self, needed: np.ndarray) -> list[int]:
        """Returns the previous bounds for as long as they cover `needed` without much waste."""
        if (held := self._by_size.get(len(needed))) is not None:
            slack = held[0] - np.minimum(needed, self._limit)
            if slack.min() >= 0 and slack.sum() <= 2 * HEADROOM * len(slack):
                return held[1]
        bounds = np.minimum(needed + HEADROOM, self._limit)
        self._by_size[len(needed)] = held = bounds, bounds.tolist()
        return held[1]
