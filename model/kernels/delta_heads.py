"""What the kernels of linear attention share, and the gated norm with which that layer ends.

A projected row holds the query heads, the key heads and the value heads, which are convolved. Then come a gate for each
value, each value head's strength of writing, and each one's decay. Several value heads may share a key head.
"""

from __future__ import annotations

import triton
import triton.language as tl
from declare import Activations, Floats, Width, kernel

# A block that holds a head's keys or its values.
SIZES = (32, 128)
# Added to the squared length of a query or a key.
UNIT_EPS = tl.constexpr(1e-6)


@triton.jit
def convolved_width(key_heads: int, heads: int, key_size: Width, value_size: Width) -> tl.tensor:
    return 2 * key_heads * key_size + heads * value_size


@triton.jit
def head_columns(
    head: tl.tensor, key_heads: int, heads: int, key_size: Width, value_size: Width
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Where a value head's queries, keys and values start in a row."""
    queries = head // (heads // key_heads) * key_size
    return queries, queries + key_heads * key_size, 2 * key_heads * key_size + head * value_size


@triton.jit
def silu(x: tl.tensor) -> tl.tensor:
    return x * tl.sigmoid(x)


@triton.jit
def silu_slope(x: tl.tensor) -> tl.tensor:
    sigmoid = tl.sigmoid(x)
    return sigmoid * (1.0 + x * (1.0 - sigmoid))


@triton.jit
def softplus(x: tl.tensor) -> tl.tensor:
    return tl.where(x > 20.0, x, tl.log(1.0 + tl.exp(x)))


@kernel(ROWS=[16], SIZE=SIZES)
@triton.jit
def gate_heads(
    RECALLED: Activations,
    PROJECTED: Activations,
    WEIGHT: Activations,
    OUT: Activations,
    rows: int,
    key_heads: int,
    heads: int,
    key_size: Width,
    value_size: Width,
    width: Width,
    eps: float,
    ROWS: tl.constexpr,
    SIZE: tl.constexpr,
) -> None:
    """Grid: tiles of rows, value heads. Normalises what each head recalled, and lets it through its gates."""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.arange(0, SIZE)[None, :]
    inside = (row < rows) & (columns < value_size)
    cells = (row * heads + tl.program_id(1)) * value_size + columns
    first_gate = convolved_width(key_heads, heads, key_size, value_size) + tl.program_id(1) * value_size
    x = tl.load(RECALLED + cells, inside, 0.0).to(tl.float32)
    gates = tl.load(PROJECTED + row * width + first_gate + columns, inside, 0.0).to(tl.float32)
    weight = tl.load(WEIGHT + columns, columns < value_size, 0.0).to(tl.float32)
    tl.store(OUT + cells, x * tl.rsqrt(tl.sum(x * x, 1)[:, None] / value_size + eps) * weight * silu(gates), inside)


@kernel(ROWS=[16], SIZE=SIZES)
@triton.jit
def gate_heads_backward(
    DY: Activations,
    RECALLED: Activations,
    PROJECTED: Activations,
    WEIGHT: Activations,
    D_RECALLED: Activations,
    D_PROJECTED: Activations,
    WEIGHT_PARTS: Floats,
    rows: int,
    key_heads: int,
    heads: int,
    key_size: Width,
    value_size: Width,
    width: Width,
    eps: float,
    ROWS: tl.constexpr,
    SIZE: tl.constexpr,
) -> None:
    """Grid: tiles of rows, value heads. Fills the gates' columns of D_PROJECTED, and leaves each program's part of the
    weight's gradient in a row of WEIGHT_PARTS."""
    tile = tl.program_id(0).to(tl.int64)
    row = tile * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.arange(0, SIZE)[None, :]
    inside = (row < rows) & (columns < value_size)
    cells = (row * heads + tl.program_id(1)) * value_size + columns
    first_gate = convolved_width(key_heads, heads, key_size, value_size) + tl.program_id(1) * value_size
    x = tl.load(RECALLED + cells, inside, 0.0).to(tl.float32)
    dy = tl.load(DY + cells, inside, 0.0).to(tl.float32)
    gates = tl.load(PROJECTED + row * width + first_gate + columns, inside, 0.0).to(tl.float32)
    weight = tl.load(WEIGHT + columns, columns < value_size, 0.0).to(tl.float32)

    inverse_rms = tl.rsqrt(tl.sum(x * x, 1)[:, None] / value_size + eps)
    unit = tl.where(inside, x * inverse_rms, 0.0)
    tl.store(D_PROJECTED + row * width + first_gate + columns, dy * unit * weight * silu_slope(gates), inside)
    d_normed = dy * silu(gates)
    parts = WEIGHT_PARTS + (tile * heads + tl.program_id(1)) * value_size + columns
    tl.store(parts, tl.sum(d_normed * unit, 0)[None, :], columns < value_size)
    d_unit = d_normed * weight
    along = tl.sum(d_unit * unit, 1)[:, None] / value_size
    tl.store(D_RECALLED + cells, (d_unit - unit * along) * inverse_rms, inside)
