//! Watches a run's metrics for the ways in which RL goes wrong without failing.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use stagger_common::records::{Evaluation, StepMetrics};
use stagger_common::tools::ToolCounts;

use crate::statistics::mean;

/// Single steps are too noisy to judge.
const WINDOW: usize = 10;
/// A tool is judged afresh after so many calls, since it may break at any time.
const TOOL_WINDOW: u64 = 20;

#[derive(Default)]
pub struct Health {
    recent: VecDeque<StepMetrics>,
    best_reward: Option<f64>,
    first_gap: Option<f64>,
    start_reward: Option<f64>,
    warned: BTreeSet<&'static str>,
    tools: BTreeMap<String, ToolCounts>,
    broken_tools: BTreeSet<String>,
}

impl Health {
    /// The warnings that this step brings. Each kind comes once in a run.
    pub fn observe(&mut self, step: &StepMetrics) -> Vec<String> {
        let mut found = Vec::new();
        if step.skipped_updates > 0 {
            found.push(("skipped", "the gradient was not finite, so the update was skipped".to_owned()));
        }
        if step.lag_max.is_none() && step.masked_samples > 0 {
            found.push(("masked", "every sample was masked, so nothing was learned; raise `max_new_tokens`".into()));
        }
        if let Some(error) = &step.reward_error {
            found.push((
                "reward",
                format!(
                    "{error}; metrics.jsonl counts these as `reward_failures`, {} in this step",
                    step.reward_failures
                ),
            ));
        }
        if step.filtered_groups > 0 && step.zero_variance_share == Some(1.0) {
            let (count, reward) = (step.filtered_groups, step.reward);
            let fact = format!(
                "{count} groups were replaced for having equal rewards, and the rest have them too (mean {reward})"
            );
            found.push(("filtered", fact + "; check `reward`, or use prompts that the model sometimes gets right"));
        }
        if step.overridden_requests > 0 {
            let fact = "the agent asks for its own temperature, top-p or seed, and the run's settings hold instead";
            found.push(("overridden", format!("{fact}, since the loss needs the whole distribution")));
        }
        if let Some((setting, count)) = step.limits_reached.iter().max_by_key(|(_, count)| **count) {
            let fact = format!("{count} episodes reached `{setting}`; metrics.jsonl counts them as `limits_reached`");
            found.push(("limits", fact));
        }
        self.recent.push_back(step.clone());
        if self.recent.len() == WINDOW {
            self.judge_window(&mut found);
            self.recent.pop_front();
        }
        found.retain(|(kind, _)| self.warned.insert(kind));
        let warnings = found.into_iter().map(|(_, warning)| warning).chain(self.judge_tools(step));
        warnings.map(|warning| format!("step {}: {warning}", step.step)).collect()
    }

    /// Once for each tool.
    fn judge_tools(&mut self, step: &StepMetrics) -> Vec<String> {
        let mut found = Vec::new();
        for (name, counts) in &step.tools {
            let recent = self.tools.entry(name.clone()).or_default();
            recent.add(counts);
            found.extend(recent.warning(name).filter(|_| self.broken_tools.insert(name.clone())));
            if recent.calls >= TOOL_WINDOW {
                self.tools.remove(name);
            }
        }
        found
    }

    /// A warning for each evaluation that lost samples, and the first time that the held-out reward is below that of the first.
    pub fn observe_evaluation(&mut self, evaluation: &Evaluation) -> Option<String> {
        let &Evaluation { step, reward, prompts, lost_samples, .. } = evaluation;
        if let Some(error) = &evaluation.error {
            let outcome = evaluation.reward_floor.map_or("it has no score".into(), |floor| {
                format!(
                    "its score is {floor:.3} with those as failures, and {reward:.3} on the other {prompts} prompts"
                )
            });
            return Some(format!(
                "step {step}: the held-out evaluation lost {lost_samples} samples, so {outcome}; {error}"
            ));
        }
        let start = *self.start_reward.get_or_insert(reward);
        (reward < start && self.warned.insert("held out")).then(|| {
            format!(
                "step {step}: the held-out reward on {prompts} prompts is {reward:.3}, below the {start:.3} that it \
                 started from; if it stays there, lower `lr` or `staleness`"
            )
        })
    }

    fn judge_window(&mut self, found: &mut Vec<(&'static str, String)>) {
        let reward = mean(self.recent.iter().map(|step| step.reward)).unwrap_or_default();
        let best = self.best_reward.map_or(reward, |best| best.max(reward));
        self.best_reward = Some(best);
        if best - reward > (0.5 * best.abs()).max(0.15) {
            found.push((
                "collapse",
                format!("the reward has collapsed from {best:.2} to {reward:.2}; lower `lr` or `staleness`"),
            ));
        }
        if let Some(gap) = mean(self.recent.iter().filter_map(|step| step.logprob_gap_mean)) {
            let first = *self.first_gap.get_or_insert(gap);
            if gap > 0.25 && gap > 3.0 * first {
                let growth = format!(
                    "the sampler's and the learner's log-probabilities now differ by {gap:.2}, up from {first:.2}"
                );
                found.push(("mismatch", growth + "; lower `lr` or `staleness`"));
            }
        }
        if self.recent.iter().all(|step| step.zero_variance_share == Some(1.0) && step.teacher_kl.is_none()) {
            let fact = format!(
                "for {WINDOW} steps each group's rewards were all equal (mean {reward:.2}), which gives no signal"
            );
            found.push(("flat", fact + "; read samples.jsonl, and check `reward` and `max_new_tokens`"));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Twenty healthy steps, then twenty that `spoil` has changed.
    fn warnings(spoil: fn(&mut StepMetrics)) -> Vec<String> {
        let mut health = Health::default();
        let observe = |step: u64| {
            let reward = 0.4 + 0.4 * (step % 2) as f64;
            let mut metrics =
                StepMetrics { step, reward, logprob_gap_mean: Some(0.02), lag_max: Some(1), ..Default::default() };
            if step > 20 {
                spoil(&mut metrics);
            }
            health.observe(&metrics)
        };
        (1..=40).flat_map(observe).collect()
    }

    #[test]
    fn a_held_out_reward_below_its_start_is_reported_once() {
        let mut health = Health::default();
        let observe = |(step, reward)| {
            health.observe_evaluation(&Evaluation {
                step,
                reward,
                time_s: 0.0,
                length: 1.0,
                prompts: 9,
                ..Evaluation::default()
            })
        };
        let warnings: Vec<_> = (0..).zip([0.8, 0.9, 0.8, 0.76, 0.5]).filter_map(observe).collect();
        assert!(
            warnings.len() == 1 && warnings[0].starts_with("step 3") && warnings[0].contains("0.760, below the 0.800")
        );
    }

    #[test]
    fn a_negative_reward_that_rises_is_no_collapse() {
        let mut health = Health::default();
        let step = |step: u64| StepMetrics { step, reward: step as f64 - 100.0, ..StepMetrics::default() };
        assert!((1..=40).map(step).all(|step| health.observe(&step).is_empty()));
    }

    #[test]
    fn each_fault_is_reported_once_and_noise_never() {
        assert_eq!(warnings(|_| ()), [""; 0]);
        for (spoil, expected) in [
            ((|step| step.reward = 0.1) as fn(&mut StepMetrics), "collapsed from 0.60"),
            (|step| step.logprob_gap_mean = Some(0.5), "up from 0.02"),
            (|step| step.zero_variance_share = Some(1.0), "step 30: for 10 steps"),
            (|step| (step.lag_max, step.masked_samples) = (None, 8), "step 21: every sample was masked"),
            (|step| step.skipped_updates = 1, "step 21: the gradient was not finite"),
        ] {
            let warnings = warnings(spoil);
            assert!(warnings.len() == 1 && warnings[0].contains(expected), "{warnings:?}");
        }
    }
}
