"""What lies between the query, key and value projection and attention: any norm of each head, the rotation, and the
write to the cache. A row holds the query heads, the key heads and the value heads. A head's value `i` turns with its
value `i + half`."""

from __future__ import annotations

import triton
import triton.language as tl
from declare import Activations, Floats, Longs, Width, kernel

HALVES = (16, 32, 64, 128)


@triton.jit
def norm_weights(
    QUERY_WEIGHT: Activations, KEY_WEIGHT: Activations, columns: tl.tensor, inside: tl.tensor, is_query: tl.tensor
) -> tl.tensor:
    of_queries = tl.load(QUERY_WEIGHT + columns, inside, 0.0).to(tl.float32)
    of_keys = tl.load(KEY_WEIGHT + columns, inside, 0.0).to(tl.float32)
    return tl.where(is_query, of_queries, of_keys)


@kernel(HEADS=[16], HALF=HALVES)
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
    heads: int,
    kv_heads: int,
    half: Width,
    has_norm: int,
    has_cache: int,
    eps: float,
    HEADS: tl.constexpr,
    HALF: tl.constexpr,
) -> None:
    """Grid: rows, tiles of heads."""
    row = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1) * HEADS + tl.arange(0, HEADS)[:, None]
    columns = tl.arange(0, HALF)[None, :]
    inside = columns < half
    present = inside & (head < heads + 2 * kv_heads)
    cells = (row * (heads + 2 * kv_heads) + head) * 2 * half + columns
    first = tl.load(QKV + cells, present, 0.0).to(tl.float32)
    second = tl.load(QKV + cells + half, present, 0.0).to(tl.float32)

    a = first
    b = second
    if has_norm != 0:
        inverse_rms = tl.rsqrt(tl.sum(a * a + b * b, 1)[:, None] / (2 * half) + eps)
        a = a * inverse_rms * norm_weights(QUERY_WEIGHT, KEY_WEIGHT, columns, inside, head < heads)
        b = b * inverse_rms * norm_weights(QUERY_WEIGHT, KEY_WEIGHT, columns + half, inside, head < heads)
    cos = tl.load(COS + row * half + columns, inside, 0.0)
    sin = tl.load(SIN + row * half + columns, inside, 0.0)
    is_value = head >= heads + kv_heads
    first = tl.where(is_value, first, a * cos - b * sin)
    second = tl.where(is_value, second, b * cos + a * sin)
    tl.store(OUT + cells, first, present)
    tl.store(OUT + cells + half, second, present)

    if has_cache != 0:
        cached = CACHE + (tl.load(CACHE_ROWS + row) * 2 * kv_heads + (head - heads)) * 2 * half + columns
        tl.store(cached, first, present & (head >= heads))
        tl.store(cached + half, second, present & (head >= heads))


@kernel(HEADS=[16], HALF=HALVES)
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
    has_norm: int,
    eps: float,
    HEADS: tl.constexpr,
    HALF: tl.constexpr,
) -> None:
    """Grid: rows, tiles of query and key heads. Turns D_QKV from the gradient of `rotate`'s output into that of its
    input QKV. With a norm, each program leaves its part of the two weights' gradients in WEIGHT_PARTS."""
    row = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1) * HEADS + tl.arange(0, HEADS)[:, None]
    columns = tl.arange(0, HALF)[None, :]
    inside = columns < half
    present = inside & (head < heads + kv_heads)
    cells = (row * (heads + 2 * kv_heads) + head) * 2 * half + columns
    d_first = tl.load(D_QKV + cells, present, 0.0).to(tl.float32)
    d_second = tl.load(D_QKV + cells + half, present, 0.0).to(tl.float32)
    cos = tl.load(COS + row * half + columns, inside, 0.0)
    sin = tl.load(SIN + row * half + columns, inside, 0.0)
    da = d_first * cos + d_second * sin
    db = d_second * cos - d_first * sin

    if has_norm != 0:
        a = tl.load(QKV + cells, present, 0.0).to(tl.float32)
        b = tl.load(QKV + cells + half, present, 0.0).to(tl.float32)
        inverse_rms = tl.rsqrt(tl.sum(a * a + b * b, 1)[:, None] / (2 * half) + eps)
        a = tl.where(present, a * inverse_rms, 0.0)
        b = tl.where(present, b * inverse_rms, 0.0)
        is_query = head < heads
        parts = WEIGHT_PARTS + (row * tl.num_programs(1) + tl.program_id(1)) * 4 * half + columns
        tl.store(parts, tl.sum(tl.where(is_query, da * a, 0.0), 0)[None, :], inside)
        tl.store(parts + half, tl.sum(tl.where(is_query, db * b, 0.0), 0)[None, :], inside)
        tl.store(parts + 2 * half, tl.sum(tl.where(is_query, 0.0, da * a), 0)[None, :], inside)
        tl.store(parts + 3 * half, tl.sum(tl.where(is_query, 0.0, db * b), 0)[None, :], inside)
        da *= norm_weights(QUERY_WEIGHT, KEY_WEIGHT, columns, inside, is_query)
        db *= norm_weights(QUERY_WEIGHT, KEY_WEIGHT, columns + half, inside, is_query)
        along = tl.sum(da * a + db * b, 1)[:, None] / (2 * half)
        da = (da - a * along) * inverse_rms
        db = (db - b * along) * inverse_rms
    tl.store(D_QKV + cells, da, present)
    tl.store(D_QKV + cells + half, db, present)
