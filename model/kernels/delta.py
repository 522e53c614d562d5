"""One step of linear attention by the gated delta rule. A tile of a head's state stays in registers."""

from __future__ import annotations

import triton
import triton.language as tl
from declare import Floats, Longs, kernel


@kernel(KEYS=(32, 128, 256), VALUES=[32])
@triton.jit
def delta_step(
    QUERIES: Floats,
    KEY_ROWS: Floats,
    VALUE_ROWS: Floats,
    LOG_DECAY: Floats,
    STRENGTH: Floats,
    STATES: Floats,
    FROM: Longs,
    TO: Longs,
    OUT: Floats,
    heads: int,
    key_size: int,
    value_size: int,
    KEYS: tl.constexpr,
    VALUES: tl.constexpr,
) -> None:
    """Grid: lanes, heads, blocks of a head's values."""
    lane = tl.program_id(0).to(tl.int64)
    head = lane * heads + tl.program_id(1)
    rows = tl.arange(0, KEYS).to(tl.int64)[:, None]
    columns = tl.program_id(2) * VALUES + tl.arange(0, VALUES)[None, :]
    inside = (rows < key_size) & (columns < value_size)
    queries = tl.load(QUERIES + head * key_size + rows, rows < key_size, 0.0)
    keys = tl.load(KEY_ROWS + head * key_size + rows, rows < key_size, 0.0)
    values = tl.load(VALUE_ROWS + head * value_size + columns, columns < value_size, 0.0)

    source = ((tl.load(FROM + lane) * heads + tl.program_id(1)) * key_size + rows) * value_size + columns
    state = tl.load(STATES + source, inside, 0.0) * tl.exp(tl.load(LOG_DECAY + head))
    state += keys * ((values - tl.sum(state * keys, 0)[None, :]) * tl.load(STRENGTH + head))
    target = ((tl.load(TO + lane) * heads + tl.program_id(1)) * key_size + rows) * value_size + columns
    tl.store(STATES + target, state, inside)
    tl.store(OUT + head * value_size + columns, tl.sum(state * queries, 0)[None, :], columns < value_size)
