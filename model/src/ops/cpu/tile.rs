//! The inner loop of every product: a *tile* of a few rows times a *panel* of a few vectors' columns, summed in
//! registers. Each result is one chain of multiply-adds in the order of the inputs, so it has the same bits in any tile.

use std::hint::black_box;
use std::marker::PhantomData;

use super::rows::Rows;
use super::simd::{Vector, prefetch};
use crate::runtime::instructions::Isa;

/// The most rows whose sums fit in registers.
pub const TILE: usize = 6;

/// What the 32-bit words of the two operands hold.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Format {
    /// An fp32 value each.
    Floats,
    /// On the left an fp32 value, and on the right a pair of bf16 ones, which are widened in registers.
    Widened,
    /// A pair each, for a processor that multiplies bf16.
    Pairs,
}

/// Words, with the steps from one row to the next and from one input to the next.
#[derive(Clone, Copy)]
pub struct Left<'a> {
    pub words: &'a [f32],
    pub rows: usize,
    pub row_step: usize,
    pub input_step: usize,
    /// If the rows come [`TILE`] at a time, the step from one tile to the next.
    pub tile_step: Option<usize>,
}

/// `lines` lines of [`Kernel::width`] words, `step` apart. A line has a word for each column.
#[derive(Clone, Copy)]
pub struct Panel<'a> {
    pub words: &'a [f32],
    pub lines: usize,
    pub step: usize,
    /// As many bytes as the panel has are fetched from here meanwhile.
    pub ahead: *const u8,
}

/// A line of [`Kernel::width`] fp32 values for each row, `step` apart.
pub struct Sums<'a> {
    values: *mut f32,
    len: usize,
    step: usize,
    /// Whether the product is added to them. Otherwise it replaces them.
    add: bool,
    owner: PhantomData<&'a mut [f32]>,
}

impl<'a> Sums<'a> {
    #[inline(always)]
    pub fn in_buffer(values: &'a mut [f32], step: usize, add: bool) -> Self {
        Self { values: values.as_mut_ptr(), len: values.len(), step, add, owner: PhantomData }
    }

    /// Cells of an fp32 matrix that are this task's own, and a whole panel wide.
    #[inline(always)]
    pub fn in_matrix(cells: Rows<'a>, add: bool) -> Self {
        assert!(!cells.is_bf16());
        let (values, step) = (cells.address(0, 0).cast_mut().cast(), cells.stride());
        Self { values, len: (cells.count - 1) * step + cells.width, step, add, owner: PhantomData }
    }
}

/// The same, for one tile and with no lengths.
struct Work {
    left: *const f32,
    row_step: usize,
    input_step: usize,
    right: *const f32,
    lines: usize,
    line_step: usize,
    sums: *mut f32,
    sums_step: usize,
    add: bool,
    ahead: *const u8,
    ahead_step: usize,
}

/// The tiles of one instruction set and format.
#[derive(Clone, Copy)]
pub struct Kernel {
    pub format: Format,
    /// The columns of a panel.
    pub width: usize,
    /// By their number of rows, less one.
    tiles: [unsafe fn(&Work); TILE],
}

/// A kernel whose panels are `$vectors` wide, compiled under `$attribute`.
macro_rules! kernel {
    ($format:expr, $vector:ty, $vectors:literal $(, #[$attribute:meta])?) => {{
        $(#[$attribute])?
        unsafe fn compiled<const ROWS: usize>(work: &Work) {
            // SAFETY: passed on to the caller.
            unsafe { tile::<$vector, ROWS, $vectors>($format, work) }
        }
        let tiles = [compiled::<1>, compiled::<2>, compiled::<3>, compiled::<4>, compiled::<5>, compiled::<6>];
        Kernel { format: $format, width: <$vector>::LANES * $vectors, tiles }
    }};
}

impl Kernel {
    /// Without bf16 arithmetic, [`Format::Pairs`] becomes [`Format::Widened`]. Panels are as wide in every format.
    pub fn new(isa: Isa, format: Format) -> Self {
        macro_rules! floats_or_widened {
            ($($arguments:tt)+) => {
                match format {
                    Format::Floats => kernel!(Format::Floats, $($arguments)+),
                    Format::Widened | Format::Pairs => kernel!(Format::Widened, $($arguments)+),
                }
            };
        }
        #[cfg(target_arch = "x86_64")]
        use std::arch::x86_64::{__m256, __m512};
        assert!(Isa::at_hand().any(|own| own == isa));
        match isa {
            Isa::Plain => floats_or_widened!([f32; 4], 2),
            #[cfg(target_arch = "aarch64")]
            Isa::Neon => floats_or_widened!(std::arch::aarch64::float32x4_t, 4),
            #[cfg(target_arch = "x86_64")]
            Isa::Avx2 => floats_or_widened!(__m256, 2, #[target_feature(enable = "avx2,fma")]),
            #[cfg(target_arch = "x86_64")]
            Isa::Avx512Bf16 if format == Format::Pairs => {
                kernel!(Format::Pairs, __m512, 4, #[target_feature(enable = "avx512f,avx512bf16")])
            }
            #[cfg(target_arch = "x86_64")]
            Isa::Avx512 | Isa::Avx512Bf16 => floats_or_widened!(__m512, 4, #[target_feature(enable = "avx512f")]),
        }
    }

    /// AVX-512's shapes and formats in plain loops, so that all around its intrinsics is tested on any processor.
    #[cfg(test)]
    pub fn like_avx512(format: Format) -> Self {
        match format {
            Format::Floats => kernel!(Format::Floats, [f32; 16], 4),
            Format::Widened => kernel!(Format::Widened, [f32; 16], 4),
            Format::Pairs => kernel!(Format::Pairs, [f32; 16], 4),
        }
    }

    /// Multiplies all rows of `left` by a panel.
    #[inline(always)]
    pub fn multiply(&self, left: Left, panel: Panel, sums: Sums) {
        let inputs = if self.format == Format::Widened { 2 * panel.lines } else { panel.lines };
        assert!(left.rows > 0 && panel.lines > 0);
        let count = left.rows.div_ceil(TILE);
        let last_row = match left.tile_step {
            Some(step) => (count - 1) * step + (TILE - 1) * left.row_step,
            None => (left.rows - 1) * left.row_step,
        };
        assert!(last_row + (inputs - 1) * left.input_step < left.words.len());
        assert!((panel.lines - 1) * panel.step + self.width <= panel.words.len());
        assert!((left.rows - 1) * sums.step + self.width <= sums.len);
        // Tiles of like heights, since a low one waits for its own results.
        let (height, higher) = (left.rows / count, left.rows % count);
        let mut work = Work {
            left: left.words.as_ptr(),
            row_step: left.row_step,
            input_step: left.input_step,
            right: panel.words.as_ptr(),
            lines: panel.lines,
            line_step: panel.step,
            sums: sums.values,
            sums_step: sums.step,
            add: sums.add,
            ahead: panel.ahead,
            // The tiles share the fetching, at no more than a cache line at a time.
            ahead_step: (self.width * size_of::<f32>()).div_ceil(count).min(64),
        };
        for index in 0..count {
            let rows = match left.tile_step {
                Some(_) => TILE.min(left.rows - index * TILE),
                None => height + usize::from(index < higher),
            };
            // SAFETY: `new` checked the processor, and the assertions the last word of each operand.
            unsafe { self.tiles[rows - 1](&work) };
            work.left = work.left.wrapping_add(left.tile_step.unwrap_or(rows * work.row_step));
            work.sums = work.sums.wrapping_add(rows * work.sums_step);
            work.ahead = work.ahead.wrapping_add(work.lines * work.ahead_step);
        }
    }
}

/// # Safety
/// The processor must have `V`'s instructions, and `work` must be valid for a tile of this shape.
#[inline(always)]
#[allow(clippy::needless_range_loop)]
unsafe fn tile<V: Vector, const ROWS: usize, const VECTORS: usize>(format: Format, work: &Work) {
    let &Work { input_step, mut right, line_step, mut ahead, ahead_step, .. } = work;
    // Hidden from the compiler, which would otherwise work out each row's address from the one before, every time.
    let left: [*const f32; ROWS] = std::array::from_fn(|row| black_box(work.left.wrapping_add(row * work.row_step)));
    let mut at = 0;
    // SAFETY: passed on to the caller.
    unsafe {
        // They may lie anywhere in memory, and have the whole loop in which to arrive.
        for row in 0..ROWS {
            for line in 0..(VECTORS * V::LANES).div_ceil(16) {
                prefetch(work.sums.wrapping_add(row * work.sums_step + 16 * line).cast());
            }
        }
        let mut totals = [[V::splat(0.0); VECTORS]; ROWS];
        for _ in 0..work.lines {
            prefetch(ahead);
            for half in 0..if format == Format::Widened { 2 } else { 1 } {
                if format == Format::Widened {
                    // Reading again for each half keeps the compiler from running out of registers.
                    std::arch::asm!("", options(nostack, preserves_flags));
                }
                let mut columns = [V::splat(0.0); VECTORS];
                for vector in 0..VECTORS {
                    let words = V::load(right.add(vector * V::LANES));
                    columns[vector] = match (format, half) {
                        (Format::Widened, 0) => words.first(),
                        (Format::Widened, _) => words.second(),
                        _ => words,
                    };
                }
                for row in 0..ROWS {
                    let input = V::splat(*left[row].add(at));
                    for vector in 0..VECTORS {
                        totals[row][vector] = match format {
                            Format::Pairs => totals[row][vector].add_pair_products(input, columns[vector]),
                            _ => totals[row][vector].add_product(input, columns[vector]),
                        };
                    }
                }
                at += input_step;
            }
            right = right.wrapping_add(line_step);
            ahead = ahead.wrapping_add(ahead_step);
        }
        for row in 0..ROWS {
            for vector in 0..VECTORS {
                let (total, place) = (totals[row][vector], work.sums.add(row * work.sums_step + vector * V::LANES));
                (if work.add { total.add(V::load(place)) } else { total }).store(place);
            }
        }
    }
}
