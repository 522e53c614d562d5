//! Orchestrates an RL run: waits for each batch, publishes each version, and keeps the run's records.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use stagger_common::activity::Activity;
use stagger_common::config::Loss;
use stagger_common::records::{Evaluation, Record, SampleRecord, Span, StepMetrics, TokenRecord, Work};
use stagger_common::tools::ToolCounts;
use stagger_common::{Batch, Config, Trajectory, TrajectoryGroup, Transcript, Version};
use stagger_task::Tokenizer;

use crate::coordinator::Slots;
use crate::dashboard::{Dashboard, numbers};
use crate::scoring::{
    Incidents, Refusal, flat_reward, mean_by_source, mean_logged, mean_scores, rewards_of, score_stds, std,
};
use crate::{
    Command, Coordinator, Drift, Ending, Orchestrator, ResumeState, Standings, StepResult, TokenDetails, thumbnails,
};

/// Gives a rollout server on the learner's own thread one turn.
type LocalServer<'a> = Box<dyn FnMut() -> Result<()> + 'a>;

pub struct RlOrchestrator<'a> {
    coordinator: Arc<Coordinator>,
    tokenizer: Tokenizer,
    folder: PathBuf,
    dashboard: Dashboard,
    fingerprint: u64,
    interrupted: &'a AtomicBool,
    local_server: Option<LocalServer<'a>>,
    /// Of the batch in training.
    slots: Slots,
    replaced_groups: u64,
    /// When that batch was taken, and when the step before it ended.
    taken_s: f64,
    published_s: f64,
    waiting: Option<Activity>,
}

impl<'a> RlOrchestrator<'a> {
    pub fn new(
        coordinator: Arc<Coordinator>,
        tokenizer: Tokenizer,
        folder: &Path,
        interrupted: &'a AtomicBool,
        local_server: Option<LocalServer<'a>>,
    ) -> Result<Self> {
        let now = coordinator.now();
        coordinator.recall(Standings::read(folder, &coordinator.config)?);
        let (folder, fingerprint) = (folder.to_owned(), coordinator.data.fingerprint());
        Ok(Self {
            dashboard: Dashboard::new::<StepMetrics>(&folder, now)?,
            coordinator,
            tokenizer,
            folder,
            fingerprint,
            interrupted,
            local_server,
            slots: Slots::default(),
            replaced_groups: 0,
            taken_s: now,
            published_s: now,
            waiting: None,
        })
    }
}

impl Orchestrator for RlOrchestrator<'_> {
    fn next_command(&mut self, version: Version) -> Result<Command> {
        let Coordinator { config, data, .. } = &*self.coordinator;
        let waiting = self.waiting.take().unwrap_or_else(|| Activity::begin("sampling"));
        if let Some(fatal) = self.coordinator.fatal_reward_error() {
            bail!(fatal);
        }
        let (over, interrupted) = (self.coordinator.is_over(), self.interrupted.load(Ordering::Relaxed));
        if over || interrupted {
            self.coordinator.stop();
            let activity = self.coordinator.take_activity();
            self.record(&activity.spans, &activity.evaluations)?;
            return Ok(Command::End(if over { Ending::Finished } else { Ending::Interrupted }));
        }
        let mut patience = Duration::from_secs_f64((config.learner.timeout_s / 4.0).min(0.25));
        if self.local_server.is_some() {
            patience = Duration::ZERO;
        }
        if let Some(entries) = self.coordinator.take(patience) {
            if entries.iter().flat_map(|entry| &entry.group).all(|sample| sample.reward.is_none()) {
                let cause = self.coordinator.last_reward_error().unwrap_or("the reward gave no score".into());
                bail!("{cause}; no sample of step {} could be scored", version.0 + 1);
            }
            self.taken_s = self.coordinator.now();
            self.coordinator.settle_latest();
            self.slots = self.coordinator.close_slots(version.0 + 1, &entries);
            self.replaced_groups = entries.iter().map(|entry| u64::from(entry.attempt)).sum();
            let groups = entries.into_iter().zip(&self.slots.rows).map(|(entry, row)| TrajectoryGroup {
                masked: entry.masked,
                ..TrajectoryGroup::of_samples(&data.train[*row].prompt, &data.train[*row].images, entry.group)
            });
            let supervised = data.pretraining_batch(version, config.pretrain.rows, config.seed);
            return Ok(Command::Train(Batch { groups: groups.collect(), supervised, ..Batch::default() }));
        }
        if let Some(turn) = &mut self.local_server {
            turn()?;
        }
        let (silence, servers) = self.coordinator.silence();
        ensure!(
            silence.as_secs_f64() < config.learner.timeout_s,
            "no rollout server has made progress for {:.0} s ({servers} connected); see their logs, or raise `learner.timeout_s`",
            silence.as_secs_f64()
        );
        self.waiting.insert(waiting).set(self.coordinator.awaited());
        Ok(Command::Wait)
    }

    fn finish_step(&mut self, batch: &Batch, result: StepResult) -> Result<()> {
        let StepResult { metrics: learned, weights, advantages, token_details, .. } = result;
        // A server on this thread reads the learner's own tensors. Any other needs a copy.
        if self.local_server.is_none() || !self.coordinator.config.single_node {
            weights.keep();
        }
        let (now, mut activity) = (self.coordinator.now(), self.coordinator.take_activity());
        let described = describe(&self.coordinator.config, batch, &self.slots.refusals, activity.rewards, learned);
        self.coordinator.publish(weights, Drift::of(&described));
        let elapsed = now - std::mem::replace(&mut self.published_s, now);
        let capacity = elapsed * activity.servers as f64;
        let metrics = StepMetrics {
            time_s: now,
            learner_idle: 1.0 - (now - self.taken_s) / elapsed,
            rollout_idle: (capacity > 0.0).then(|| (1.0 - activity.busy_s / capacity).max(0.0)),
            sampler_bandwidth_share: activity.bandwidth_share,
            prefix_hit_share: activity.prefix_hit_share,
            sync_bytes: Some(activity.sync_bytes + described.sync_bytes.unwrap_or(0)),
            replaced_groups: self.replaced_groups,
            rewards_by_source: self.rewards_by_source(batch),
            resting_prompts: self.slots.resting_prompts,
            staleness: self.slots.bound,
            ..described
        };
        let work =
            Work::Learner { step: metrics.step, computed_tokens: metrics.computed_tokens, lengths: lengths(batch) };
        activity.spans.push(Span { rank: 0, start_s: self.taken_s, end_s: now, work });
        self.record(&activity.spans, &activity.evaluations)?;
        let samples = self.samples(metrics.step, batch, &advantages);
        thumbnails::save(&self.folder, &samples, batch)?;
        SampleRecord::append(&self.folder, &samples)?;
        if self.coordinator.config.learner.log_tokens {
            TokenRecord::append(&self.folder, &self.tokens(metrics.step, batch, &token_details))?;
        }
        self.dashboard.show("train", &metrics)?;
        self.coordinator.note(numbers(&metrics));
        StepMetrics::append(&self.folder, &[metrics])
    }

    fn resume_state(&mut self) -> Result<ResumeState> {
        let (state, evaluations) = self.coordinator.resume_state();
        self.record(&[], &evaluations)?;
        Ok(state)
    }

    fn data_fingerprint(&self) -> u64 {
        self.fingerprint
    }
}

impl RlOrchestrator<'_> {
    fn record(&mut self, spans: &[Span], evaluations: &[Evaluation]) -> Result<()> {
        Span::append(&self.folder, spans)?;
        // One that lost every sample has no reward to plot.
        let mut scored = evaluations.iter().filter(|evaluation| evaluation.prompts > 0);
        scored.try_for_each(|evaluation| self.dashboard.show("eval", evaluation))?;
        if evaluations.is_empty() { Ok(()) } else { Evaluation::append(&self.folder, evaluations) }
    }

    /// As in the step's mean reward, filtered groups count too.
    fn rewards_by_source(&self, batch: &Batch) -> BTreeMap<String, f64> {
        let Coordinator { config, data, .. } = &*self.coordinator;
        let trained = self.slots.rows.iter().zip(&batch.groups);
        let filtered = self.slots.refusals.iter().filter_map(|own| Some((&*data.train[own.row].source, own.flat?)));
        let filtered = filtered.flat_map(|reward| std::iter::repeat_n(reward, config.group_size));
        mean_by_source(trained.flat_map(|(row, group)| rewards_of(&data.train[*row], &group.samples)).chain(filtered))
    }

    /// The first groups, whole, until they hold `learner.logged_samples`.
    fn samples(&self, step: u64, batch: &Batch, advantages: &[Option<f64>]) -> Vec<SampleRecord> {
        let config = &self.coordinator.config;
        let groups = batch.groups.iter().enumerate().take(config.learner.logged_samples.div_ceil(config.group_size));
        let places = groups.flat_map(|(place, group)| (0..group.samples.len()).map(move |index| (place, index)));
        let record =
            |((place, index), &advantage)| SampleRecord { advantage, ..self.sample(step, batch, place, index) };
        places.zip(advantages).map(record).collect()
    }

    fn tokens(&self, step: u64, batch: &Batch, details: &[TokenDetails]) -> Vec<TokenRecord> {
        let groups = batch.groups.iter().enumerate();
        let all = groups.flat_map(|(place, group)| (0..group.samples.len()).map(move |index| (place, group, index)));
        let record = |((place, group, index), TokenDetails { logprobs, advantages }): (
            (usize, &TrajectoryGroup, usize),
            &TokenDetails,
        )| {
            let sample = &group.samples[index];
            let advantage = advantages.as_ref().map(|all| all.iter().sum::<f64>() / all.len() as f64);
            TokenRecord {
                sample: SampleRecord { advantage, ..self.sample(step, batch, place, index) },
                advantages: advantages.clone(),
                tokens: sample.trained_spans().flat_map(|span| &sample.tokens[span]).copied().collect(),
                lags: sample.versions.iter().map(|version| step - 1 - version).collect(),
                sampler_logprobs: sample.logprobs.clone(),
                learner_logprobs: logprobs.iter().map(|value| value.is_finite().then_some(*value)).collect(),
            }
        };
        all.filter(|(_, group, index)| !group.samples[*index].tokens.is_empty()).zip(details).map(record).collect()
    }

    /// Sample `index` of the group at this `place` in the batch.
    fn sample(&self, step: u64, batch: &Batch, place: usize, index: usize) -> SampleRecord {
        let group = &batch.groups[place];
        let sample = &group.samples[index];
        // The group's prompt is only what all its episodes start with.
        let own_prompt = sample.openings().next().unwrap_or_default();
        let messages = sample.episode.as_ref().and_then(|episode| serde_json::from_str(&episode.messages).ok());
        SampleRecord {
            step,
            slot: stagger_proto::wire::Task::from(self.slots.tasks[place]).slot,
            prompt: self.tokenizer.show(&[&group.prompt, own_prompt].concat()),
            completion: self.tokenizer.answer_of(sample),
            answer: self.coordinator.data.train[self.slots.rows[place]].answer.clone(),
            reward: sample.reward,
            advantage: None,
            images: thumbnails::names(group, sample),
            messages: messages.unwrap_or_default(),
            logged: sample.logged_values(),
        }
    }
}

/// Whether a trajectory is left out of the loss.
pub fn is_masked(loss: &Loss, group: &TrajectoryGroup, trajectory: &Trajectory) -> bool {
    group.masked || trajectory.reward.is_none() || (trajectory.truncated && loss.mask_truncated)
}

/// For each group, the length of its prompt and then of each completion.
fn lengths(batch: &Batch) -> Vec<Vec<usize>> {
    let of = |group: &TrajectoryGroup| {
        [group.prompt.len()].into_iter().chain(group.samples.iter().map(|s| s.tokens.len())).collect()
    };
    batch.groups.iter().map(of).collect()
}

/// Adds the metrics that the samples give by themselves.
fn describe(
    config: &Config,
    batch: &Batch,
    refusals: &[Refusal],
    rewards: Incidents,
    learned: StepMetrics,
) -> StepMetrics {
    let all: Vec<(&TrajectoryGroup, &Trajectory)> =
        batch.groups.iter().flat_map(|g| g.samples.iter().map(move |s| (g, s))).collect();
    let total = |value: fn(&Trajectory) -> f64| all.iter().map(|(_, sample)| value(sample)).sum::<f64>();
    let (samples, tokens) = (all.len() as f64, total(|sample| sample.trained_len() as f64));
    let trained: Vec<&Trajectory> =
        all.iter().filter(|(g, s)| !is_masked(&config.loss, g, s)).map(|(_, sample)| *sample).collect();
    let lags: Vec<u64> =
        trained.iter().flat_map(|sample| &sample.versions).map(|version| learned.step - 1 - version).collect();
    let flat = batch.groups.iter().filter_map(|group| flat_reward(&group.samples)).count() as f64;
    let (unscored, size) = (total(|sample| sample.reward.is_none().into()), config.group_size as f64);
    // Leaving filtered groups out would pull the mean towards the middle.
    let flat_rewards = || refusals.iter().filter_map(|refusal| refusal.flat);
    let (filtered, filtered_reward) = (flat_rewards().count(), size * flat_rewards().sum::<f64>());
    let reward = total(|sample| sample.reward.unwrap_or_default()) + filtered_reward;
    StepMetrics {
        reward: reward / (samples - unscored + size * filtered as f64),
        scores: mean_scores(&config.reward, all.iter().map(|(_, sample)| *sample)),
        reward_std: std(&Vec::from_iter(all.iter().filter_map(|(_, sample)| sample.reward))),
        score_stds: score_stds(&config.reward, all.iter().map(|(_, sample)| *sample)),
        logged: mean_logged(all.iter().map(|(_, sample)| *sample)),
        tools: ToolCounts::of_samples(all.iter().map(|(_, sample)| *sample)),
        filtered_groups: filtered as u64,
        unscored_samples: unscored as u64 + refusals.iter().map(|refusal| refusal.unscored as u64).sum::<u64>(),
        reward_failures: rewards.failures,
        reward_error: rewards.error,
        completion_tokens: tokens as u64,
        length: tokens / samples,
        entropy: total(|sample| sample.entropy.into()) / tokens,
        truncated_share: total(|sample| sample.truncated.into()) / samples,
        zero_variance_share: (size > 1.0).then(|| flat / batch.groups.len() as f64),
        lag_mean: (!lags.is_empty()).then(|| lags.iter().sum::<u64>() as f64 / lags.len() as f64),
        lag_max: lags.iter().copied().max(),
        masked_samples: (all.len() - trained.len()) as u64,
        ..describe_episodes(batch, learned)
    }
}

/// A plain completion is an episode of one turn.
fn describe_episodes(batch: &Batch, mut metrics: StepMetrics) -> StepMetrics {
    let plain = Transcript { turns: 1, ..Transcript::default() };
    let (mut count, mut turns, mut tool_calls) = (0.0, 0.0, 0.0);
    for sample in batch.groups.iter().flat_map(|group| &group.samples) {
        let episode = sample.episode.as_ref().unwrap_or(&plain);
        count += 1.0;
        turns += f64::from(episode.turns);
        tool_calls += f64::from(episode.tool_calls);
        metrics.tool_errors += u64::from(episode.tool_errors);
        metrics.restarts += sample.restarts.len() as u64;
        metrics.overridden_requests += u64::from(episode.overridden_requests);
        for limit in &episode.limits {
            *metrics.limits_reached.entry(limit.clone()).or_default() += 1;
        }
    }
    StepMetrics { turns: Some(turns / count), tool_calls: Some(tool_calls / count), ..metrics }
}
