"""The start of linear attention over packed sequences: a short convolution, SiLU, and unit queries and keys.

EARLIER `[rows, taps]` lists the rows that each row's convolution reads, from the oldest to itself. `rows` there stands
for a token before the sequence's first. WEIGHT is `[taps, convolved width]`.
"""

from __future__ import annotations

import triton
import triton.language as tl
from declare import Activations, Floats, Longs, Width, kernel
from delta_heads import SIZES, UNIT_EPS, convolved_width, silu, silu_slope


@triton.jit
def own_columns(key_heads: int, key_size: Width, value_size: Width, SIZE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Grid axis 1 counts the query heads, the key heads and the value heads. This one's columns, and their mask."""
    value_head = tl.program_id(1) - 2 * key_heads
    first = tl.minimum(tl.program_id(1), 2 * key_heads) * key_size + tl.maximum(value_head, 0) * value_size
    offsets = tl.arange(0, SIZE)[None, :]
    return first + offsets, offsets < tl.where(value_head >= 0, value_size, key_size)


@triton.jit
def load_tap(
    COLUMNS: Activations,
    EARLIER: Longs,
    row: tl.tensor,
    inside: tl.tensor,
    tap: int,
    rows: int,
    taps: int,
    width: Width,
) -> tl.tensor:
    earlier = tl.load(EARLIER + row * taps + tap, (row < rows) & (tap < taps), rows)
    return tl.load(COLUMNS + earlier * width, inside & (earlier < rows), 0.0).to(tl.float32)


@triton.jit
def unit_scale(key_heads: int, key_size: Width) -> tl.tensor:
    """Queries are scaled as attention's scores are."""
    return tl.where(tl.program_id(1) < key_heads, tl.rsqrt(key_size.to(tl.float32)), 1.0)


@kernel(ROWS=[16], SIZE=SIZES, TAPS=[4])
@triton.jit
def convolve(
    PROJECTED: Activations,
    WEIGHT: Activations,
    EARLIER: Longs,
    OUT: Activations,
    rows: int,
    taps: int,
    key_heads: int,
    heads: int,
    key_size: Width,
    value_size: Width,
    width: Width,
    ROWS: tl.constexpr,
    SIZE: tl.constexpr,
    TAPS: tl.constexpr,
) -> None:
    """Grid: tiles of rows, heads of all three kinds."""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns, inside = own_columns(key_heads, key_size, value_size, SIZE)
    out_width = convolved_width(key_heads, heads, key_size, value_size)
    sums = tl.zeros([ROWS, SIZE], tl.float32)
    for tap in tl.static_range(TAPS):
        weight = tl.load(WEIGHT + tap * out_width + columns, inside & (tap < taps), 0.0).to(tl.float32)
        sums += load_tap(PROJECTED + columns, EARLIER, row, inside, tap, rows, taps, width) * weight
    x = silu(sums)
    if tl.program_id(1) < 2 * key_heads:
        x *= tl.rsqrt(tl.sum(x * x, 1)[:, None] + UNIT_EPS) * unit_scale(key_heads, key_size)
    tl.store(OUT + row * out_width + columns, x, inside & (row < rows))


@kernel(lambda _: 8, ROWS=[32], SIZE=SIZES, TAPS=[4])
@triton.jit
def convolve_backward(
    D_HEADS: Activations,
    PROJECTED: Activations,
    WEIGHT: Activations,
    EARLIER: Longs,
    D_SUMS: Activations,
    WEIGHT_PARTS: Floats,
    rows: int,
    taps: int,
    key_heads: int,
    heads: int,
    key_size: Width,
    value_size: Width,
    width: Width,
    ROWS: tl.constexpr,
    SIZE: tl.constexpr,
    TAPS: tl.constexpr,
) -> None:
    """Grid: tiles of rows, heads of all three kinds. D_HEADS `[rows, value heads, queries and keys and values]` has
    each value head's gradients. Fills D_SUMS with the gradient of the convolution's result, and WEIGHT_PARTS
    `[tiles, convolved width, taps]` with each tile's part of the weight's."""
    tile = tl.program_id(0).to(tl.int64)
    row = tile * ROWS + tl.arange(0, ROWS)[:, None]
    columns, inside = own_columns(key_heads, key_size, value_size, SIZE)
    out_width = convolved_width(key_heads, heads, key_size, value_size)
    sums = tl.zeros([ROWS, SIZE], tl.float32)
    for tap in tl.static_range(TAPS):
        weight = tl.load(WEIGHT + tap * out_width + columns, inside & (tap < taps), 0.0).to(tl.float32)
        sums += load_tap(PROJECTED + columns, EARLIER, row, inside, tap, rows, taps, width) * weight

    # 0 for a query head, 1 for a key head and 2 for a value head. The first two collect from all that share them.
    kind = tl.minimum(tl.program_id(1) // key_heads, 2)
    sharing = tl.where(kind < 2, heads // key_heads, 1)
    first_head = (tl.program_id(1) - kind * key_heads) * sharing
    dx = tl.zeros([ROWS, SIZE], tl.float32)
    for member in range(sharing):
        of_head = (row * heads + first_head + member) * (2 * key_size + value_size) + kind * key_size
        dx += tl.load(D_HEADS + of_head + tl.arange(0, SIZE)[None, :], inside & (row < rows), 0.0).to(tl.float32)
    if kind < 2:
        x = silu(sums)
        inverse_length = tl.rsqrt(tl.sum(x * x, 1)[:, None] + UNIT_EPS)
        unit = x * inverse_length
        dx = (dx - unit * tl.sum(dx * unit, 1)[:, None]) * inverse_length * unit_scale(key_heads, key_size)
    d_sums = dx * silu_slope(sums)
    tl.store(D_SUMS + row * out_width + columns, d_sums, inside & (row < rows))
    for tap in tl.static_range(TAPS):
        part = tl.sum(d_sums * load_tap(PROJECTED + columns, EARLIER, row, inside, tap, rows, taps, width), 0)
        tl.store(WEIGHT_PARTS + (tile * out_width + columns) * taps + tap, part[None, :], inside & (tap < taps))


@kernel(BLOCK=[1024])
@triton.jit
def spread_taps(
    D_SUMS: Activations,
    WEIGHT: Activations,
    STARTS: Longs,
    PLACES: Longs,
    D_PROJECTED: Activations,
    taps: int,
    out_width: Width,
    width: Width,
    BLOCK: tl.constexpr,
) -> None:
    """Grid: rows, blocks of columns. Fills the convolved columns of D_PROJECTED. PLACES lists, from `STARTS[row]` to
    `STARTS[row + 1]`, the cells of EARLIER that name the row. A prompt's last rows are read by all its completions."""
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < out_width
    total = tl.zeros([BLOCK], tl.float32)
    for index in range(tl.load(STARTS + row), tl.load(STARTS + row + 1)):
        place = tl.load(PLACES + index)
        weight = tl.load(WEIGHT + place % taps * out_width + columns, inside, 0.0).to(tl.float32)
        total += tl.load(D_SUMS + place // taps * out_width + columns, inside, 0.0).to(tl.float32) * weight
    tl.store(D_PROJECTED + row * width + columns, total, inside)
