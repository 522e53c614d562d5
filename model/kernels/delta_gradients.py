"""The backward pass of `delta_chunks`, in its terms. R is `b (V - exp(g) K S)`, of which U is `(I + A)^-1 R`.

First the state's gradient is passed back along each sequence:

    dR = (I + A)^-T ((Q K^T * D)^T dO + exp(g[last] - g) K dS')
    dS = exp(g[last]) dS' + Q^T exp(g) dO - K^T b exp(g) dR

Then each chunk has its S, dS', U and dR, and all find their tokens' gradients at once.
"""

from __future__ import annotations

import triton
import triton.language as tl
from declare import Activations, Floats, Longs, Width, kernel
from delta_chunks import (
    IN_FP32,
    chunk_rows,
    chunk_warps,
    dot,
    fading,
    linked_sum,
    load_rates,
    load_tile,
    square_cells,
    store_tile,
)
from delta_heads import SIZES, convolved_width, head_columns, softplus


@kernel(chunk_warps, stages=1, in_fp32=IN_FP32, CHUNK=[64], SIZE=SIZES, VALUES=[32])
@triton.jit
def scan_chunks_backward(
    CONVOLVED: Activations,
    RATES: Floats,
    INVERSES: Activations,
    SCORES: Activations,
    STARTS: Longs,
    SPANS: Longs,
    LINKED: Floats,
    LEFT: Floats,
    is_linked: int,
    leaves: int,
    D_RECALLED: Activations,
    D_WRITTEN: Activations,
    D_STATES: Activations,
    key_heads: int,
    heads: int,
    key_size: Width,
    value_size: Width,
    CHUNK: tl.constexpr,
    SIZE: tl.constexpr,
    VALUES: tl.constexpr,
) -> None:
    """Grid: sequences, value heads, blocks of values. Each ends with the sum of its linked dS, and `leaves` its first
    in LEFT. Fills D_WRITTEN with dR, and D_STATES with each dS'."""
    span = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1)
    stride = convolved_width(key_heads, heads, key_size, value_size)
    queries_at, keys_at, _ = head_columns(head, key_heads, heads, key_size, value_size)
    key_columns = tl.arange(0, SIZE)
    columns = tl.program_id(2) * VALUES + tl.arange(0, VALUES)
    cells = (head * key_size + key_columns[:, None]) * value_size + columns[None, :]
    in_state = (key_columns < key_size)[:, None] & (columns < value_size)[None, :]
    state_stride = heads * key_size * value_size

    d_state = linked_sum(LINKED, SPANS + 4 * span, cells, in_state, state_stride, is_linked)
    end = tl.load(SPANS + 4 * span + 1)
    for done in range(end - tl.load(SPANS + 4 * span)):
        chunk = end - 1 - done
        row, exists = chunk_rows(STARTS, chunk, CHUNK)
        log_kept, at_end, strength = load_rates(RATES, chunk * heads + head, CHUNK)
        square = square_cells(chunk * heads + head, CHUNK)
        queries = load_tile(CONVOLVED + queries_at, row, exists, stride, key_columns, key_size)
        keys = load_tile(CONVOLVED + keys_at, row, exists, stride, key_columns, key_size)
        d_recalled = load_tile(D_RECALLED + head * value_size, row, exists, heads * value_size, columns, value_size)
        tl.store(D_STATES + chunk * state_stride + cells, d_state, in_state)

        d_news = dot(tl.trans(tl.load(SCORES + square)), d_recalled, SCORES)
        d_news += tl.exp(at_end - log_kept)[:, None] * dot(keys, d_state, SCORES)
        d_written = dot(tl.trans(tl.load(INVERSES + square)), d_news, SCORES)
        store_tile(D_WRITTEN + head * value_size, d_written, row, exists, heads * value_size, columns, value_size)
        kept = tl.exp(log_kept)[:, None]
        d_state = tl.exp(at_end) * d_state + dot(tl.trans(queries), kept * d_recalled.to(tl.float32), SCORES)
        d_state -= dot(tl.trans(keys), strength[:, None] * kept * d_written, SCORES)
    tl.store(LEFT + span * state_stride + cells, d_state, in_state & (leaves != 0))


@kernel(chunk_warps, stages=1, in_fp32=IN_FP32, CHUNK=[64], SIZE=SIZES, BLOCK=[32])
@triton.jit
def chunk_gradients(
    CONVOLVED: Activations,
    PROJECTED: Activations,
    LOG_RATE: Activations,
    DECAY_BIAS: Activations,
    RATES: Floats,
    STARTS: Longs,
    STATES: Activations,
    D_STATES: Activations,
    NEWS: Activations,
    D_RECALLED: Activations,
    D_WRITTEN: Activations,
    D_HEADS: Activations,
    D_PROJECTED: Activations,
    RATE_PARTS: Floats,
    key_heads: int,
    heads: int,
    key_size: Width,
    value_size: Width,
    width: Width,
    CHUNK: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Grid: chunks, value heads. Fills D_HEADS `[rows, value heads, queries and keys and values]`, the strengths' and
    the decays' columns of D_PROJECTED, and RATE_PARTS `[chunks, 2, heads]`, which has each chunk's part of the
    gradients of LOG_RATE and DECAY_BIAS."""
    chunk = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1)
    row, exists = chunk_rows(STARTS, chunk, CHUNK)
    log_kept, at_end, strength = load_rates(RATES, chunk * heads + head, CHUNK)
    stride = convolved_width(key_heads, heads, key_size, value_size)
    queries_at, keys_at, values_at = head_columns(head, key_heads, heads, key_size, value_size)
    own = head * value_size
    value_width = heads * value_size
    gradients = D_HEADS + head * (2 * key_size + value_size)
    gradients_stride = heads * (2 * key_size + value_size)

    # Within the chunk: the gradients of Q K^T and of K K^T.
    d_scores = tl.zeros([CHUNK, CHUNK], tl.float32)
    d_system = tl.zeros([CHUNK, CHUNK], tl.float32)
    d_strength = tl.zeros([CHUNK], tl.float32)
    for first in range(0, value_size, BLOCK):
        columns = first + tl.arange(0, BLOCK)
        news = load_tile(NEWS + own, row, exists, value_width, columns, value_size)
        d_recalled = load_tile(D_RECALLED + own, row, exists, value_width, columns, value_size)
        d_written = load_tile(D_WRITTEN + own, row, exists, value_width, columns, value_size).to(tl.float32)
        values = load_tile(CONVOLVED + values_at, row, exists, stride, columns, value_size).to(tl.float32)
        d_scores += dot(d_recalled, tl.trans(news), NEWS)
        d_system -= dot(d_written, tl.trans(news), NEWS)
        d_strength += tl.sum(d_written * values, 1)
        d_values = strength[:, None] * d_written
        store_tile(gradients + 2 * key_size, d_values, row, exists, gradients_stride, columns, value_size)
    queries = load_tile(CONVOLVED + queries_at, row, exists, stride, tl.arange(0, SIZE), key_size)
    keys = load_tile(CONVOLVED + keys_at, row, exists, stride, tl.arange(0, SIZE), key_size)
    left = fading(log_kept, CHUNK)
    is_below = tl.arange(0, CHUNK)[:, None] > tl.arange(0, CHUNK)[None, :]
    d_scores *= left
    d_system = tl.where(is_below, d_system * left, 0.0)
    through_system = d_system * dot(keys, tl.trans(keys), NEWS)
    d_strength += tl.sum(through_system, 1)
    # D's diagonal is 1, whatever `g` is.
    d_log_left = tl.where(is_below, d_scores * dot(queries, tl.trans(keys), NEWS), 0.0)
    d_log_left += strength[:, None] * through_system
    d_log_kept = tl.sum(d_log_left, 1) - tl.sum(d_log_left, 0)
    d_system *= strength[:, None]
    d_overlaps = (d_system + tl.trans(d_system)).to(NEWS.dtype.element_ty)
    d_products = d_scores.to(NEWS.dtype.element_ty)

    # Through the states, for a block of the keys' columns at a time.
    kept = tl.exp(log_kept)
    d_to_end = tl.zeros([CHUNK], tl.float32)
    d_at_end = tl.zeros([BLOCK], tl.float32)
    value_columns = tl.arange(0, SIZE)
    for first in range(0, key_size, BLOCK):
        columns = first + tl.arange(0, BLOCK)
        state_rows = (chunk * heads + head) * key_size + columns
        state = load_tile(STATES, state_rows, columns < key_size, value_size, value_columns, value_size)
        d_state = load_tile(D_STATES, state_rows, columns < key_size, value_size, value_columns, value_size)
        d_at_end += tl.sum(state.to(tl.float32) * d_state.to(tl.float32), 1)
        some_queries = load_tile(CONVOLVED + queries_at, row, exists, stride, columns, key_size).to(tl.float32)
        some_keys = load_tile(CONVOLVED + keys_at, row, exists, stride, columns, key_size).to(tl.float32)

        whole = load_tile(D_RECALLED + own, row, exists, value_width, value_columns, value_size)
        d_queries = kept[:, None] * dot(whole, tl.trans(state), NEWS)
        d_log_kept += tl.sum(d_queries * some_queries, 1)
        d_queries += dot(d_products, some_keys, NEWS)
        store_tile(gradients, d_queries, row, exists, gradients_stride, columns, key_size)

        whole = load_tile(D_WRITTEN + own, row, exists, value_width, value_columns, value_size)
        as_cues = -kept[:, None] * dot(whole, tl.trans(state), NEWS)
        along_keys = tl.sum(as_cues * some_keys, 1)
        d_strength += along_keys
        d_log_kept += strength * along_keys
        whole = load_tile(NEWS + own, row, exists, value_width, value_columns, value_size)
        as_written = tl.exp(at_end - log_kept)[:, None] * dot(whole, tl.trans(d_state), NEWS)
        d_to_end += tl.sum(as_written * some_keys, 1)
        d_keys = strength[:, None] * as_cues + as_written
        d_keys += dot(tl.trans(d_products), some_queries, NEWS) + dot(d_overlaps, some_keys, NEWS)
        store_tile(gradients + key_size, d_keys, row, exists, gradients_stride, columns, key_size)

    # A token's log-decay is in `g` from that token on, and in `g[last] - g` of each token before it.
    d_log_decay = tl.cumsum(d_log_kept, 0, reverse=True) + (tl.cumsum(d_to_end, 0) - d_to_end)
    d_log_decay = tl.where(exists, d_log_decay + tl.exp(at_end) * tl.sum(d_at_end), 0.0)
    rates = row * width + stride + value_width + head
    decay = tl.load(PROJECTED + rates + heads, exists, 0.0).to(tl.float32) + tl.load(DECAY_BIAS + head).to(tl.float32)
    d_softplus = -tl.exp(tl.load(LOG_RATE + head).to(tl.float32)) * d_log_decay
    d_decay = d_softplus * tl.sigmoid(decay)
    tl.store(D_PROJECTED + rates, d_strength * strength * (1.0 - strength), exists)
    tl.store(D_PROJECTED + rates + heads, d_decay, exists)
    tl.store(RATE_PARTS + chunk * 2 * heads + head, tl.sum(d_softplus * softplus(decay)))
    tl.store(RATE_PARTS + (chunk * 2 + 1) * heads + head, tl.sum(d_decay))
