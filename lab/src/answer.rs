//! A sweep's answer: how each setting did against the untrained model and synchronous training, and which k to use.

use std::collections::BTreeSet;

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
/// A larger k must be this much faster to be worth its lag.
const WORTHWHILE: f64 = 1.05;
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
    /// From the synchronous runs, seed by seed.
    pub difference: Option<Estimate>,
    /// The most that a run may fall short of those, and still hold.
    pub tolerance: Option<f64>,
    pub verdict: Option<Verdict>,
    /// That would settle an unclear verdict, if the mean and the spread stayed as they are.
    pub more_seeds: Option<usize>,
    pub tokens_per_s: Option<f64>,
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
    /// Of the fastest recommendation among those with about the best reward, whose other settings stand beside it.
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
    tokens_per_s: f64,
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
        for setting in settings.iter_mut().filter(|setting| setting.difference.is_some()) {
            if unfinished
                .iter()
                .any(|run| run.failed && run.family == setting.settings && run.staleness == setting.staleness)
            {
                (setting.verdict, setting.more_seeds) = (Some(Verdict::Worse), None);
            }
        }
        let unfinished_runs = unfinished.len();
        if BTreeSet::from_iter(arms.iter().map(|arm| arm.config.staleness)).len() < 2 {
            return Self { settings, unfinished_runs, ..Self::default() };
        }

        let (mut recommendations, mut prospects) = (Vec::new(), Vec::new());
        for own in settings.chunk_by(|a, b| a.settings == b.settings) {
            let Some(stale) = own.iter().find(|setting| setting.staleness != SYNCHRONOUS) else { continue };
            let synchronous = arms.iter().find(|arm| arm.family == stale.settings).and_then(|arm| baseline(arms, arm));
            let synchronous_speed = synchronous.and_then(speed);
            let mut recommendation = recommend(own, synchronous_speed);
            if synchronous.is_none() && unfinished.iter().any(|run| run.staleness == SYNCHRONOUS) {
                recommendation.reason = "No synchronous run has finished, so there is nothing to compare with.".into();
            }
            prospects.extend(prospect(own, &recommendation, synchronous_speed));
            recommendations.push(recommendation);
        }
        let best = prospects.iter().map(|prospect| prospect.reward).fold(f64::NEG_INFINITY, f64::max);
        prospects.retain(|prospect| prospect.reward + prospect.tolerance >= best);
        let fastest = prospects.into_iter().min_by(|a, b| b.tokens_per_s.total_cmp(&a.tokens_per_s));
        let (recommended_staleness, recommended_settings) = fastest.and_then(|prospect| prospect.choice).unzip();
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
                "seeds": setting.seeds,
                "untrained": places(setting.start_reward, 3),
                "held out": format!("{:.3}", setting.held_out_reward),
                "synchronous": places(setting.synchronous_reward, 3),
                "difference": setting.difference.map(|difference| format!("{difference:.3}")),
                "verdict": setting.verdict.filter(|verdict| *verdict != Verdict::Synchronous),
                "tokens/s": places(setting.tokens_per_s, 0),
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

fn prospect(own: &[Setting], recommendation: &Recommendation, synchronous_speed: Option<f64>) -> Option<Prospect> {
    let stale = own.iter().find(|setting| setting.staleness != SYNCHRONOUS)?;
    let (reward, tokens_per_s) = match recommendation.staleness {
        Some(SYNCHRONOUS) => (stale.synchronous_reward?, synchronous_speed?),
        Some(k) => {
            let chosen = own.iter().find(|setting| setting.staleness == k)?;
            (chosen.held_out_reward.mean, chosen.tokens_per_s?)
        }
        None => {
            let unclear = own.iter().filter(|setting| setting.verdict == Some(Verdict::Unclear));
            let fastest = unclear.filter_map(|setting| setting.tokens_per_s).reduce(f64::max)?;
            (stale.synchronous_reward?, fastest / WORTHWHILE)
        }
    };
    let choice = recommendation.staleness.map(|k| (k, stale.settings.clone()));
    Some(Prospect { reward, tolerance: stale.tolerance?, tokens_per_s, choice })
}

/// The synchronous runs of the same settings or, failing those, of ones that differ only where that cannot matter at
/// k = 0: in the correction.
fn baseline<'a>(arms: &'a [Arm], arm: &Arm) -> Option<&'a Arm> {
    let synchronous = || arms.iter().filter(|other| other.config.staleness == SYNCHRONOUS);
    let is_like = |other: &&Arm| {
        let free = ["staleness", "max_staleness", "tis", "tis_cap", "loss.tis_mask", "loss.clip_against", "late"];
        let mut pairs = arm.config.values().into_iter().zip(other.config.values());
        let is_free = |key: &str| free.contains(&key) || key.starts_with("loss.trust_");
        pairs.all(|((setting, ours), (_, theirs))| ours == theirs || is_free(&setting.key))
    };
    synchronous().find(|other| other.family == arm.family).or_else(|| synchronous().find(is_like))
}

fn speed(arm: &Arm) -> Option<f64> {
    arm.spread(|run| run.tokens_per_s).map(|speed| speed.mean)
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
            difference: None,
            tolerance: None,
            verdict: None,
            more_seeds: None,
            tokens_per_s: speed(arm),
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
            setting.judge(&own.iter().filter_map(difference).collect::<Vec<_>>(), tolerance);
        }
        Some(setting)
    }

    fn judge(&mut self, differences: &[f64], tolerance: f64) {
        (self.difference, self.tolerance) = (Estimate::of(differences), Some(tolerance));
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

/// The smallest k that holds and is about as fast as the fastest that does.
fn recommend(own: &[Setting], synchronous_speed: Option<f64>) -> Recommendation {
    let answer = |staleness, reason| Recommendation { settings: own[0].settings.clone(), staleness, reason };
    let Some(synchronous_speed) = synchronous_speed.filter(|_| own.iter().all(|setting| setting.verdict.is_some()))
    else {
        return answer(None, "There is no synchronous run to compare with; add 0 to the values of `staleness`.".into());
    };
    let speed_up = |setting: &Setting| setting.tokens_per_s.unwrap_or_default() / synchronous_speed;
    let with = |verdict| own.iter().filter(move |setting| setting.verdict == Some(verdict));
    let fastest = with(Verdict::Holds).map(speed_up).fold(1.0, f64::max);
    let chosen = with(Verdict::Holds).find(|setting| fastest >= WORTHWHILE && speed_up(setting) * WORTHWHILE > fastest);
    let chosen_speed = chosen.map_or(1.0, speed_up);
    let tempting = with(Verdict::Unclear).filter(|setting| speed_up(setting) >= WORTHWHILE * chosen_speed);
    let doubt = |setting: &Setting| {
        let settle = match setting.more_seeds {
            Some(1) => "about 1 more seed would".into(),
            Some(count) => format!("about {count} more seeds would"),
            None => "it lies so near the tolerance that a hundred seeds might not".into(),
        };
        let (k, speed) = (setting.staleness, speed_up(setting));
        format!("The seeds cannot tell whether k = {k} holds, at {speed:.2} times the synchronous speed; {settle}.")
    };
    let doubts: Vec<String> = tempting.map(doubt).collect();
    let worse: Vec<String> = with(Verdict::Worse).map(|setting| setting.staleness.to_string()).collect();
    let (staleness, mut sentences) = match chosen {
        Some(Setting { staleness, tolerance, .. }) => {
            let reason = format!(
                "Use k = {staleness}. It runs at {chosen_speed:.2} times the synchronous speed, and gives up at most \
                 {:.3} of held-out reward. No larger k that holds is 5% faster.",
                tolerance.unwrap_or_default()
            );
            (Some(*staleness), vec![reason])
        }
        None if doubts.is_empty() => (Some(SYNCHRONOUS), vec!["Use k = 0. No k that may hold is 5% faster.".into()]),
        None => (None, Vec::new()),
    };
    sentences.extend(doubts);
    sentences.extend((!worse.is_empty()).then(|| format!("It learns less at k = {}.", worse.join(", "))));
    answer(staleness, sentences.join(" "))
}

#[cfg(test)]
mod tests {
    use stagger_common::Config;
    use stagger_common::records::{Evaluation, StepMetrics};

    use super::*;

    /// Untrained, it scores 0.8. Its training reward reaches the final held-out one in the second of three steps.
    fn arm(k: u64, speed: u64, rewards: &[f64]) -> Arm {
        let config = Config { staleness: Staleness::Bounded(k), steps: 3, ..Config::default() };
        let run = |(seed, &reward): (usize, &f64)| {
            let step = |(step, reward): (u64, f64)| {
                let time_s = 1000.0 * step as f64 / speed as f64;
                StepMetrics { step, reward, time_s, completion_tokens: 1000, ..StepMetrics::default() }
            };
            let evaluation =
                |(step, reward)| Evaluation { step, reward, length: 1.0, prompts: 1, ..Evaluation::default() };
            Run {
                folder: "".into(),
                config: Config { seed: seed as u64, ..config.clone() },
                steps: [(1, 0.8), (2, reward), (3, reward)].map(step).into(),
                evaluations: [(0, 0.8), (3, reward)].map(evaluation).into(),
                supervised: Vec::new(),
            }
        };
        Arm { name: String::new(), family: String::new(), runs: rewards.iter().enumerate().map(run).collect(), config }
    }

    fn synchronous() -> Arm {
        arm(0, 100, &[0.91, 0.92, 0.93])
    }

    #[test]
    fn the_smallest_k_that_holds_and_is_about_the_fastest_is_recommended() {
        let good = [0.912, 0.92, 0.934];
        let arms = [
            arm(16, 300, &[0.70, 0.72, 0.74]),
            synchronous(),
            arm(1, 130, &good),
            arm(2, 200, &good),
            arm(4, 205, &good),
        ];
        let answer = Answer::of(&arms, &[]);
        assert_eq!(answer.recommended_staleness, Some(Staleness::Bounded(2)));
        assert!(answer.findings()[0].contains("2.00 times") && answer.findings()[0].ends_with("less at k = 16."));
        let (chosen, worse) = (&answer.settings[2], &answer.settings[4]);
        assert_eq!(
            format!("{:.3} {:.3}", chosen.tolerance.unwrap(), chosen.difference.unwrap()),
            "0.030 0.002 (-0.003 to 0.007)"
        );
        assert_eq!((chosen.time_to_synchronous_s, chosen.seeds_that_reached_it), (Some(10.0), 2));
        assert_eq!((worse.verdict, worse.time_to_synchronous_s), (Some(Verdict::Worse), None));
    }

    #[test]
    fn seeds_that_cannot_tell_say_so_and_how_many_more_would() {
        // The differences have mean 0 and deviation 0.03, so t / sqrt(n) must fall below 1: 2.447 / sqrt(7) does.
        let answer = Answer::of(&[synchronous(), arm(4, 200, &[0.88, 0.92, 0.96])], &[]);
        assert_eq!((answer.recommended_staleness, answer.settings[1].more_seeds), (None, Some(4)));
        assert!(answer.findings()[0].contains("cannot tell whether k = 4 holds"));
        let single = Answer::of(&[arm(0, 100, &[0.9]), arm(4, 200, &[0.9])], &[]);
        assert_eq!((single.recommended_staleness, single.settings[1].more_seeds), (None, Some(2)));
    }

    #[test]
    fn with_nothing_to_gain_it_is_0_and_with_nothing_to_compare_it_is_none() {
        let unclear_but_no_faster = Answer::of(&[synchronous(), arm(4, 102, &[0.88, 0.92, 0.96])], &[]);
        assert_eq!(unclear_but_no_faster.recommended_staleness, Some(SYNCHRONOUS));
        let alone = Answer::of(&[arm(1, 100, &[0.9, 0.9]), arm(4, 200, &[0.9, 0.9])], &[]);
        assert!(alone.recommended_staleness.is_none() && alone.findings()[0].contains("add 0"));
    }

    #[test]
    fn a_failed_seed_counts_against_its_k_and_is_named() {
        let arms = [synchronous(), arm(4, 200, &[0.912, 0.92, 0.934])];
        let answer = |failed| {
            Answer::of(&arms, &[Unfinished { family: String::new(), staleness: Staleness::Bounded(4), failed }])
        };
        assert_eq!(answer(true).recommended_staleness, Some(SYNCHRONOUS));
        assert_eq!(answer(false).recommended_staleness, Some(Staleness::Bounded(4)));
        assert!(answer(false).findings()[1].contains("leaves out 1 runs"));
    }

    #[test]
    fn a_correction_that_fails_does_not_answer_for_one_that_may_hold() {
        let bad = || Arm { family: "tis=none".into(), ..arm(4, 200, &[0.1, 0.11, 0.12]) };
        let answer =
            |rewards: &[f64]| Answer::of(&[bad(), synchronous(), arm(4, 200, rewards)], &[]).recommended_staleness;
        assert_eq!(answer(&[0.88, 0.92, 0.96]), None);
        assert_eq!(answer(&[0.905, 0.916, 0.924]), Some(Staleness::Bounded(4)));
    }
}
