//! The sampler's product, for any shape and either precision. Each result is one chain of fused multiply-adds, in the
//! order of the inputs, so it has the same bits whatever the other rows, the threads and the vector width. libtorch's
//! products change their order with the number of rows.
//!
//! Vectors run across the rows of `x`, which is transposed for that. The weights are read where they lie.

use std::array::from_fn;

use tch::{Kind, Tensor};

use super::rows::{Rows, in_turns, parallel};
use super::{empty, floats};

/// The rows of `x` in a *panel*, which holds their first inputs, then their second, and so on.
const PANEL: usize = 16;
/// The outputs whose sums for a panel fit in registers.
const STRIP: usize = 6;
/// A task multiplies this many outputs by this many panels, which then stay in the second-level cache.
const OUTPUTS: usize = 8 * STRIP;
const PANELS: usize = 4;
/// Fewer multiplications than this are not worth waking another thread for.
const WORK_A_TURN: usize = 1 << 20;

/// `x weight^T + bias`.
pub fn linear(x: &Tensor, weight: &Tensor, bias: Option<&Tensor>) -> Tensor {
    let result = empty(x.size()[0] as usize, weight.size()[0] as usize, x.kind());
    let (out, weight, panels) = (Rows::new(&result), Rows::new(weight), transpose(Rows::new(x)));
    let (panels, bias, inputs) = (Rows::new(&panels), bias.map(floats), weight.width);
    let (row_blocks, output_blocks) = (panels.count.div_ceil(PANELS), out.width.div_ceil(OUTPUTS));
    in_turns(
        row_blocks * output_blocks,
        WORK_A_TURN.div_ceil(out.count.clamp(PANEL, PANELS * PANEL) * OUTPUTS * inputs),
        [STRIP * inputs, PANELS * PANEL * OUTPUTS],
        #[inline(always)]
        |task, [widened, block]| {
            let (first_panel, first_output) = (task / output_blocks * PANELS, task % output_blocks * OUTPUTS);
            let rows = first_panel * PANEL..out.count.min((first_panel + PANELS) * PANEL);
            let outputs = OUTPUTS.min(out.width - first_output);
            let block = &mut block.as_chunks_mut::<OUTPUTS>().0[..rows.len()];
            for start in (0..outputs).step_by(STRIP) {
                // A strip that runs over the edge repeats the last output.
                let mut strip = [&[][..]; STRIP];
                for (index, buffer) in widened.chunks_exact_mut(inputs).enumerate() {
                    strip[index] = weight.widened((first_output + start + index).min(out.width - 1), buffer);
                }
                let ahead = weight.address(first_output + start + STRIP);
                for (panel, block) in (first_panel..).zip(block.chunks_mut(PANEL)) {
                    let sums = multiply(panels.floats(panel).as_chunks().0, block.len(), strip, ahead);
                    for (row, cells) in block.iter_mut().enumerate() {
                        for (cell, sums) in cells[start..start + STRIP].iter_mut().zip(&sums) {
                            *cell = sums[row];
                        }
                    }
                }
            }
            for (row, sums) in rows.zip(block) {
                if let Some(bias) = &bias {
                    super::zip(&mut sums[..outputs], &bias[first_output..], |sum, bias| sum + bias);
                }
                out.write(row, first_output, &sums[..outputs]);
            }
        },
    );
    result
}

/// A row for each panel. The last is filled up with zeros.
fn transpose(x: Rows) -> Tensor {
    let result = empty(x.count.div_ceil(PANEL), PANEL * x.width, Kind::Float);
    let panels = Rows::new(&result);
    parallel(
        panels.count,
        [x.width, panels.width],
        #[inline(always)]
        |panel, [buffer, cells]| {
            let rows = PANEL.min(x.count - panel * PANEL);
            if rows < PANEL {
                cells.fill(0.0);
            }
            for row in 0..rows {
                let values = x.widened(panel * PANEL + row, buffer);
                for (cells, value) in cells.as_chunks_mut::<PANEL>().0.iter_mut().zip(values) {
                    cells[row] = *value;
                }
            }
            panels.write(panel, 0, cells);
        },
    );
    result
}

/// For each output of a strip, its product with each row of a panel.
type Sums = [[f32; PANEL]; STRIP];

/// The products of at least the first `rows` rows of a panel. Meanwhile it fetches the weights at `ahead`.
///
/// The loops are spelled out for each instruction set, since the compiler does not reliably vectorise the plain one.
#[inline(always)]
#[cfg_attr(not(target_arch = "x86_64"), allow(unused_variables))]
fn multiply(panel: &[[f32; PANEL]], rows: usize, strip: [&[f32]; STRIP], ahead: *const u8) -> Sums {
    #[cfg(target_arch = "x86_64")]
    if crate::runtime::cpu_has_fma() {
        // SAFETY: the processor has AVX2 and FMA, and AVX-512 where that is used.
        return unsafe {
            match rows > PANEL / 2 {
                true if is_x86_feature_detected!("avx512f") => x86::avx512(panel, strip, ahead),
                true => x86::avx2::<2>(panel, strip, ahead),
                false => x86::avx2::<1>(panel, strip, ahead),
            }
        };
    }
    plain(panel, strip)
}

fn plain(panel: &[[f32; PANEL]], strip: [&[f32]; STRIP]) -> Sums {
    let mut sums = [[0.0; PANEL]; STRIP];
    for (input, x) in panel.iter().enumerate() {
        for (sums, weights) in sums.iter_mut().zip(strip) {
            *sums = from_fn(|row| x[row].mul_add(weights[input], sums[row]));
        }
    }
    sums
}

#[cfg(target_arch = "x86_64")]
#[allow(clippy::needless_range_loop)]
mod x86 {
    use std::arch::x86_64::*;

    use super::{PANEL, STRIP, Sums};

    #[target_feature(enable = "avx512f")]
    pub fn avx512(panel: &[[f32; PANEL]], strip: [&[f32]; STRIP], ahead: *const u8) -> Sums {
        assert!(strip.iter().all(|weights| weights.len() >= panel.len()));
        let mut sums = [_mm512_setzero_ps(); STRIP];
        // SAFETY: each load and store covers one array of 16, and the lengths of the weights were just checked.
        unsafe {
            for (input, x) in panel.iter().enumerate() {
                _mm_prefetch::<_MM_HINT_T0>(ahead.wrapping_add(input * STRIP * size_of::<f32>()).cast());
                let x = _mm512_loadu_ps(x.as_ptr());
                for output in 0..STRIP {
                    sums[output] =
                        _mm512_fmadd_ps(x, _mm512_set1_ps(*strip[output].get_unchecked(input)), sums[output]);
                }
            }
            std::mem::transmute::<[__m512; STRIP], Sums>(sums)
        }
    }

    /// The first `VECTORS` times 8 rows.
    #[target_feature(enable = "avx2,fma")]
    pub fn avx2<const VECTORS: usize>(panel: &[[f32; PANEL]], strip: [&[f32]; STRIP], ahead: *const u8) -> Sums {
        assert!(strip.iter().all(|weights| weights.len() >= panel.len()));
        let mut sums = [[_mm256_setzero_ps(); 2]; STRIP];
        // SAFETY: each load covers half an array of 16, and the lengths of the weights were just checked.
        unsafe {
            for (input, x) in panel.iter().enumerate() {
                _mm_prefetch::<_MM_HINT_T0>(ahead.wrapping_add(input * STRIP * size_of::<f32>()).cast());
                let x = [_mm256_loadu_ps(x.as_ptr()), _mm256_loadu_ps(x[8..].as_ptr())];
                for output in 0..STRIP {
                    let weight = _mm256_set1_ps(*strip[output].get_unchecked(input));
                    for half in 0..VECTORS {
                        sums[output][half] = _mm256_fmadd_ps(x[half], weight, sums[output][half]);
                    }
                }
            }
            std::mem::transmute::<[[__m256; 2]; STRIP], Sums>(sums)
        }
    }

    #[test]
    fn every_instruction_set_at_hand_gives_the_bits_of_the_plain_loop() {
        let draw = |at: usize| stagger_common::random::Stream::new(0).normal(at as u64) as f32;
        let panel = Vec::from_iter((0..37).map(|input| std::array::from_fn(|row| draw(input * PANEL + row))));
        let weights = Vec::from_iter((1000..1000 + 37 * STRIP).map(draw));
        let strip = std::array::from_fn(|output| &weights[37 * output..]);
        let expected = super::plain(&panel, strip);
        // SAFETY: each runs only where the processor has its features.
        unsafe {
            assert!(!is_x86_feature_detected!("avx512f") || avx512(&panel, strip, std::ptr::null()) == expected);
            assert!(!crate::runtime::cpu_has_fma() || avx2::<2>(&panel, strip, std::ptr::null()) == expected);
        }
    }
}
