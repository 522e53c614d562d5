//! What `learner.log_tokens` keeps of each trajectory, beyond what the sampler reported.

use anyhow::Result;
use stagger_coordinator::TokenDetails;
use stagger_model::Output;
use stagger_proto::wire::Batch;

use crate::Trainer;
use crate::advantage::Episode;
use crate::step::forward_all;

impl Trainer {
    /// For every trajectory of the batch that has tokens, in order. Its forward pass is apart from training's, and so changes nothing.
    pub(crate) fn detail_tokens(&mut self, batch: &Batch, trained: &[Episode]) -> Result<Vec<TokenDetails>> {
        let mut all = Vec::new();
        for (index, group) in batch.groups.iter().enumerate() {
            let sampled = group.samples.iter().filter(|sample| !sample.tokens.is_empty());
            all.extend(sampled.map(|sample| Episode::new(index, &group.prompt, sample, false)));
        }
        let Self { config, policy, collective, .. } = self;
        let log_probs = Output::LogProbs(config.temperature);
        forward_all(config, collective, &policy.decoder, log_probs, &mut all, |episode| &mut episode.old)?;
        let mut trained = trained.iter().peekable();
        let details = |episode: Episode| {
            let own = trained.next_if(|other| std::ptr::eq(other.trajectory, episode.trajectory));
            TokenDetails { logprobs: episode.old, advantages: own.map(|own| own.advantages.clone()) }
        };
        Ok(all.into_iter().map(details).collect())
    }
}
