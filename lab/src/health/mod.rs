//! Watches a run's metrics for the ways in which RL goes wrong without failing.

mod collapse;

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use collapse::Point;
use stagger_common::Config;
use stagger_common::records::{Evaluation, StepMetrics};
use stagger_common::tools::ToolCounts;

use crate::statistics::mean;

/// Single steps are too noisy to judge.
const WINDOW: usize = 10;
/// A tool is judged afresh after so many calls, since it may break at any time.
const TOOL_WINDOW: u64 = 20;
/// Between the sampler's and the learner's log-probabilities, in nats.
const LARGE_GAP: f64 = 0.25;
/// An update that moves the weights by less than this share of their size is within two or three units of fp32's last place.
const LEAST_UPDATE: f64 = 3e-7;

pub struct Health {
    config: Config,
    recent: VecDeque<StepMetrics>,
    history: Vec<Point>,
    /// Where in that the window with the best reward starts.
    best: usize,
    first_gap: Option<f64>,
    start_reward: Option<f64>,
    warned: BTreeSet<&'static str>,
    tools: BTreeMap<String, ToolCounts>,
    broken_tools: BTreeSet<String>,
}

impl Health {
    pub fn new(config: &Config) -> Self {
        Self {
            config: config.clone(),
            recent: VecDeque::new(),
            history: Vec::new(),
            best: 0,
            first_gap: None,
            start_reward: None,
            warned: BTreeSet::new(),
            tools: BTreeMap::new(),
            broken_tools: BTreeSet::new(),
        }
    }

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
        self.history.push(Point::of(step));
        self.recent.push_back(step.clone());
        self.recent.drain(..self.recent.len().saturating_sub(WINDOW));
        let mut warnings = Vec::from_iter(self.judge_collapse());
        if self.history.len() == WINDOW {
            warnings.extend(self.judge_constant_rewards());
        }
        if self.recent.len() == WINDOW {
            found.extend(self.judge_updates().map(|warning| ("still", warning)));
            found.extend(self.judge_mismatch().map(|warning| ("mismatch", warning)));
            found.extend(self.judge_signal().map(|warning| ("flat", warning)));
        }
        found.retain(|(kind, _)| self.warned.insert(kind));
        let others = found.into_iter().map(|(_, warning)| warning).chain(self.judge_tools(step));
        warnings.extend(others.map(|warning| (step.step, warning)));
        warnings.into_iter().map(|(step, warning)| format!("step {step}: {warning}")).collect()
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

    /// A warning for each evaluation that lost samples, and the first time that the held-out reward is clearly below its start.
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
        let noise = start.abs() / (prompts as f64).sqrt();
        (reward < start - noise && self.warned.insert("held out")).then(|| {
            format!(
                "step {step}: the held-out reward on {prompts} prompts is {reward:.3}, below the {start:.3} that it \
                 started from; if it stays there, lower `lr` or `staleness`"
            )
        })
    }

    /// With the step at which it began. What follows from it is not reported as a trouble of its own.
    fn judge_collapse(&mut self) -> Option<(u64, String)> {
        if self.warned.contains("collapse") {
            return None;
        }
        let found = collapse::find(&self.history, self.best, &self.config).or_else(|| self.collapse_of_signal());
        if let Some(last) = self.history.len().checked_sub(WINDOW)
            && collapse::reward(&self.history[last..]) > collapse::reward(&self.history[self.best..][..WINDOW])
        {
            self.best = last;
        }
        found.inspect(|_| self.warned.extend(["collapse", "flat", "filtered", "masked", "mismatch", "held out"]))
    }

    /// A reward that was low from the start has too little to lose for a fall to stand out. But it can stop varying.
    fn collapse_of_signal(&self) -> Option<(u64, String)> {
        let (before, after) = self.history.split_at_checked(self.history.len().checked_sub(WINDOW)?)?;
        let (first, reward) = (before.get(..1)?, collapse::reward(after));
        let change = collapse::change_of_policy(first, after, 3.0)?;
        (self.has_no_signal() && reward < collapse::reward(before)).then(|| {
            let cause = collapse::blame_the_rate(after, &self.config);
            let step = collapse::since_fall(&self.history, before.len(), collapse::reward(before))[0].step;
            (step, format!("the reward collapsed to {reward:.2} and stayed there, and {change}: {cause}"))
        })
    }

    fn has_no_signal(&self) -> bool {
        self.recent.iter().all(|step| step.zero_variance_share == Some(1.0) && step.teacher_kl.is_none())
    }

    /// Only the first steps are judged, since a term that the model has learned to satisfy is constant too.
    fn judge_constant_rewards(&mut self) -> Vec<(u64, String)> {
        if self.config.distill.reward_weight == 0.0 || self.config.is_unrewarded() {
            return Vec::new();
        }
        // From each step's mean and standard deviation.
        let constant = |figures: &dyn Fn(&StepMetrics) -> Option<(f64, f64)>| {
            let all = Vec::from_iter(self.recent.iter().filter_map(figures));
            let first = all.first().filter(|_| 2 * all.len() >= WINDOW)?.0;
            let is_same = |&(mean, std): &(f64, f64)| std == 0.0 && (mean - first).abs() <= 1e-9 * first.abs();
            all.iter().all(is_same).then_some(first as f32)
        };
        let terms = &self.config.reward.terms;
        let mut found = Vec::new();
        for term in terms.iter().filter(|term| term.weight != 0.0) {
            let figures = |step: &StepMetrics| match step.scores.get(&term.name) {
                Some(score) => Some((*score, *step.score_stds.get(&term.name)?)),
                None => Some((step.reward / term.weight, *step.score_stds.get(&term.name)?)),
            };
            found.extend(constant(&figures).map(|value| (format!("the reward `{}`", term.name), value)));
        }
        let whole = constant(&|step| Some((step.reward, step.reward_std?)));
        if found.is_empty() {
            found.extend(whole.map(|value| ("the reward".into(), value)));
        }
        self.warned.extend(whole.map(|_| "flat"));
        let (step, advice) = (self.history[0].step, self.advice_on_equal_rewards());
        let warning = |(name, value)| {
            let fact = format!("{name} is always the same: it gave {value} to every sample of {WINDOW} steps");
            (step, format!("{fact}, so it teaches nothing; {advice}"))
        };
        found.into_iter().map(warning).collect()
    }

    fn advice_on_equal_rewards(&self) -> String {
        match mean(self.recent.iter().map(|step| step.truncated_share)).filter(|share| *share > 0.9) {
            Some(share) => format!("read samples.jsonl, where {:.0}% reached `max_new_tokens`", 100.0 * share),
            None => "read samples.jsonl, and check what it is given".into(),
        }
    }

    /// Judged near the peak of the rate's schedule, and only where there was a gradient to follow.
    fn judge_updates(&self) -> Option<String> {
        let counts = |step: &StepMetrics| step.lr >= self.config.lr / 2.0 && step.grad_norm > Some(0.0);
        let unscaled = |step: &StepMetrics| Some(step.update_ratio? / step.trust_step_scale.unwrap_or(1.0));
        let ratios = Vec::from_iter(self.recent.iter().filter(|step| counts(step)).filter_map(unscaled));
        let is_still = 2 * ratios.len() >= WINDOW && ratios.iter().all(|ratio| *ratio < LEAST_UPDATE);
        let ratio = mean(ratios).filter(|_| is_still)?;
        Some(format!(
            "the learning rate is too low to move the weights: an update changes them by {ratio:.0e} of their size; \
             raise `lr` from {:e}",
            self.config.lr
        ))
    }

    fn judge_mismatch(&mut self) -> Option<String> {
        let gap = mean(self.recent.iter().filter_map(|step| step.logprob_gap_mean))?;
        let first = *self.first_gap.get_or_insert(gap);
        (gap > LARGE_GAP && gap > 3.0 * first).then(|| {
            format!(
                "the sampler's and the learner's log-probabilities now differ by {gap:.2}, up from {first:.2}; \
                 lower `lr` or `staleness`"
            )
        })
    }

    fn judge_signal(&self) -> Option<String> {
        let reward = collapse::reward(&self.history[self.history.len() - WINDOW..]);
        let advice = match reward - self.history[0].reward > 0.1 * reward.abs() && self.history.len() > WINDOW {
            true => "the model may have learned all that these prompts teach".into(),
            false => self.advice_on_equal_rewards(),
        };
        let fact = format!("for {WINDOW} steps each group's rewards were all equal (mean {reward:.2})");
        self.has_no_signal().then(|| format!("{fact}, which gives no signal; {advice}"))
    }
}

#[cfg(test)]
mod tests;
