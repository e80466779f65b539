"""Cells that between them hold every pair of values that start-up does not refuse."""

import json
import random
import re
import tempfile
from functools import cache
from itertools import combinations, product
from pathlib import Path

import pytest
from tqdm import tqdm

from tests.harness.command import config_of
from tests.matrix.cells import AXES, GLM_4, HYBRIDS, Cell
from tests.pool.master import Master, beside, pool_entry

# There one of the settings is ignored, and so a pass would say nothing.
_IGNORED = (
    *(("DP1", "sharded"), ("TP2", "sharded")),
    *(("K2of3", needs_dp) for needs_dp in ("DP2", "sharded", "DBO")),
    *((family, "flashcomm") for family in (*GLM_4, *HYBRIDS)),
    *((other, "flashcomm") for other in ("TP1", "DP2", "no-EP", "sharded", "DBO")),
    ("no-EP", "all-to-all"),
    ("pipelined", "sync"),
    ("disaggregated", "all-to-all"),  # A decode server has no long prefill.
    *((other, "pool") for other in ("PCP2", "DCP2", "pipelined")),
)
PAIRS = [p for axes in combinations(AXES, 2) for p in product(*axes) if p not in _IGNORED]
# What a value is tried with, unless its pair says otherwise.
_COMPANY = {
    "int8-cache": ("deepseek-v3.2", "W8A8"),
    "sharded": ("DP2",),
    "DBO": ("DP2", "EP", "all-to-all"),
    "flashcomm": ("TP2", "EP"),
    "all-to-all": ("DP2", "EP"),
    "EPLB": ("DP2", "EP"),
}
MOST_RANKS = 4
_ROLES = {"disaggregated": "kv_consumer", "pipelined": "kv_producer"}


def _transfer_flags(cell):
    transfer = None
    for role in map(_ROLES.get, _ROLES.keys() & cell):
        transfer = {"kv_connector": "MooncakeConnectorV1", "kv_role": role}
    if "pool" in cell:
        transfer = beside(transfer) if transfer else pool_entry()
    return ["--kv-transfer-config", json.dumps(transfer)] if transfer else []


@cache
def refusal(cell):
    """Start-up's own reason for refusing a cell, if it does."""
    try:
        with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
            patch.setenv(*Master(Path(folder)).environment.popitem())
            config_of(cell.checkpoint, *cell.flags, *_transfer_flags(cell))
    except ValueError as error:
        reason = str(error.errors()[0]["ctx"]["error"] if hasattr(error, "errors") else error)
        return re.sub(r"^vllm-ascend-mtp: ", "", reason)
    return None


def has_its_ranks(cell):
    """EP and DCP add no ranks. They share out those of other axes."""
    experts_spread = "EP" not in cell or cell.ranks > 1
    cache_spreads = "DCP2" not in cell or "TP2" in cell or "PCP2" in cell
    splits_tokens = cell.family not in GLM_4 and ("DP2" in cell or "flashcomm" in cell)
    tokens_differ = "all-to-all" not in cell or "TP1" in cell or splits_tokens
    has_halves = "DBO" not in cell or "ACL" in cell or "all-to-all" in cell
    means_something = cell.pairs.isdisjoint(_IGNORED) and tokens_differ and has_halves
    fits = cell.ranks * (1 + ("pipelined" in cell)) <= MOST_RANKS
    return experts_spread and cache_spreads and means_something and fits


def smallest_with(pair):
    company = [other for value in pair for other in _COMPANY.get(value, ())]
    layouts = (), ("TP2",), ("PCP2",), ("DP1", "TP2", "flashcomm"), ("DP1", "PCP2"), ("gather",)
    cells = (Cell.of(*company, *ranks, *pair) for ranks in layouts)
    return next(filter(has_its_ranks, cells))


def refused_pairs():
    reasons = {pair: refusal(smallest_with(pair)) for pair in tqdm(PAIRS, unit="pair")}
    return {pair: reason for pair, reason in reasons.items() if reason}


def cover(refused, start_with):
    cells, rng = list(start_with), random.Random(0)
    missing = set(PAIRS).difference(refused, *(cell.pairs for cell in cells))

    def merit(cell):
        if not has_its_ranks(cell) or not cell.pairs.isdisjoint(refused):
            return -1
        return len(cell.pairs & missing) / (4 + cell.cost)

    def climb(cell):
        for axis in 2 * rng.sample(AXES, len(AXES)):
            cell = max((Cell.of(*cell, value) for value in rng.sample(axis, len(axis))), key=merit)
        return cell

    while missing:
        starts = [smallest_with(pair) for pair in rng.choices(sorted(missing), k=20)]
        ranked = sorted([*map(climb, starts), *starts], key=merit, reverse=True)
        cells.append(next(cell for cell in ranked if not refusal(cell)))
        missing -= cells[-1].pairs
    return cells
