//! The inner loop of a [quantized product](super::quantized), once for each instruction set.
#![allow(clippy::needless_range_loop)]

use super::simd::{Vector, prefetch};
use crate::ops::quantized;
use crate::runtime::instructions::Isa;

const PANEL: usize = quantized::PANEL as usize;
/// The words that a row has for each group.
const PAIRS: usize = quantized::GROUP as usize / 2;
/// Codes are asked for this many bytes before they are read.
const AHEAD: usize = 4096;

/// Lanes that hold an int32 each, or a pair of int16.
///
/// # Safety
/// As for [`Vector`].
trait Integers: Vector {
    /// Of each half of each word, the signed code of so many `bits` that ends `above` bits below its top.
    unsafe fn codes(self, above: usize, bits: usize) -> Self;
    /// Adds the products of both halves of each pair.
    unsafe fn add_integer_products(self, a: Self, b: Self) -> Self;
    unsafe fn to_floats(self) -> Self;
    unsafe fn load_bf16(from: *const u16) -> Self;
}

/// Some rows, end to end, and a panel.
#[derive(Clone, Copy)]
pub struct Tile<'a> {
    pub pairs: &'a [f32],
    pub codes: &'a [f32],
    pub scales: &'a [u16],
}

/// Those of one instruction set, for codes of 4 bits and of 8.
#[derive(Clone, Copy)]
pub struct Tiles([unsafe fn(Tile, &mut [f32]); 2]);

/// For tiles of each of these heights, from the highest, compiled under `$attribute`.
macro_rules! tiles {
    ($vector:ty, [$($rows:literal),+] $(, #[$attribute:meta])?) => {{
        $(#[$attribute])?
        unsafe fn compiled<const BITS: usize>(mut rest: Tile, mut sums: &mut [f32]) {
            $(while let Some(own) = sums.split_off_mut(..$rows * PANEL) {
                // SAFETY: passed on to the caller.
                unsafe { tile::<$vector, $rows, BITS>(rest, own) };
                rest.pairs = &rest.pairs[$rows * PAIRS * rest.scales.len() / PANEL..];
            })+
        }
        Tiles([compiled::<4>, compiled::<8>])
    }};
}

impl Tiles {
    pub fn new(isa: Isa) -> Self {
        #[cfg(target_arch = "x86_64")]
        use std::arch::x86_64::{__m256, __m512};
        match isa {
            #[cfg(target_arch = "x86_64")]
            isa if isa >= Isa::Avx512 && is_x86_feature_detected!("avx512vnni") => {
                tiles!(__m512, [8, 4, 2, 1], #[target_feature(enable = "avx512f,avx512bw,avx512vnni")])
            }
            #[cfg(target_arch = "x86_64")]
            isa if isa >= Isa::Avx2 => tiles!(__m256, [4, 2, 1], #[target_feature(enable = "avx2,fma")]),
            #[cfg(target_arch = "aarch64")]
            Isa::Neon => tiles!(std::arch::aarch64::float32x4_t, [4, 2, 1]),
            _ => tiles!([f32; 4], [4, 1]),
        }
    }

    /// Sets `sums`, which has a panel's width for each row.
    #[inline(always)]
    pub fn multiply(self, bits: usize, tile: Tile, sums: &mut [f32]) {
        let groups = tile.scales.len() / PANEL;
        assert!(tile.codes.len() == groups * bits * PANEL && tile.pairs.len() == sums.len() / PANEL * groups * PAIRS);
        // SAFETY: `new` checked the processor, and the assertion the lengths.
        unsafe { self.0[usize::from(bits == 8)](tile, sums) }
    }
}

/// # Safety
/// The processor must have `V`'s instructions, and the slices must be long enough for so many rows.
#[inline(always)]
unsafe fn tile<V: Integers, const ROWS: usize, const BITS: usize>(
    Tile { pairs, codes, scales }: Tile,
    sums: &mut [f32],
) {
    let (groups, pairs_a_line) = (scales.len() / PANEL, 16 / BITS);
    // SAFETY: passed on to the caller.
    unsafe {
        for column in (0..PANEL).step_by(2 * V::LANES) {
            let mut totals = [[V::splat(0.0); 2]; ROWS];
            for group in 0..groups {
                let mut exact = [[V::splat(0.0); 2]; ROWS];
                for line in 0..BITS {
                    let words = codes.as_ptr().add((group * BITS + line) * PANEL + column);
                    for offset in (0..8 * V::LANES).step_by(64) {
                        prefetch(words.cast::<u8>().wrapping_add(AHEAD + offset));
                    }
                    let words = [V::load(words), V::load(words.add(V::LANES))];
                    for pair in 0..pairs_a_line {
                        let above = 16 - BITS * (pair + 1);
                        let weights = [words[0].codes(above, BITS), words[1].codes(above, BITS)];
                        for row in 0..ROWS {
                            let at = (row * groups + group) * PAIRS + line * pairs_a_line + pair;
                            let inputs = V::splat(*pairs.as_ptr().add(at));
                            for half in 0..2 {
                                exact[row][half] = exact[row][half].add_integer_products(inputs, weights[half]);
                            }
                        }
                    }
                }
                for half in 0..2 {
                    let scale = V::load_bf16(scales.as_ptr().add(group * PANEL + column + half * V::LANES));
                    for row in 0..ROWS {
                        totals[row][half] = totals[row][half].add_product(exact[row][half].to_floats(), scale);
                    }
                }
            }
            for row in 0..ROWS {
                for half in 0..2 {
                    totals[row][half].store(sums.as_mut_ptr().add(row * PANEL + column + half * V::LANES));
                }
            }
        }
    }
}

/// Implements [`Integers`] from a table of expressions.
macro_rules! integers {
    ($type:ty, $(fn $name:ident $arguments:tt = $body:expr;)+) => {
        impl Integers for $type {
            $(
                #[inline(always)]
                #[allow(unused_unsafe)]
                unsafe fn $name $arguments -> Self {
                    // SAFETY: passed on to the caller.
                    unsafe { $body }
                }
            )+
        }
    };
}

fn halves(word: f32) -> [i16; 2] {
    [word.to_bits() as i16, (word.to_bits() >> 16) as i16]
}

integers! { [f32; 4],
    fn codes(self, above: usize, bits: usize) = self.map(|word| {
        let [low, high] = halves(word).map(|half| u32::from((half << above >> (16 - bits)) as u16));
        f32::from_bits(low | high << 16)
    });
    fn add_integer_products(self, a: Self, b: Self) = std::array::from_fn(|lane| {
        let [a, b] = [a, b].map(|all| halves(all[lane]).map(i32::from));
        f32::from_bits(self[lane].to_bits().wrapping_add_signed(a[0] * b[0] + a[1] * b[1]))
    });
    fn to_floats(self) = self.map(|word| word.to_bits() as i32 as f32);
    fn load_bf16(from: *const u16) = std::array::from_fn(|lane| f32::from_bits(u32::from(*from.add(lane)) << 16));
}

#[cfg(target_arch = "x86_64")]
mod x86 {
    use std::arch::x86_64::*;

    use super::Integers;

    integers! { __m256,
        fn codes(self, above: usize, bits: usize) = {
            let on_top = _mm256_sll_epi16(_mm256_castps_si256(self), _mm_cvtsi32_si128(above as i32));
            _mm256_castsi256_ps(_mm256_sra_epi16(on_top, _mm_cvtsi32_si128(16 - bits as i32)))
        };
        fn add_integer_products(self, a: Self, b: Self) = {
            let products = _mm256_madd_epi16(_mm256_castps_si256(a), _mm256_castps_si256(b));
            _mm256_castsi256_ps(_mm256_add_epi32(_mm256_castps_si256(self), products))
        };
        fn to_floats(self) = _mm256_cvtepi32_ps(_mm256_castps_si256(self));
        fn load_bf16(from: *const u16) =
            _mm256_castsi256_ps(_mm256_slli_epi32::<16>(_mm256_cvtepu16_epi32(_mm_loadu_si128(from.cast()))));
    }

    integers! { __m512,
        fn codes(self, above: usize, bits: usize) = {
            let on_top = _mm512_sll_epi16(_mm512_castps_si512(self), _mm_cvtsi32_si128(above as i32));
            _mm512_castsi512_ps(_mm512_sra_epi16(on_top, _mm_cvtsi32_si128(16 - bits as i32)))
        };
        fn add_integer_products(self, a: Self, b: Self) = _mm512_castsi512_ps(_mm512_dpwssd_epi32(
            _mm512_castps_si512(self),
            _mm512_castps_si512(a),
            _mm512_castps_si512(b),
        ));
        fn to_floats(self) = _mm512_cvtepi32_ps(_mm512_castps_si512(self));
        fn load_bf16(from: *const u16) =
            _mm512_castsi512_ps(_mm512_slli_epi32::<16>(_mm512_cvtepu16_epi32(_mm256_loadu_si256(from.cast()))));
    }
}

#[cfg(target_arch = "aarch64")]
mod arm {
    use std::arch::aarch64::*;

    use super::Integers;

    integers! { float32x4_t,
        fn codes(self, above: usize, bits: usize) = {
            let on_top = vshlq_s16(vreinterpretq_s16_f32(self), vdupq_n_s16(above as i16));
            vreinterpretq_f32_s16(vshlq_s16(on_top, vdupq_n_s16(bits as i16 - 16)))
        };
        fn add_integer_products(self, a: Self, b: Self) = {
            let (a, b) = (vreinterpretq_s16_f32(a), vreinterpretq_s16_f32(b));
            let products = vpaddq_s32(vmull_s16(vget_low_s16(a), vget_low_s16(b)), vmull_high_s16(a, b));
            vreinterpretq_f32_s32(vaddq_s32(vreinterpretq_s32_f32(self), products))
        };
        fn to_floats(self) = vcvtq_f32_s32(vreinterpretq_s32_f32(self));
        fn load_bf16(from: *const u16) = vreinterpretq_f32_u32(vshll_n_u16::<16>(vld1_u16(from)));
    }
}
