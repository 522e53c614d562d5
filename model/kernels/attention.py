"""Attention of one new token in each lane over the last `window` cache rows that its table lists.

A long sequence is cut into at most SPLITS stretches, which run side by side and are then merged. The cuts follow from
the sequence's own length, so that its result has the same bits in any batch.

A product has at least HEADS rows, and a key seldom has that many heads. The spare rows take the heads of neighbouring
lanes that have the same stretch, as a group has its prompt, and that stretch is then read once for them all.
"""

from __future__ import annotations

import triton
import triton.language as tl
from declare import Activations, Floats, Ints, Longs, Width, kernel

SIZES = (32, 64, 128, 256, 512)


@triton.jit
def stretch_length(length: tl.tensor, SPLITS: tl.constexpr, SHORTEST: tl.constexpr) -> tl.tensor:
    return (length + SPLITS * SHORTEST - 1) // (SPLITS * SHORTEST) * SHORTEST


@kernel(HEADS=[16], SIZE=SIZES, SPLITS=[32], SHORTEST=[256])
@triton.jit
def attend_stretches(
    QKV: Activations,
    CACHE: Activations,
    TABLES: Ints,
    LANE_TABLES: Longs,
    POSITIONS: Longs,
    PARTS: Floats,
    LOG_MASSES: Floats,
    table_width: int,
    window: int,
    heads: int,
    kv_heads: int,
    size: Width,
    scale: float,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    SPLITS: tl.constexpr,
    SHORTEST: tl.constexpr,
) -> None:
    """Grid: lanes, tiles of query heads that share a key head, stretches. Fills PARTS `[lanes, heads, stretches, size]`
    and LOG_MASSES `[lanes, heads, stretches]` for the stretches that a lane has."""
    # Keys at a time. Those and their values must fit the shared memory of the smallest GPU.
    KEYS: tl.constexpr = 64 if SIZE * CACHE.dtype.element_ty.primitive_bitwidth <= 2048 else 16
    lane = tl.program_id(0).to(tl.int64)
    tokens = tl.load(POSITIONS + lane).to(tl.int32) + 1
    length = tl.minimum(tokens, window)
    stretch = stretch_length(length, SPLITS, SHORTEST)
    start = tl.program_id(2) * stretch
    end = tl.minimum(start + stretch, length)
    table = TABLES + tl.load(LANE_TABLES + lane) * table_width + (tokens - length)

    # Each row of a product is for one head of one `mate`, which is this lane or a neighbour.
    sharing = heads // kv_heads
    tiles = (sharing + HEADS - 1) // HEADS
    heads_each = tl.minimum(sharing, HEADS)
    neighbours = HEADS // heads_each
    mate = lane - lane % neighbours + tl.arange(0, HEADS) // heads_each
    member = tl.program_id(1) % tiles * HEADS + tl.arange(0, HEADS) % heads_each
    shares_stretch = (tl.arange(0, HEADS) < neighbours * heads_each) & (mate < tl.num_programs(0)) & (start < length)
    its_tokens = tl.load(POSITIONS + mate, shares_stretch, 0).to(tl.int32) + 1
    its_length = tl.minimum(its_tokens, window)
    shares_stretch &= (its_tokens - its_length == tokens - length) & (tl.minimum(start + stretch, its_length) == end)
    shares_stretch &= stretch_length(its_length, SPLITS, SHORTEST) == stretch
    its_table = TABLES + tl.load(LANE_TABLES + mate, shares_stretch, 0) * table_width + (tokens - length)
    shares_stretch &= tl.load(its_table + end - 1, shares_stretch, -1) == tl.load(table + end - 1)

    # The first of those that share it works for all.
    if tl.min(tl.where(shares_stretch, mate, lane + 1)) == lane:
        kv_head = tl.program_id(1) // tiles
        head = kv_head * sharing + member
        columns = tl.arange(0, SIZE)[None, :]
        is_used = shares_stretch & (member < sharing)
        wanted = is_used[:, None] & (columns < size)
        queries = tl.load(QKV + (mate * (heads + 2 * kv_heads) + head)[:, None] * size + columns, wanted, 0.0)

        top = tl.full([HEADS], float("-inf"), tl.float32)
        mass = tl.zeros([HEADS], tl.float32)
        weighted = tl.zeros([HEADS, SIZE], tl.float32)
        for first in range(start, end, KEYS):
            position = first + tl.arange(0, KEYS)
            seen = position < end
            rows = tl.load(table + position, seen, 0).to(tl.int64)[:, None]
            cells = CACHE + (rows * 2 * kv_heads + kv_head) * size + columns
            readable = seen[:, None] & (columns < size)
            keys = tl.load(cells, readable, 0.0)
            values = tl.load(cells + kv_heads * size, readable, 0.0)
            scores = tl.dot(queries, tl.trans(keys), input_precision="ieee") * scale
            scores = tl.where(seen[None, :], scores, float("-inf"))
            new_top = tl.maximum(top, tl.max(scores, 1))
            kept = tl.exp(top - new_top)
            shares = tl.exp(scores - new_top[:, None])
            mass = mass * kept + tl.sum(shares, 1)
            weighted = tl.dot(shares.to(values.dtype), values, weighted * kept[:, None], input_precision="ieee")
            top = new_top

        part = (mate * heads + head) * tl.num_programs(2) + tl.program_id(2)
        tl.store(PARTS + part[:, None] * size + columns, weighted / mass[:, None], wanted)
        tl.store(LOG_MASSES + part, top + tl.log(mass), is_used)


@kernel(HEADS=[4], SIZE=SIZES, SPLITS=[32], SHORTEST=[256])
@triton.jit
def merge_stretches(
    PARTS: Floats,
    LOG_MASSES: Floats,
    POSITIONS: Longs,
    SINKS: Activations,
    OUT: Activations,
    has_sinks: int,
    stretches: int,
    window: int,
    heads: int,
    size: Width,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    SPLITS: tl.constexpr,
    SHORTEST: tl.constexpr,
) -> None:
    """Grid: lanes, tiles of heads."""
    lane = tl.program_id(0).to(tl.int64)
    length = tl.minimum(tl.load(POSITIONS + lane).to(tl.int32) + 1, window)
    stretch = stretch_length(length, SPLITS, SHORTEST)
    head = tl.program_id(1) * HEADS + tl.arange(0, HEADS)[:, None]
    columns = tl.arange(0, SIZE)[None, :]
    wanted = (head < heads) & (columns < size)

    # A sink is one more stretch, whose values are zeros.
    top = tl.load(SINKS + head, (head < heads) & (has_sinks != 0), 0.0).to(tl.float32)
    top = tl.where(has_sinks != 0, top, float("-inf"))
    mass = tl.zeros([HEADS, 1], tl.float32) + has_sinks
    weighted = tl.zeros([HEADS, SIZE], tl.float32)
    for index in range((length + stretch - 1) // stretch):
        part = (lane * heads + head) * stretches + index
        log_mass = tl.load(LOG_MASSES + part, head < heads, 0.0)
        new_top = tl.maximum(top, log_mass)
        kept = tl.exp(top - new_top)
        share = tl.exp(log_mass - new_top)
        mass = mass * kept + share
        weighted = weighted * kept + tl.load(PARTS + part * size + columns, wanted, 0.0) * share
        top = new_top
    tl.store(OUT + (lane * heads + head) * size + columns, weighted / mass, wanted)
