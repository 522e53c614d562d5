//! Kernels over the vocabulary, which read each row of logits from memory once.

use tch::{Kind, Tensor};

use super::rows::{Rows, empty, floats, integers, parallel};
use super::vector::{dot, exp, map, max, softmax, sum};

/// Long sums go by blocks of this many values, which keeps fp32's rounding small.
const BLOCK: usize = 512;

#[inline(always)]
fn long_sum(values: &[f32]) -> f64 {
    let mut total = 0.0;
    for block in values.chunks(BLOCK) {
        total += f64::from(sum(block));
    }
    total
}

pub fn log_probs(logits: &Tensor, targets: &Tensor, temperature: f64) -> Tensor {
    let (logits, targets, scale) = (Rows::new(logits), integers(targets), temperature.recip() as f32);
    let result = empty(logits.count, 1, Kind::Float);
    let out = Rows::new(&result);
    parallel(
        logits.count,
        [logits.width],
        #[inline(always)]
        |row, [values]| {
            logits.read(row, 0, values);
            let top = max(values);
            let chosen = (values[targets[row] as usize] - top) * scale;
            exp(values, |logit| (logit - top) * scale);
            out.write(row, 0, &[chosen - long_sum(values).ln() as f32]);
        },
    );
    result.squeeze_dim(1)
}

pub fn log_probs_backward(dy: &Tensor, logits: &Tensor, targets: &Tensor, temperature: f64) {
    let (dy, logits, targets, scale) = (floats(dy), Rows::new(logits), integers(targets), temperature.recip() as f32);
    parallel(
        logits.count,
        [logits.width],
        #[inline(always)]
        |row, [values]| {
            logits.read(row, 0, values);
            softmax(values, scale);
            values[targets[row] as usize] -= 1.0;
            let factor = -dy[row] * scale;
            map(values, |value| value * factor);
            logits.write(row, 0, values);
        },
    );
}

pub fn sample(logits: &Tensor, draws: &Tensor) -> Tensor {
    let (logits, draws) = (Rows::new(logits), Rows::new(draws));
    let result = empty(logits.count, 3, Kind::Float);
    let out = Rows::new(&result);
    parallel(
        logits.count,
        [logits.width, logits.width, 2],
        #[inline(always)]
        |row, [shifted, masses, draw]| {
            draws.read(row, 0, draw);
            let (temperature, uniform) = (draw[0], f64::from(draw[1]));
            logits.read(row, 0, shifted);
            let (top, scale) = (max(shifted), if temperature == 0.0 { 1.0 } else { temperature.recip() });
            map(shifted, |logit| (logit - top) * scale);
            masses.copy_from_slice(shifted);
            exp(masses, |shifted| shifted);
            let total = long_sum(masses);
            let token = match temperature {
                0.0 => shifted.iter().position(|shifted| *shifted == 0.0).unwrap_or(0),
                _ => find(masses, uniform * total),
            };
            let entropy = total.ln() - f64::from(dot(masses, shifted)) / total;
            out.write(row, 0, &[token as f32, shifted[token] - total.ln() as f32, entropy as f32]);
        },
    );
    result
}

/// The first index at which the running total reaches `threshold`. Rounding never lands it on a mass of 0.
#[inline(always)]
fn find(masses: &[f32], mut threshold: f64) -> usize {
    let mut start = 0;
    for block in masses.chunks(BLOCK) {
        let mass = f64::from(sum(block));
        if mass >= threshold {
            break;
        }
        threshold -= mass;
        start += block.len();
    }
    let reached = masses[start..].iter().position(|mass| {
        threshold -= f64::from(*mass);
        threshold <= 0.0 && *mass > 0.0
    });
    reached.map(|index| start + index).or_else(|| masses.iter().rposition(|mass| *mass > 0.0)).unwrap_or(0)
}
