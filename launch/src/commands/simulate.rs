//! `launch simulate`: throughput and lag for each k, without running a model.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use clap::value_parser;
use serde_json::json;
use stagger_common::Config;
use stagger_common::config::{Late, Staleness};
use stagger_lab::Run;
use stagger_lab::simulate::{self, Layout, Prediction, Workload};

use crate::console::failure::preflight;
use crate::console::output;

#[derive(clap::Args)]
pub struct Arguments {
    /// Take lengths, timings and the layout from this finished run
    #[arg(long, value_name = "DIR", conflicts_with_all = ["sigma", "train_time", "seed"])]
    run: Option<PathBuf>,
    /// The bounds to try, as numbers or `auto`
    #[arg(long, value_delimiter = ',', default_value = "0,1,2,3,4,5,6", value_parser = bound)]
    staleness: Vec<Staleness>,
    /// The largest bound that `auto` may choose [default: 16, or the run's]
    #[arg(long, value_parser = value_parser!(u64).range(..=1_000_000))]
    max_staleness: Option<u64>,
    /// Spreads of lognormal generation times, whose mean is 1
    #[arg(long, value_delimiter = ',', default_value = "0.25,0.75,1.25")]
    sigma: Vec<f64>,
    /// One learner's time for a step
    #[arg(long, default_value_t = 1.0)]
    train_time: f64,
    /// The time that new weights take to reach the servers [default: 0, or the run's]
    #[arg(long)]
    transfer_time: Option<f64>,
    /// Decides the lognormal times
    #[arg(long, default_value_t = 1)]
    seed: u64,
    /// Rollout servers [default: 1, or the run's]
    #[arg(long)]
    rollouts: Option<usize>,
    /// Learners [default: 1, or the run's]
    #[arg(long)]
    learners: Option<usize>,
    /// Sequences that a server decodes at once [default: 32, or the run's]
    #[arg(long)]
    lanes: Option<usize>,
    /// Groups in a step [default: 32, or the run's]
    #[arg(long, alias = "prompts-per-step")]
    batch: Option<usize>,
    /// Training steps [default: 60, or the run's]
    #[arg(long)]
    steps: Option<u64>,
    /// The policy for slow groups [default: wait, or the run's]
    #[arg(long, value_parser = ["wait", "drop"])]
    late: Option<String>,
    /// Suggest a split of this many devices between the roles [default: rollouts + learners]
    #[arg(long)]
    devices: Option<usize>,
    /// Print the result as JSON
    #[arg(long)]
    json: bool,
}

fn bound(text: &str) -> Result<Staleness, &'static str> {
    match text.parse() {
        Ok(k @ ..=1_000_000) => Ok(Staleness::Bounded(k)),
        _ if text.eq_ignore_ascii_case("auto") => Ok(Staleness::Auto),
        _ => Err("give `auto`, or a whole number up to 1000000"),
    }
}

/// A workload, with its sigma if it has one.
type Case = (Option<f64>, Workload);

impl Arguments {
    fn cases(&self) -> Result<(Layout, Vec<Case>)> {
        let run = self.run.as_deref().map(Run::open).transpose()?;
        let config = run.as_ref().map(|run| &run.config);
        let layout = Layout {
            rollouts: self.rollouts.or(config.map(|config| config.rollouts)).unwrap_or(1),
            learners: self.learners.or(config.map(|config| config.learners)).unwrap_or(1),
            lanes: self.lanes.or(config.map(|config| config.demand().lanes(config.rollout.lanes))).unwrap_or(32),
            batch: self.batch.or(config.map(|config| config.prompts_per_step)).unwrap_or(32),
            steps: self.steps.or(config.map(|config| config.steps)).unwrap_or(60),
            max_staleness: self.max_staleness.unwrap_or(config.unwrap_or(&Config::default()).max_staleness),
            late: match self.late.as_deref() {
                Some(late) => {
                    if late == "drop" {
                        Late::Drop
                    } else {
                        Late::Wait
                    }
                }
                None => config.map_or(Late::Wait, |config| config.late),
            },
        };
        let Layout { rollouts, learners, lanes, batch, steps, .. } = layout;
        for (flag, value) in [
            ("rollouts", rollouts),
            ("learners", learners),
            ("lanes", lanes),
            ("batch", batch),
            ("steps", steps as usize),
        ] {
            ensure!((1..=1_000_000).contains(&value), "`--{flag}` is {value}, and must be from 1 to 1000000");
        }
        ensure!(
            self.devices.is_none_or(|count| (2..=1_000_000).contains(&count)),
            "`--devices` must be from 2 to 1000000"
        );
        ensure!(
            batch as u64 * steps <= 20_000_000,
            "{steps} steps of {batch} groups are too many to simulate; lower `--steps`"
        );
        ensure!(self.sigma.iter().all(|sigma| (0.0..=10.0).contains(sigma)), "`--sigma` must be from 0 to 10");
        ensure!((1e-9..1e9).contains(&self.train_time), "`--train-time` must be above 0, and below 1e9");
        ensure!(
            self.transfer_time.is_none_or(|time| (0.0..1e9).contains(&time)),
            "`--transfer-time` must be from 0 to 1e9"
        );

        let lognormal =
            |&sigma: &f64| (Some(sigma), Workload::lognormal(sigma, self.seed, self.train_time / batch as f64));
        let mut cases = match &run {
            Some(run) => vec![(None, Workload::measured(run)?)],
            None => self.sigma.iter().map(lognormal).collect::<Vec<_>>(),
        };
        for (_, workload) in &mut cases {
            ensure!(lanes >= workload.group_size(), "`--lanes` must hold a group of {}", workload.group_size());
            workload.transfer_s = self.transfer_time.unwrap_or(workload.transfer_s);
        }
        Ok((layout, cases))
    }
}

pub fn run(arguments: &Arguments) -> Result<()> {
    let (layout, cases) = preflight(|| arguments.cases())?;
    let devices = arguments.devices.unwrap_or(layout.rollouts + layout.learners);
    let (mut rows, mut suggestions) = (Vec::new(), Vec::new());
    for (sigma, workload) in &cases {
        let synchronous = simulate::predict(workload, &layout, Staleness::Bounded(0)).samples_per_s;
        for &k in &arguments.staleness {
            let Prediction {
                samples_per_s,
                tokens_per_s,
                lag_mean,
                bound_mean,
                lane_utilisation,
                learner_utilisation,
                time_s,
            } = simulate::predict(workload, &layout, k);
            rows.push(json!({
                "sigma": sigma, "staleness": k, "samples_per_s": samples_per_s, "tokens_per_s": sigma.is_none().then_some(tokens_per_s),
                "speed_up": samples_per_s / synchronous, "lag_mean": lag_mean, "lane_utilisation": lane_utilisation,
                "learner_utilisation": learner_utilisation, "time_s": time_s, "bound_mean": bound_mean,
            }));
        }
        let mut suggestion = json!(simulate::suggest(workload, &layout, devices, &arguments.staleness));
        suggestion["sigma"] = json!(sigma);
        suggestions.push(suggestion);
    }
    if arguments.json {
        return output::line(json!({"predictions": rows, "suggestions": suggestions}));
    }
    output::table(&rows)?;
    output::line(format!(
        "\nSuggested for {devices} devices: the smallest k within 5% of the best throughput, with its best split"
    ))?;
    output::table(&suggestions)
}
