"""Sums and writes by row. libtorch's own use atomics or, when told to be deterministic, wait for the device."""

from __future__ import annotations

import triton
import triton.language as tl
from declare import Activations, Floats, Ints, Longs, Width, kernel


@kernel(BLOCK=[1024])
@triton.jit
def sum_rows(
    X: Activations,
    OUT: Activations,
    TARGETS: Longs,
    STARTS: Longs,
    SOURCES: Longs,
    width: Width,
    out_stride: Width,
    adds: int,
    BLOCK: tl.constexpr,
) -> None:
    """Grid: targets, blocks of columns. Row `TARGETS[i]` of OUT becomes, or grows by, the sum of the rows of X that
    SOURCES lists from `STARTS[i]` to `STARTS[i + 1]`."""
    index = tl.program_id(0)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < width
    cells = OUT + tl.load(TARGETS + index) * out_stride + columns
    total = tl.load(cells, inside & (adds != 0), 0.0).to(tl.float32)
    for source in range(tl.load(STARTS + index), tl.load(STARTS + index + 1)):
        total += tl.load(X + tl.load(SOURCES + source) * width + columns, inside, 0.0).to(tl.float32)
    tl.store(cells, total, inside)


@kernel(ROWS=[128], BLOCK=[32])
@triton.jit
def add_column_sums(X: Floats, TOTAL: Floats, rows: int, width: int, ROWS: tl.constexpr, BLOCK: tl.constexpr) -> None:
    """Grid: 1, blocks of columns."""
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < width
    sums = tl.zeros([ROWS, BLOCK], tl.float32)
    for first in range(0, rows, ROWS):
        row = (first + tl.arange(0, ROWS)).to(tl.int64)[:, None]
        sums += tl.load(X + row * width + columns[None, :], (row < rows) & inside[None, :], 0.0)
    tl.store(TOTAL + columns, tl.load(TOTAL + columns, inside, 0.0) + tl.sum(sums, 0), inside)


@kernel(BLOCK=[128])
@triton.jit
def extend_tables(
    TABLES: Ints, LANE_TABLES: Longs, POSITIONS: Longs, ROWS: Longs, lanes: int, table_width: int, BLOCK: tl.constexpr
) -> None:
    """Grid: blocks of lanes. Enters each lane's new cache row in its table."""
    lane = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = lane < lanes
    places = tl.load(LANE_TABLES + lane, inside, 0) * table_width + tl.load(POSITIONS + lane, inside, 0)
    tl.store(TABLES + places, tl.load(ROWS + lane, inside, 0).to(tl.int32), inside)
