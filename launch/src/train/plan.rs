//! Every check that comes before a run.

use std::collections::BTreeMap;

use anyhow::{Result, bail, ensure};
use serde_json::Value;
use stagger_common::config::{Algo, Estimator, Judge, Overrides, Place};
use stagger_common::{Config, Trajectory};
use stagger_model::{Scorer, load_rewards};
use stagger_task::Case;
use stagger_task::data::{Data, Row};

use super::placement::{Machine, Placement};
use crate::job::{Job, warn_of_rows};
use crate::presets::is_tiny;
use crate::{access, judging};

/// With fewer rows than this, supervised training holds none out unless it is asked to.
const ENOUGH_TO_HOLD_OUT: usize = 20;

/// A run that has passed its checks. Whether it fits depends on where it runs, and is checked apart.
pub struct Plan {
    pub job: Job,
    pub data: Data,
    pub placement: Placement,
}

impl Plan {
    pub fn new(given: &Overrides) -> Result<Self> {
        let plan = Self::without_rewards(given)?;
        if !plan.job.config.algo.is_supervised() {
            plan.check_critic()?;
            plan.check_rewards()?;
        }
        Ok(plan)
    }

    pub fn without_rewards(given: &Overrides) -> Result<Self> {
        let plain = given.resolve()?;
        if !plain.algo.is_supervised() {
            // Before any download. The presets could only make these two easier to meet.
            Config {
                steps: u64::MAX,
                prompts_per_step: plain.prompts_per_step.max(plain.learner.minibatches),
                ..plain.clone()
            }
            .check_for_training()?;
        }
        let mut job = if plain.algo == Algo::RewardModel { Job::resolve(given) } else { Job::to_sample(given) }?;
        job.config.check_for_training()?;
        if job.config.kl_weight(Place::Loss) > 0.0 && job.config.kl.estimator == Estimator::K1 {
            say!("warning: in the loss, k1 has no expected gradient and will not hold the KL down; use k2 or k3");
        }
        access::with_tls(&job.config, stagger_proto::Access::new("")?)?;
        let machine = Machine::detect(job.compute);
        if job.config.deterministic && job.config.threads == 0 {
            // Threads change rounding, so their number must not follow that of the servers.
            job.config.threads = if job.config.single_node { machine.cores.len() } else { 1 };
        }
        let mut data = job.training_data()?;
        if job.config.algo.is_supervised() {
            if job.config.eval.every == 0 && !given.contains("eval.every") && data.train.len() >= ENOUGH_TO_HOLD_OUT {
                job.config.eval.every = 100;
                data = job.training_data()?;
            }
            if !given.contains("steps") && !is_tiny(&job.source.architecture) {
                job.config.steps = data.train.len().div_ceil(job.config.prompts_per_step) as u64;
            }
        }
        warn_of_rows(data.skipped, &data.train);
        Ok(Self { data, placement: Placement::new(&job.config, &machine), job })
    }

    fn check_critic(&self) -> Result<()> {
        let model = &self.job.config.critic.model;
        ensure!(
            model.is_empty() || self.job.shares_tokens_with(&Scorer::find(model)?)?,
            "the critic reads the policy's token ids, and `{model}` has another tokenizer; leave out `critic.model`"
        );
        Ok(())
    }

    /// Loads each Python function. Since one may know only some sources, it then scores a row of each.
    fn check_rewards(&self) -> Result<()> {
        let Job { config, compute, .. } = &self.job;
        for term in config.reward_terms()? {
            if let Judge::Model(model) = &term.judge {
                Scorer::find(model)?;
            } else if let Judge::Python { .. } = term.judge {
                let mut rewards = load_rewards(&Config { reward: term.to_string(), ..config.clone() }, *compute)?;
                let sources = self.first_of_each_source();
                let case = |row: &&Row| {
                    let tokens = self.job.tokenizer.encode_answer(&row.answer).unwrap_or_default();
                    Ok(Case {
                        row: row.context.clone(),
                        answer: row.answer.clone(),
                        texts: vec![row.answer.clone(); config.group_size],
                        samples: vec![Trajectory { tokens, ..Trajectory::default() }; config.group_size],
                    })
                };
                let mut errors = Vec::new();
                judging::in_order(&mut rewards, sources.values().filter(|_| sources.len() > 1).map(case), |samples| {
                    errors.push(samples[0].error.clone());
                    Ok(())
                })?;
                let tried = || sources.iter().zip(&errors);
                let known: Vec<_> =
                    tried().filter(|(_, error)| error.is_empty()).map(|((source, _), _)| &**source).collect();
                // Where every source fails, the made-up completions may be to blame.
                if let Some(((source, row), error)) = tried().find(|(_, error)| !error.is_empty() && !known.is_empty())
                {
                    bail!(
                        "{}, row {}: for the `data_source` {source}, {error}; it works for [{}]",
                        config.data,
                        row.line,
                        known.join(", ")
                    );
                }
            }
        }
        Ok(())
    }

    /// By the source's JSON, for up to 100 sources.
    fn first_of_each_source(&self) -> BTreeMap<String, &Row> {
        let mut sources = BTreeMap::new();
        for row in
            self.data.train.iter().chain(&self.data.held_out).filter(|row| row.context.contains("\"data_source\""))
        {
            let context: Value = serde_json::from_str(&row.context).unwrap_or_default();
            if sources.len() < 100 {
                sources.entry(context["columns"]["data_source"].to_string()).or_insert(row);
            }
        }
        sources
    }
}
