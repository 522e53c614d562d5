//! The inner loop of the bf16 products: a few rows times a panel, summed in registers.

/// A *panel* is this many columns of the right operand, stored for each *pair* of its rows in turn as 32-bit
/// words that hold both rows' values.
pub const PANEL: usize = 64;
/// The rows whose sums fit in registers.
pub const TILE: usize = 6;

/// Adds to `sums` `[rows, PANEL]` the product of `left` and `panel`. `steps` are `left`'s, between rows and pairs.
#[cfg(target_arch = "x86_64")]
pub fn multiply(left: &[f32], steps: [usize; 2], panel: &[f32], sums: &mut [f32]) {
    use std::arch::x86_64::*;
    use std::mem::transmute;

    use crate::runtime::{cpu_has_avx512, cpu_has_bf16};

    /// Defines a tile that makes one pass over each pair for each `$prepare`, which turns words into operands.
    macro_rules! tile {
        ($name:ident, $features:literal, $add_product:expr, $($prepare:expr),+) => {
            /// # Safety
            /// `left` must hold every pair of `R` rows.
            #[target_feature(enable = $features)]
            unsafe fn $name<const R: usize>(left: *const f32, steps: [usize; 2], panel: &[f32], sums: &mut [f32], ahead: *const f32) {
                let sums = &mut sums.as_chunks_mut::<PANEL>().0[..R];
                // SAFETY: vectors of one size convert freely, and the caller vouches for `left`.
                unsafe {
                    let mut totals: [[__m512; 4]; R] = std::array::from_fn(|row| transmute(sums[row]));
                    for (pair, words) in panel.as_chunks::<PANEL>().0.iter().enumerate() {
                        _mm_prefetch::<_MM_HINT_T1>(ahead.wrapping_add(16 * pair).cast());
                        $(
                            // Reading again for each pass keeps the compiler from running out of registers.
                            std::arch::asm!("", options(nostack, preserves_flags));
                            let [a, b, c, d] = transmute::<[f32; PANEL], [__m512i; 4]>(*words);
                            let right = [$prepare(a), $prepare(b), $prepare(c), $prepare(d)];
                            for (row, totals) in totals.iter_mut().enumerate() {
                                let left = $prepare(_mm512_set1_epi32(*left.add(row * steps[0] + pair * steps[1]).cast()));
                                for (total, right) in totals.iter_mut().zip(right) {
                                    *total = $add_product(*total, left, right);
                                }
                            }
                        )+
                    }
                    for (sums, totals) in sums.iter_mut().zip(totals) {
                        *sums = transmute::<[__m512; 4], [f32; PANEL]>(totals);
                    }
                }
            }
        };
    }
    tile!(native, "avx512f,avx512bf16", _mm512_dpbf16_ps, transmute::<__m512i, __m512bh>);
    // Without that instruction, each half of a word is widened to fp32, in the order that it would take them.
    tile!(
        widened,
        "avx512f",
        |total, left, right| _mm512_fmadd_ps(left, right, total),
        |words| _mm512_castsi512_ps(_mm512_and_si512(words, _mm512_set1_epi32(-0x1_0000))),
        |words| _mm512_castsi512_ps(_mm512_slli_epi32::<16>(words))
    );

    let (rows, pairs) = (sums.len() / PANEL, panel.len() / PANEL);
    assert!(cpu_has_avx512() && (rows - 1) * steps[0] + (pairs - 1) * steps[1] < left.len());
    let tiles = match cpu_has_bf16() {
        true => [native::<1>, native::<2>, native::<3>, native::<4>, native::<5>, native::<6>],
        false => [widened::<1>, widened::<2>, widened::<3>, widened::<4>, widened::<5>, widened::<6>],
    };
    for (index, sums) in sums.chunks_mut(TILE * PANEL).enumerate() {
        // Each of the first four tiles fetches a quarter of what follows this panel in memory.
        let ahead = panel.as_ptr().wrapping_add(if index < 4 { panel.len() + index * panel.len() / 4 } else { 0 });
        // SAFETY: the assertion checked the processor, and the last word that is read from `left`.
        unsafe { tiles[sums.len() / PANEL - 1](left[index * TILE * steps[0]..].as_ptr(), steps, panel, sums, ahead) };
    }
}

#[cfg(not(target_arch = "x86_64"))]
pub fn multiply(_: &[f32], _: [usize; 2], _: &[f32], _: &mut [f32]) {
    unreachable!("no weight suits these kernels on this processor");
}
