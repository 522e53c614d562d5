//! The little statistics that a handful of seeds supports.

use serde::Serialize;

pub fn mean(values: impl IntoIterator<Item = f64>) -> Option<f64> {
    let (count, total) = values.into_iter().fold((0.0, 0.0), |(count, total), value| (count + 1.0, total + value));
    (count > 0.0).then_some(total / count)
}

/// A mean, with the lowest and the highest value behind it.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Spread {
    pub mean: f64,
    pub low: f64,
    pub high: f64,
}

impl Spread {
    pub fn of(values: impl IntoIterator<Item = f64>) -> Option<Self> {
        let mut values: Vec<f64> = values.into_iter().filter(|value| value.is_finite()).collect();
        values.sort_by(f64::total_cmp);
        Some(Self { low: *values.first()?, high: *values.last()?, mean: mean(values)? })
    }
}

impl std::fmt::Display for Spread {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        let (Self { mean, low, high }, places) = (self, f.precision().unwrap_or(2));
        if low == high {
            write!(f, "{mean:.places$}")
        } else {
            write!(f, "{mean:.places$} ({low:.places$} to {high:.places$})")
        }
    }
}

/// The non-negative `[a, b]` that best give `y = a x0 + b x1`, by least squares, from rows `[x0, x1, y]`.
pub fn fit_two(rows: &[[f64; 3]]) -> [f64; 2] {
    let dot = |i: usize, j: usize| rows.iter().map(|row| row[i] * row[j]).sum::<f64>();
    let determinant = dot(0, 0) * dot(1, 1) - dot(0, 1).powi(2);
    let a = (dot(0, 2) * dot(1, 1) - dot(1, 2) * dot(0, 1)) / determinant;
    let b = (dot(1, 2) * dot(0, 0) - dot(0, 2) * dot(0, 1)) / determinant;
    match (determinant > 1e-9 * dot(0, 0) * dot(1, 1) && a >= 0.0, b >= 0.0) {
        (true, true) => [a, b],
        (true, false) => [dot(0, 2) / dot(0, 0), 0.0],
        (false, _) => [0.0, dot(1, 2) / dot(1, 1).max(f64::MIN_POSITIVE)],
    }
}

#[cfg(test)]
mod tests {
    use super::fit_two;

    #[test]
    fn a_fit_finds_both_costs_and_never_a_negative_one() {
        assert_eq!(fit_two(&[[1.0, 4.0, 5.0], [2.0, 2.0, 7.0], [1.0, 0.0, 3.0]]), [3.0, 0.5]);
        assert_eq!(fit_two(&[[1.0, 4.0, 2.0], [2.0, 8.0, 4.0]]), [0.0, 0.5]);
        assert_eq!(fit_two(&[[1.0, 1.0, 3.0], [1.0, 2.0, 1.0]]), [2.0, 0.0]);
    }
}
