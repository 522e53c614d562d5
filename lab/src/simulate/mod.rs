//! Predicts throughput and lag by driving the real ledger with a simulated clock.

mod cluster;
mod workload;

use serde::Serialize;
use stagger_common::config::{Late, Staleness};
pub use workload::Workload;

#[derive(Clone, Debug)]
pub struct Layout {
    pub rollouts: usize,
    pub learners: usize,
    /// Sequences that each server decodes at once.
    pub lanes: usize,
    /// Groups in a step.
    pub batch: usize,
    pub steps: u64,
    pub late: Late,
    /// The largest bound that `auto` may choose.
    pub max_staleness: u64,
}

#[derive(Clone, Debug, Serialize)]
pub struct Prediction {
    pub time_s: f64,
    pub samples_per_s: f64,
    /// After the first step, as a run's summary counts it.
    pub tokens_per_s: f64,
    /// Counted from the version at each group's start.
    pub lag_mean: f64,
    pub bound_mean: f64,
    pub lane_utilisation: f64,
    pub learner_utilisation: f64,
}

#[derive(Debug, Serialize)]
pub struct Suggestion {
    pub staleness: Staleness,
    pub rollouts: usize,
    pub learners: usize,
    pub samples_per_s: f64,
}

/// Nothing learns here, so no drift ever lowers the bound of `auto`.
pub fn predict(workload: &Workload, layout: &Layout, staleness: Staleness) -> Prediction {
    cluster::Cluster::new(workload, layout, staleness).run()
}

/// Of the splits of `devices` between the roles and the `bounds` given, the smallest bound that comes within 5% of
/// the best throughput, with its best split. Lag costs accuracy, so the last few percent are not worth it.
pub fn suggest(workload: &Workload, layout: &Layout, devices: usize, bounds: &[Staleness]) -> Option<Suggestion> {
    let best_split = |&staleness: &Staleness| {
        let with = |learners: usize| {
            let layout = Layout { learners, rollouts: devices - learners, ..layout.clone() };
            let samples_per_s = predict(workload, &layout, staleness).samples_per_s;
            Suggestion { staleness, rollouts: layout.rollouts, learners, samples_per_s }
        };
        // Throughput rises with the learners and then falls, so a coarse search can close in on its peak.
        let (mut low, mut high) = (1, devices.checked_sub(1)?);
        loop {
            let stride = high.saturating_sub(low).div_ceil(5).max(1);
            let best =
                (low..=high).step_by(stride).map(with).max_by(|a, b| a.samples_per_s.total_cmp(&b.samples_per_s))?;
            if stride == 1 {
                return Some(best);
            }
            (low, high) = (low.max((best.learners + 1).saturating_sub(stride)), high.min(best.learners + stride - 1));
        }
    };
    let all: Vec<Suggestion> = bounds.iter().filter_map(best_split).collect();
    let best = all.iter().map(|one| one.samples_per_s).fold(0.0, f64::max);
    all.into_iter().filter(|one| one.samples_per_s >= 0.95 * best).min_by_key(|one| one.staleness)
}

#[cfg(test)]
mod tests {
    use stagger_common::config::Staleness::Bounded;

    use super::workload::Lengths;
    use super::*;

    fn layout(lanes: usize, steps: u64) -> Layout {
        Layout { rollouts: 1, learners: 1, lanes, batch: lanes, steps, late: Late::Wait, max_staleness: 16 }
    }

    #[test]
    fn a_case_worked_by_hand_ends_when_it_should() {
        let groups = [1.0, 5.0, 1.0, 1.0, 1.0, 1.0].map(|length| (0.0, vec![length])).into();
        let workload = Workload { lengths: Lengths::Replayed(groups), ..Workload::lognormal(0.0, 0, 0.5) };
        assert_eq!([0, 1].map(Bounded).map(|k| predict(&workload, &layout(2, 3), k).time_s), [10.0, 8.0]);
    }

    #[test]
    fn lognormal_lengths_give_the_figures_of_an_independent_model() {
        for (sigma, rates, lag, utilisation) in [
            (0.25, [12.0662, 22.9598, 30.5502], 2.581, 0.381),
            (0.75, [6.6079, 12.3901, 24.8540], 3.827, 0.213),
            (1.25, [3.8950, 6.8624, 13.8489], 3.833, 0.126),
        ] {
            let ours =
                [0, 1, 4].map(Bounded).map(|k| predict(&Workload::lognormal(sigma, 1, 1.0 / 32.0), &layout(32, 60), k));
            assert!(ours.iter().zip(rates).all(|(ours, rate)| (ours.samples_per_s - rate).abs() < 1e-4), "{ours:?}");
            let pairs = [(ours[1].lag_mean, 0.983), (ours[2].lag_mean, lag), (ours[0].lane_utilisation, utilisation)];
            assert!(pairs.iter().all(|(ours, expected)| (ours - expected).abs() < 1e-3), "{ours:?}");
        }
    }

    #[test]
    fn the_suggested_split_balances_the_roles() {
        // A server makes one sample a second, and a learner trains on a third of one.
        let layout = Layout { lanes: 1, batch: 60, ..layout(1, 40) };
        let best = suggest(&Workload::lognormal(0.0, 0, 3.0), &layout, 40, &[0, 1, 2, 4].map(Bounded)).unwrap();
        assert_eq!((best.staleness, best.rollouts, best.learners), (Bounded(1), 10, 30));
    }

    #[test]
    fn auto_is_about_as_fast_as_the_best_bound_and_stays_near_the_smallest_that_is() {
        // Lanes for two steps and for sixteen; a learner that is the bottleneck, one in balance, and one that mostly waits.
        for (lanes, sigma, step_s) in [64, 512].into_iter().flat_map(|lanes| {
            [0.0, 0.5, 1.0].into_iter().flat_map(move |sigma| [8.0, 1.0, 0.1].map(|step_s| (lanes, sigma, step_s)))
        }) {
            let workload = Workload::lognormal(sigma, 1, step_s / 32.0);
            let layout = Layout { batch: 32, ..layout(lanes, 300) };
            let speeds = Vec::from_iter((0..=16).map(|k| predict(&workload, &layout, Bounded(k)).samples_per_s));
            let best = speeds.iter().copied().fold(0.0, f64::max);
            let enough = speeds.iter().position(|speed| *speed >= 0.99 * best).unwrap() as f64;
            let auto = predict(&workload, &layout, Staleness::Auto);
            let case = format!("{lanes} lanes, sigma {sigma}, {step_s} s: {auto:?}, against {best} at k = {enough}");
            assert!(auto.samples_per_s > 0.9 * best && auto.bound_mean < 1.5 * enough + 1.5, "{case}");
        }
    }
}
