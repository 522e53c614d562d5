"""A mixture of experts around its products: choosing experts, sorting the tokens' copies by expert, and mixing the
results. libtorch takes dozens of launches for these, and waits for the device when told to be deterministic."""

from __future__ import annotations

import triton
import triton.language as tl
from declare import Activations, Bytes, Floats, Ints, Longs, Width, kernel


@kernel(ROWS=[4], EXPERTS=[256], ACTIVE=[32])
@triton.jit
def route(
    LOGITS: Activations,
    GIVEN: Longs,
    BEST: Longs,
    WEIGHTS: Floats,
    CACHE_ROWS: Longs,
    RECORD: Bytes,
    rows: int,
    experts: int,
    active: int,
    is_given: int,
    is_normalized: int,
    has_record: int,
    record_stride: int,
    ROWS: tl.constexpr,
    EXPERTS: tl.constexpr,
    ACTIVE: tl.constexpr,
) -> None:
    """Grid: tiles of rows. Fills BEST with each row's likeliest experts, of which the first wins a tie, and WEIGHTS
    with the weights of those or of the GIVEN ones."""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    expert = tl.arange(0, EXPERTS)[None, :]
    choice = tl.arange(0, ACTIVE)[None, :]
    wanted = (row < rows) & (choice < active)
    logits = tl.load(LOGITS + row * experts + expert, (row < rows) & (expert < experts), float("-inf")).to(tl.float32)

    best = tl.zeros([ROWS, ACTIVE], tl.int32)
    others = logits
    for turn in range(active):
        # Logits that are not numbers must still give an expert that exists.
        winner = tl.min(tl.where(others == tl.max(others, 1)[:, None], expert, experts - 1), 1)[:, None]
        best = tl.where(choice == turn, winner, best)
        others = tl.where(expert == winner, float("-inf"), others)
    tl.store(BEST + row * active + choice, best, wanted)

    chosen = best.to(tl.int64)
    if is_given != 0:
        chosen = tl.load(GIVEN + row * active + choice, wanted, 0)
    if has_record != 0:
        tl.store(RECORD + tl.load(CACHE_ROWS + row, row < rows, 0) * record_stride + choice, chosen, wanted)
    own = tl.load(LOGITS + row * experts + chosen, wanted, float("-inf")).to(tl.float32)
    top = tl.where(is_normalized != 0, tl.max(own, 1), tl.max(logits, 1))[:, None]
    mass = tl.where(is_normalized != 0, tl.sum(tl.exp(own - top), 1), tl.sum(tl.exp(logits - top), 1))[:, None]
    tl.store(WEIGHTS + row * active + choice, tl.exp(own - top) / mass, wanted)


@kernel(lambda _: 8, BLOCK=[2048])
@triton.jit
def sort_choices(
    CHOSEN: Longs, ROWS: Longs, PLACES: Longs, ENDS: Ints, copies: int, active: int, BLOCK: tl.constexpr
) -> None:
    """Grid: experts. Each counts the copies of the experts before it, and then places its own in their order."""
    expert = tl.program_id(0)
    earlier = tl.zeros([BLOCK], tl.int32)
    for first in range(0, copies, BLOCK):
        copy = first + tl.arange(0, BLOCK)
        earlier += (tl.load(CHOSEN + copy, copy < copies, expert) < expert).to(tl.int32)
    end = tl.sum(earlier)
    for first in range(0, copies, BLOCK):
        copy = first + tl.arange(0, BLOCK)
        is_own = tl.load(CHOSEN + copy, copy < copies, -1) == expert
        place = end + tl.cumsum(is_own.to(tl.int32), 0) - 1
        tl.store(PLACES + copy, place, is_own)
        tl.store(ROWS + place, copy // active, is_own)
        end += tl.sum(is_own.to(tl.int32))
    tl.store(ENDS + expert, end)


@kernel(BLOCK=[1024])
@triton.jit
def mix_rows(
    X: Activations, PLACES: Longs, WEIGHTS: Floats, OUT: Activations, count: int, width: Width, BLOCK: tl.constexpr
) -> None:
    """Grid: rows, blocks of columns."""
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < width
    total = tl.zeros([BLOCK], tl.float32)
    for choice in range(count):
        term = tl.load(X + tl.load(PLACES + row * count + choice) * width + columns, inside, 0.0).to(tl.float32)
        total += term * tl.load(WEIGHTS + row * count + choice)
    tl.store(OUT + row * width + columns, total, inside)


@kernel(BLOCK=[1024])
@triton.jit
def mix_rows_backward(
    DY: Activations,
    X: Activations,
    PLACES: Longs,
    WEIGHTS: Floats,
    DX: Activations,
    D_WEIGHTS: Floats,
    count: int,
    width: Width,
    BLOCK: tl.constexpr,
) -> None:
    """Grid: rows, their choices."""
    row = tl.program_id(0).to(tl.int64)
    choice = row * count + tl.program_id(1)
    place = tl.load(PLACES + choice)
    weight = tl.load(WEIGHTS + choice)
    d_weight = tl.zeros([BLOCK], tl.float32)
    for first in range(0, width, BLOCK):
        columns = first + tl.arange(0, BLOCK)
        dy = tl.load(DY + row * width + columns, columns < width, 0.0).to(tl.float32)
        d_weight += dy * tl.load(X + place * width + columns, columns < width, 0.0).to(tl.float32)
        tl.store(DX + place * width + columns, dy * weight, columns < width)
    tl.store(D_WEIGHTS + choice, tl.sum(d_weight))
