"""Kernels over the vocabulary: drawing tokens, and the log-probabilities and entropies of training.

A stretch of logits is summed up in three numbers. `top` is the largest. With `d = (logit - top) / temperature`, `mass`
is the sum of `exp(d)`, and `moment` that of `d exp(d)`. The entropy is then `log(mass) - moment / mass`.
"""

from __future__ import annotations

import triton
import triton.language as tl
from declare import Activations, Floats, Longs, Width, kernel

# Stands for no logit. It has no mass at any temperature, and unlike an infinity it can be multiplied by 0.
ABSENT = tl.constexpr(-1e30)


@triton.jit
def load_logits(ROW: Activations, columns: tl.tensor, width: Width) -> tl.tensor:
    logits = tl.load(ROW + columns, columns < width, float("-inf")).to(tl.float32)
    # A NaN passes, and shows in the result.
    return tl.where(logits < ABSENT, ABSENT, logits)


@triton.jit
def inverse_temperature(DRAWS: Floats, row: tl.tensor) -> tl.tensor:
    temperature = tl.load(DRAWS + 2 * row)
    return 1.0 / tl.where(temperature == 0.0, 1.0, temperature)


@triton.jit
def invert(masses: tl.tensor, threshold: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    """The first index at which the running total reaches `threshold`. Rounding never lands it on a mass of 0."""
    index = tl.arange(0, COUNT)
    totals = tl.where(masses > 0.0, tl.cumsum(masses, 0), -1.0)
    reached = totals >= tl.minimum(tl.maximum(threshold, 0.0), tl.max(totals))
    return tl.min(tl.where(reached, index, COUNT - 1))


@kernel(lambda _: 8, BLOCK=[4096])
@triton.jit
def sum_up_blocks(LOGITS: Activations, DRAWS: Floats, SUMS: Floats, width: Width, BLOCK: tl.constexpr) -> None:
    """Grid: rows, blocks of columns. Fills SUMS `[rows, blocks, 3]` with each block's top, mass and moment."""
    row = tl.program_id(0).to(tl.int64)
    logits = load_logits(LOGITS + row * width, tl.program_id(1) * BLOCK + tl.arange(0, BLOCK), width)
    top = tl.max(logits)
    shifted = (logits - top) * inverse_temperature(DRAWS, row)
    masses = tl.exp(shifted)
    sums = SUMS + (row * tl.num_programs(1) + tl.program_id(1)) * 3
    tl.store(sums, top)
    tl.store(sums + 1, tl.sum(masses))
    tl.store(sums + 2, tl.sum(tl.where(masses > 0.0, masses * shifted, 0.0)))


@kernel(lambda _: 8, BLOCK=[4096], BLOCKS=[256])
@triton.jit
def draw(
    LOGITS: Activations,
    DRAWS: Floats,
    SUMS: Floats,
    OUT: Floats,
    width: Width,
    BLOCK: tl.constexpr,
    BLOCKS: tl.constexpr,
) -> None:
    """Grid: rows. From a temperature and a uniform number in DRAWS, finds a block and then a token in it. Fills OUT
    `[rows, 3]` with the token, its log-probability and the entropy."""
    row = tl.program_id(0).to(tl.int64)
    greedy = tl.load(DRAWS + 2 * row) == 0.0
    scale = inverse_temperature(DRAWS, row)
    count = (width + BLOCK - 1) // BLOCK
    blocks = tl.arange(0, BLOCKS)
    sums = SUMS + (row * count + blocks) * 3
    tops = tl.load(sums, blocks < count, ABSENT)
    top = tl.max(tops)
    shifts = (tops - top) * scale
    masses = tl.load(sums + 1, blocks < count, 0.0) * tl.exp(shifts)
    moments = tl.load(sums + 2, blocks < count, 0.0) * tl.exp(shifts) + tl.where(masses > 0.0, masses * shifts, 0.0)
    mass = tl.sum(masses)

    threshold = tl.load(DRAWS + 2 * row + 1) * mass
    block = tl.where(greedy, tl.min(tl.where(tops == top, blocks, count - 1)), invert(masses, threshold, BLOCKS))
    threshold -= tl.sum(tl.where(blocks < block, masses, 0.0))
    offsets = tl.arange(0, BLOCK)
    logits = load_logits(LOGITS + row * width, block * BLOCK + offsets, width)
    shifted = (logits - top) * scale
    likeliest = tl.min(tl.where(logits == top, offsets, BLOCK - 1))
    offset = tl.where(greedy, likeliest, invert(tl.exp(shifted), threshold, BLOCK))

    # Logits that are not numbers must still give a token that exists.
    tl.store(OUT + 3 * row, tl.minimum(block * BLOCK + offset, width - 1).to(tl.float32))
    tl.store(OUT + 3 * row + 1, tl.sum(tl.where(offsets == offset, shifted, 0.0)) - tl.log(mass))
    tl.store(OUT + 3 * row + 2, tl.log(mass) - tl.sum(moments) / mass)


@triton.jit
def sum_up_row(
    ROW: Activations, width: Width, scale: float, BLOCK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The top, the log of the mass, and the entropy. Each thread keeps sums of its own until the end."""
    tops = tl.full([BLOCK], ABSENT, tl.float32)
    masses = tl.zeros([BLOCK], tl.float32)
    moments = tl.zeros([BLOCK], tl.float32)
    for first in range(0, width, BLOCK):
        logits = load_logits(ROW, first + tl.arange(0, BLOCK), width)
        new_tops = tl.maximum(tops, logits)
        shifts = (tops - new_tops) * scale
        shifted = (logits - new_tops) * scale
        kept = tl.exp(shifts)
        added = tl.exp(shifted)
        moments = (moments + masses * shifts) * kept + added * shifted
        masses = masses * kept + added
        tops = new_tops
    top = tl.max(tops)
    shifts = (tops - top) * scale
    mass = tl.sum(masses * tl.exp(shifts))
    moment = tl.sum((moments + masses * shifts) * tl.exp(shifts))
    return top, tl.log(mass), tl.log(mass) - moment / mass


@kernel(lambda _: 8, BLOCK=[4096])
@triton.jit
def log_probs(
    LOGITS: Activations, TARGETS: Longs, OUT: Floats, width: Width, outputs: int, scale: float, BLOCK: tl.constexpr
) -> None:
    """Grid: rows. Fills OUT `[rows, outputs]` with the target's log-probability and, if there is room, the entropy."""
    row = tl.program_id(0).to(tl.int64)
    top, log_mass, entropy = sum_up_row(LOGITS + row * width, width, scale, BLOCK)
    chosen = tl.load(LOGITS + row * width + tl.load(TARGETS + row)).to(tl.float32)
    tl.store(OUT + row * outputs, (chosen - top) * scale - log_mass)
    tl.store(OUT + row * outputs + 1, entropy, outputs > 1)


@kernel(lambda _: 8, BLOCK=[4096])
@triton.jit
def log_probs_backward(
    LOGITS: Activations, TARGETS: Longs, DY: Floats, width: Width, outputs: int, scale: float, BLOCK: tl.constexpr
) -> None:
    """Grid: rows. Replaces LOGITS by their gradient, given that of the output of `log_probs`."""
    row = tl.program_id(0).to(tl.int64)
    top, log_mass, entropy = sum_up_row(LOGITS + row * width, width, scale, BLOCK)
    target = tl.load(TARGETS + row)
    d_log_prob = tl.load(DY + row * outputs)
    d_entropy = tl.load(DY + row * outputs + 1, outputs > 1, 0.0)
    for first in range(0, width, BLOCK):
        columns = first + tl.arange(0, BLOCK)
        log_p = (load_logits(LOGITS + row * width, columns, width) - top) * scale - log_mass
        p = tl.exp(log_p)
        gradient = d_log_prob * (tl.where(columns == target, 1.0, 0.0) - p) - d_entropy * p * (log_p + entropy)
        tl.store(LOGITS + row * width + columns, gradient * scale, columns < width)
