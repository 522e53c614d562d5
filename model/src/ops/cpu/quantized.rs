//! Rounds matrices to [integers](crate::ops::quantized), widens them again, and multiplies by them.
//!
//! A product makes each row of its left side 16-bit integers with one scale, which keeps more digits than bf16 has. A
//! group's sum is then exact, and a vector does twice the multiplications that it would in fp32.

use tch::{Kind, Tensor};

use super::integers::{Tile, Tiles};
use super::rows::{Rows, empty, floats, in_turns, parallel};
use super::vector::{map, max, zip};
use crate::ops::quantized::{self, Quantized};

const GROUP: usize = quantized::GROUP as usize;
const PANEL: usize = quantized::PANEL as usize;
/// A task takes at most so many rows through one panel.
const BLOCK: usize = 64;
/// Adding this leaves a small number's nearest integer in the low bits of the sum.
const ROUND: f32 = 12_582_912.0;

/// The codes and the scales as matrices of words and of bf16, with a row for each panel of each matrix.
fn by_panel(weight: &Quantized) -> [Tensor; 2] {
    let rows = weight.matrices() * weight.codes.size()[1];
    [weight.codes.view_dtype(Kind::Float).view([rows, -1]), weight.scales.view([rows, -1])]
}

#[inline(always)]
fn nearest(value: f32) -> u32 {
    (value + ROUND).to_bits()
}

#[inline(always)]
fn to_bf16(value: f32) -> f32 {
    f32::from_bits(value.to_bits().wrapping_add(0x7fff + (value.to_bits() >> 16 & 1)) & 0xffff_0000)
}

pub fn quantize(values: &Tensor, weight: &Quantized) {
    if weight.format.bits() == 4 { quantize_to::<4>(values, weight) } else { quantize_to::<8>(values, weight) }
}

/// A group of a panel is turned first, so that all else goes a line at a time.
fn quantize_to<const BITS: usize>(values: &Tensor, weight: &Quantized) {
    let (values, [codes, scales]) = (values.view([-1, weight.inputs]), by_panel(weight));
    let (values, codes, scales) = (Rows::new(&values), Rows::new(&codes), Rows::new(&scales));
    let (outputs, width) = (weight.outputs as usize, values.width.next_multiple_of(GROUP));
    let (panels, least) = (outputs.div_ceil(PANEL), -((1 << (BITS - 1)) as f32));
    parallel(
        codes.count,
        [PANEL * width],
        #[inline(always)]
        |panel, [rows]| {
            for (output, row) in (panel % panels * PANEL..).zip(rows.chunks_exact_mut(width)) {
                if output < outputs {
                    values.read(panel / panels * outputs + output, 0, &mut row[..values.width]);
                } else {
                    row.fill(0.0);
                }
            }
            for group in 0..width / GROUP {
                let mut turned = [[0.0; PANEL]; GROUP];
                for (column, row) in rows.chunks_exact(width).enumerate() {
                    for (line, value) in turned.iter_mut().zip(&row[group * GROUP..][..GROUP]) {
                        line[column] = *value;
                    }
                }
                let (mut lowest, mut scale) = (turned[0], turned[0]);
                for line in &turned {
                    zip(&mut lowest, line, |lowest, value| if value < lowest { value } else { lowest });
                    zip(&mut scale, line, |highest, value| if value > highest { value } else { highest });
                }
                zip(&mut scale, &lowest, |high, low| to_bf16(if high > -low { high } else { low } / least));
                scales.write(panel, group * PANEL, &scale);
                for (index, inputs) in turned.chunks_exact(32 / BITS).enumerate() {
                    let mut words = [0.0f32; PANEL];
                    for (place, line) in inputs.iter().enumerate() {
                        for ((word, value), scale) in words.iter_mut().zip(line).zip(&scale) {
                            let code = if *scale == 0.0 { 0.0 } else { (value / scale).clamp(least, -least - 1.0) };
                            let bits = (nearest(code) & ((1 << BITS) - 1)) << (place * BITS);
                            *word = f32::from_bits(word.to_bits() | bits);
                        }
                    }
                    codes.write(panel, (group * BITS + index) * PANEL, &words);
                }
            }
        },
    );
}

pub fn widen(weight: &Quantized, kind: Kind) -> Tensor {
    if weight.format.bits() == 4 { widen_from::<4>(weight, kind) } else { widen_from::<8>(weight, kind) }
}

fn widen_from<const BITS: usize>(weight: &Quantized, kind: Kind) -> Tensor {
    let [codes, scales] = by_panel(weight);
    let (codes, scales, outputs) = (Rows::new(&codes), Rows::new(&scales), weight.outputs as usize);
    let result = empty(weight.matrices() as usize * outputs, weight.inputs as usize, kind);
    let (out, panels) = (Rows::new(&result), outputs.div_ceil(PANEL));
    parallel(
        codes.count,
        [scales.width, out.width.next_multiple_of(GROUP)],
        #[inline(always)]
        |panel, [own_scales, row]| {
            scales.read(panel, 0, own_scales);
            let first = panel % panels * PANEL;
            for column in 0..PANEL.min(outputs - first) {
                let groups = codes.floats(panel).chunks_exact(BITS * PANEL).zip(own_scales.chunks_exact(PANEL));
                for (values, (lines, scales)) in row.as_chunks_mut::<GROUP>().0.iter_mut().zip(groups) {
                    let words: [i32; BITS] = std::array::from_fn(|line| lines[line * PANEL + column].to_bits() as i32);
                    for (input, value) in values.iter_mut().enumerate() {
                        let on_top = words[input * BITS / 32] << (32 - BITS - input * BITS % 32);
                        *value = (on_top >> (32 - BITS)) as f32 * scales[column];
                    }
                }
                out.write(panel / panels * outputs + first + column, 0, &row[..out.width]);
            }
        },
    );
    result.view([-1, weight.outputs, weight.inputs])
}

/// Each row as pairs of 16-bit integers, in the order in which a word of codes gives its pairs; and each row's scale.
fn to_pairs<const BITS: usize>(x: Rows) -> [Tensor; 2] {
    let width = x.width.next_multiple_of(GROUP);
    let results = [empty(x.count, width / 2, Kind::Float), empty(x.count, 1, Kind::Float)];
    let [pairs, scales] = results.each_ref().map(Rows::new);
    parallel(
        x.count,
        [width; 2],
        #[inline(always)]
        |row, [values, words]| {
            x.read(row, 0, &mut values[..x.width]);
            zip(words, values, |_, value| value.abs());
            let largest = max(words).max(1e-30);
            // A value that is not finite must reach the result.
            let is_finite = values.iter().fold(true, |all, value| all & value.is_finite());
            scales.write(row, 0, &[if is_finite { largest / 32767.0 } else { f32::NAN }]);
            let (half, stretch) = (16 / BITS, 32767.0 / largest);
            for (words, inputs) in words.chunks_exact_mut(half).zip(values.chunks_exact(2 * half)) {
                for (at, word) in words.iter_mut().enumerate() {
                    *word = f32::from_bits(
                        nearest(inputs[at] * stretch) & 0xffff | nearest(inputs[half + at] * stretch) << 16,
                    );
                }
            }
            pairs.write(row, 0, &words[..width / 2]);
        },
    );
    results
}

/// `x weight^T + bias`, for `groups` of rows that each have one of the matrices: its index, its first row, and its number
/// of rows. A row has the same bits whatever the others are.
pub fn product(
    tiles: Tiles,
    x: &Tensor,
    weight: &Quantized,
    bias: Option<&Tensor>,
    groups: &[(i64, i64, i64)],
) -> Tensor {
    /// A thread reads so many bytes of weights in a row, which lets the processor see what comes next.
    const BYTES_A_TURN: usize = 1 << 17;
    assert_eq!(x.size()[1], weight.inputs, "the operands do not match");
    let (bits, bias, outputs) = (weight.format.bits() as usize, bias.map(floats), weight.outputs as usize);
    let left = if bits == 4 { to_pairs::<4>(Rows::new(x)) } else { to_pairs::<8>(Rows::new(x)) };
    let (right, result) = (by_panel(weight), empty(x.size()[0] as usize, outputs, x.kind()));
    let [pairs, row_scales, codes, scales, out] = [&left[0], &left[1], &right[0], &right[1], &result].map(Rows::new);
    let blocks_of = |&(matrix, first, count): &(i64, i64, i64)| {
        let end = (first + count) as usize;
        (first as usize..end).step_by(BLOCK).map(move |start| (matrix as usize, start..end.min(start + BLOCK)))
    };
    let (blocks, panels) = (Vec::from_iter(groups.iter().flat_map(blocks_of)), outputs.div_ceil(PANEL));
    in_turns(
        blocks.len() * panels,
        (BYTES_A_TURN / (4 * codes.width)).max(1),
        [BLOCK * PANEL],
        #[inline(always)]
        |task, [sums]| {
            let ((matrix, rows), first) = (&blocks[task / panels], task % panels * PANEL);
            let panel = matrix * panels + task % panels;
            let tile = Tile {
                pairs: pairs.rows(rows.clone()).words().0,
                codes: codes.floats(panel),
                scales: scales.cells(panel, 0, scales.width),
            };
            tiles.multiply(bits, tile, &mut sums[..rows.len() * PANEL]);
            for (row, sums) in rows.clone().zip(sums.chunks_exact_mut(PANEL)) {
                let (sums, scale) = (&mut sums[..PANEL.min(outputs - first)], row_scales.floats(row)[0]);
                map(sums, |sum| sum * scale);
                if let Some(bias) = &bias {
                    zip(sums, &bias[first..], |sum, bias| sum + bias);
                }
                out.write(row, first, sums);
            }
        },
    );
    result
}
