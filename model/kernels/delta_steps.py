"""All of linear attention between its two projections, for decoding. A head's state stays in registers."""

from __future__ import annotations

import triton
import triton.language as tl
from declare import Activations, Floats, Ints, Longs, Width, kernel
from delta_heads import SIZES, UNIT_EPS, convolved_width, head_columns, silu, softplus


@triton.jit
def load_window(
    ROW: Activations,
    HISTORY: Floats,
    inside: tl.tensor,
    fed: tl.tensor,
    has_past: tl.tensor,
    taps: int,
    width: Width,
    history_width: Width,
    TAPS: tl.constexpr,
) -> tl.tensor:
    """`[taps, columns]`: what the convolution reads for the token at ROW. The `fed` tokens before it are in this step,
    and any earlier ones in HISTORY."""
    tap = tl.arange(0, TAPS).to(tl.int64)[:, None]
    age = taps - 1 - tap
    own = tl.load(ROW[None, :] - age * width, inside[None, :] & (age >= 0) & (age <= fed), 0.0).to(tl.float32)
    return own + tl.load(HISTORY[None, :] + (tap + fed) * history_width, inside[None, :] & (age > fed) & has_past, 0.0)


@triton.jit
def convolved(window: tl.tensor, WEIGHT: Activations, inside: tl.tensor, taps: int, TAPS: tl.constexpr) -> tl.tensor:
    tap = tl.arange(0, TAPS)[:, None]
    return silu(tl.sum(window * tl.load(WEIGHT[None, :] + tap, inside[None, :] & (tap < taps), 0.0).to(tl.float32), 0))


@triton.jit
def store_history(
    HISTORY: Floats, window: tl.tensor, inside: tl.tensor, taps: int, history_width: Width, TAPS: tl.constexpr
) -> None:
    tap = tl.arange(0, TAPS)[:, None]
    tl.store(HISTORY[None, :] + (tap - 1) * history_width, window, inside[None, :] & (tap > 0) & (tap < taps))


@kernel(lambda constants: constants["SIZE"] // 16, stages=1, SIZE=SIZES, TAPS=[4])
@triton.jit
def delta_steps(
    PROJECTED: Activations,
    WEIGHT: Activations,
    LOG_RATE: Activations,
    DECAY_BIAS: Activations,
    NORM: Activations,
    HISTORIES: Floats,
    STATES: Floats,
    TABLES: Ints,
    LANE_TABLES: Longs,
    POSITIONS: Longs,
    RUNS: Ints,
    OUT: Activations,
    table_width: int,
    taps: int,
    key_heads: int,
    heads: int,
    key_size: Width,
    value_size: Width,
    width: Width,
    eps: float,
    SIZE: tl.constexpr,
    TAPS: tl.constexpr,
) -> None:
    """Grid: runs, value heads. The lanes from `RUNS[i]` to `RUNS[i + 1]` are tokens of one sequence, in order. A run
    reads the state and the history at the row of the token before it, and writes them at that of its last token.

    Each value head has its own copy of its queries' and keys' history, so no program writes what another reads."""
    head = tl.program_id(1)
    first = tl.load(RUNS + tl.program_id(0)).to(tl.int64)
    count = tl.load(RUNS + tl.program_id(0) + 1) - first
    position = tl.load(POSITIONS + first)
    table = TABLES + tl.load(LANE_TABLES + first) * table_width + position
    has_past = position > 0
    source = tl.load(table - 1, has_past, 0).to(tl.int64) * heads + head
    target = tl.load(table + count - 1).to(tl.int64) * heads + head

    offsets = tl.arange(0, SIZE)
    in_keys = offsets < key_size
    in_values = offsets < value_size
    queries_at, keys_at, values_at = head_columns(head, key_heads, heads, key_size, value_size)
    gates_at = convolved_width(key_heads, heads, key_size, value_size)
    rates_at = gates_at + heads * value_size + head
    kept = 2 * key_size + value_size
    past = HISTORIES + source * (taps - 1) * kept + offsets
    cells = offsets[:, None] * value_size + offsets[None, :]
    in_state = in_keys[:, None] & in_values[None, :]
    state = tl.load(STATES + source * key_size * value_size + cells, in_state & has_past, 0.0)

    of_queries = tl.zeros([TAPS, SIZE], tl.float32)
    of_keys = tl.zeros([TAPS, SIZE], tl.float32)
    of_values = tl.zeros([TAPS, SIZE], tl.float32)
    for fed in range(count):
        row = PROJECTED + (first + fed) * width
        of_queries = load_window(row + queries_at + offsets, past, in_keys, fed, has_past, taps, width, kept, TAPS)
        of_keys = load_window(row + keys_at + offsets, past + key_size, in_keys, fed, has_past, taps, width, kept, TAPS)
        of_values = load_window(
            row + values_at + offsets, past + 2 * key_size, in_values, fed, has_past, taps, width, kept, TAPS
        )
        queries = convolved(of_queries, WEIGHT + (queries_at + offsets) * taps, in_keys, taps, TAPS)
        keys = convolved(of_keys, WEIGHT + (keys_at + offsets) * taps, in_keys, taps, TAPS)
        values = convolved(of_values, WEIGHT + (values_at + offsets) * taps, in_values, taps, TAPS)
        queries *= tl.rsqrt((tl.sum(queries * queries) + UNIT_EPS) * key_size)
        keys *= tl.rsqrt(tl.sum(keys * keys) + UNIT_EPS)
        strength = tl.sigmoid(tl.load(row + rates_at).to(tl.float32))
        decay = tl.load(row + rates_at + heads).to(tl.float32) + tl.load(DECAY_BIAS + head).to(tl.float32)

        state *= tl.exp(-tl.exp(tl.load(LOG_RATE + head).to(tl.float32)) * softplus(decay))
        state += keys[:, None] * ((values - tl.sum(state * keys[:, None], 0)) * strength)[None, :]
        recalled = tl.sum(state * queries[:, None], 0)

        gates = tl.load(row + gates_at + head * value_size + offsets, in_values, 0.0).to(tl.float32)
        weight = tl.load(NORM + offsets, in_values, 0.0).to(tl.float32)
        mixed = recalled * tl.rsqrt(tl.sum(recalled * recalled) / value_size + eps) * weight * silu(gates)
        tl.store(OUT + ((first + fed) * heads + head) * value_size + offsets, mixed, in_values)

    # The history shifts in place, so every thread must have read it.
    tl.debug_barrier()
    future = HISTORIES + target * (taps - 1) * kept + offsets
    store_history(future, of_queries, in_keys, taps, kept, TAPS)
    store_history(future + key_size, of_keys, in_keys, taps, kept, TAPS)
    store_history(future + 2 * key_size, of_values, in_values, taps, kept, TAPS)
    tl.store(STATES + target * key_size * value_size + cells, state, in_state)
