//! The exact bias and variance of each importance weight, on a bigram model small enough to enumerate.

use anyhow::Result;
use serde::Serialize;
use serde_json::json;
use stagger_common::Config;
use stagger_common::config::{Overrides, Tis};
use stagger_common::random::Seed;
use stagger_learner::objective::{Correction, Importance};
use tch::{Device, Kind, Tensor};

use super::{Analysis, Calculation, Method, Study};
use crate::report::chart::Chart;
use crate::statistics::Spread;

pub const STUDY: Study = Study {
    name: "tis",
    title: "Importance weights",
    question: "How much bias does each correction leave, and how much variance does it add?",
    method: Method::Calculates(&ImportanceWeights),
};

struct ImportanceWeights;

impl Calculation for ImportanceWeights {
    fn settings(&self) -> &'static [&'static str] {
        &["tis_cap", "loss.tis_mask"]
    }

    fn calculate(&self, given: &Overrides, seeds: &[u32]) -> Result<Analysis> {
        analyse(&given.resolve()?, seeds)
    }
}

const MODES: [Tis; 5] = [Tis::None, Tis::Token, Tis::TokenTis, Tis::Seq, Tis::SeqTis];
const TOKENS: i64 = 4;
const POSITIONS: i64 = 6;
const BATCH: f64 = 256.0;
/// The mismatch that the table and the findings are for.
const SHOWN: f64 = 0.3;

#[derive(Serialize)]
struct Row {
    seed: u32,
    mismatch: f64,
    mode: Tis,
    gradient_norm: f64,
    /// Both relative to that norm.
    bias: f64,
    rmse: f64,
}

fn enumerate(config: &Config, seed: u32) -> Vec<Row> {
    let logits = |first: u64| {
        Tensor::from_slice(&Vec::from_iter((first..first + 20).map(|at| Seed::new(seed.into()).normal(at))))
            .view([-1, TOKENS])
    };
    let (theta, noise, count) = (logits(0), logits(20), TOKENS.pow(POSITIONS as u32));
    let every: Vec<i64> =
        (0..count).flat_map(|code| (0..POSITIONS).map(move |at| code / TOKENS.pow(at as u32) % TOKENS)).collect();
    let tokens = Tensor::from_slice(&every).view([count, POSITIONS]);
    // The last row of logits starts a sequence.
    let before = Tensor::cat(&[tokens.narrow(1, 0, 1).full_like(TOKENS), tokens.narrow(1, 0, POSITIONS - 1)], 1);
    let log_p = |logits: &Tensor| logits.log_softmax(1, Kind::Double).take(&(&before * TOKENS + &tokens));
    let reward = tokens.eq(0).sum_dim_intlist(1, true, Kind::Int64).ge(2);
    let surprise = tokens.one_hot(TOKENS) - theta.softmax(1, Kind::Double).index(&[Some(&before)]);
    // `[sequences, positions, parameters]`: the gradient of each token's log-probability.
    let scores = (before.one_hot(TOKENS + 1).unsqueeze(3) * surprise.unsqueeze(2)).flatten(2, 3);
    let estimates =
        |weights: &Tensor| (&scores * (weights * &reward).unsqueeze(2)).sum_dim_intlist(1, false, Kind::Double);
    let chances = |log_p: &Tensor| log_p.sum_dim_intlist(1, false, Kind::Double).exp();
    let (learner, size) = (log_p(&theta), |vector: Tensor| vector.norm().double_value(&[]));
    let truth = chances(&learner).matmul(&estimates(&learner.ones_like()));
    let (gradient_norm, sequence) = (
        size(truth.copy()),
        Tensor::arange(count, (Kind::Int64, Device::Cpu)).repeat_interleave_self_int(POSITIONS, 0, None),
    );
    let row = |(tenths, mode): (u8, Tis)| {
        let mismatch = f64::from(tenths) / 10.0;
        let sampler = log_p(&(&theta + &noise * mismatch));
        let weight = Importance::new(
            Correction { tis: mode, ..Correction::of(config) },
            &(&learner - &sampler).view(-1),
            &sequence,
        )
        .weight;
        let (each, chances) = (estimates(&weight.view_as(&learner)), chances(&sampler));
        let mean = chances.matmul(&each);
        let (variance, bias) =
            (chances.matmul(&(each - &mean).square()).sum(Kind::Double).double_value(&[]), size(mean - &truth));
        Row {
            seed,
            mismatch,
            mode,
            gradient_norm,
            bias: bias / gradient_norm,
            rmse: (bias * bias + variance / BATCH).sqrt() / gradient_norm,
        }
    };
    (0..=10).flat_map(|tenths| MODES.map(|mode| (tenths, mode))).map(row).collect()
}

/// Each seed draws another toy model.
pub fn analyse(config: &Config, seeds: &[u32]) -> Result<Analysis> {
    let rows: Vec<Row> = seeds.iter().flat_map(|seed| enumerate(config, *seed)).collect();
    let across = |mode: Tis, mismatch: f64, figure: fn(&Row) -> f64| {
        Spread::of(rows.iter().filter(|row| row.mode == mode && row.mismatch == mismatch).map(figure))
    };
    let chart = |name, title, figure: fn(&Row) -> f64| {
        let points = |mode| {
            (0..=10)
                .map(|tenths| f64::from(tenths) / 10.0)
                .filter_map(|s| Some((s, across(mode, s, figure)?)))
                .collect()
        };
        Chart {
            name,
            title,
            x: "mismatch s",
            series: MODES.map(|mode| (mode.to_string(), points(mode))).into(),
            ..Chart::default()
        }
        .draw()
    };
    let best = |mismatch: f64, what: &str, figure: fn(&Row) -> f64| {
        let mut modes: Vec<_> =
            MODES.into_iter().filter_map(|mode| Some((mode, across(mode, mismatch, figure)?))).collect();
        modes.sort_by(|a, b| a.1.mean.total_cmp(&b.1.mean));
        let ranked: Vec<_> = modes.iter().map(|(mode, value)| format!("{mode} {value:.2}")).collect();
        format!("At s = {mismatch}, from the least {what} up: {}.", ranked.join(", "))
    };
    let findings = vec![
        best(SHOWN, "bias", |row| row.bias),
        best(SHOWN, "error", |row| row.rmse),
        best(1.0, "error", |row| row.rmse),
    ];
    let line = |mode: Tis| {
        let [bias, rmse] = [across(mode, SHOWN, |row| row.bias), across(mode, SHOWN, |row| row.rmse)]
            .map(|found| found.map(|found| format!("{found:.4}")));
        json!({"mode": mode, "mismatch": SHOWN, "bias": bias, "rmse": rmse})
    };
    let plots = vec![
        chart("bias", "Relative bias", |row| row.bias)?,
        chart("rmse", "Relative RMSE, for a batch of 256", |row| row.rmse)?,
    ];
    Ok(Analysis::new(findings, MODES.map(line).into(), json!({"cap": config.tis_cap, "results": rows}), plots))
}
