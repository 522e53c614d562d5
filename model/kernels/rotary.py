"""What lies between the query, key and value projection and attention: any norm of each head, the rotation, and the
write to the cache. A row holds the query heads, the key heads and the value heads. A head's value `i` turns with its
value `i + pairs`. Usually `pairs` is `half` a head; if it is less, the PARTIAL variant leaves the rest unturned."""

from __future__ import annotations

import triton
import triton.language as tl
from declare import Activations, Floats, Longs, Width, kernel

HALVES = (16, 32, 64, 128, 256)


@triton.jit
def norm_weights(
    QUERY_WEIGHT: Activations, KEY_WEIGHT: Activations, columns: tl.tensor, inside: tl.tensor, is_query: tl.tensor
) -> tl.tensor:
    of_queries = tl.load(QUERY_WEIGHT + columns, inside, 0.0).to(tl.float32)
    of_keys = tl.load(KEY_WEIGHT + columns, inside, 0.0).to(tl.float32)
    return tl.where(is_query, of_queries, of_keys)


@triton.jit
def partners(columns: tl.tensor, half: Width, pairs: Width, PARTIAL: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The places in a head of each column's two values. The values that do not turn are paired among themselves."""
    left = columns
    right = columns + half
    if PARTIAL:
        left = tl.where(columns < pairs, columns, columns + pairs)
        right = tl.where(columns < pairs, columns + pairs, right)
    return left, right


@kernel(HEADS=[16], HALF=HALVES, PARTIAL=[0, 1])
@triton.jit
def rotate(
    QKV: Activations,
    OUT: Activations,
    COS: Floats,
    SIN: Floats,
    QUERY_WEIGHT: Activations,
    KEY_WEIGHT: Activations,
    CACHE: Activations,
    CACHE_ROWS: Longs,
    has_cache: int,
    heads: int,
    kv_heads: int,
    half: Width,
    pairs: Width,
    has_norm: int,
    eps: float,
    offset: float,
    HEADS: tl.constexpr,
    HALF: tl.constexpr,
    PARTIAL: tl.constexpr,
) -> None:
    """Grid: rows, tiles of heads."""
    row = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1) * HEADS + tl.arange(0, HEADS)[:, None]
    columns = tl.arange(0, HALF)[None, :]
    inside = columns < half
    present = inside & (head < heads + 2 * kv_heads)
    cells = (row * (heads + 2 * kv_heads) + head) * 2 * half
    left, right = partners(columns, half, pairs, PARTIAL)
    first = tl.load(QKV + cells + left, present, 0.0).to(tl.float32)
    second = tl.load(QKV + cells + right, present, 0.0).to(tl.float32)

    a = first
    b = second
    if has_norm != 0:
        inverse_rms = tl.rsqrt(tl.sum(a * a + b * b, 1)[:, None] / (2 * half) + eps)
        a = a * inverse_rms * (norm_weights(QUERY_WEIGHT, KEY_WEIGHT, left, inside, head < heads) + offset)
        b = b * inverse_rms * (norm_weights(QUERY_WEIGHT, KEY_WEIGHT, right, inside, head < heads) + offset)
    cos = tl.load(COS + row * pairs + columns, columns < pairs, 1.0)
    sin = tl.load(SIN + row * pairs + columns, columns < pairs, 0.0)
    is_value = head >= heads + kv_heads
    first = tl.where(is_value, first, a * cos - b * sin)
    second = tl.where(is_value, second, b * cos + a * sin)
    tl.store(OUT + cells + left, first, present)
    tl.store(OUT + cells + right, second, present)

    if has_cache != 0:
        cached = CACHE + (tl.load(CACHE_ROWS + row) * 2 * kv_heads + (head - heads)) * 2 * half
        tl.store(cached + left, first, present & (head >= heads))
        tl.store(cached + right, second, present & (head >= heads))


@kernel(HEADS=[16], HALF=HALVES, PARTIAL=[0, 1])
@triton.jit
def rotate_backward(
    D_QKV: Activations,
    QKV: Activations,
    COS: Floats,
    SIN: Floats,
    QUERY_WEIGHT: Activations,
    KEY_WEIGHT: Activations,
    WEIGHT_PARTS: Floats,
    heads: int,
    kv_heads: int,
    half: Width,
    pairs: Width,
    has_norm: int,
    eps: float,
    offset: float,
    HEADS: tl.constexpr,
    HALF: tl.constexpr,
    PARTIAL: tl.constexpr,
) -> None:
    """Grid: rows, tiles of query and key heads. Turns D_QKV from the gradient of `rotate`'s output into that of its
    input QKV. With a norm, each program leaves its part of the two weights' gradients in WEIGHT_PARTS."""
    row = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1) * HEADS + tl.arange(0, HEADS)[:, None]
    columns = tl.arange(0, HALF)[None, :]
    inside = columns < half
    present = inside & (head < heads + kv_heads)
    cells = (row * (heads + 2 * kv_heads) + head) * 2 * half
    left, right = partners(columns, half, pairs, PARTIAL)
    d_first = tl.load(D_QKV + cells + left, present, 0.0).to(tl.float32)
    d_second = tl.load(D_QKV + cells + right, present, 0.0).to(tl.float32)
    cos = tl.load(COS + row * pairs + columns, columns < pairs, 1.0)
    sin = tl.load(SIN + row * pairs + columns, columns < pairs, 0.0)
    da = d_first * cos + d_second * sin
    db = d_second * cos - d_first * sin

    if has_norm != 0:
        a = tl.load(QKV + cells + left, present, 0.0).to(tl.float32)
        b = tl.load(QKV + cells + right, present, 0.0).to(tl.float32)
        inverse_rms = tl.rsqrt(tl.sum(a * a + b * b, 1)[:, None] / (2 * half) + eps)
        a = tl.where(present, a * inverse_rms, 0.0)
        b = tl.where(present, b * inverse_rms, 0.0)
        is_query = head < heads
        parts = WEIGHT_PARTS + (row * tl.num_programs(1) + tl.program_id(1)) * 4 * half
        tl.store(parts + left, tl.sum(tl.where(is_query, da * a, 0.0), 0)[None, :], inside)
        tl.store(parts + right, tl.sum(tl.where(is_query, db * b, 0.0), 0)[None, :], inside)
        tl.store(parts + 2 * half + left, tl.sum(tl.where(is_query, 0.0, da * a), 0)[None, :], inside)
        tl.store(parts + 2 * half + right, tl.sum(tl.where(is_query, 0.0, db * b), 0)[None, :], inside)
        da *= norm_weights(QUERY_WEIGHT, KEY_WEIGHT, left, inside, is_query) + offset
        db *= norm_weights(QUERY_WEIGHT, KEY_WEIGHT, right, inside, is_query) + offset
        along = tl.sum(da * a + db * b, 1)[:, None] / (2 * half)
        da = (da - a * along) * inverse_rms
        db = (db - b * along) * inverse_rms
    tl.store(D_QKV + cells + left, da, present)
    tl.store(D_QKV + cells + right, db, present)
