"""Matrices of few bits, as `src/ops/quantized.rs` lays them out. A program has one panel of 32 outputs."""

from __future__ import annotations

import triton
import triton.language as tl
from declare import Activations, Bytes, Codes, Floats, Ints, Scales, Width, kernel
from grouped import find_tile


@triton.jit
def weights_of(
    CODES: Codes,
    SCALES: Scales,
    panel: tl.tensor,
    first: tl.tensor,
    inputs: Width,
    DEPTH: tl.constexpr,
    BITS: tl.constexpr,
) -> tl.tensor:
    """`[DEPTH, 32]` in fp32, from the input `first` on. The panel is counted through all matrices."""
    groups = tl.cdiv(inputs, 32)
    columns = tl.arange(0, 32)[None, :]
    line = first // 32 * BITS + tl.arange(0, DEPTH // 32 * BITS)[:, None]
    words = tl.load(CODES + (panel * groups * BITS + line) * 32 + columns, line < groups * BITS, 0)
    above = 32 - BITS - BITS * tl.arange(0, 32 // BITS)
    codes = (words[:, None, :] << above[None, :, None]) >> (32 - BITS)
    group = first // 32 + tl.arange(0, DEPTH // 32)[:, None]
    scales = tl.load(SCALES + (panel * groups + group) * 32 + columns, group < groups, 0.0).to(tl.float32)
    return tl.reshape(tl.reshape(codes, [DEPTH // 32, 32, 32]).to(tl.float32) * scales[:, None, :], [DEPTH, 32])


@kernel(in_fp32={"DEPTH": 32}, ROWS=[32], DEPTH=[256], BITS=(4, 8), GROUPS=(1, 256))
@triton.jit
def quantized_product(
    X: Activations,
    CODES: Codes,
    SCALES: Scales,
    BIAS: Activations,
    ENDS: Ints,
    OUT: Activations,
    rows: int,
    matrices: int,
    has_bias: int,
    inputs: Width,
    outputs: Width,
    ROWS: tl.constexpr,
    DEPTH: tl.constexpr,
    BITS: tl.constexpr,
    GROUPS: tl.constexpr,
) -> None:
    """Grid: tiles of rows, panels. If GROUPS is above 1, ENDS says where each matrix's rows end. A result is summed in
    one order, so a row has the same bits in any batch."""
    if GROUPS == 1:
        matrix, place, start, end = tl.program_id(0) * 0, tl.program_id(0), 0, rows
    else:
        matrix, place = find_tile(ENDS, tl.program_id(0), matrices, ROWS, GROUPS)
        start = tl.load(ENDS + matrix - 1, (matrix > 0) & (matrix < matrices), 0)
        end = tl.load(ENDS + matrix, matrix < matrices, 0)
    if matrix < matrices:
        row = start + place.to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
        panel = matrix.to(tl.int64) * tl.num_programs(1) + tl.program_id(1)
        total = tl.zeros([ROWS, 32], tl.float32)
        for first in range(0, inputs, DEPTH):
            depth = first + tl.arange(0, DEPTH)[None, :]
            x = tl.load(X + row * inputs + depth, (row < end) & (depth < inputs), 0.0)
            weights = weights_of(CODES, SCALES, panel, first, inputs, DEPTH, BITS)
            total = tl.dot(x, weights.to(x.dtype), total, input_precision="ieee")
        columns = tl.program_id(1) * 32 + tl.arange(0, 32)[None, :]
        total += tl.load(BIAS + columns, (columns < outputs) & (has_bias != 0), 0.0).to(tl.float32)
        tl.store(OUT + row * outputs + columns, total, (row < end) & (columns < outputs))


@kernel(DEPTH=[128], BITS=(4, 8))
@triton.jit
def widen(
    CODES: Codes, SCALES: Scales, OUT: Activations, outputs: int, inputs: Width, DEPTH: tl.constexpr, BITS: tl.constexpr
) -> None:
    """Grid: the panels of all matrices, stretches of inputs. OUT is `[matrices, outputs, inputs]`."""
    panel = tl.program_id(0).to(tl.int64)
    panels = tl.cdiv(outputs, 32)
    first = tl.program_id(1) * DEPTH
    output = panel % panels * 32 + tl.arange(0, 32)[None, :]
    depth = first + tl.arange(0, DEPTH)[:, None]
    cells = OUT + (panel // panels * outputs + output) * inputs + depth
    tl.store(cells, weights_of(CODES, SCALES, panel, first, inputs, DEPTH, BITS), (output < outputs) & (depth < inputs))


@kernel(lambda _: 8, BLOCK=[4096])
@triton.jit
def round_to_fp8(X: Activations, OUT: Bytes, ROW_SCALES: Floats, width: Width, BLOCK: tl.constexpr) -> None:
    """Grid: rows. The bits of e4m3 are put together here, since PTX for Ampere has no such type."""
    row = tl.program_id(0).to(tl.int64)
    largest = tl.full([BLOCK], 1e-20, tl.float32)
    for first in range(0, width, BLOCK):
        columns = first + tl.arange(0, BLOCK)
        largest = tl.maximum(largest, tl.abs(tl.load(X + row * width + columns, columns < width, 0.0).to(tl.float32)))
    scale = tl.max(largest) / 448.0
    tl.store(ROW_SCALES + row, scale)
    for first in range(0, width, BLOCK):
        columns = first + tl.arange(0, BLOCK)
        x = tl.load(X + row * width + columns, columns < width, 0.0).to(tl.float32) / scale
        size = tl.minimum(tl.abs(x), 448.0)
        bits = size.to(tl.int32, bitcast=True)
        normal = ((bits + 0x7FFFF + ((bits >> 20) & 1)) >> 20) - (120 << 3)
        # At 2^14, a step of fp32 is a step of e4m3's smallest numbers.
        small = (size + 16384.0).to(tl.int32, bitcast=True) & 15
        code = tl.where(size < 0.015625, small, normal) | tl.where(x < 0, 128, 0)
        tl.store(OUT + row * width + columns, tl.where(tl.abs(x) < 1000.0, code, 127).to(tl.uint8), columns < width)
