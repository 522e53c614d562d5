//! Each correction at several values of k, against synchronous training.

use std::path::Path;

use anyhow::Result;
use serde::Serialize;
use serde_json::json;
use stagger_common::config::{ClipAgainst, Staleness, Tis};

use super::{Analysis, Method, Study, Training, recipe};
use crate::answer::{Answer, gain, nothing_learned};
use crate::statistics::Spread;
use crate::sweep::{Arm, Sweep};

pub const STUDY: Study = Study {
    name: "sync-vs-async",
    title: "Synchronous against asynchronous training",
    question: "What does the staleness bound buy and cost, with and without correction?",
    method: Method::Trains(&SyncVsAsync),
};

struct SyncVsAsync;

impl Training for SyncVsAsync {
    fn recipe(&self) -> &'static [(&'static str, &'static str)] {
        recipe!("sync-vs-async": "runs.csv", "settings.toml")
    }

    fn analyse(&self, sweep: &Sweep, folder: &Path) -> Result<Analysis> {
        Ok(analyse(&sweep.arms(folder)?))
    }
}

#[derive(Debug, Serialize)]
struct Row {
    pub name: String,
    pub staleness: Staleness,
    pub seeds: usize,
    pub held_out_reward: Spread,
    /// Of what the synchronous runs gained over the untrained model.
    pub share_of_gain: Option<f64>,
    pub tokens_per_s: Spread,
    pub lag_mean: Spread,
    /// `within`, `below` or `above` the synchronous runs' spread. Absent where those learned nothing.
    pub verdict: Option<&'static str>,
}

#[derive(Debug, Default, Serialize)]
struct Findings {
    pub synchronous_reward: Option<Spread>,
    /// At the largest bound. Absent when there are no such runs.
    pub uncorrected_degrades: Option<bool>,
    /// At every bound.
    pub tis_holds: Option<bool>,
    pub trust_holds: Option<bool>,
    pub recommended_staleness: Option<Staleness>,
    pub findings: Vec<String>,
    pub arms: Vec<Row>,
}

fn verdict(reward: Spread, synchronous: Spread) -> &'static str {
    match reward.mean {
        mean if mean < synchronous.low => "below",
        mean if mean > synchronous.high => "above",
        _ => "within",
    }
}

/// The sweep's own plots are this study's.
fn analyse(arms: &[Arm]) -> Analysis {
    let found = conclude(arms);
    let row = |arm: &Row| {
        let (reward, speed) = (arm.held_out_reward.to_string(), arm.tokens_per_s.mean);
        json!({"arm": arm.name, "k": arm.staleness, "lag": arm.lag_mean.mean, "held_out_reward": reward, "share_of_gain": arm.share_of_gain, "tokens_per_s": speed})
    };
    Analysis {
        table: found.arms.iter().map(row).collect(),
        summary: json!(found),
        findings: found.findings,
        sections: Vec::new(),
    }
}

fn conclude(arms: &[Arm]) -> Findings {
    let is_synchronous = |arm: &Arm| arm.config.staleness == Staleness::Bounded(0);
    let synchronous_runs = arms.iter().filter(|arm| is_synchronous(arm)).flat_map(|arm| &arm.runs);
    let Some(synchronous) = Spread::of(synchronous_runs.clone().filter_map(|run| run.summary().held_out_reward)) else {
        return Findings {
            findings: vec!["No synchronous run has a held-out reward, so there is nothing to compare with.".into()],
            ..Findings::default()
        };
    };
    let synchronous_gain = gain(synchronous_runs);
    let no_measure = synchronous_gain.and_then(|gain| nothing_learned(gain, synchronous.mean));
    let row = |arm: &Arm| {
        let held_out_reward = arm.spread(|run| run.held_out_reward)?;
        let gains = gain(&arm.runs).zip(synchronous_gain).filter(|_| no_measure.is_none());
        Some(Row {
            name: arm.name.clone(),
            staleness: arm.config.staleness,
            seeds: arm.runs.len(),
            held_out_reward,
            share_of_gain: gains.map(|(own, synchronous)| own.mean / synchronous.mean),
            tokens_per_s: arm.spread(|run| run.tokens_per_s)?,
            lag_mean: arm.spread(|run| run.lag_mean)?,
            verdict: no_measure.is_none().then(|| verdict(held_out_reward, synchronous)),
        })
    };
    let rows: Vec<(&Arm, Row)> = arms.iter().filter_map(|arm| Some((arm, row(arm)?))).collect();
    if let Some(reason) = no_measure {
        let arms = rows.into_iter().map(|(_, row)| row).collect();
        return Findings { synchronous_reward: Some(synchronous), findings: vec![reason], arms, ..Findings::default() };
    }
    let stale = || rows.iter().filter(|(arm, _)| !is_synchronous(arm));
    let largest = stale().map(|(_, row)| row.staleness).max();
    let at_largest = || stale().filter(|(_, row)| Some(row.staleness) == largest);

    let mut findings = vec![format!("Synchronous runs reach a held-out reward of {synchronous}.")];
    findings.extend(at_largest().map(|(_, Row { name, staleness, held_out_reward, lag_mean, verdict, .. })| {
        let verdict = verdict.unwrap_or_default();
        format!("{name} at k = {staleness}, with a measured lag of {:.1}: {held_out_reward}, {verdict} the synchronous spread.", lag_mean.mean)
    }));
    let uncorrected =
        at_largest().find(|(arm, _)| arm.config.tis == Tis::None && arm.config.loss.clip_against == ClipAgainst::Old);
    let uncorrected_degrades = uncorrected.map(|(_, row)| row.held_out_reward.high < synchronous.low);
    findings.extend(uncorrected_degrades.map(|degrades| match degrades {
        true => {
            "Uncorrected training degrades at large k: each of its seeds ends below every synchronous run.".to_owned()
        }
        false => "Uncorrected training did not clearly degrade: its seeds overlap the synchronous runs.".to_owned(),
    }));
    let of_modes = |modes: &[Tis]| -> Vec<&Row> {
        stale().filter(|(arm, _)| modes.contains(&arm.config.tis)).map(|(_, row)| row).collect()
    };
    let (capped, trusting) = (of_modes(&[Tis::TokenTis, Tis::SeqTis]), of_modes(&[Tis::Trust]));
    let mut holds = |what: &str, rows: &[&Row]| {
        let short = rows.iter().filter(|row| row.verdict == Some("below"));
        let short: Vec<String> =
            short.map(|row| format!("{} at k = {} ({})", row.name, row.staleness, row.held_out_reward)).collect();
        let holds = (!rows.is_empty()).then_some(short.is_empty());
        findings.extend(holds.map(|holds| match holds {
            true => format!("With {what} the mean never falls below the synchronous spread, at any k."),
            false => format!("With {what} the mean did not stay within the synchronous spread: {}.", short.join("; ")),
        }));
        holds
    };
    let (tis_holds, trust_holds) = (holds("TIS", &capped), holds("the trust region", &trusting));
    if let Some(smallest) = trusting.iter().chain(&capped).min_by_key(|row| row.staleness) {
        findings.extend(rows.iter().filter(|(arm, _)| is_synchronous(arm)).map(|(_, baseline)| {
            let ratio = smallest.tokens_per_s.mean / baseline.tokens_per_s.mean;
            format!(
                "{} at k = {} runs at {ratio:.2} times the speed of \"{}\".",
                smallest.name, smallest.staleness, baseline.name
            )
        }));
    }
    findings.extend(
        arms.first().map(|arm| format!("Held-out answers are sampled at temperature {}.", arm.config.eval.temperature)),
    );
    let default_family = arms.iter().find(|arm| arm.config.tis == Tis::Trust).map(|arm| &arm.family);
    let mut recommendations = Answer::of(arms, &[]).recommendations.into_iter();
    let recommendation = recommendations.find(|one| Some(&one.settings) == default_family);
    findings.extend(recommendation.as_ref().map(|one| format!("With the trust region: {}", one.reason)));
    Findings {
        synchronous_reward: Some(synchronous),
        uncorrected_degrades,
        tis_holds,
        trust_holds,
        recommended_staleness: recommendation.and_then(|one| one.staleness),
        findings,
        arms: rows.into_iter().map(|(_, row)| row).collect(),
    }
}

#[cfg(test)]
mod tests {
    use stagger_common::Config;
    use stagger_common::records::{Evaluation, StepMetrics};

    use super::*;
    use crate::Run;

    fn arm(settings: &str, rewards: [f64; 2]) -> Arm {
        let config = Config::from_toml(settings).unwrap();
        let run = |reward| Run {
            folder: "".into(),
            config: config.clone(),
            steps: vec![StepMetrics {
                time_s: 1.0,
                completion_tokens: 9,
                lag_mean: Some(0.0),
                ..StepMetrics::default()
            }],
            evaluations: vec![Evaluation {
                step: config.steps,
                time_s: 1.0,
                reward,
                length: 1.0,
                prompts: 1,
                ..Evaluation::default()
            }],
            supervised: Vec::new(),
        };
        Arm { name: settings.into(), family: String::new(), runs: rewards.map(run).into(), config }
    }

    #[test]
    fn an_effect_that_is_absent_is_reported_as_absent() {
        for (uncorrected, corrected, expected) in [([0.1, 0.3], [0.7, 0.9], true), ([0.1, 0.72], [0.5, 0.8], false)] {
            let arms = [
                arm("staleness = 0", [0.7, 0.8]),
                arm("staleness = 8\ntis = 'none'", uncorrected),
                arm("staleness = 8\ntis = 'token-tis'", corrected),
            ];
            let found = conclude(&arms);
            assert_eq!((found.uncorrected_degrades, found.tis_holds), (Some(expected), Some(expected)));
            assert_eq!(
                found.findings.iter().filter(|finding| finding.contains("did not")).count(),
                if expected { 0 } else { 2 }
            );
        }
    }
}
