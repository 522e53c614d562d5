//! Arithmetic on slices, written so that the compiler vectorises it. Sums have a fixed order and nothing is fused,
//! so every instruction set gives the same bits.

const LANES: usize = 16;

/// Runs `body`, compiled for the widest vectors that this processor has. Only code inlined into it benefits, so
/// the closure and all that it calls are marked `#[inline(always)]`.
#[inline(always)]
pub fn widest(body: impl FnOnce()) {
    #[cfg(target_arch = "x86_64")]
    {
        #[target_feature(enable = "avx512f,avx512bw")]
        fn avx512(body: impl FnOnce()) {
            body()
        }
        #[target_feature(enable = "avx2,fma")]
        fn avx2(body: impl FnOnce()) {
            body()
        }
        use crate::runtime::instructions::Isa;
        match Isa::current() {
            // SAFETY: the processor has these features.
            Isa::Avx512 | Isa::Avx512Bf16 => return unsafe { avx512(body) },
            // SAFETY: as above.
            Isa::Avx2 => return unsafe { avx2(body) },
            Isa::Plain => {}
        }
    }
    body()
}

/// Replaces each `x` by `e^exponent(x)`, to two units in the last place; by 0 where the exponent is below -87.
#[inline(always)]
pub fn exp(values: &mut [f32], exponent: impl Fn(f32) -> f32) {
    // Adding this leaves the nearest integer in the low bits.
    const ROUND: f32 = 12_582_912.0;
    const SERIES: [f32; 7] = [1.0 / 720.0, 1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5, 1.0, 1.0];
    let mut scales = [0.0; 8 * LANES];
    // In two short loops the processor works on several vectors at once. In one, it would wait for each result in turn.
    for values in values.chunks_mut(scales.len()) {
        for (value, scale) in values.iter_mut().zip(&mut scales) {
            let x = exponent(*value);
            let capped = if x > 88.0 { 88.0 } else { x };
            let shifted = capped * std::f32::consts::LOG2_E + ROUND;
            let n = shifted - ROUND;
            // ln 2 in two parts, of which the first multiplies exactly.
            let rest = (capped - n * (355.0 / 512.0)) + n * 2.121_944_4e-4;
            let two_to_n = f32::from_bits(shifted.to_bits().wrapping_add(127) << 23);
            (*value, *scale) = if x < -87.0 { (0.0, 0.0) } else { (rest, two_to_n) };
        }
        for (rest, scale) in values.iter_mut().zip(&scales) {
            let mut power = 1.0 / 5040.0;
            for coefficient in SERIES {
                power = power * *rest + coefficient;
            }
            *rest = power * scale;
        }
    }
}

/// Combines `term(a[i], b[i])` for all `i`.
#[inline(always)]
fn reduce(
    a: &[f32],
    b: &[f32],
    identity: f32,
    term: impl Fn(f32, f32) -> f32,
    combine: impl Fn(f32, f32) -> f32,
) -> f32 {
    let ((a, a_rest), (b, b_rest)) = (a.as_chunks::<LANES>(), b[..a.len()].as_chunks::<LANES>());
    let mut lanes = [identity; LANES];
    for (a, b) in a.iter().zip(b) {
        lanes = std::array::from_fn(|lane| combine(lanes[lane], term(a[lane], b[lane])));
    }
    // Without this the compiler matches the loop above to the narrow steps below.
    let lanes = std::hint::black_box(lanes);
    let half: [f32; 8] = std::array::from_fn(|lane| combine(lanes[lane], lanes[lane + 8]));
    let quarter: [f32; 4] = std::array::from_fn(|lane| combine(half[lane], half[lane + 4]));
    let mut total = combine(combine(quarter[0], quarter[2]), combine(quarter[1], quarter[3]));
    for (a, b) in a_rest.iter().zip(b_rest) {
        total = combine(total, term(*a, *b));
    }
    total
}

#[inline(always)]
pub fn dot(a: &[f32], b: &[f32]) -> f32 {
    reduce(a, b, 0.0, |a, b| a * b, |a, b| a + b)
}

#[inline(always)]
pub fn sum(x: &[f32]) -> f32 {
    reduce(x, x, 0.0, |x, _| x, |a, b| a + b)
}

#[inline(always)]
pub fn max(x: &[f32]) -> f32 {
    reduce(x, x, f32::NEG_INFINITY, |x, _| x, |a, b| if b > a { b } else { a })
}

#[inline(always)]
pub fn map(x: &mut [f32], f: impl Fn(f32) -> f32) {
    for x in x {
        *x = f(*x);
    }
}

/// `x[i] = f(x[i], y[i])`.
#[inline(always)]
pub fn zip(x: &mut [f32], y: &[f32], f: impl Fn(f32, f32) -> f32) {
    for (x, y) in x.iter_mut().zip(y) {
        *x = f(*x, *y);
    }
}

/// Replaces `x` by `softmax(scale * x)`, and returns the logsumexp of `scale * x`.
#[inline(always)]
pub fn softmax(x: &mut [f32], scale: f32) -> f32 {
    let top = max(x);
    exp(x, |x| (x - top) * scale);
    let total = sum(x);
    let inverse = total.recip();
    map(x, |x| x * inverse);
    top * scale + total.ln()
}

#[inline(always)]
pub fn inverse_rms(x: &[f32], eps: f64) -> f32 {
    (dot(x, x) / x.len() as f32 + eps as f32).sqrt().recip()
}

/// Sets `open` to the share of each gate's value that the activation lets through.
#[inline(always)]
pub fn openness(gate: &[f32], (slope, cubic): (f32, f32), open: &mut [f32]) {
    open.copy_from_slice(gate);
    exp(open, |gate| -(gate * (slope + cubic * gate * gate)));
    map(open, |power| 1.0 / (1.0 + power));
}
