//! What follows from the settings.

use super::{Algo, Config, Eval, FORMAT, Judge, Place, Precision, PythonItem, SamplerPrecision, Shard, Tool};

/// What `episodes.max_tokens = 0` leaves in each turn for a tool's reply and the template's own tokens.
const OBSERVED_A_TURN: usize = 256;

impl Algo {
    /// Whether it learns from stored rows, with no sampling and so no rollout server.
    pub fn is_supervised(self) -> bool {
        matches!(self, Self::Sft | Self::Dpo | Self::RewardModel)
    }
}

impl SamplerPrecision {
    /// That of the versions which a sampler is sent, and of all that it does not quantize.
    pub fn unquantized(self) -> Precision {
        match self {
            Self::Auto | Self::Int8 => Precision::Auto,
            Self::Fp32 => Precision::Fp32,
            Self::Bf16 | Self::Fp8 => Precision::Bf16,
        }
    }
}

impl Eval {
    /// As `eval.every`: no run is longer, so it is evaluated only at its start and its end, however far it is extended.
    pub const AT_ENDS: u64 = 1_000_000_000;
}

impl Config {
    pub fn has_reference(&self) -> bool {
        self.kl_beta > 0.0 || self.kl.watch || self.algo == Algo::Dpo
    }

    /// Whether each learner holds only its slice of the weights. `auto` is settled before a model is loaded.
    pub fn shards_parameters(&self) -> bool {
        self.learner.shard == Shard::Parameters && self.learners > 1
    }

    /// For a branch, its parent's folder and the step after which it begins, once that is known by its number.
    pub fn parent(&self) -> Option<(&str, u64)> {
        self.from.rsplit_once(':').and_then(|(folder, step)| Some((folder, step.parse().ok()?)))
    }

    /// The version that the run starts from.
    pub fn first_version(&self) -> u64 {
        self.parent().map_or(0, |(_, step)| step)
    }

    /// Whether the weights after so many steps are evaluated.
    pub fn evaluates(&self, version: u64) -> bool {
        self.eval.every > 0 && (version.is_multiple_of(self.eval.every) || version == self.steps)
    }

    pub fn has_episodes(&self) -> bool {
        !self.tools.is_empty() || self.has_own_prompts()
    }

    /// An environment or an agent writes its own prompts, so a row needs none.
    pub fn has_own_prompts(&self) -> bool {
        !self.env.is_empty() || !self.agent.is_empty()
    }

    /// A program plays each episode against the endpoint: the user's own, or a taskset's.
    pub fn has_agent(&self) -> bool {
        !self.agent.is_empty() || self.env.taskset.is_some()
    }

    /// Whether the run has only its teacher to learn from, and nothing scores its samples.
    pub fn is_unrewarded(&self) -> bool {
        self.reward.terms.is_empty() && !self.teacher.is_empty() && !self.has_own_prompts()
    }

    /// The Python that plays episodes, each with the key of its setting.
    pub fn programs(&self) -> Vec<(&'static str, &PythonItem)> {
        let tools =
            self.tools.0.iter().filter_map(|tool| if let Tool::Python(item) = tool { Some(item) } else { None });
        let env = self.env.classes.iter().map(|own| ("env", &own.class));
        let agent = self.agent.0.iter().map(|item| ("agent", item));
        tools.map(|item| ("tools", item)).chain(env).chain(agent).collect()
    }

    /// The files of the Python that a rollout server runs: the rewards', and then the programs'.
    pub fn servers_files(&mut self) -> Vec<&mut String> {
        let judges = self.reward.terms.iter_mut().map(|term| &mut term.judge);
        let rewards = judges.filter_map(|judge| if let Judge::Python(item) = judge { Some(item) } else { None });
        let tools =
            self.tools.0.iter_mut().filter_map(|tool| if let Tool::Python(item) = tool { Some(item) } else { None });
        let env = self.env.classes.iter_mut().map(|own| &mut own.class);
        rewards.chain(tools).chain(env).chain(&mut self.agent.0).map(|item| &mut item.file).collect()
    }

    /// The most tokens that may follow a sample's prompt, sampled or observed.
    pub fn longest_sample(&self) -> usize {
        match self.episodes.max_tokens {
            _ if !self.has_episodes() => self.max_new_tokens,
            0 => self.max_turns * (self.max_new_tokens + OBSERVED_A_TURN),
            limit => limit,
        }
    }

    /// The most of those that the model itself may write.
    pub fn most_sampled_tokens(&self) -> usize {
        self.longest_sample().min(self.max_turns * self.max_new_tokens)
    }

    /// The weight of the KL in this place.
    pub fn kl_weight(&self, place: Place) -> f64 {
        if self.kl.place == place { self.kl_beta } else { 0.0 }
    }

    /// The text of `config.toml`.
    pub fn to_toml(&self) -> String {
        format!("format = {FORMAT}\n{}", toml::to_string(self).expect("settings are plain values"))
    }

    /// What training asks of each rollout server.
    pub fn demand(&self) -> Demand {
        let largest_group = self.group_size.max(self.eval.samples);
        Demand {
            // Twice its share of a step, so that the next step's groups can take over lanes as they come free.
            useful_lanes: 2 * self.prompts_per_step.div_ceil(self.rollouts) * self.group_size,
            ..self.demand_of_groups(self.group_size, largest_group)
        }
    }

    /// For groups of `group_size`, and now and then of `largest_group`, one at a time.
    pub fn demand_of_groups(&self, group_size: usize, largest_group: usize) -> Demand {
        let episodes = self.has_episodes().then_some(self.episodes.in_flight.max(largest_group));
        Demand { useful_lanes: group_size, group_size, largest_group, longest_sample: self.longest_sample(), episodes }
    }

    // The launcher fits the next two to the device. What they give for 0 is for a process that has not measured it.

    pub fn cache_gb(&self) -> f64 {
        if self.rollout.cache_gb > 0.0 { self.rollout.cache_gb } else { 8.0 }
    }

    pub fn micro_batch_tokens(&self) -> usize {
        if self.learner.micro_batch_tokens > 0 { self.learner.micro_batch_tokens } else { 1280 }
    }
}

/// The samples that one engine is asked for.
#[derive(Clone, Copy, Debug)]
pub struct Demand {
    /// With more, some would stand empty.
    pub useful_lanes: usize,
    pub group_size: usize,
    /// In training or in evaluation. A group is never split.
    pub largest_group: usize,
    /// The most tokens that may follow a prompt.
    pub longest_sample: usize,
    /// How many are under way at once, if samples are episodes.
    pub episodes: Option<usize>,
}

impl Demand {
    /// An episode may have more tokens than the model's `context` holds, but no turn and no pass of it does.
    pub fn within(self, context: usize) -> Self {
        Self { longest_sample: self.longest_sample.min(context), ..self }
    }

    /// How many sequences decode at once, where `rollout.lanes` is `given`.
    pub fn lanes(self, given: usize) -> usize {
        if given == 0 { self.useful_lanes.min(512) } else { given }.max(self.largest_group)
    }
}
