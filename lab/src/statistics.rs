//! The little statistics that a handful of seeds supports.

use serde::{Deserialize, Serialize};
use statrs::distribution::{ContinuousCDF, StudentsT};

pub fn mean(values: impl IntoIterator<Item = f64>) -> Option<f64> {
    let (count, total) = values.into_iter().fold((0.0, 0.0), |(count, total), value| (count + 1.0, total + value));
    (count > 0.0).then_some(total / count)
}

/// A mean, with the lowest and the highest value behind it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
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

/// A mean, with its 95% confidence interval. One value gives no interval.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Estimate {
    pub mean: f64,
    pub low: Option<f64>,
    pub high: Option<f64>,
}

impl Estimate {
    /// By Student's t.
    pub fn of(values: &[f64]) -> Option<Self> {
        let (count, mean) = (values.len() as f64, mean(values.iter().copied())?);
        let reach = StudentsT::new(0.0, 1.0, count - 1.0)
            .ok()
            .map(|t| t.inverse_cdf(0.975) * (variance(values) / count).sqrt());
        Some(Self { mean, low: reach.map(|reach| mean - reach), high: reach.map(|reach| mean + reach) })
    }

    /// The geometric mean, for figures whose noise is a factor, such as speeds.
    pub(crate) fn of_rates(values: &[f64]) -> Option<Self> {
        let Self { mean, low, high } = Self::of(&Vec::from_iter(values.iter().map(|value| value.ln())))?;
        Some(Self { mean: mean.exp(), low: low.map(f64::exp), high: high.map(f64::exp) })
    }

    /// By Wilson's method if every value is 0 or 1, since that holds near both ends too.
    pub(crate) fn of_scores(values: &[f64]) -> Option<Self> {
        let by_t = Self::of(values)?;
        if values.iter().any(|value| ![0.0, 1.0].contains(value)) {
            return Some(by_t);
        }
        let (share, weight) = (by_t.mean, 1.959_964_f64.powi(2) / values.len() as f64);
        let reach = (weight * share * (1.0 - share) + weight * weight / 4.0).sqrt();
        let [low, high] =
            [-reach, reach].map(|reach| Some(((share + weight / 2.0 + reach) / (1.0 + weight)).clamp(0.0, 1.0)));
        Some(Self { low, high, ..by_t })
    }
}

impl std::fmt::Display for Estimate {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        Spread::from(*self).fmt(f)
    }
}

impl From<Estimate> for Spread {
    fn from(Estimate { mean, low, high }: Estimate) -> Self {
        Self { mean, low: low.unwrap_or(mean), high: high.unwrap_or(mean) }
    }
}

/// How many values like these it would take for their interval to leave `threshold` out. Nothing if over a hundred.
/// With no spread to go by, it is three.
pub(crate) fn runs_to_decide(values: &[f64], threshold: f64) -> Option<usize> {
    if values.len() < 2 {
        return Some(3);
    }
    let distance = (mean(values.iter().copied())? - threshold).abs();
    let reach = |count: f64| Some(StudentsT::new(0.0, 1.0, count - 1.0).ok()?.inverse_cdf(0.975) / count.sqrt());
    (values.len() + 1..=100)
        .find(|count| reach(*count as f64).is_some_and(|reach| reach * variance(values).sqrt() < distance))
}

/// How two groups differ: Welch's test, and Cohen's d with the pooled deviation.
pub(crate) struct Contrast {
    pub difference: f64,
    pub t: f64,
    pub p: f64,
    pub d: f64,
}

impl Contrast {
    /// Nothing, unless both have two values and some vary.
    pub fn of(a: &[f64], b: &[f64]) -> Option<Self> {
        let difference = mean(a.iter().copied())? - mean(b.iter().copied())?;
        let [(m, u), (n, v)] = [a, b].map(|values| (values.len() as f64, variance(values)));
        let freedom = (u / m + v / n).powi(2) / ((u / m).powi(2) / (m - 1.0) + (v / n).powi(2) / (n - 1.0));
        let (t, pooled) = (difference / (u / m + v / n).sqrt(), ((m - 1.0) * u + (n - 1.0) * v) / (m + n - 2.0));
        Some(Self {
            difference,
            t,
            p: 2.0 * StudentsT::new(0.0, 1.0, freedom).ok()?.sf(t.abs()),
            d: difference / pooled.sqrt(),
        })
    }
}

fn variance(values: &[f64]) -> f64 {
    statrs::statistics::Statistics::variance(values)
}

/// The `[a, b]` that best give `y = a x0 + b x1`, from rows `[x0, x1, y]`, if the rows decide them.
pub(crate) fn least_squares(rows: &[[f64; 3]]) -> Option<[f64; 2]> {
    let dot = |i, j| dot(rows, i, j);
    let determinant = dot(0, 0) * dot(1, 1) - dot(0, 1).powi(2);
    let a = (dot(0, 2) * dot(1, 1) - dot(1, 2) * dot(0, 1)) / determinant;
    let b = (dot(1, 2) * dot(0, 0) - dot(0, 2) * dot(0, 1)) / determinant;
    (determinant > 1e-9 * dot(0, 0) * dot(1, 1)).then_some([a, b])
}

/// The same, with neither below 0.
pub(crate) fn fit_two(rows: &[[f64; 3]]) -> [f64; 2] {
    match least_squares(rows) {
        Some([a, b]) if a >= 0.0 && b >= 0.0 => [a, b],
        Some([a, _]) if a >= 0.0 => [dot(rows, 0, 2) / dot(rows, 0, 0), 0.0],
        _ => [0.0, dot(rows, 1, 2) / dot(rows, 1, 1).max(f64::MIN_POSITIVE)],
    }
}

fn dot(rows: &[[f64; 3]], i: usize, j: usize) -> f64 {
    rows.iter().map(|row| row[i] * row[j]).sum()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn welch_s_test_matches_a_case_with_two_degrees_of_freedom() {
        // For two degrees of freedom, p = 1 - t / sqrt(2 + t^2).
        let Contrast { t, p, d, .. } = Contrast::of(&[4.0, 5.0, 6.0], &[3.0, 3.0]).unwrap();
        assert_eq!(format!("{t:.4} {p:.4} {d:.4}"), "3.4641 0.0742 2.4495");
        assert!(Contrast::of(&[1.0], &[2.0, 3.0]).is_none() && Contrast::of(&[1.0; 2], &[1.0; 2]).is_none());
    }

    #[test]
    fn intervals_match_the_tables() {
        assert_eq!(format!("{:.4}", Estimate::of_scores(&[1.0, 2.0, 3.0, 4.0]).unwrap()), "2.5000 (0.4457 to 4.5543)");
        assert_eq!(format!("{:.4}", Estimate::of_scores(&[0.0; 10]).unwrap()), "0.0000 (0.0000 to 0.2775)");
        assert_eq!(Estimate::of(&[0.5]).unwrap().low, None);
    }

    #[test]
    fn a_fit_finds_both_costs_and_never_a_negative_one() {
        assert_eq!(fit_two(&[[1.0, 4.0, 5.0], [2.0, 2.0, 7.0], [1.0, 0.0, 3.0]]), [3.0, 0.5]);
        assert_eq!(fit_two(&[[1.0, 4.0, 2.0], [2.0, 8.0, 4.0]]), [0.0, 0.5]);
        assert_eq!(fit_two(&[[1.0, 1.0, 3.0], [1.0, 2.0, 1.0]]), [2.0, 0.0]);
    }
}
