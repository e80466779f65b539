"""The formulas that turn a kernel's work into microseconds. The fitter fits these same ones.

A constant is in microseconds, unless its name ends in `ns`, `gbps` (GB/s) or `tflops`, or is a
count. The cores are those of the chips that were measured: an A3 die, or an A2 of the 910B2 kind.
"""

import math
from typing import NamedTuple

CUBE_CORES, VECTOR_CORES = 24, 48
A2_NODE = 8
_TILE_ROWS = 16
_KEY_TILE = 512
_ARGMAX_ROWS = 8
_LONG_CONTEXT = 16384


class Work(NamedTuple):
    bytes: float = 0.0
    """The bytes read from and written to device memory."""
    half_flops: float = 0.0
    """An int8 operation counts as half of one."""
    rows: float = 1.0
    width: float = 1.0
    """A row's elements, a product's inner size, or the keys that a query sees."""
    ranks: int = 1
    sent: float = 0.0
    """A collective's whole tensor, in bytes."""


def product(size: float, rows: float, inner: int, columns: int, int8: bool, groups: float) -> Work:
    """`rows` in all, for `groups` matrices. The cube multiplies whole tiles of rows."""
    padded = groups * _TILE_ROWS * math.ceil(rows / groups / _TILE_ROWS)
    return Work(size, padded * inner * columns * (1 if int8 else 2), rows, inner)


def scored_pairs(queries: float, keys: float, causal: bool) -> float:
    """A causal kernel skips only the tiles of keys that are masked whole."""
    return queries * (keys - causal * max(queries - _KEY_TILE, 0) / 2)


def _moving(size: float, gbps: float) -> float:
    return size / gbps / 1e3


def _multiplying(work: Work, tflops: float) -> float:
    return work.half_flops / tflops / 1e6


def streaming(work: Work, fixed: float, gbps: float) -> float:
    return fixed + _moving(work.bytes, gbps)


def by_element(work: Work, fixed: float, element_ns: float) -> float:
    return fixed + work.rows * work.width * element_ns / 1e3


def ramp(work: Work, fixed: float, all_cores: float, elements: float, gbps: float) -> float:
    """The start-up cost grows with the cores in use. From `elements` on, all are in use."""
    joined = min(work.rows * work.width / elements, 1)
    return fixed + all_cores * joined + _moving(work.bytes, gbps)


def by_row(work: Work, fixed: float, all_cores: float, row_ns: float, gbps: float) -> float:
    """The start-up cost grows with the cores in use, which is one for each row."""
    joined = min(work.rows / VECTOR_CORES, 1)
    return fixed + all_cores * joined + work.rows * row_ns / 1e3 + _moving(work.bytes, gbps)


def waves(work: Work, fixed: float, rows_at_once: float, element_ns: float, gbps: float) -> float:
    """One core processes a whole row, so one row takes as long as `rows_at_once` of them."""
    walked = math.ceil(work.rows / rows_at_once) * work.width
    return fixed + walked * element_ns / 1e3 + _moving(work.bytes, gbps)


def rows_in_eights(work: Work, fixed: float, row_ns: float, element_ns: float) -> float:
    batches = math.ceil(work.rows / _ARGMAX_ROWS / VECTOR_CORES)
    rows = min(work.rows, _ARGMAX_ROWS) * batches
    return fixed + rows * (row_ns + work.width * element_ns) / 1e3


def roofline(work: Work, fixed: float, gbps: float, tflops: float, serial: float) -> float:
    """Memory time and compute time overlap, except for the share `serial` of the shorter one."""
    shorter, longer = sorted((_moving(work.bytes, gbps), _multiplying(work, tflops)))
    return fixed + longer + serial * shorter


def matmul(
    work: Work, fixed: float, inner_ns: float, gbps: float, tflops: float, serial: float
) -> float:
    """Even a narrow matmul takes as long as one core needs for the inner dimension."""
    return max(roofline(work, fixed, gbps, tflops, serial), fixed + work.width * inner_ns / 1e3)


def sparse_attention(work: Work, fixed: float, key_ns: float, tflops: float) -> float:
    """A cube core takes one token at a time, and gathers that token's keys."""
    multiplying = _multiplying(work, tflops / CUBE_CORES) / work.rows
    return fixed + math.ceil(work.rows / CUBE_CORES) * max(work.width * key_ns / 1e3, multiplying)


def indexer(work: Work, fixed: float, choosing: float, gbps: float, tflops: float) -> float:
    """The measured time grows with the context, and hardly with a small batch."""
    return roofline(work, fixed, gbps, tflops, 0) + choosing * min(work.width / _LONG_CONTEXT, 1)


def chunk_scan(work: Work, fixed: float, chunk_ns: float, gbps: float, tflops: float) -> float:
    """`rows` chunks follow one another, and a cube core takes one of `width` heads at a time."""
    steps = work.rows * math.ceil(work.width / CUBE_CORES)
    return roofline(work, fixed, gbps, tflops, 1) + steps * chunk_ns / 1e3


def collective(
    work: Work,
    fixed: float,
    gbps: float,
    small_bytes: float,
    large_fixed: float,
    large_gbps: float,
    waiting: float,
) -> float:
    """HCCL changes its algorithm above `small_bytes`. `waiting` is the wait for other ranks."""
    time = fixed + _moving(min(work.sent, small_bytes), gbps)
    if work.sent > small_bytes:
        time = max(time, large_fixed + _moving(work.sent, large_gbps))
    return time + waiting


def exchange(work: Work, fixed: float, doubling: float, gbps: float) -> float:
    return fixed + doubling * math.log2(work.ranks) + _moving(work.sent, gbps)
