//! Whether a run fits GPUs of one size, and the layouts that would with the fewest of them.

use stagger_common::Config;
use stagger_common::config::{BasePrecision, SamplerPrecision, Shard};

use super::memory::{self, Models, Need};
use super::ranks;
use super::sizes::{DeviceMemory, Sizes, arranged, cache_gb, learner_gb, server_gb};

const MOST_LEARNERS: usize = 4096;

/// A run on GPUs of one size, each process on its own.
pub struct Layout {
    /// With `learner.shard`, `gpus_per_rollout` and `rollout.cache_gb` settled.
    pub config: Config,
    /// The least that a learner takes of its GPU, and a server of each of its: enough for one sequence of the greatest length.
    pub learner_gb: f64,
    pub server_gb: f64,
    pub fits: bool,
}

impl Layout {
    pub fn new(config: &Config, models: &Models, gpu_gb: f64) -> Self {
        let (mut config, samples) = (config.clone(), !config.algo.is_supervised());
        if config.gpus_per_rollout == 0 {
            let most = if config.single_node || !samples { 1 } else { ranks::MOST };
            config.gpus_per_rollout = ranks::needed(&config, models, gpu_gb, most);
        }
        let servers = usize::from(config.single_node && samples);
        let room = DeviceMemory { is_gpu: true, free_gb: gpu_gb, total_gb: gpu_gb, learners: 1, servers };
        let mut config = arranged(&config, models, room);
        let of_server = DeviceMemory { learners: usize::from(config.single_node), servers: 1, ..room };
        config.rollout.cache_gb = Sizes::fit(&config, models, of_server).cache_gb;
        let (learner_gb, server_gb) = (learner_gb(&config, models), f64::from(samples) * server_gb(&config, models, 1));
        let most = if config.single_node { learner_gb + server_gb } else { learner_gb.max(server_gb) };
        Self { config, learner_gb, server_gb, fits: most <= gpu_gb }
    }

    pub fn gpus(&self) -> usize {
        let Config { learners, rollouts, gpus_per_rollout, single_node, algo, .. } = self.config;
        learners + if single_node || algo.is_supervised() { 0 } else { rollouts * gpus_per_rollout }
    }

    pub fn needs(&self, models: &Models) -> [Need; 3] {
        memory::needs(&self.config, models, self.config.prompts.max_tokens.min(models.policy.context))
    }

    /// How many sequences of the greatest length each server has room for at once.
    pub fn sequences(&self, models: &Models) -> usize {
        let fits = |sequences: usize| cache_gb(&self.config, models, sequences) <= self.config.rollout.cache_gb;
        // A cache always holds one, even beyond what is usable.
        let found = (0..20).rev().fold(0, |count, bit| if fits(count | 1 << bit) { count | 1 << bit } else { count });
        found.max(self.fits.into())
    }

    /// With each role on GPUs of its own, and the fewest learners that fit, if any number does. All else stays.
    pub fn smallest(config: &Config, models: &Models, gpu_gb: f64) -> Option<Self> {
        let apart = Self::new(&Config { single_node: false, gpus_per_rollout: 0, ..config.clone() }, models, gpu_gb);
        let with = |learners: usize| {
            let mut config = Config {
                learners,
                single_node: false,
                gpus_per_rollout: apart.config.gpus_per_rollout,
                ..config.clone()
            };
            config.learner.shard = Shard::Auto;
            Self::new(&config, models, gpu_gb)
        };
        let counts = Vec::from_iter(1..=MOST_LEARNERS);
        counts.get(counts.partition_point(|count| !with(*count).fits)).map(|count| with(*count))
    }

    /// The one with the fewest GPUs, in any precision, offloaded or not. Among equals it is one that samples a whole group at once,
    /// then the most exact, and then the fastest.
    pub fn cheapest(config: &Config, models: &Models, gpu_gb: f64) -> Option<Self> {
        let mut asked = Config { rollouts: 1, learners: 1, gpus_per_rollout: 0, ..config.clone() };
        asked.learner.shard = Shard::Auto;
        let mut precisions = vec![asked.clone()];
        if asked.rollout.precision == SamplerPrecision::Auto && asked.lora_rank > 0 {
            let narrower = [BasePrecision::Int8, BasePrecision::Int4]
                .map(|base_precision| Config { base_precision, ..asked.clone() });
            precisions.extend(narrower);
        } else if !asked.algo.is_supervised() && asked.rollout.precision != SamplerPrecision::Fp8 {
            asked.rollout.precision = SamplerPrecision::Int8;
            precisions.push(asked);
        }
        let mut found = Vec::new();
        for (config, offloads) in precisions.iter().flat_map(|config| [(config, false), (config, true)]) {
            let mut config = Config { single_node: true, ..config.clone() };
            config.learner.offload_optimizer = offloads;
            found.extend(Some(Self::new(&config, models, gpu_gb)).filter(|alone| alone.fits));
            found.extend(Self::smallest(&config, models, gpu_gb));
        }
        found.into_iter().min_by_key(|layout| (layout.gpus(), layout.sequences(models) < models.demand.group_size))
    }

    /// What keeps it from fitting.
    pub fn too_large(&self, models: &Models, gpu_gb: f64) -> Option<String> {
        let (Self { config, learner_gb, server_gb, .. }, [learner, _, server]) = (self, self.needs(models));
        let tokens = config.prompts.max_tokens.min(models.policy.context) + models.demand.longest_sample;
        let of = |whole: f64, need: &Need, state: &str, rest: &str| {
            let (state_gb, rest_gb) = (need.state_gb, whole - need.state_gb);
            format!("{whole:.1} GB: {state_gb:.1} for {state}, and {rest_gb:.1} for {rest} of {tokens} tokens")
        };
        let learner = of(*learner_gb, &learner, "its weights and optimizer", "a pass");
        let server = of(*server_gb, &server, "its weights", "one sequence");
        (!self.fits).then(|| match [learner_gb, server_gb].map(|gb| *gb > gpu_gb) {
            _ if config.single_node => format!("the learner needs {learner}; its sampler needs {server}"),
            [true, true] => format!("a learner needs {learner}; each GPU of a server needs {server}"),
            [true, false] => format!("a learner needs {learner}"),
            [false, _] => format!("each GPU of a server needs {server}"),
        })
    }

    /// As [`Self::too_large`], for the layout that asks least of each GPU.
    pub fn too_large_for_any(config: &Config, models: &Models, gpu_gb: f64) -> Option<String> {
        let mut config =
            Config { learners: MOST_LEARNERS, single_node: false, gpus_per_rollout: ranks::MOST, ..config.clone() };
        config.learner.shard = Shard::Auto;
        let reason = Self::new(&config, models, gpu_gb).too_large(models, gpu_gb)?;
        Some(format!("however many GPUs there are, {reason}"))
    }

    /// What gives it, beside the flags for the model and the task.
    pub fn flags(&self) -> String {
        let Config { learners, rollouts, gpus_per_rollout, base_precision, rollout, learner, .. } = &self.config;
        let has_servers = !self.config.single_node && !self.config.algo.is_supervised();
        let flags = [
            (self.config.single_node, "--single-node".into()),
            (!self.config.single_node, format!("--learners {learners}")),
            (has_servers, format!("--rollouts {rollouts} --gpus-per-rollout {gpus_per_rollout}")),
            (*base_precision != BasePrecision::Auto, format!("--base-precision {base_precision}")),
            (rollout.precision != SamplerPrecision::Auto, format!("--set rollout.precision={}", rollout.precision)),
            (learner.offload_optimizer, "--set learner.offload_optimizer=true".into()),
        ];
        Vec::from_iter(flags.into_iter().filter(|(applies, _)| *applies).map(|(_, flag): (_, String)| flag)).join(" ")
    }
}
