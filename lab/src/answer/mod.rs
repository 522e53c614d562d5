//! A sweep's answer: how each setting did against the untrained model and synchronous training, and which k to use.

mod recommend;

use std::collections::BTreeSet;

use recommend::{is_faster, recommend};
use serde::Serialize;
use serde_json::{Value, json};
use stagger_common::config::Staleness;

use crate::Run;
use crate::statistics::{Estimate, mean, runs_to_decide};
use crate::sweep::{Arm, Unfinished};

/// A stale run holds if it gives up less than this share of what synchronous training gained.
const SHARE_OF_GAIN: f64 = 0.25;
/// And it may always give up this share of the synchronous reward.
const SHARE_OF_REWARD: f64 = 0.01;
/// Two seeds can agree by chance, and would then give an interval of no width.
const FEWEST_SEEDS: usize = 3;
const SYNCHRONOUS: Staleness = Staleness::Bounded(0);

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Verdict {
    Synchronous,
    Holds,
    Worse,
    Unclear,
}

/// The runs that differ only in their seed. Estimates have 95% intervals over the seeds.
#[derive(Debug, Serialize)]
pub struct Setting {
    /// The varied settings other than the staleness.
    pub settings: String,
    pub staleness: Staleness,
    pub seeds: usize,
    /// Held out: before training, after it, and after synchronous training.
    pub start_reward: Option<f64>,
    pub held_out_reward: Estimate,
    pub synchronous_reward: Option<f64>,
    /// What those gained over the untrained model, seed by seed. Unless that is surely something, there is no verdict.
    pub synchronous_gain: Option<Estimate>,
    /// From the synchronous runs, seed by seed.
    pub difference: Option<Estimate>,
    /// The most that a run may fall short of those, and still hold.
    pub tolerance: Option<f64>,
    pub verdict: Option<Verdict>,
    /// That would settle an unclear verdict, if the mean and the spread stayed as they are.
    pub more_seeds: Option<usize>,
    /// The geometric mean, and the same with its interval.
    pub tokens_per_s: Option<f64>,
    pub speed: Option<Estimate>,
    /// A verdict says nothing of lags beyond the largest that was reached.
    pub lag_max: Option<u64>,
    /// Whether one of its runs ended with an error.
    pub has_failed: bool,
    /// Until the training reward first reached the synchronous runs' final one: the mean over the seeds that did.
    pub time_to_synchronous_s: Option<f64>,
    pub seeds_that_reached_it: usize,
}

/// For the settings that differ only in their staleness.
#[derive(Debug, Serialize)]
pub struct Recommendation {
    pub settings: String,
    /// Absent when the runs cannot tell.
    pub staleness: Option<Staleness>,
    pub reason: String,
}

#[derive(Debug, Default, Serialize)]
pub struct Answer {
    /// Among the recommendations with about the best reward, the first than which none is surely faster. Its other settings
    /// stand beside it.
    pub recommended_staleness: Option<Staleness>,
    pub recommended_settings: Option<String>,
    pub recommendations: Vec<Recommendation>,
    pub settings: Vec<Setting>,
    /// Those that failed, or have yet to end.
    pub unfinished_runs: usize,
}

/// What following a recommendation would give or, where the seeds cannot tell, might give.
struct Prospect {
    reward: f64,
    tolerance: f64,
    speed: Estimate,
    choice: Option<(Staleness, String)>,
}

impl Answer {
    pub fn of(arms: &[Arm], unfinished: &[Unfinished]) -> Self {
        let mut families: Vec<&String> = Vec::new();
        for arm in arms {
            families.extend((!families.contains(&&arm.family)).then_some(&arm.family));
        }
        let mut ordered: Vec<&Arm> = arms.iter().collect();
        ordered.sort_by_key(|arm| (families.iter().position(|family| **family == arm.family), arm.config.staleness));
        let mut settings: Vec<Setting> =
            ordered.into_iter().filter_map(|arm| Setting::of(arm, baseline(arms, arm))).collect();
        // The seeds that survive say nothing of one that diverged.
        for setting in settings.iter_mut().filter(|setting| setting.tolerance.is_some()) {
            if unfinished
                .iter()
                .any(|run| run.failed && run.family == setting.settings && run.staleness == setting.staleness)
            {
                (setting.verdict, setting.more_seeds, setting.has_failed) = (Some(Verdict::Worse), None, true);
            }
        }
        let unfinished_runs = unfinished.len();
        if BTreeSet::from_iter(arms.iter().map(|arm| arm.config.staleness)).len() < 2 {
            let in_vain = |own: &Setting| {
                Some(Recommendation { settings: own.settings.clone(), staleness: None, reason: own.nothing_learned()? })
            };
            let recommendations = settings.iter().filter_map(in_vain).collect();
            return Self { recommendations, settings, unfinished_runs, ..Self::default() };
        }

        let (mut recommendations, mut prospects) = (Vec::new(), Vec::new());
        for own in settings.chunk_by(|a, b| a.settings == b.settings) {
            let Some(stale) = own.iter().find(|setting| setting.staleness != SYNCHRONOUS) else { continue };
            let synchronous = arms.iter().find(|arm| arm.family == stale.settings).and_then(|arm| baseline(arms, arm));
            let synchronous_speed = synchronous.and_then(|arm| speed(arm, None));
            let mut recommendation = recommend(own, synchronous_speed);
            if synchronous.is_none() && unfinished.iter().any(|run| run.staleness == SYNCHRONOUS) {
                recommendation.reason = "No synchronous run has finished, so there is nothing to compare with.".into();
            }
            prospects.extend(prospect(own, &recommendation, synchronous_speed));
            recommendations.push(recommendation);
        }
        let best = prospects.iter().map(|prospect| prospect.reward).fold(f64::NEG_INFINITY, f64::max);
        prospects.retain(|prospect| prospect.reward + prospect.tolerance >= best);
        prospects.sort_by_key(|prospect| prospect.choice.is_none());
        let fastest = prospects.iter().find(|own| !prospects.iter().any(|other| is_faster(other.speed, own.speed)));
        let (recommended_staleness, recommended_settings) = fastest.and_then(|own| own.choice.clone()).unzip();
        Self { recommended_staleness, recommended_settings, recommendations, settings, unfinished_runs }
    }

    /// A row for each setting, for people to read.
    pub fn table(&self) -> Vec<Value> {
        let row = |setting: &Setting| {
            let reached = match (setting.time_to_synchronous_s, setting.seeds_that_reached_it) {
                (Some(seconds), count) if count == setting.seeds => Some(format!("{seconds:.1} s")),
                (Some(seconds), count) => Some(format!("{seconds:.1} s, in {count} of {}", setting.seeds)),
                (None, _) => setting.synchronous_reward.map(|_| "never".into()),
            };
            let places = |value: Option<f64>, places: usize| value.map(|value| format!("{value:.places$}"));
            json!({
                "settings": setting.settings,
                "k": setting.staleness,
                "largest lag": setting.lag_max,
                "seeds": setting.seeds,
                "untrained": places(setting.start_reward, 3),
                "held out": format!("{:.3}", setting.held_out_reward),
                "synchronous": places(setting.synchronous_reward, 3),
                "difference": setting.difference.map(|difference| format!("{difference:.3}")),
                "verdict": setting.verdict.filter(|verdict| *verdict != Verdict::Synchronous),
                "tokens/s": setting.speed.map(|speed| format!("{speed:.0}")),
                "time to sync reward": reached,
            })
        };
        self.settings.iter().map(row).collect()
    }

    pub fn findings(&self) -> Vec<String> {
        let line = |Recommendation { settings, reason, .. }: &Recommendation| match settings.as_str() {
            "" => reason.clone(),
            settings => format!("{settings}: {reason}"),
        };
        let partial = format!(
            "This leaves out {} runs that failed or have yet to end. A k at which one failed counts as worse.",
            self.unfinished_runs
        );
        self.recommendations.iter().map(line).chain((self.unfinished_runs > 0).then_some(partial)).collect()
    }
}

fn prospect(own: &[Setting], recommendation: &Recommendation, synchronous_speed: Option<Estimate>) -> Option<Prospect> {
    let stale = own.iter().find(|setting| setting.staleness != SYNCHRONOUS)?;
    let (reward, speed) = match recommendation.staleness {
        Some(SYNCHRONOUS) => (stale.synchronous_reward?, synchronous_speed?),
        Some(k) => {
            let chosen = own.iter().find(|setting| setting.staleness == k)?;
            (chosen.held_out_reward.mean, chosen.speed?)
        }
        None => {
            let open = own.iter().filter(|setting| setting.may_hold());
            let fastest = open.filter_map(|setting| setting.speed).max_by(|a, b| a.mean.total_cmp(&b.mean))?;
            (stale.synchronous_reward?, fastest)
        }
    };
    let choice = recommendation.staleness.map(|k| (k, stale.settings.clone()));
    Some(Prospect { reward, tolerance: stale.tolerance?, speed, choice })
}

/// The synchronous runs of the same settings or, failing those, of ones that differ only where that cannot matter at
/// k = 0: in the correction.
pub(crate) fn baseline<'a>(arms: &'a [Arm], arm: &Arm) -> Option<&'a Arm> {
    let synchronous = || arms.iter().filter(|other| other.config.staleness == SYNCHRONOUS);
    let is_like = |other: &&Arm| {
        let free = ["staleness", "max_staleness", "tis", "tis_cap", "loss.tis_mask", "loss.clip_against", "late"];
        let mut pairs = arm.config.values().into_iter().zip(other.config.values());
        let is_free = |key: &str| free.contains(&key) || key.starts_with("loss.trust_");
        pairs.all(|((setting, ours), (_, theirs))| ours == theirs || is_free(&setting.key))
    };
    synchronous().find(|other| other.family == arm.family).or_else(|| synchronous().find(is_like))
}

/// All tokens over all the time, less start-up. A stale run samples ahead during its first step, so leaving that step out would
/// flatter it. A `synchronous` run does not, and so what its first step takes beyond the others is start-up and evaluation.
fn speed(arm: &Arm, synchronous: Option<&Arm>) -> Option<Estimate> {
    let start_up = |run: &Run| {
        let [first, .., last] = &run.steps[..] else { return None };
        Some(first.time_s - (last.time_s - first.time_s) / (run.steps.len() - 1) as f64)
    };
    let start_up_s = mean(synchronous.unwrap_or(arm).runs.iter().filter_map(start_up)).unwrap_or_default();
    let rate = |run: &Run| {
        let tokens: u64 = run.steps.iter().map(|step| step.completion_tokens).sum();
        Some(tokens as f64 / (run.steps.last()?.time_s - start_up_s.clamp(0.0, run.steps.first()?.time_s)))
    };
    Estimate::of_rates(&Vec::from_iter(arm.runs.iter().filter_map(rate)))
}

/// What training added to the held-out reward, seed by seed.
pub(crate) fn gain<'a>(runs: impl IntoIterator<Item = &'a Run>) -> Option<Estimate> {
    let gain = |run: &Run| Some(run.summary().held_out_reward? - run.summary().start_reward?);
    Estimate::of(&Vec::from_iter(runs.into_iter().filter_map(gain)))
}

/// Why synchronous runs with this `gain` and final `reward` are no measure for others, if they are not.
pub(crate) fn nothing_learned(gain: Estimate, reward: f64) -> Option<String> {
    let fact = format!("synchronous training changed the held-out reward by {gain:.3}");
    if gain.mean <= SHARE_OF_REWARD * reward.abs() {
        return Some(format!(
            "Nothing was learned: {fact}. So there is no verdict; check `lr`, `steps` and the reward."
        ));
    }
    gain.low.is_some_and(|low| low <= 0.0).then(|| {
        format!("Nothing was learned for sure: {fact}. So there is no verdict; add seeds, or train for longer.")
    })
}

/// Each seed, with its final held-out reward.
fn rewards(arm: &Arm) -> Vec<(u64, f64)> {
    arm.runs.iter().filter_map(|run| Some((run.config.seed, run.summary().held_out_reward?))).collect()
}

/// When the mean over as many steps as make a final reward first reached `target`.
fn time_to_reach(run: &Run, target: f64) -> Option<f64> {
    let mut windows = run.steps.windows(run.window().max(1));
    // The same sum in another order may differ in its last bit.
    let reached = windows.find(|steps| mean(steps.iter().map(|step| step.reward)) >= Some(target - 1e-12))?;
    reached.last().map(|step| step.time_s)
}

impl Setting {
    fn of(arm: &Arm, baseline: Option<&Arm>) -> Option<Self> {
        let own = rewards(arm);
        let theirs = baseline.map(rewards).unwrap_or_default();
        let start_reward = arm.spread(|run| run.start_reward).map(|start| start.mean);
        let synchronous_reward = mean(theirs.iter().map(|(_, reward)| *reward));
        let target = baseline.and_then(|baseline| baseline.spread(|run| run.reward));
        let times: Vec<f64> = arm.runs.iter().filter_map(|run| time_to_reach(run, target?.mean)).collect();
        let mut setting = Self {
            settings: arm.family.clone(),
            staleness: arm.config.staleness,
            seeds: own.len(),
            start_reward,
            held_out_reward: Estimate::of(&own.iter().map(|(_, reward)| *reward).collect::<Vec<_>>())?,
            synchronous_reward,
            synchronous_gain: baseline.and_then(|baseline| gain(&baseline.runs)),
            difference: None,
            tolerance: None,
            verdict: None,
            more_seeds: None,
            tokens_per_s: speed(arm, baseline).map(|speed| speed.mean),
            speed: speed(arm, baseline),
            lag_max: arm.runs.iter().filter_map(|run| run.summary().lag_max).max(),
            has_failed: false,
            time_to_synchronous_s: mean(times.iter().copied()),
            seeds_that_reached_it: times.len(),
        };
        if setting.staleness == SYNCHRONOUS {
            setting.verdict = Some(Verdict::Synchronous);
        } else if let Some(synchronous) = synchronous_reward {
            // A seed decides the prompts and the draws, so runs that share one are compared with each other.
            let difference = |(seed, ours): &(u64, f64)| Some(ours - theirs.iter().find(|(other, _)| other == seed)?.1);
            let gain = synchronous - start_reward.unwrap_or(synchronous);
            let tolerance = (SHARE_OF_GAIN * gain).max(SHARE_OF_REWARD * synchronous.abs());
            let differences = Vec::from_iter(own.iter().filter_map(difference));
            setting.difference = Estimate::of(&differences);
            if setting.nothing_learned().is_none() {
                setting.judge(&differences, tolerance);
            }
        }
        Some(setting)
    }

    fn nothing_learned(&self) -> Option<String> {
        nothing_learned(self.synchronous_gain?, self.synchronous_reward?)
    }

    fn may_hold(&self) -> bool {
        matches!(self.verdict, Some(Verdict::Holds | Verdict::Unclear))
    }

    fn judge(&mut self, differences: &[f64], tolerance: f64) {
        self.tolerance = Some(tolerance);
        self.verdict = Some(match self.difference.filter(|_| differences.len() >= FEWEST_SEEDS) {
            Some(Estimate { low: Some(low), .. }) if low >= -tolerance => Verdict::Holds,
            Some(Estimate { high: Some(high), .. }) if high < -tolerance => Verdict::Worse,
            _ => Verdict::Unclear,
        });
        if self.verdict == Some(Verdict::Unclear) {
            self.more_seeds =
                runs_to_decide(differences, -tolerance).map(|all| all.max(FEWEST_SEEDS) - differences.len());
        }
    }
}

#[cfg(test)]
mod tests;
