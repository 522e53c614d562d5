//! The small vector type that the inner loops are written over, once for each instruction set.

/// Lanes of 32-bit words. A word holds an fp32 value or a *pair* of bf16 ones, of which the first is the low half.
///
/// # Safety
/// Every method needs the processor to have the type's instructions, and a pointer to be valid for what it covers.
pub trait Vector: Copy {
    const LANES: usize;

    unsafe fn load(from: *const f32) -> Self;
    unsafe fn store(self, to: *mut f32);
    unsafe fn splat(word: f32) -> Self;
    unsafe fn add(self, other: Self) -> Self;
    /// `self + a * b`.
    unsafe fn add_product(self, a: Self, b: Self) -> Self;
    /// The first value of each pair, as fp32.
    unsafe fn first(self) -> Self;
    unsafe fn second(self) -> Self;

    /// The sum of each one's lanes.
    #[inline(always)]
    unsafe fn totals(vectors: [Self; 4]) -> [f32; 4] {
        let (mut totals, mut lanes) = ([0.0; 4], [0.0; 16]);
        for (total, vector) in totals.iter_mut().zip(vectors) {
            // SAFETY: no vector has more lanes.
            unsafe { vector.store(lanes.as_mut_ptr()) };
            *total = lanes[..Self::LANES].iter().sum();
        }
        totals
    }

    /// Adds the products of both values of each pair.
    #[inline(always)]
    unsafe fn add_pair_products(self, a: Self, b: Self) -> Self {
        // SAFETY: passed on to the caller.
        unsafe { self.add_product(a.first(), b.first()).add_product(a.second(), b.second()) }
    }
}

const SECOND: u32 = 0xffff_0000;

/// Asks for a cache line that will soon be read. The address need not be valid.
#[inline(always)]
pub fn prefetch(address: *const u8) {
    // SAFETY: a prefetch never faults, and every such processor has one.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T1 }>(address.cast());
        #[cfg(target_arch = "aarch64")]
        std::arch::asm!("prfm pldl2keep, [{}]", in(reg) address, options(nostack, readonly, preserves_flags));
    }
}

/// For any processor. It rounds each product, since a fused one would be a call into the C library.
impl<const N: usize> Vector for [f32; N] {
    const LANES: usize = N;

    #[inline(always)]
    unsafe fn load(from: *const f32) -> Self {
        // SAFETY: passed on to the caller.
        unsafe { from.cast::<Self>().read_unaligned() }
    }
    #[inline(always)]
    unsafe fn store(self, to: *mut f32) {
        // SAFETY: passed on to the caller.
        unsafe { *to.cast() = self }
    }
    #[inline(always)]
    unsafe fn splat(word: f32) -> Self {
        [word; N]
    }
    #[inline(always)]
    unsafe fn add(self, other: Self) -> Self {
        std::array::from_fn(|lane| self[lane] + other[lane])
    }
    #[inline(always)]
    unsafe fn add_product(self, a: Self, b: Self) -> Self {
        std::array::from_fn(|lane| self[lane] + a[lane] * b[lane])
    }
    #[inline(always)]
    unsafe fn first(self) -> Self {
        self.map(|word| f32::from_bits(word.to_bits() << 16))
    }
    #[inline(always)]
    unsafe fn second(self) -> Self {
        self.map(|word| f32::from_bits(word.to_bits() & SECOND))
    }
}

/// Implements [`Vector`] from a table of intrinsics.
macro_rules! vector {
    ($type:ty, $lanes:literal, $(fn $name:ident $arguments:tt $(-> $result:ty)? = $body:expr;)+) => {
        impl Vector for $type {
            const LANES: usize = $lanes;
            $(
                #[inline(always)]
                unsafe fn $name $arguments $(-> $result)? {
                    // SAFETY: passed on to the caller.
                    unsafe { $body }
                }
            )+
        }
    };
}

#[cfg(target_arch = "x86_64")]
mod x86 {
    use std::arch::x86_64::*;
    use std::mem::transmute;

    use super::{SECOND, Vector};

    vector! { __m256, 8,
        fn load(from: *const f32) -> Self = _mm256_loadu_ps(from);
        fn store(self, to: *mut f32) = _mm256_storeu_ps(to, self);
        fn splat(word: f32) -> Self = _mm256_set1_ps(word);
        fn add(self, other: Self) -> Self = _mm256_add_ps(self, other);
        fn add_product(self, a: Self, b: Self) -> Self = _mm256_fmadd_ps(a, b, self);
        fn first(self) -> Self = _mm256_castsi256_ps(_mm256_slli_epi32::<16>(_mm256_castps_si256(self)));
        fn second(self) -> Self = _mm256_and_ps(self, _mm256_set1_ps(f32::from_bits(SECOND)));
        fn totals(vectors: [Self; 4]) -> [f32; 4] = {
            let [a, b, c, d] = vectors;
            let halves = _mm256_hadd_ps(_mm256_hadd_ps(a, b), _mm256_hadd_ps(c, d));
            transmute::<__m128, [f32; 4]>(_mm_add_ps(_mm256_castps256_ps128(halves), _mm256_extractf128_ps::<1>(halves)))
        };
    }

    vector! { __m512, 16,
        fn load(from: *const f32) -> Self = _mm512_loadu_ps(from);
        fn store(self, to: *mut f32) = _mm512_storeu_ps(to, self);
        fn splat(word: f32) -> Self = _mm512_set1_ps(word);
        fn add(self, other: Self) -> Self = _mm512_add_ps(self, other);
        fn add_product(self, a: Self, b: Self) -> Self = _mm512_fmadd_ps(a, b, self);
        fn first(self) -> Self = _mm512_castsi512_ps(_mm512_slli_epi32::<16>(_mm512_castps_si512(self)));
        fn second(self) -> Self =
            _mm512_castsi512_ps(_mm512_and_si512(_mm512_castps_si512(self), _mm512_set1_epi32(SECOND as i32)));
        fn totals(vectors: [Self; 4]) -> [f32; 4] = {
            let [[a, b], [c, d], [e, f], [g, h]] = transmute::<[Self; 4], [[__m256; 2]; 4]>(vectors);
            __m256::totals([a.add(b), c.add(d), e.add(f), g.add(h)])
        };
        // This one needs AVX-512 BF16.
        fn add_pair_products(self, a: Self, b: Self) -> Self =
            _mm512_dpbf16_ps(self, transmute::<Self, __m512bh>(a), transmute::<Self, __m512bh>(b));
    }
}

#[cfg(target_arch = "aarch64")]
mod arm {
    use std::arch::aarch64::*;

    use super::{SECOND, Vector};

    vector! { float32x4_t, 4,
        fn load(from: *const f32) -> Self = vld1q_f32(from);
        fn store(self, to: *mut f32) = vst1q_f32(to, self);
        fn splat(word: f32) -> Self = vdupq_n_f32(word);
        fn add(self, other: Self) -> Self = vaddq_f32(self, other);
        fn add_product(self, a: Self, b: Self) -> Self = vfmaq_f32(self, a, b);
        fn first(self) -> Self = vreinterpretq_f32_u32(vshlq_n_u32::<16>(vreinterpretq_u32_f32(self)));
        fn second(self) -> Self = vreinterpretq_f32_u32(vandq_u32(vreinterpretq_u32_f32(self), vdupq_n_u32(SECOND)));
        fn totals(vectors: [Self; 4]) -> [f32; 4] = {
            let [a, b, c, d] = vectors;
            std::mem::transmute::<Self, [f32; 4]>(vpaddq_f32(vpaddq_f32(a, b), vpaddq_f32(c, d)))
        };
    }
}
