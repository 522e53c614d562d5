"""Products in which each group of rows has its own matrix. ENDS, where each group's rows end, stays on the device.

A result is summed along its inputs in one order, so a row has the same bits whatever else is in its group.
"""

from __future__ import annotations

import triton
import triton.language as tl
from declare import Activations, Constants, Floats, Ints, Width, kernel


def product_warps(constants: Constants) -> int:
    return 8 if constants["ROWS"] > 32 else 4


@triton.jit
def find_tile(
    ENDS: Ints, tile: tl.tensor, groups: int, ROWS: tl.constexpr, GROUPS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The group of a tile of rows, which is at least `groups` if there is no such tile, and its place in that group."""
    every = tl.arange(0, GROUPS)
    ends = tl.load(ENDS + every, every < groups, 0)
    starts = tl.load(ENDS + every - 1, (every > 0) & (every < groups), 0)
    tiles = (ends - starts + ROWS - 1) // ROWS
    is_earlier = tl.cumsum(tiles, 0) <= tile
    return tl.sum(is_earlier.to(tl.int32)), tile - tl.sum(tl.where(is_earlier, tiles, 0))


@kernel(
    product_warps,
    stages=4,
    in_fp32={"COLUMNS": 32, "DEPTH": 16},
    ROWS=(32, 128),
    COLUMNS=[128],
    DEPTH=[64],
    TRANSPOSED=[0, 1],
    GROUPS=[256],
)
@triton.jit
def grouped_product(
    X: Activations,
    WEIGHTS: Activations,
    ENDS: Ints,
    OUT: Activations,
    groups: int,
    inputs: Width,
    outputs: Width,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    GROUPS: tl.constexpr,
) -> None:
    """Grid: at least as many tiles of rows as the groups need, times the tiles of columns. WEIGHTS is
    `[groups, inputs, outputs]` or, if TRANSPOSED, `[groups, outputs, inputs]`."""
    # Neighbouring programs share their rows, which so stay in the cache.
    tile = tl.program_id(0) // tl.cdiv(outputs, COLUMNS)
    columns = tl.program_id(0).to(tl.int64) % tl.cdiv(outputs, COLUMNS) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    group, place = find_tile(ENDS, tile, groups, ROWS, GROUPS)
    if group < groups:
        first = tl.load(ENDS + group - 1, group > 0, 0) + place * ROWS
        row = first.to(tl.int64) + tl.arange(0, ROWS)[:, None]
        exists = row < tl.load(ENDS + group)
        depth = tl.arange(0, DEPTH)
        cells = X + row * inputs + depth[None, :]
        weights = WEIGHTS + group.to(tl.int64) * inputs * outputs
        if TRANSPOSED:
            weights += columns * inputs + depth[:, None]
            step = DEPTH
        else:
            weights += depth[:, None] * outputs + columns
            step = DEPTH * outputs
        total = tl.zeros([ROWS, COLUMNS], tl.float32)
        for done in range(0, inputs, DEPTH):
            x = tl.load(cells, exists & (depth[None, :] < inputs - done), 0.0)
            matrix = tl.load(weights, (depth[:, None] < inputs - done) & (columns < outputs), 0.0)
            total = tl.dot(x, matrix, total, input_precision="ieee")
            cells += DEPTH
            weights += step
        tl.store(OUT + row * outputs + columns, total, exists & (columns < outputs))


@kernel(lambda _: 8, in_fp32={"TILE": 32, "DEPTH": 16}, TILE=[128], DEPTH=[64])
@triton.jit
def add_grouped_gradient(
    DY: Activations,
    X: Activations,
    ENDS: Ints,
    TOTAL: Floats,
    inputs: Width,
    outputs: Width,
    TILE: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """Grid: tiles of inputs, tiles of outputs, groups. Adds `DY^T X` of a group's rows to its matrix in TOTAL
    `[groups, outputs, inputs]`. A group with no rows is not touched."""
    group = tl.program_id(2).to(tl.int64)
    start = tl.load(ENDS + group - 1, group > 0, 0).to(tl.int64)
    end = tl.load(ENDS + group).to(tl.int64)
    if start < end:
        ins = tl.program_id(0) * TILE + tl.arange(0, TILE)[None, :]
        outs = tl.program_id(1) * TILE + tl.arange(0, TILE)[:, None]
        sums = tl.zeros([TILE, TILE], tl.float32)
        for first in range(start, end, DEPTH):
            row = first + tl.arange(0, DEPTH).to(tl.int64)
            dy = tl.load(DY + row[None, :] * outputs + outs, (row[None, :] < end) & (outs < outputs), 0.0)
            x = tl.load(X + row[:, None] * inputs + ins, (row[:, None] < end) & (ins < inputs), 0.0)
            sums = tl.dot(dy, x, sums, input_precision="ieee")
        cells = TOTAL + (group * outputs + outs) * inputs + ins
        inside = (outs < outputs) & (ins < inputs)
        tl.store(cells, tl.load(cells, inside, 0.0) + sums, inside)
