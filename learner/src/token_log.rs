//! What `learner.log_tokens` keeps of each sample, beyond what the sampler reported.

use anyhow::Result;
use stagger_model::Output;
use stagger_proto::wire::Batch;

use crate::Trainer;
use crate::advantage::Episode;
use crate::step::survey;

/// For each token of one sample.
pub struct Judged {
    /// By the learner before this step.
    pub logprobs: Vec<f32>,
    /// Absent when the sample is masked.
    pub advantages: Option<Vec<f64>>,
}

impl Trainer {
    /// Every sample of the batch, in order. Its forward pass is apart from training's, and so changes nothing.
    pub(crate) fn judge(&mut self, batch: &Batch, trained: &[Episode]) -> Result<Vec<Judged>> {
        let mut all = Vec::new();
        for (index, group) in batch.groups.iter().enumerate() {
            all.extend(group.samples.iter().map(|sample| Episode::new(index, &group.prompt, sample, false)));
        }
        let Self { config, policy, collective, .. } = self;
        survey(config, collective, &policy.decoder, Output::LogProbs(config.temperature), &mut all, |one| {
            &mut one.old
        })?;
        let mut trained = trained.iter().peekable();
        let judged = |episode: Episode| {
            let own = trained.next_if(|other| std::ptr::eq(other.sample, episode.sample));
            Judged { logprobs: episode.old, advantages: own.map(|own| own.advantages.clone()) }
        };
        Ok(all.into_iter().map(judged).collect())
    }
}
