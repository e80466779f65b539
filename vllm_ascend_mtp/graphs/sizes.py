"""The request counts that get a graph. A batch is padded to the next one."""

from collections.abc import Iterable


def default_sizes(max_requests: int) -> list[int]:
    """1, 2, 4, 8, 12, 16, 24, 32, ...: few graphs, and past 8 under a third of padding."""
    sizes = {max_requests}
    power = 1
    while power < max_requests:
        sizes.add(power)
        if power >= 8:
            sizes.add(min(power * 3 // 2, max_requests))
        power *= 2
    return sorted(sizes)


def covering(sizes: Iterable[int], max_requests: int) -> list[int]:
    """The sizes asked for, and the largest batch, so that no decode step lacks a graph."""
    return sorted({size for size in sizes if size < max_requests} | {max_requests})
