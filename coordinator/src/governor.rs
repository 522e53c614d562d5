//! `--staleness auto`: how many steps sampling runs ahead of training. Pure, like the ledger that owns it.
//!
//! Waiting pushes it up, slack lets it down, and drift sets its ceiling. `docs/staleness.md` gives the rules.

use stagger_common::records::StepMetrics;

/// Within the trust region: the masked share above which samples are too old. An update has a sixth of its size there.
const MOST_MASKED: f64 = 0.05;
/// Without it nothing holds the learner back, so the spread of the importance ratios must stay below this.
const MOST_SPREAD: f64 = 0.07;
/// What is kept of the running means of lag and drift in each step.
const MEMORY: f64 = 0.75;
/// And of the drift in a step that had no lag and so tells nothing. In the end, a stale step is tried again.
const FADING: f64 = 0.97;
/// Slack must last for so many steps, and for as many as are under way, before it is taken up.
const PATIENCE: u64 = 8;
/// The run goes one step further ahead each time that it has starved for this share of a training step's time.
const STEPS_TO_RAISE: f64 = 0.5;
/// Stands for a training step's time until one has been timed.
const UNTIMED_STEP_S: f64 = 0.2;

/// How far a step's samples were from the learner.
#[derive(Clone, Copy, Debug, Default)]
pub struct Drift {
    pub lag: Option<f64>,
    pub masked_share: Option<f64>,
    /// The effective sample size, as a share.
    pub ess: Option<f64>,
}

impl Drift {
    pub fn of(step: &StepMetrics) -> Self {
        Self { lag: step.lag_mean, masked_share: step.trust_masked_share, ess: step.is_ess }
    }
}

/// What the run is doing.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Phase {
    /// Whether meanwhile a server has idle lanes, and nothing that it may start.
    Training { step: u64, servers_idle: bool },
    /// The learner waits for a batch, and a server is idle in that way.
    Starved,
    /// The learner waits, and the servers have work.
    Waiting,
}

impl Phase {
    fn step(self) -> Option<u64> {
        if let Self::Training { step, .. } = self { Some(step) } else { None }
    }

    fn servers_idle(self) -> bool {
        matches!(self, Self::Starved | Self::Training { servers_idle: true, .. })
    }
}

/// Steps that were open too early, as a version is published.
pub(crate) struct Backlog {
    /// Whole batches that wait for the learner.
    pub ready: u64,
    /// Whole batches that wait for a server with room.
    pub unleased: u64,
}

pub(crate) struct Governor {
    most: u64,
    has_trust_region: bool,
    ahead: u64,
    /// The most that the drift allows.
    ceiling: u64,
    lag: f64,
    drift: f64,
    /// The variance of the ratios with no lag, which comes from rounding or from a sampler in another precision.
    fresh_variance: f64,
    /// With when it began.
    phase: (Phase, f64),
    step_s: f64,
    /// Of the step in training, or of the last: how long it has taken, and how long the servers idled meanwhile.
    training_s: f64,
    idle_s: f64,
    /// Time for which the run has starved, and that no raise has answered.
    starved_s: f64,
    has_starved_in_step: bool,
    /// The steps in a row that had slack, and the least that any had.
    slack_steps: u64,
    least_slack: u64,
}

impl Governor {
    pub fn new(most: u64, has_trust_region: bool) -> Self {
        Self {
            most,
            has_trust_region,
            ahead: most.min(1),
            // An open step cannot be taken back, so without the trust region each larger bound must be earned.
            ceiling: if has_trust_region { most } else { most.min(1) },
            lag: 0.0,
            drift: 0.0,
            fresh_variance: 0.0,
            phase: (Phase::Waiting, 0.0),
            step_s: UNTIMED_STEP_S,
            training_s: 0.0,
            idle_s: 0.0,
            starved_s: 0.0,
            has_starved_in_step: false,
            slack_steps: 0,
            least_slack: u64::MAX,
        }
    }

    /// How many steps before its own a slot opens.
    pub fn ahead(&self) -> u64 {
        self.ahead
    }

    /// The run is in this `phase` from `now` on.
    pub fn enter(&mut self, phase: Phase, now: f64) {
        let (earlier, since) = std::mem::replace(&mut self.phase, (phase, now));
        let lost = match earlier {
            Phase::Training { servers_idle, .. } => {
                self.training_s += now - since;
                self.idle_s += if servers_idle { now - since } else { 0.0 };
                0.0
            }
            Phase::Starved => now - since,
            // The servers are only making up for the time in which they idled.
            Phase::Waiting => self.idle_s.min(now - since),
        };
        self.idle_s = (self.idle_s - lost).max(0.0);
        self.starved_s += lost;
        self.has_starved_in_step |= lost > 0.0;
        if phase.step() != earlier.step() {
            self.step_s = earlier.step().map_or(self.step_s, |_| std::mem::take(&mut self.training_s));
            self.idle_s = phase.step().map_or(self.idle_s, |_| 0.0);
        }
    }

    /// Goes one step further ahead, if the run has starved for long enough. Returns whether it did.
    pub fn raise(&mut self) -> bool {
        let price = STEPS_TO_RAISE * self.step_s;
        let is_due = self.starved_s > price && self.ahead < self.ceiling && self.phase.0.servers_idle();
        if is_due {
            self.ahead += 1;
            self.starved_s -= price;
        }
        is_due
    }

    pub fn finish_step(&mut self, drift: Drift, backlog: Backlog) {
        self.take_up_slack(backlog);
        self.follow(drift);
        self.ahead = self.ahead.max(1).min(self.ceiling);
        // What a ceiling or a full server left unanswered is no reason to leap later.
        self.starved_s = self.starved_s.min(self.step_s);
    }

    fn take_up_slack(&mut self, Backlog { ready, unleased }: Backlog) {
        let has_starved = std::mem::take(&mut self.has_starved_in_step);
        // The learner needs one batch ready. Where it waits for servers that were full throughout, one step less is worth a try.
        let slack = ready.saturating_sub(1).max(unleased).max(u64::from(ready == 0 && !has_starved));
        self.least_slack = self.least_slack.min(slack);
        self.slack_steps += 1;
        if slack == 0 || self.slack_steps >= PATIENCE.max(self.ahead) {
            self.ahead = self.ahead.saturating_sub(self.least_slack);
            if self.least_slack > 0 {
                self.starved_s = 0.0;
            }
            (self.slack_steps, self.least_slack) = (0, u64::MAX);
        }
    }

    /// Takes drift to grow in proportion to lag. It mostly grows more slowly, so this errs towards a smaller bound.
    fn follow(&mut self, Drift { lag, masked_share, ess }: Drift) {
        let variance = ess.map(|ess| (1.0 / ess - 1.0).max(0.0));
        let (drift, most) = match self.has_trust_region {
            true => (masked_share, MOST_MASKED),
            false => (variance.map(|variance| (variance - self.fresh_variance).max(0.0).sqrt()), MOST_SPREAD),
        };
        match lag.zip(drift) {
            Some((0.0, _)) => {
                self.fresh_variance = variance.unwrap_or_default();
                self.drift *= FADING;
            }
            Some((lag, drift)) => {
                self.lag = MEMORY * self.lag + (1.0 - MEMORY) * lag;
                self.drift = MEMORY * self.drift + (1.0 - MEMORY) * drift;
            }
            None => return,
        }
        // The trust region slows the learner as it drifts, so a small share says nothing against a larger lag.
        let is_held = self.has_trust_region && self.drift <= most;
        let bearable = if is_held || self.drift == 0.0 { self.most } else { (self.lag * most / self.drift) as u64 };
        let is_earned = self.has_trust_region || self.lag > 0.0;
        self.ceiling = (self.ceiling + u64::from(is_earned)).min(bearable).min(self.most);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A step of 1 s after the run has starved for 100, whose ratios spread by so much for each version of lag.
    fn starve(governor: &mut Governor, step: u64, spread: f64) -> u64 {
        let start = 101.0 * step as f64;
        governor.enter(Phase::Starved, start);
        governor.enter(Phase::Starved, start + 100.0);
        while governor.raise() {}
        governor.enter(Phase::Training { step, servers_idle: false }, start + 100.0);
        let lag = governor.ahead().min(step) as f64;
        // A sampler in another precision adds a variance of 0.02.
        let ess = 1.0 / (1.02 + (spread * lag).powi(2));
        let drift = Drift { lag: Some(lag), masked_share: Some(spread * lag), ess: Some(ess) };
        governor.finish_step(drift, Backlog { ready: 0, unleased: 0 });
        governor.ahead()
    }

    #[test]
    fn a_starving_run_goes_as_far_ahead_as_its_drift_allows() {
        for (spread, expected) in [(0.0, 16), (0.001, 16), (0.02, 3), (0.05, 1)] {
            let mut governor = Governor::new(16, false);
            let bounds = Vec::from_iter((0..40).map(|step| starve(&mut governor, step, spread)));
            assert_eq!((bounds[39], bounds.iter().max()), (expected, Some(&expected)), "{spread}: {bounds:?}");
            assert!(bounds.iter().zip(1..).all(|(bound, step)| *bound <= step), "{bounds:?}");
        }
    }

    #[test]
    fn the_bound_comes_down_with_drift_and_returns_when_that_has_passed() {
        for has_trust_region in [false, true] {
            let mut governor = Governor::new(16, has_trust_region);
            let mut after = |steps: std::ops::Range<u64>, spread| {
                Vec::from_iter(steps.map(|step| starve(&mut governor, step, spread)))
            };
            assert_eq!(after(0..30, 0.0).last(), Some(&16));
            let drifting = after(30..90, 0.2);
            assert!(drifting[0] < 4 && drifting[40..].iter().sum::<u64>() < 5, "{drifting:?}");
            assert_eq!(after(90..200, 0.0).last(), Some(&16));
        }
    }

    #[test]
    fn with_the_trust_region_the_first_wait_opens_a_step_for_each_tenth_of_a_second() {
        let mut governor = Governor::new(16, true);
        governor.enter(Phase::Starved, 0.0);
        governor.enter(Phase::Starved, 0.35);
        while governor.raise() {}
        assert_eq!(governor.ahead(), 4);
    }
}
