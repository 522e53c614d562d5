"""Attention of many new tokens of each sequence over the cache rows that its table lists, their own included.

Keys go in blocks that start at fixed positions, and a block that a token does not see changes none of its bits. So a
token's result is the same wherever its prompt was cut.
"""

from __future__ import annotations

import triton
import triton.language as tl
from attention import SIZES
from declare import Activations, Ints, Longs, Width, kernel


@kernel(lambda constants: 8 if constants["SIZE"] > 256 else 4, in_fp32={"QUERIES": 16}, QUERIES=[64], SIZE=SIZES)
@triton.jit
def attend_extensions(
    QKV: Activations,
    CACHE: Activations,
    TABLES: Ints,
    LANE_TABLES: Longs,
    POSITIONS: Longs,
    TILES: Longs,
    SINKS: Activations,
    OUT: Activations,
    has_sinks: int,
    table_width: int,
    window: int,
    heads: int,
    kv_heads: int,
    size: Width,
    scale: float,
    QUERIES: tl.constexpr,
    SIZE: tl.constexpr,
) -> None:
    """Grid: tiles of queries, key heads. The queries of a key head are counted lane by lane, and head by head within a
    lane. TILES lists each tile's first, and then the last one's end. A tile lies within one sequence."""
    # Keys at a time. Those and their values must fit the shared memory of the smallest GPU.
    KEYS: tl.constexpr = max(16, min(64, 131072 // (SIZE * CACHE.dtype.element_ty.primitive_bitwidth)))
    sharing = heads // kv_heads
    kv_head = tl.program_id(1)
    first = tl.load(TILES + tl.program_id(0))
    last = tl.load(TILES + tl.program_id(0) + 1) - 1
    query = tl.minimum(first + tl.arange(0, QUERIES), last)
    lane = query // sharing
    head = kv_head * sharing + query % sharing
    columns = tl.arange(0, SIZE)[None, :]
    queries = tl.load(QKV + (lane * (heads + 2 * kv_heads) + head)[:, None] * size + columns, columns < size, 0.0)
    own_position = tl.load(POSITIONS + lane).to(tl.int32)
    oldest = tl.maximum(tl.load(POSITIONS + first // sharing).to(tl.int32) + 1 - window, 0)
    newest = tl.load(POSITIONS + last // sharing).to(tl.int32)
    table = TABLES + tl.load(LANE_TABLES + first // sharing) * table_width

    # A sink is one more key, whose value is zeros. Without one, the top is finite, since a token may see nothing of the
    # first block.
    top = tl.load(SINKS + head, (head < heads) & (has_sinks != 0), 0.0).to(tl.float32)
    top = tl.where(has_sinks != 0, top, -1e30)
    mass = tl.zeros([QUERIES], tl.float32) + has_sinks
    weighted = tl.zeros([QUERIES, SIZE], tl.float32)
    for start in range(oldest - oldest % KEYS, newest + 1, KEYS):
        position = start + tl.arange(0, KEYS)
        is_cached = (position >= oldest) & (position <= newest)
        rows = tl.load(table + position, is_cached, 0).to(tl.int64)[:, None]
        cells = CACHE + (rows * 2 * kv_heads + kv_head) * size + columns
        readable = is_cached[:, None] & (columns < size)
        keys = tl.load(cells, readable, 0.0)
        values = tl.load(cells + kv_heads * size, readable, 0.0)
        age = own_position[:, None] - position[None, :]
        scores = tl.dot(queries, tl.trans(keys), input_precision="ieee") * scale
        scores = tl.where((age >= 0) & (age < window), scores, float("-inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))
        kept = tl.exp(top - new_top)
        shares = tl.exp(scores - new_top[:, None])
        mass = mass * kept + tl.sum(shares, 1)
        weighted = tl.dot(shares.to(values.dtype), values, weighted * kept[:, None], input_precision="ieee")
        top = new_top

    wanted = (first + tl.arange(0, QUERIES) <= last)[:, None] & (columns < size)
    tl.store(OUT + (lane * heads + head)[:, None] * size + columns, weighted / mass[:, None], wanted)
