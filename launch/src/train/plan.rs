//! Every check that comes before a run.

use std::collections::BTreeMap;

use anyhow::{Context as _, Result, bail, ensure};
use serde::Deserialize;
use serde_json::value::RawValue;
use stagger_common::config::{Algo, Estimator, Eval, Judge, Overrides, Place, Tis};
use stagger_common::terminal::warn;
use stagger_common::{Config, Trajectory};
use stagger_model::{Scorer, Source};
use stagger_task::data::{Data, Row};
use stagger_task::vision::marker;
use stagger_task::{Case, PythonAdvantage, PythonLoss, Rewards, Tokenizer, Wandb};

use super::access;
use super::inputs::RewardCode;
use crate::job::placement::{Machine, Placement};
use crate::job::presets::is_tiny;
use crate::job::{Job, settle, warn_of_rows};
use crate::sampling::judging;
use crate::sizing::ranks;

/// With fewer rows than this, supervised training holds none out unless it is asked to.
const ENOUGH_TO_HOLD_OUT: usize = 20;
const SUPERVISED_EVAL_EVERY: u64 = 100;

/// A run that has passed its checks. Whether it fits depends on where it runs, and is checked apart.
pub struct Plan {
    pub job: Job,
    pub data: Data,
    pub placement: Placement,
    /// In the order of [`crate::job::paths::reward_files`].
    pub reward_code: Vec<RewardCode>,
    own_loss: LossNeeds,
}

/// What the user's own loss asks of the settings.
#[derive(Default)]
struct LossNeeds {
    reference: bool,
    every_sample: bool,
}

impl Plan {
    pub fn new(given: &Overrides) -> Result<Self> {
        let mut plan = Self::without_rewards(given)?;
        if !plan.job.config.algo.is_supervised() {
            plan.check_critic()?;
            plan.reward_code = plan.check_rewards()?;
            for ((_, item), loaded) in plan.job.config.programs().iter().zip(plan.job.check_programs()?.files) {
                plan.reward_code.push(RewardCode::of(item.file.as_ref(), &loaded)?);
            }
            plan.check_teacher()?;
            plan.check_towers()?;
            plan.check_functions()?;
        }
        Wandb::find(&plan.job.config)?;
        Ok(plan)
    }

    pub fn without_rewards(given: &Overrides) -> Result<Self> {
        let plain = given.resolve()?;
        if !plain.algo.is_supervised() {
            // Before any download.
            plain.check_for_training()?;
        }
        let mut job = if plain.algo == Algo::RewardModel { Job::resolve(given) } else { Job::to_sample(given) }?;
        evaluate_built_in_task(&mut job.config, given);
        let placement = place(&mut job)?;
        access::with_tls(&job.config.tls, stagger_proto::Access::new("")?)?;
        let mut data = job.training_data()?;
        let Config { algo, eval, .. } = &mut job.config;
        if algo.is_supervised()
            && eval.every == 0
            && !given.contains("eval.every")
            && data.train.len() >= ENOUGH_TO_HOLD_OUT
        {
            eval.every = SUPERVISED_EVAL_EVERY;
            data = job.training_data()?;
        }
        warn_of_rows(data.skipped, &data.train);
        let mut plan = Self { job, data, placement, reward_code: Vec::new(), own_loss: LossNeeds::default() };
        plan.fit_steps_to_data(given)?;
        Ok(plan)
    }

    /// Becomes the plan for other settings, which agree in all that changes how inputs are read, and reads nothing again.
    pub fn vary(&mut self, given: &Overrides) -> Result<()> {
        self.job.config = settle(given, &self.job.source.architecture, self.job.compute)?;
        evaluate_built_in_task(&mut self.job.config, given);
        self.placement = place(&mut self.job)?;
        if self.job.config.eval.every == 0 && !self.data.held_out.is_empty() {
            self.job.config.eval.every = SUPERVISED_EVAL_EVERY;
        }
        self.suit_own_loss();
        self.fit_steps_to_data(given)
    }

    /// Supervised training makes one pass, unless it is told otherwise.
    fn fit_steps_to_data(&mut self, given: &Overrides) -> Result<()> {
        let Job { config, source, .. } = &mut self.job;
        if config.passes > 0.0 {
            let steps = config.passes * self.data.train.len() as f64 / config.prompts_per_step as f64;
            // 0.1 times 30 is a little over 3.
            config.steps = config.first_version() + (steps - 1e-9).ceil().clamp(1.0, 1e9) as u64;
        } else if config.algo.is_supervised() && !given.contains("steps") && !is_tiny(&source.architecture) {
            config.steps = self.data.train.len().div_ceil(config.prompts_per_step) as u64;
        }
        let is_periodic = ![0, Eval::AT_ENDS].contains(&config.eval.every);
        ensure!(config.eval.patience == 0 || is_periodic, "`eval.patience` needs `eval.every` too");
        config.check_sizes()
    }

    /// A larger model of a family may have more rows of padding after the same tokens.
    fn check_teacher(&self) -> Result<()> {
        let Job { config, source, tokenizer, .. } = &self.job;
        let name = &config.teacher;
        if name.is_empty() {
            return Ok(());
        }
        let teacher = Source::open(name).context("cannot load the teacher")?;
        let own = &source.architecture;
        ensure!(
            !teacher.architecture.scorer,
            "`{name}` is a reward model, and no teacher; use `--reward model:{name}`"
        );
        let theirs = Tokenizer::new(&teacher.files)?;
        if let Some(difference) = tokenizer.first_difference(&theirs, own.vocabulary as u32) {
            bail!(
                "the teacher reads the policy's token ids, and `{name}` has another tokenizer: {difference}; \
                 use one of the same family"
            );
        }
        ensure!(
            teacher.architecture.vocabulary >= own.vocabulary,
            "the policy may sample any of its {} token ids, and the teacher `{name}` has a `vocab_size` of {}; \
             use a teacher with no fewer",
            own.vocabulary,
            teacher.architecture.vocabulary
        );
        if let Some(id) = theirs.stop_ids().iter().find(|id| !tokenizer.stop_ids().contains(id)) {
            bail!(
                "the teacher `{name}` ends an answer with {}, which is no stop token of the policy's, so the policy \
                 would learn never to stop; add {id} to `eos_token_id` in the policy's generation_config.json",
                theirs.name_of(*id)
            );
        }
        let prompt = if config.has_episodes() { None } else { self.data.train.iter().map(Row::longest).max() };
        let longest = own.context.min(prompt.unwrap_or(config.prompts.max_tokens) + config.longest_sample());
        let context = teacher.architecture.context;
        ensure!(longest <= context, "`{name}` holds {context} tokens, and a sample with its prompt may have {longest}");
        Ok(())
    }

    /// Loads the user's own loss and advantage.
    fn check_functions(&mut self) -> Result<()> {
        let config = &self.job.config;
        if let Some((mut loss, item)) = PythonLoss::load(config)?.zip(config.loss.function.0.as_ref()) {
            self.reward_code.push(RewardCode::of(item.file.as_ref(), loss.files())?);
            self.own_loss =
                LossNeeds { reference: loss.takes_reference(), every_sample: !loss.ignores_zero_advantage() };
            if loss.takes_sampler() && config.tis != Tis::None {
                say!(
                    "`{}` takes `sampler_logprobs`, so it corrects for stale samples itself, and `tis` does not",
                    item.name
                );
            }
            if loss.takes_reference() && config.kl_weight(Place::Loss) > 0.0 {
                say!("`{}` takes `reference_logprobs`, so any KL is its own, and `kl_beta` adds none", item.name);
            }
        }
        if let Some((advantage, item)) = PythonAdvantage::load(config)?.zip(config.advantage.function.0.as_ref()) {
            self.reward_code.push(RewardCode::of(item.file.as_ref(), advantage.files())?);
        }
        self.suit_own_loss();
        Ok(())
    }

    fn suit_own_loss(&mut self) {
        let config = &mut self.job.config;
        config.kl.watch |= self.own_loss.reference;
        config.learner.skip_zero_advantage &= !self.own_loss.every_sample;
    }

    /// A teacher and a critic read the policy's ids, and so its images.
    fn check_towers(&self) -> Result<()> {
        let Config { teacher, critic, .. } = &self.job.config;
        let has_images = self.data.train.iter().any(|row| !row.images.is_empty());
        for name in [teacher, &critic.model].into_iter().filter(|name| has_images && !name.is_empty()) {
            Source::open(name)?
                .check_tower()
                .with_context(|| format!("the rows have images, which `{name}` cannot see"))?;
        }
        Ok(())
    }

    fn check_critic(&self) -> Result<()> {
        let model = &self.job.config.critic.model;
        ensure!(
            model.is_empty() || self.job.shares_tokens_with(&Scorer::find(model)?)?,
            "the critic reads the policy's token ids, and `{model}` has another tokenizer; leave out `critic.model`"
        );
        Ok(())
    }

    /// Loads each reward but a model, which is only found. Returns the files of the Python ones.
    fn check_rewards(&self) -> Result<Vec<RewardCode>> {
        let config = &self.job.config;
        let mut files = Vec::new();
        for term in &config.reward.terms {
            if let Judge::Model(model) = &term.judge {
                Scorer::find(model)?;
                continue;
            }
            let mut rewards = Rewards::new(config, std::slice::from_ref(term), |_| unreachable!("it is no model"))?;
            if let Judge::Python(function) = &term.judge {
                files.push(RewardCode::of(function.file.as_ref(), rewards.python_files())?);
                // A term that only watches may fail, and no made-up completion stands for an episode.
                if term.weight != 0.0 && !config.has_episodes() {
                    self.try_each_source(&mut rewards)?;
                }
            }
        }
        Ok(files)
    }

    /// A function may know only some of the sources, so it scores a row of each, with its own answer as the completion.
    fn try_each_source(&self, rewards: &mut Rewards<usize>) -> Result<()> {
        let Job { config, tokenizer, .. } = &self.job;
        let sources = self.first_of_each_source();
        let case = |row: &&Row| {
            let tokens = tokenizer.encode_answer(&row.answer).unwrap_or_default();
            Ok(Case {
                row: marker::as_tags(&row.context).into(),
                answer: row.answer.clone(),
                ids: vec![tokens.clone(); config.group_size],
                texts: vec![row.answer.clone(); config.group_size],
                samples: vec![Trajectory::of_tokens(tokens); config.group_size],
            })
        };
        let mut errors = Vec::new();
        judging::in_order(rewards, sources.values().filter(|_| sources.len() > 1).map(case), |samples| {
            errors.push(samples[0].error.clone().unwrap_or_default());
            Ok(())
        })?;
        let tried = || sources.iter().zip(&errors);
        let known: Vec<_> = tried().filter(|(_, error)| error.is_empty()).map(|((source, _), _)| &**source).collect();
        // Where every source fails, the made-up completions may be to blame.
        if let Some(((source, row), error)) = tried().find(|(_, error)| !error.is_empty() && !known.is_empty()) {
            let known = known.join(", ");
            bail!("{}, row {}: for the `data_source` {source}, {error}; it works for [{known}]", config.data, row.line);
        }
        Ok(())
    }

    /// By the source's JSON, for up to 100 sources.
    fn first_of_each_source(&self) -> BTreeMap<String, &Row> {
        let mut sources = BTreeMap::new();
        for row in
            self.data.train.iter().chain(&self.data.held_out).filter(|row| row.context.contains("\"data_source\""))
        {
            let context = serde_json::from_str::<Context>(&row.context).ok();
            let source = context.and_then(|context| context.columns.get("data_source").copied());
            if sources.len() < 100 {
                sources.entry(source.map_or("null", RawValue::get).to_owned()).or_insert(row);
            }
        }
        sources
    }
}

#[derive(Deserialize)]
struct Context<'a> {
    #[serde(borrow)]
    columns: BTreeMap<String, &'a RawValue>,
}

/// Its held-out rows are never trained on anyway.
fn evaluate_built_in_task(config: &mut Config, given: &Overrides) {
    let is_open = config.eval.every == 0 && !given.contains("eval.every");
    if is_open && config.data.is_built_in() && !config.algo.is_supervised() {
        config.eval.every = Eval::AT_ENDS;
    }
}

/// Checks the settings that need no data, and says where each process goes.
fn place(job: &mut Job) -> Result<Placement> {
    job.config.check_for_training()?;
    if job.config.kl_weight(Place::Loss) > 0.0 && job.config.kl.estimator == Estimator::K1 {
        warn("in the loss, k1 has no expected gradient and will not hold the KL down; use k2 or k3".into());
    }
    let machine = Machine::detect(job.compute);
    if job.config.deterministic && job.config.threads == 0 {
        // Threads change rounding, so their number must not follow that of the servers.
        job.config.threads = if job.config.single_node { machine.cores.len() } else { 1 };
    }
    let Job { config, source, compute, .. } = job;
    let at_hand = if config.single_node { 1 } else { machine.gpus.saturating_sub(config.learners) / config.rollouts };
    let config = ranks::settled(config, config.demand(), &source.architecture, compute.device, at_hand);
    Ok(Placement::new(&config, &machine))
}
