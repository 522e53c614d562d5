"""The residual stream's sum and its RMS norm. A whole row stays in registers."""

from __future__ import annotations

import triton
import triton.language as tl
from declare import Activations, Constants, Floats, Width, kernel

BLOCKS = (256, 1024, 2048, 4096, 8192, 16384)


def row_warps(constants: Constants) -> int:
    return min(max(constants["BLOCK"] // 256, 1), 16)


@kernel(row_warps, BLOCK=BLOCKS)
@triton.jit
def add_norm(
    RESIDUAL: Floats,
    CHANGE: Activations,
    WEIGHT: Activations,
    SUM: Floats,
    NORMED: Activations,
    width: Width,
    has_change: int,
    eps: float,
    offset: float,
    BLOCK: tl.constexpr,
) -> None:
    """Grid: rows. Without a change, CHANGE and SUM are not touched."""
    columns = tl.arange(0, BLOCK)
    inside = columns < width
    cells = tl.program_id(0).to(tl.int64) * width + columns
    x = tl.load(RESIDUAL + cells, inside, 0.0)
    if has_change != 0:
        x += tl.load(CHANGE + cells, inside, 0.0).to(tl.float32)
        tl.store(SUM + cells, x, inside)
    weight = tl.load(WEIGHT + columns, inside, 0.0).to(tl.float32) + offset
    tl.store(NORMED + cells, x * tl.rsqrt(tl.sum(x * x) / width + eps) * weight, inside)


@kernel(row_warps, BLOCK=BLOCKS)
@triton.jit
def norm_backward(
    DY: Activations,
    X: Floats,
    WEIGHT: Activations,
    DX: Floats,
    DX_ROUNDED: Activations,
    WEIGHT_PARTS: Floats,
    rows: int,
    rows_each: int,
    width: Width,
    eps: float,
    offset: float,
    BLOCK: tl.constexpr,
) -> None:
    """Grid: runs of `rows_each` rows. Adds to DX, and leaves each run's part of the weight's gradient in a row of
    WEIGHT_PARTS, so that no two programs add to one cell."""
    run = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, BLOCK)
    inside = columns < width
    weight = tl.load(WEIGHT + columns, inside, 0.0).to(tl.float32) + offset
    d_weight = tl.zeros([BLOCK], tl.float32)
    first = run * rows_each
    for index in range(tl.minimum(rows_each, rows - first)):
        cells = (first + index) * width + columns
        x = tl.load(X + cells, inside, 0.0)
        dy = tl.load(DY + cells, inside, 0.0).to(tl.float32)
        inverse_rms = tl.rsqrt(tl.sum(x * x) / width + eps)
        unit = x * inverse_rms
        d_weight += dy * unit
        d_unit = dy * weight
        dx = tl.load(DX + cells, inside, 0.0) + (d_unit - unit * (tl.sum(d_unit * unit) / width)) * inverse_rms
        tl.store(DX + cells, dx, inside)
        tl.store(DX_ROUNDED + cells, dx, inside)
    tl.store(WEIGHT_PARTS + run * width + columns, d_weight, inside)
