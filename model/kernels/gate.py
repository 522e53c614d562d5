"""Gates. An MLP's rows hold the gates and then the values that they let through.

`x sigmoid(slope x + cubic x^3)` is SiLU or GELU in its tanh form, as the two numbers have it. Gates are cut off above
`limit` and values beyond it either way, and `shift` is then added to each value.
"""

from __future__ import annotations

import triton
import triton.language as tl
from declare import Activations, Width, kernel


@kernel(lambda _: 8, BLOCK=[2048])
@triton.jit
def swiglu(
    GATE_UP: Activations,
    OUT: Activations,
    width: Width,
    slope: float,
    cubic: float,
    limit: float,
    shift: float,
    BLOCK: tl.constexpr,
) -> None:
    """Grid: rows, blocks of columns."""
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < width
    gates = GATE_UP + row * 2 * width + columns
    gate = tl.load(gates, inside, 0.0).to(tl.float32)
    up = tl.load(gates + width, inside, 0.0).to(tl.float32)
    gate = tl.where(gate > limit, limit, gate)
    up = tl.where(up > limit, limit, tl.where(up < -limit, -limit, up)) + shift
    tl.store(OUT + row * width + columns, gate / (1.0 + tl.exp(-gate * (slope + cubic * gate * gate))) * up, inside)


@kernel(lambda _: 8, BLOCK=[2048])
@triton.jit
def swiglu_backward(
    GATE_UP: Activations,
    DY: Activations,
    width: Width,
    slope: float,
    cubic: float,
    limit: float,
    shift: float,
    BLOCK: tl.constexpr,
) -> None:
    """Grid: rows, blocks of columns. Replaces GATE_UP by its gradient."""
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < width
    gates = GATE_UP + row * 2 * width + columns
    gate = tl.load(gates, inside, 0.0).to(tl.float32)
    up = tl.load(gates + width, inside, 0.0).to(tl.float32)
    dy = tl.load(DY + row * width + columns, inside, 0.0).to(tl.float32)
    is_gate_cut, is_value_cut = gate > limit, tl.abs(up) > limit
    gate = tl.where(is_gate_cut, limit, gate)
    up = tl.where(is_value_cut, tl.where(up > 0, limit, -limit), up) + shift
    curve = cubic * gate * gate
    sigmoid = 1.0 / (1.0 + tl.exp(-gate * (slope + curve)))
    d_gate = dy * up * sigmoid * (1.0 + gate * (1.0 - sigmoid) * (slope + 3.0 * curve))
    tl.store(gates, tl.where(is_gate_cut, 0.0, d_gate), inside)
    tl.store(gates + width, tl.where(is_value_cut, 0.0, dy * gate * sigmoid), inside)


@kernel(HEADS=[8], SIZE=[256])
@triton.jit
def take_gates(
    PROJECTED: Activations,
    QKV: Activations,
    GATES: Activations,
    heads: int,
    kv_heads: int,
    size: Width,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
) -> None:
    """Grid: rows, tiles of QKV's heads. In PROJECTED each query head is followed by its gates, whose sigmoids go to
    GATES."""
    row = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1) * HEADS + tl.arange(0, HEADS)[:, None]
    columns = tl.arange(0, SIZE)[None, :]
    present = (head < heads + 2 * kv_heads) & (columns < size)
    cells = PROJECTED + (row * 2 * (heads + kv_heads) + head + tl.minimum(head, heads)) * size + columns
    tl.store(QKV + (row * (heads + 2 * kv_heads) + head) * size + columns, tl.load(cells, present, 0.0), present)
    gates = tl.load(cells + size, present & (head < heads), 0.0).to(tl.float32)
    tl.store(GATES + (row * heads + head) * size + columns, tl.sigmoid(gates), present & (head < heads))
