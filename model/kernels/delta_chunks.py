"""The gated delta rule over packed sequences, a chunk of tokens at a time.

A chunk starts with the state S. `g` is the running sum of its tokens' log-decays, `b` their strengths, and
`D[i, j] = exp(g[i] - g[j])` what is left of token j at a later token i. Then:

    A = b (K K^T * D), below the diagonal     how each token's write depends on the earlier ones
    U = (I + A)^-1 b (V - exp(g) K S)         what each token writes: its *news*
    O = exp(g) Q S + (Q K^T * D) U            what each one recalls
    S' = exp(g[last]) S + (exp(g[last] - g) K)^T U

What needs no S is found for all chunks at once. Only the states are then passed along each sequence.

STARTS lists each chunk's first row, and then the last one's end. Sequences go a generation at a time: first prompts,
then those that follow a prompt, and so on. A row of SPANS is a sequence: its first chunk, the end of its chunks, and
the start and the end of its rows in LINKED, which is what the last launch left. Going forward a sequence is linked to
the one that it follows, and going back to all that follow it.
"""

from __future__ import annotations

import triton
import triton.language as tl
from declare import Activations, Constants, Floats, Longs, Width, kernel
from delta_heads import SIZES, convolved_width, head_columns, softplus

IN_FP32 = {"CHUNK": 16}


def chunk_warps(constants: Constants) -> int:
    return 8 if constants["SIZE"] > 32 else 4


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, LIKE: Activations) -> tl.tensor:
    """With operands in the model's type, and sums in fp32."""
    return tl.dot(a.to(LIKE.dtype.element_ty), b.to(LIKE.dtype.element_ty), input_precision="ieee")


@triton.jit
def chunk_rows(STARTS: Longs, chunk: tl.tensor, CHUNK: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Its rows, and which of them exist. The others are read as zeros, which change nothing."""
    row = tl.load(STARTS + chunk) + tl.arange(0, CHUNK)
    return row, row < tl.load(STARTS + chunk + 1)


@triton.jit
def load_tile(
    FIRST: Activations, row: tl.tensor, exists: tl.tensor, stride: Width, columns: tl.tensor, size: Width
) -> tl.tensor:
    return tl.load(FIRST + row[:, None] * stride + columns[None, :], exists[:, None] & (columns < size)[None, :], 0.0)


@triton.jit
def store_tile(
    FIRST: Activations,
    tile: tl.tensor,
    row: tl.tensor,
    exists: tl.tensor,
    stride: Width,
    columns: tl.tensor,
    size: Width,
) -> None:
    tl.store(FIRST + row[:, None] * stride + columns[None, :], tile, exists[:, None] & (columns < size)[None, :])


@triton.jit
def square_cells(index: tl.tensor, CHUNK: tl.constexpr) -> tl.tensor:
    return index * CHUNK * CHUNK + tl.arange(0, CHUNK)[:, None] * CHUNK + tl.arange(0, CHUNK)[None, :]


@triton.jit
def load_rates(RATES: Floats, index: tl.tensor, CHUNK: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """`g`, its last value, and `b`."""
    own = RATES + index * 2 * CHUNK
    return tl.load(own + tl.arange(0, CHUNK)), tl.load(own + CHUNK - 1), tl.load(own + CHUNK + tl.arange(0, CHUNK))


@triton.jit
def fading(log_kept: tl.tensor, CHUNK: tl.constexpr) -> tl.tensor:
    """D, with zeros above the diagonal."""
    is_earlier = tl.arange(0, CHUNK)[:, None] >= tl.arange(0, CHUNK)[None, :]
    return tl.where(is_earlier, tl.exp(tl.minimum(log_kept[:, None] - log_kept[None, :], 0.0)), 0.0)


@triton.jit
def linked_sum(
    LINKED: Floats, SPAN: Longs, cells: tl.tensor, inside: tl.tensor, stride: Width, is_linked: int
) -> tl.tensor:
    total = tl.zeros(cells.shape, tl.float32)
    if is_linked != 0:
        for link in range(tl.load(SPAN + 2), tl.load(SPAN + 3)):
            total += tl.load(LINKED + link * stride + cells, inside, 0.0)
    return total


@kernel(chunk_warps, stages=1, in_fp32=IN_FP32, CHUNK=[64], SIZE=SIZES)
@triton.jit
def solve_chunks(
    CONVOLVED: Activations,
    PROJECTED: Activations,
    LOG_RATE: Activations,
    DECAY_BIAS: Activations,
    STARTS: Longs,
    RATES: Floats,
    INVERSES: Activations,
    SCORES: Activations,
    key_heads: int,
    heads: int,
    key_size: Width,
    value_size: Width,
    width: Width,
    CHUNK: tl.constexpr,
    SIZE: tl.constexpr,
) -> None:
    """Grid: chunks, value heads. Fills RATES with `g` and `b`, INVERSES with `(I + A)^-1`, and SCORES with
    `Q K^T * D`."""
    head = tl.program_id(1)
    index = tl.program_id(0).to(tl.int64) * heads + head
    row, exists = chunk_rows(STARTS, tl.program_id(0), CHUNK)
    stride = convolved_width(key_heads, heads, key_size, value_size)
    rates = PROJECTED + row * width + stride + heads * value_size + head
    strength = tl.where(exists, tl.sigmoid(tl.load(rates, exists, 0.0).to(tl.float32)), 0.0)
    decay = tl.load(rates + heads, exists, 0.0).to(tl.float32) + tl.load(DECAY_BIAS + head).to(tl.float32)
    log_kept = tl.cumsum(tl.where(exists, -tl.exp(tl.load(LOG_RATE + head).to(tl.float32)) * softplus(decay), 0.0), 0)
    tl.store(RATES + index * 2 * CHUNK + tl.arange(0, CHUNK), log_kept)
    tl.store(RATES + index * 2 * CHUNK + CHUNK + tl.arange(0, CHUNK), strength)

    queries_at, keys_at, _ = head_columns(head, key_heads, heads, key_size, value_size)
    queries = load_tile(CONVOLVED + queries_at, row, exists, stride, tl.arange(0, SIZE), key_size)
    keys = load_tile(CONVOLVED + keys_at, row, exists, stride, tl.arange(0, SIZE), key_size)
    left = fading(log_kept, CHUNK)
    tl.store(SCORES + square_cells(index, CHUNK), dot(queries, tl.trans(keys), SCORES) * left)
    system = dot(keys, tl.trans(keys), SCORES) * left * strength[:, None]

    # From the inverses T of the blocks on the diagonal, those of blocks twice as large are T - T C T, where C has the
    # corners between them. Unlike a series in the powers of A, this never cancels large terms.
    PRECISION: tl.constexpr = "ieee" if SCORES.dtype.element_ty == tl.float32 else "tf32"
    apart = tl.arange(0, CHUNK)[:, None] ^ tl.arange(0, CHUNK)[None, :]
    inverse = tl.where(apart == 0, 1.0, tl.where(apart == 1, -system, 0.0))
    for level in tl.static_range(1, 6):
        if (1 << level) < CHUNK:
            corners = tl.where(apart >> level == 1, system, 0.0)
            inverse -= tl.dot(tl.dot(inverse, corners, input_precision=PRECISION), inverse, input_precision=PRECISION)
    tl.store(INVERSES + square_cells(index, CHUNK), inverse)


@kernel(chunk_warps, stages=1, in_fp32=IN_FP32, CHUNK=[64], SIZE=SIZES, VALUES=[32])
@triton.jit
def scan_chunks(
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
    RECALLED: Activations,
    NEWS: Activations,
    STATES: Activations,
    keeps: int,
    key_heads: int,
    heads: int,
    key_size: Width,
    value_size: Width,
    CHUNK: tl.constexpr,
    SIZE: tl.constexpr,
    VALUES: tl.constexpr,
) -> None:
    """Grid: sequences, value heads, blocks of values. Each starts from its linked state, or from zeros, and `leaves`
    its last in LEFT. For a backward pass it `keeps` U in NEWS and each S in STATES."""
    span = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1)
    stride = convolved_width(key_heads, heads, key_size, value_size)
    queries_at, keys_at, values_at = head_columns(head, key_heads, heads, key_size, value_size)
    key_columns = tl.arange(0, SIZE)
    columns = tl.program_id(2) * VALUES + tl.arange(0, VALUES)
    cells = (head * key_size + key_columns[:, None]) * value_size + columns[None, :]
    in_state = (key_columns < key_size)[:, None] & (columns < value_size)[None, :]
    state_stride = heads * key_size * value_size

    state = linked_sum(LINKED, SPANS + 4 * span, cells, in_state, state_stride, is_linked)
    for chunk in range(tl.load(SPANS + 4 * span), tl.load(SPANS + 4 * span + 1)):
        row, exists = chunk_rows(STARTS, chunk, CHUNK)
        log_kept, at_end, strength = load_rates(RATES, chunk * heads + head, CHUNK)
        square = square_cells(chunk * heads + head, CHUNK)
        queries = load_tile(CONVOLVED + queries_at, row, exists, stride, key_columns, key_size)
        keys = load_tile(CONVOLVED + keys_at, row, exists, stride, key_columns, key_size)
        values = load_tile(CONVOLVED + values_at, row, exists, stride, columns, value_size).to(tl.float32)

        kept = tl.exp(log_kept)[:, None]
        news = dot(tl.load(INVERSES + square), strength[:, None] * (values - kept * dot(keys, state, NEWS)), NEWS)
        recalled = kept * dot(queries, state, NEWS) + dot(tl.load(SCORES + square), news, NEWS)
        store_tile(RECALLED + head * value_size, recalled, row, exists, heads * value_size, columns, value_size)
        if keeps != 0:
            store_tile(NEWS + head * value_size, news, row, exists, heads * value_size, columns, value_size)
            tl.store(STATES + chunk * state_stride + cells, state, in_state)
        state = tl.exp(at_end) * state + dot(tl.trans(keys), news * tl.exp(at_end - log_kept)[:, None], NEWS)
    tl.store(LEFT + span * state_stride + cells, state, in_state & (leaves != 0))
