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
                    if block.len() > PANEL / 2 {
                        multiply::<PANEL>(panels.floats(panel), strip, ahead, block, start);
                    } else {
                        multiply::<{ PANEL / 2 }>(panels.floats(panel), strip, ahead, block, start);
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

/// Writes the products of the first `ROWS` rows of a panel with a strip of weights into `block`, from column `start`.
/// Meanwhile it fetches the weights at `ahead`.
#[inline(always)]
fn multiply<const ROWS: usize>(
    panel: &[f32],
    strip: [&[f32]; STRIP],
    ahead: *const u8,
    block: &mut [[f32; OUTPUTS]],
    start: usize,
) {
    let panel = panel.as_chunks::<PANEL>().0;
    let strip: [&[f32]; STRIP] = from_fn(|output| &strip[output][..panel.len()]);
    let mut sums = [[0f32; ROWS]; STRIP];
    for (input, x) in panel.iter().enumerate() {
        prefetch(ahead.wrapping_add(input * STRIP * size_of::<f32>()));
        for (sums, weights) in sums.iter_mut().zip(strip) {
            for (sum, x) in sums.iter_mut().zip(x) {
                *sum = x.mul_add(weights[input], *sum);
            }
        }
    }
    // Without this the compiler matches the loop above to the scattered stores below.
    let sums = std::hint::black_box(sums);
    for (row, cells) in block.iter_mut().enumerate().take(ROWS) {
        for (cell, sums) in cells[start..start + STRIP].iter_mut().zip(&sums) {
            *cell = sums[row];
        }
    }
}

#[inline(always)]
#[cfg_attr(not(target_arch = "x86_64"), allow(unused_variables))]
fn prefetch(address: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch reads nothing, and never faults.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(address.cast());
    }
}
