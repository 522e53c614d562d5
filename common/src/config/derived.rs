//! What follows from the settings.

use super::{Algo, Config, FORMAT, Place, Shard};

impl Algo {
    /// Whether it learns from stored rows, with no sampling and so no rollout server.
    pub fn is_supervised(self) -> bool {
        matches!(self, Self::Sft | Self::RewardModel)
    }
}

impl Config {
    pub fn has_reference(&self) -> bool {
        self.kl_beta > 0.0 || self.kl.watch
    }

    /// Whether each learner holds only its slice of the weights. `auto` is settled before a model is loaded.
    #[doc(hidden)]
    pub fn shards_parameters(&self) -> bool {
        self.learner.shard == Shard::Parameters && self.learners > 1
    }

    /// For a branch, its parent's folder and the step after which it begins, once that is known by its number.
    #[doc(hidden)]
    pub fn parent(&self) -> Option<(&str, u64)> {
        self.from.rsplit_once(':').and_then(|(folder, step)| Some((folder, step.parse().ok()?)))
    }

    /// The version that the run starts from.
    #[doc(hidden)]
    pub fn first_version(&self) -> u64 {
        self.parent().map_or(0, |(_, step)| step)
    }

    /// Whether the weights after so many steps are evaluated.
    #[doc(hidden)]
    pub fn evaluates(&self, version: u64) -> bool {
        self.eval.every > 0 && (version.is_multiple_of(self.eval.every) || version == self.steps)
    }

    /// `stop` is one text, or a JSON list of them.
    #[doc(hidden)]
    pub fn stop_strings(&self) -> Vec<String> {
        let mut all: Vec<String> = serde_json::from_str(&self.stop).unwrap_or_else(|_| vec![self.stop.clone()]);
        all.retain(|text| !text.is_empty());
        all
    }

    /// The weight of the KL in this place.
    pub fn kl_weight(&self, place: Place) -> f64 {
        if self.kl.place == place { self.kl_beta } else { 0.0 }
    }

    /// The text of `config.toml`.
    pub fn to_toml(&self) -> String {
        format!("format = {FORMAT}\n{}", toml::to_string(self).expect("settings are plain values"))
    }

    /// The most completions of one prompt, in training or in evaluation.
    pub fn largest_group(&self) -> usize {
        self.group_size.max(self.eval.samples)
    }

    // The launcher fits the next three to the device. What they give for 0 is for a process that has not measured it.

    /// How many sequences each rollout server decodes at once.
    pub fn lanes(&self) -> usize {
        match self.rollout.lanes {
            0 => self.useful_lanes().min(512).max(self.largest_group()),
            // Deterministic runs of the first release ignored this setting, and may have stored a smaller one.
            lanes if self.deterministic => lanes.max(self.largest_group()),
            lanes => lanes,
        }
    }

    pub fn cache_gb(&self) -> f64 {
        if self.rollout.cache_gb > 0.0 { self.rollout.cache_gb } else { 8.0 }
    }

    pub fn micro_batch_tokens(&self) -> usize {
        if self.learner.micro_batch_tokens > 0 { self.learner.micro_batch_tokens } else { 1280 }
    }

    /// Twice a server's share of a step, so that the next step's groups can take over lanes as they come free.
    pub fn useful_lanes(&self) -> usize {
        2 * self.prompts_per_step.div_ceil(self.rollouts) * self.group_size
    }
}
