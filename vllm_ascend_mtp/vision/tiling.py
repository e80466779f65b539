"""HPD-Parsing's choice of a grid of tiles, which weighs an image's area beside its shape."""

from functools import cache

_SHAPE_TOLERANCE = 0.2
_FINALISTS = 3


def choose_grid(
    width: int,
    height: int,
    max_tiles: int = 24,
    *,
    min_tiles: int = 1,
    thumbnail: bool = True,
    tile_size: int = 448,
) -> tuple[int, int]:
    """The `(columns, rows)` of tiles for an image of this size.

    `max_tiles` is the config's `max_dynamic_patch`. As in the model's own preprocessing, a
    thumbnail lets the grid itself have one tile more.
    """
    if min(width, height) < 1:
        raise ValueError(f"An image needs at least one pixel, and this one is {width} x {height}.")
    if not 1 <= min_tiles <= max_tiles:
        raise ValueError(f"No grid has from {min_tiles} to {max_tiles} tiles.")

    def shape_error(grid: tuple[int, int]) -> float:
        return abs(width / height - grid[0] / grid[1])

    def area_error(grid: tuple[int, int]) -> int:
        return abs(width * height - tile_size**2 * grid[0] * grid[1])

    grids = _grids(min_tiles, max_tiles + (thumbnail and max_tiles != 1))
    alike = [grid for grid in grids if shape_error(grid) <= _SHAPE_TOLERANCE]
    return min(sorted(alike or grids, key=area_error)[:_FINALISTS], key=shape_error)


@cache
def _grids(fewest: int, most: int) -> list[tuple[int, int]]:
    """Ties go to the earlier grid, so the order must be the one that the model was trained with."""
    from vllm.transformers_utils.processors.internvl import get_internvl_target_ratios

    return get_internvl_target_ratios(fewest, most)
