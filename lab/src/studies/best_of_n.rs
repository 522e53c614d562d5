//! The exact gold score of the sample that a proxy picks from n, and the curve of Gao et al. 2022 through it.

use anyhow::{Context, Result};
use serde::Serialize;
use serde_json::json;
use stagger_common::config::Overrides;
use stagger_common::random::Seed;
use stagger_task::data::numbers;

use super::{Analysis, Calculation, Method, Study};
use crate::report::chart::Chart;
use crate::statistics::{Spread, least_squares, mean};

pub const STUDY: Study = Study {
    name: "best-of-n",
    title: "Best of n",
    question: "How far can a proxy be optimised before the gold score falls?",
    method: Method::Calculates(&BestOfN),
};

struct BestOfN;

impl Calculation for BestOfN {
    fn settings(&self) -> &'static [&'static str] {
        &["data"]
    }

    fn calculate(&self, given: &Overrides, seeds: &[u32]) -> Result<Analysis> {
        if !given.contains("data") {
            return analyse(seeds.iter().flat_map(|seed| synthetic(*seed)).collect());
        }
        let data = given.resolve()?.data;
        analyse(vec![Pool { scores: numbers(&data, ["proxy", "gold"])?, name: data.to_string() }])
    }
}

const LARGEST_N: usize = 3000;

/// Scores as `[proxy, gold]`. Pools of one name are seeds of one setting.
pub struct Pool {
    pub name: String,
    pub scores: Vec<[f64; 2]>,
}

/// The proxy sees quality, a bias towards length and noise. The gold score wants quality at an ordinary length.
pub fn synthetic(seed: u32) -> [Pool; 3] {
    [("Length bias", 1.0, 0.0), ("Noise", 0.0, 1.0), ("Both", 1.0, 1.0)].map(|(name, bias, noise)| {
        let scores = (0..200_000).map(|index| {
            let [quality, length, error] = [0, 1, 2].map(|at| Seed::new(seed.into()).normal(3 * index + at));
            [quality + bias * length + noise * error, quality - length * length / 2.0]
        });
        Pool { name: name.into(), scores: scores.collect() }
    })
}

#[derive(Clone, Copy, Serialize)]
struct Point {
    n: usize,
    kl: f64,
    /// Gains over the pool's mean.
    proxy: f64,
    gold: f64,
    /// The standard error of `gold`, as the pool is only a sample.
    gold_error: f64,
}

#[derive(Serialize)]
struct Curve {
    name: String,
    alpha: f64,
    beta: f64,
    peak: Point,
    points: Vec<Point>,
}

fn curve(Pool { name, mut scores }: Pool) -> Result<Curve> {
    scores.sort_by(|a, b| a[0].total_cmp(&b[0]));
    // Neighbours have nearly the same proxy, so what differs between them is noise.
    let noise = mean(scores.windows(2).map(|pair| (pair[0][1] - pair[1][1]).powi(2) / 2.0)).unwrap_or_default();
    // Among equal proxies the pick is random.
    for tied in scores.chunk_by_mut(|a, b| a[0] == b[0]) {
        let gold = mean(tied.iter().map(|pair| pair[1])).unwrap_or_default();
        tied.iter_mut().for_each(|pair| pair[1] = gold);
    }
    let size = scores.len() as f64;
    let mut counts: Vec<usize> =
        (0..40).map(|at| (LARGEST_N as f64).powf(f64::from(at) / 39.0).round() as usize).collect();
    counts.dedup();
    let point = |n: usize| {
        let (mut below, mut gains, mut variance) = (0.0, [0.0; 2], 0.0);
        for (rank, pair) in scores.iter().enumerate() {
            let up_to = ((rank + 1) as f64 / size).powi(n as i32);
            let excess = up_to - std::mem::replace(&mut below, up_to) - 1.0 / size;
            gains = [gains[0] + excess * pair[0], gains[1] + excess * pair[1]];
            variance += excess * excess * noise;
        }
        Point {
            n,
            kl: (n as f64).ln() - (n - 1) as f64 / n as f64,
            proxy: gains[0],
            gold: gains[1],
            gold_error: f64::sqrt(variance),
        }
    };
    let points: Vec<Point> = counts.into_iter().filter(|n| *n <= scores.len()).map(point).collect();
    let rows: Vec<_> = points.iter().map(|point| [point.kl.sqrt(), -point.kl, point.gold]).collect();
    let [alpha, beta] =
        least_squares(&rows).with_context(|| format!("{name} has {size} rows, and a curve needs at least 3"))?;
    let peak = points.iter().copied().reduce(|best, next| if next.gold > best.gold + 1e-12 { next } else { best });
    Ok(Curve { name, alpha, beta, peak: peak.expect("the fit had points"), points })
}

pub fn analyse(pools: Vec<Pool>) -> Result<Analysis> {
    let mut curves = pools.into_iter().map(curve).collect::<Result<Vec<_>>>()?;
    let order: Vec<String> = curves.iter().map(|curve| curve.name.clone()).collect();
    curves.sort_by_key(|curve| order.iter().position(|name| *name == curve.name));
    let settings: Vec<&[Curve]> = curves.chunk_by(|a, b| a.name == b.name).collect();
    let across =
        |seeds: &[Curve], figure: &dyn Fn(&Curve) -> f64| Spread::of(seeds.iter().map(figure)).unwrap_or_default();
    let chart = |name, title, figure: fn(&Curve, usize) -> f64| {
        let points = |seeds: &[Curve]| {
            seeds[0]
                .points
                .iter()
                .enumerate()
                .map(|(at, point)| (point.kl.sqrt(), across(seeds, &|curve| figure(curve, at))))
                .collect()
        };
        let series = settings.iter().map(|seeds| (seeds[0].name.clone(), points(seeds))).collect();
        Chart { name, title, x: "square root of the KL", series, ..Chart::default() }.draw()
    };
    let finding = |seeds: &&[Curve]| {
        let (name, last) = (&seeds[0].name, seeds[0].points.len() - 1);
        let [n, peak, end] = [
            across(seeds, &|c| c.peak.n as f64),
            across(seeds, &|c| c.peak.gold),
            across(seeds, &|c| c.points[last].gold),
        ];
        let error = across(seeds, &|c| c.peak.gold_error.hypot(c.points[last].gold_error)).mean;
        match seeds[0].points[last].n {
            largest if end.high < peak.low && peak.mean - end.mean > 2.0 * error => format!(
                "{name}: over-optimised. The gold gain peaks at {peak} for n = {n:.0}, and is {end} at n = {largest}."
            ),
            largest => format!("{name}: no clear over-optimisation up to n = {largest}, where the gold gain is {end}."),
        }
    };
    let line = |Curve { name, alpha, beta, peak, .. }: &Curve| json!({"pool": name, "alpha": alpha, "beta": beta, "peak_n": peak.n, "peak_kl": peak.kl, "peak_gain": peak.gold});
    let plots = vec![
        chart("gold", "Gain in the gold score", |curve, at| curve.points[at].gold)?,
        chart("proxy", "Gain in the proxy", |curve, at| curve.points[at].proxy)?,
        chart("fit", "The fit, alpha d - beta d²", |curve, at| {
            curve.alpha * curve.points[at].kl.sqrt() - curve.beta * curve.points[at].kl
        })?,
    ];
    Ok(Analysis::new(
        settings.iter().map(finding).collect(),
        curves.iter().map(line).collect(),
        json!({"pools": curves}),
        plots,
    ))
}
