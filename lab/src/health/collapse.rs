//! Finds the step at which a reward collapsed, and the likely cause.

use stagger_common::Config;
use stagger_common::config::Tis;
use stagger_common::records::StepMetrics;

use super::{LARGE_GAP, WINDOW};
use crate::statistics::mean;

/// A collapse loses this share of the reward or, where that has an offset, its whole standard deviation. And at least so much.
const SHARE_LOST: f64 = 0.5;
const LEAST_LOST: f64 = 0.15;
/// It must also stand out from the noise by so many standard errors, since each step of a long run is tested.
const SURE: f64 = 4.5;
/// Fewer will do after a violent update.
const SURE_IF_VIOLENT: f64 = 3.0;
/// And so many more against the best steps, which were picked for being high.
const LUCK_OF_THE_BEST: f64 = 1.0;
/// It must last for so many steps.
const FEWEST_STEPS: usize = 3;
/// Shares of the weights' size by which one update moves them. Runs that learn well stay below the first.
const LARGE_UPDATE: f64 = 3e-3;
const VIOLENT_UPDATE: f64 = 1e-2;

/// What is kept of each step.
#[derive(Clone, Copy)]
pub(super) struct Point {
    pub step: u64,
    pub reward: f64,
    std: f64,
    entropy: f64,
    length: f64,
    lag: f64,
    update: f64,
    gap: f64,
}

impl Point {
    pub fn of(step: &StepMetrics) -> Self {
        // Without a record of the spread, that of a fair coin.
        let (std, lag) = (step.reward_std.unwrap_or(0.5), step.lag_mean.unwrap_or_default());
        let (update, gap) = (step.update_ratio.unwrap_or_default(), step.logprob_gap_mean.unwrap_or_default());
        let StepMetrics { step, reward, entropy, length, .. } = *step;
        Self { step, reward, std, entropy, length, lag, update, gap }
    }
}

fn average(points: &[Point], figure: fn(&Point) -> f64) -> f64 {
    mean(points.iter().map(figure)).unwrap_or_default()
}

pub(super) fn reward(points: &[Point]) -> f64 {
    average(points, |point| point.reward)
}

/// The step at which it began and what to say, if the `history` ends in a collapse. The window with the best reward so far
/// starts at `best`.
pub(super) fn find(history: &[Point], best: usize, config: &Config) -> Option<(u64, String)> {
    let mut falls = Vec::new();
    for start in (FEWEST_STEPS..=WINDOW).filter_map(|len| history.len().checked_sub(len)).filter(|start| *start > 0) {
        // A sudden fall shows against the steps just before it, and a slow one against the best.
        for (first, luck) in [(start.saturating_sub(WINDOW), 0.0), (best, LUCK_OF_THE_BEST)] {
            let Some(before) = history.get(first..start.min(first + WINDOW)).filter(|_| first < start) else {
                continue;
            };
            let sure = sureness(before, &history[start..], config.prompts_per_step, luck);
            falls.extend(sure.map(|sure| (sure, before, start)));
        }
    }
    let (_, before, start) = falls.into_iter().max_by(|a, b| a.0.total_cmp(&b.0))?;
    let after = since_fall(history, start, reward(before));
    let fact = format!("the reward collapsed from {:.2} to {:.2}", reward(before), reward(after));
    let cause = match change_of_policy(before, after, 1.3).or_else(|| haste(&[before, after].concat())) {
        Some(change) => format!("and {change}: {}", blame_the_rate(after, config)),
        None => "while entropy and length stayed as they were: check the reward and the data, and then `lr`".into(),
    };
    Some((after[0].step, format!("{fact}, {cause}")))
}

/// The steps from the first of those around `start` that are nearer to the reward since then than to the `earlier` one.
pub(super) fn since_fall(history: &[Point], start: usize, earlier: f64) -> &[Point] {
    let middle = (earlier + reward(&history[start..])) / 2.0;
    let is_low = |index: &usize| history[*index].reward < middle;
    let first = (0..start).rev().take_while(is_low).last().or((start..history.len()).find(is_low));
    &history[first.unwrap_or(start)..]
}

/// In words, if the learner was moving fast in these steps.
fn haste(points: &[Point]) -> Option<String> {
    let (update, gap) = (largest_update(points), average(points, |point| point.gap));
    if update > LARGE_UPDATE {
        return Some(format!("an update moved the weights by {:.1}% of their size", 100.0 * update));
    }
    (gap > LARGE_GAP).then(|| format!("the learner was {gap:.2} nats a token from its sampler"))
}

fn largest_update(points: &[Point]) -> f64 {
    points.iter().map(|point| point.update).fold(0.0, f64::max)
}

/// How many standard errors a fall has, if it is a collapse. A group's samples share a prompt, so each group counts as one.
fn sureness(before: &[Point], after: &[Point], groups: usize, luck: f64) -> Option<f64> {
    let (both, lost) = ([before, after].concat(), reward(before) - reward(after));
    let middle = reward(&both);
    let variance = mean(both.iter().map(|point| point.std.powi(2) + (point.reward - middle).powi(2)))?;
    let error = (variance / groups as f64 * (1.0 / before.len() as f64 + 1.0 / after.len() as f64)).sqrt();
    let is_deep = lost > (SHARE_LOST * reward(before).abs()).min(variance.sqrt()).max(LEAST_LOST);
    let sure = if largest_update(&both) > VIOLENT_UPDATE { SURE_IF_VIOLENT } else { SURE };
    (is_deep && lost > (sure + luck) * error).then(|| lost / error)
}

/// In words, if the entropy or the length has changed by this `factor`.
pub(super) fn change_of_policy(before: &[Point], after: &[Point], factor: f64) -> Option<String> {
    let change = |name: &str, figure: fn(&Point) -> f64| {
        let (from, to) = (average(before, figure), average(after, figure));
        (from.max(to) > factor * from.min(to)).then(|| format!("{name} went from {from:.3} to {to:.3}"))
    };
    change("entropy", |point| point.entropy).or_else(|| change("the answers' length", |point| point.length))
}

pub(super) fn blame_the_rate(after: &[Point], config: &Config) -> String {
    let (lr, lag) = (config.lr, average(after, |point| point.lag));
    if config.tis == Tis::Trust || lag < 0.5 {
        return format!("the learning rate is too high; lower `lr` from {lr:e}");
    }
    format!(
        "the learning rate is too high for a lag of {lag:.0} under `tis = {}`; \
         lower `lr` from {lr:e}, lower `staleness`, or use `--tis trust`",
        config.tis
    )
}
