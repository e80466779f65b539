"""An expert load as SVG: a heat map of the experts, and beside it each layer's busiest rank."""

from collections.abc import Iterator

import numpy as np

from vllm_ascend_mtp.balance.placement import imbalance

_LEFT, _TOP, _MAP, _GAP, _BARS = 50, 70, 768, 30, 260
_HOTTEST = 4
"""The load that gets the darkest colour, as a multiple of the layer's mean."""
_BEFORE, _AFTER = "#b0b0b0", "#1f6fb4"


def plot(tokens: np.ndarray, before: np.ndarray, after: np.ndarray, target_layers: int) -> str:
    """`before` and `after` are the ranks' loads, by layer."""
    row = max(12, min(240 // len(tokens), 40))
    width, height = _LEFT + _MAP + _GAP + _BARS + 90, _TOP + row * len(tokens) + 30
    names = [*map(str, range(target_layers)), "MTP"][: len(tokens)]
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
            'font-family="sans-serif" font-size="11" shape-rendering="crispEdges">',
            _box(0, 0, width, height, "white"),
            _text(8, _TOP - 6, "Layer"),
            *(_text(8, _TOP + (y + 0.5) * row + 4, name) for y, name in enumerate(names)),
            *_heat_map(tokens, row),
            *_bars(before, after, row),
            "</svg>\n",
        ]
    )


def _heat_map(tokens: np.ndarray, row: int) -> Iterator[str]:
    (layers, experts), means = tokens.shape, tokens.mean(1, keepdims=True)
    cell = _MAP / experts
    yield _text(_LEFT, 24, "Each expert's tokens, over the layer's mean", 14)
    for times in range(_HOTTEST + 1):
        yield _box(_LEFT + 50 * times, 38, 14, 12, _colour(times))
        yield _text(_LEFT + 50 * times + 18, 48, f"{times}{' or more' * (times == _HOTTEST)}")
    for (y, x), times in np.ndenumerate(tokens / np.where(means, means, 1)):
        yield _box(_LEFT + x * cell, _TOP + y * row, cell, row, _colour(times))
    for x in range(0, experts, max(experts // 8, 1)):
        yield _text(_LEFT + x * cell, _TOP + layers * row + 14, f"{x}" if x else "Expert 0")


def _bars(before: np.ndarray, after: np.ndarray, row: int) -> Iterator[str]:
    left = _LEFT + _MAP + _GAP
    pairs = [(imbalance(old), imbalance(new)) for old, new in zip(before, after, strict=True)]
    unit = _BARS / np.max(pairs)
    yield _text(left, 24, "The busiest rank, over the mean", 14)
    for x, colour, name in ((0, _BEFORE, "default order"), (120, _AFTER, "this placement")):
        yield _box(left + x, 38, 14, 12, colour)
        yield _text(left + x + 18, 48, name)
    for y, (old, new) in enumerate(pairs):
        top = _TOP + y * row
        yield _box(left, top + 1, old * unit, row - 2, _BEFORE)
        yield _box(left, top + row / 4, new * unit, row / 2, _AFTER)
        yield _text(left + _BARS + 6, top + row / 2 + 4, f"{old:.2f} to {new:.2f}")


def _colour(times: float) -> str:
    heat = min(times / _HOTTEST, 1)
    ends = (255, 165), (247, 15), (236, 21)
    return "#" + "".join(f"{round(cold + heat * (hot - cold)):02x}" for cold, hot in ends)


def _box(x: float, y: float, width: float, height: float, colour: str) -> str:
    return f'<rect x="{x:g}" y="{y:g}" width="{width:g}" height="{height:g}" fill="{colour}"/>'


def _text(x: float, y: float, words: str, size: int = 11) -> str:
    return f'<text x="{x:g}" y="{y:g}" font-size="{size}">{words}</text>'
