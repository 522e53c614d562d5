//! How much memory training needs: by parameter count alone, and for each role of a real run.

use std::collections::BTreeMap;

use serde::Serialize;
use stagger_common::Config;
use stagger_common::config::{Algo, Demand, DeviceChoice, Kernels, Precision, SamplerPrecision, Staleness};
use stagger_model::{Architecture, CHUNK_LOGITS, CacheShape, Compute, Lora, PassMemory, Share, Storage, WIDENED};
use stagger_rollout::Limits;

/// bf16 weights and gradients, and fp32 master weights with two moments.
const TRAINED_BYTES: f64 = 16.0;
const FROZEN_BYTES: f64 = 2.0;
/// libtorch's code, the tokenizer and the data.
const PROCESS_GB: f64 = 0.45;

#[derive(Debug, PartialEq, Serialize)]
pub struct SetUp {
    pub set_up: &'static str,
    pub gb: f64,
    pub gpus: u64,
}

/// Model state alone, for the usual set-ups.
pub fn set_ups(parameters: f64, lora_parameters: f64, gpu_gb: f64) -> [SetUp; 4] {
    [
        ("PPO: policy, critic, reference, reward model", 2.0 * parameters, 2.0 * parameters),
        ("GRPO with a reference", parameters, parameters),
        ("GRPO, no reference", parameters, 0.0),
        ("GRPO with LoRA (the base is the reference)", lora_parameters, parameters),
    ]
    .map(|(set_up, trained, frozen)| {
        let gb = (trained * TRAINED_BYTES + frozen * FROZEN_BYTES) / 1e9;
        SetUp { set_up, gb, gpus: (gb / gpu_gb).ceil() as u64 }
    })
}

/// One process's need, in GB.
#[derive(Clone, Debug, Serialize)]
pub struct Need {
    pub role: &'static str,
    pub processes: usize,
    /// Weights, gradients and optimizer state, which no batch size changes.
    pub state_gb: f64,
    pub activations_gb: f64,
    pub kv_cache_gb: f64,
    /// Those three, which on GPUs are in the GPU's memory.
    pub device_gb: f64,
    /// Never on a GPU: its part of the versions that travel, and the program itself.
    pub host_gb: f64,
    /// Of that, the copies and any offloaded optimizer state.
    #[serde(skip)]
    pub copies_gb: f64,
    pub total_gb: f64,
}

/// The shapes of a run's models. One that the settings call for, and that is not here, is taken to have the policy's.
#[derive(Clone, Debug)]
pub struct Models {
    pub policy: Architecture,
    /// By the names that the settings give them.
    pub others: BTreeMap<String, Architecture>,
    /// What the policy's sampler is asked for.
    pub demand: Demand,
}

impl Models {
    fn named(&self, name: &str) -> &Architecture {
        self.others.get(name).unwrap_or(&self.policy)
    }

    fn critic(&self, config: &Config) -> Option<&Architecture> {
        (config.algo == Algo::Ppo).then(|| self.named(&config.critic.model))
    }

    fn teacher(&self, config: &Config) -> Option<&Architecture> {
        (!config.teacher.is_empty()).then(|| self.named(&config.teacher))
    }

    /// What the first rank of a server has of the policy, and no other has more. A model that is too narrow to be divided
    /// is refused elsewhere.
    fn of_server(&self, config: &Config) -> Architecture {
        let share = Share { rank: 0, ranks: config.gpus_per_rollout.max(1) };
        self.policy.share(share).unwrap_or_else(|_| self.policy.clone())
    }

    /// What the largest of a learner's passes takes for each token. They come one after another.
    pub(crate) fn pass_bytes_per_token(&self, config: &Config) -> f64 {
        let trained = self.critic(config).into_iter().chain([&self.policy]);
        let taught = self.teacher(config).map_or(0.0, |teacher| pass_memory(config, teacher).forward_only());
        trained.map(|model| pass_bytes_per_token(config, model)).fold(taught, f64::max)
    }
}

pub(crate) fn value_bytes(config: &Config) -> f64 {
    if config.precision == Precision::Fp32 { 4.0 } else { 2.0 }
}

fn planned(config: &Config) -> Compute {
    Compute::planned(config.device, config.precision)
}

fn pass_memory(config: &Config, model: &Architecture) -> PassMemory {
    // On a GPU that passes its check, `auto` becomes `fused`.
    let kernels = if config.kernels == Kernels::Auto { Kernels::Fused } else { config.kernels };
    PassMemory::new(model, kernels, planned(config))
}

fn pass_bytes_per_token(config: &Config, model: &Architecture) -> f64 {
    pass_memory(config, model).in_training(config.learner.activation_checkpointing)
}

/// What each rank of a server keeps for a token, and for a lane.
pub(crate) fn cache_shape(config: &Config, models: &Models) -> CacheShape {
    CacheShape::new(&models.of_server(config), sampler(config).kind.elt_size_in_bytes())
}

/// For so many rows, which `lanes` sequences share.
pub(crate) fn cache_bytes(config: &Config, models: &Models, rows: usize, lanes: usize) -> f64 {
    cache_shape(config, models).bytes(rows, lanes, models.demand.longest_sample) as f64
}

fn sampler(config: &Config) -> Compute {
    planned(config).with(config.rollout.precision.unquantized())
}

/// What training changes of a `model`.
fn trained_parameters(config: &Config, model: &Architecture) -> f64 {
    Lora::new(config.lora_rank, &config.lora).map_or_else(|| model.parameters(), |lora| lora.parameters(model)) as f64
}

/// What one rank of a server holds of the policy, in bytes, beyond what it reads in a learner's own memory.
fn server_state(config: &Config, model: &Architecture) -> f64 {
    let (storage, kind) = (Storage::of_sampler(config, planned(config)), sampler(config).kind);
    let size = kind.elt_size_in_bytes() as f64;
    let adapters = if config.lora_rank > 0 { size * trained_parameters(config, model) } else { 0.0 };
    // With many lanes a GPU widens even a tied output layer.
    let widens_head = config.device != DeviceChoice::Cpu && config.rollout.precision == SamplerPrecision::Int8;
    let copied = storage.largest_copy(model).max(f64::from(widens_head) * (model.vocabulary * model.hidden) as f64);
    match Storage::is_shared(config, planned(config)) {
        true => adapters,
        false => adapters + storage.bytes(model, kind) + size * copied,
    }
}

/// In GB: one checkpoint, and all that a run may have on disk at once, its export included.
pub fn disk_gb(config: &Config, models: &Models) -> (f64, f64) {
    let (policy, critic) =
        (trained_parameters(config, &models.policy), models.critic(config).map(Architecture::parameters));
    let older = match config.staleness {
        Staleness::Bounded(k) if config.deterministic => k as f64,
        _ => f64::from(config.eval.every > 0 && !config.algo.is_supervised()),
    };
    let sent = sampler(config).kind.elt_size_in_bytes() as f64 * policy;
    let one = (12.0 * (policy + critic.unwrap_or(0) as f64) + older * sent) / 1e9;
    // The next is written before the oldest is removed.
    let kept = config.learner.keep_checkpoints + 1 + usize::from(config.eval.keep_best && config.eval.every > 0);
    let at_once = if config.checkpoint_every > 0 { kept as f64 } else { 1.0 };
    (one, at_once * one + value_bytes(config) * models.policy.parameters() as f64 / 1e9)
}

/// What one learner holds of its models, in bytes: on its device, and offloaded to its host.
fn learner_state(config: &Config, models: &Models, adapters: Option<f64>) -> (f64, f64) {
    let size = value_bytes(config);
    let learners = config.learners as f64;
    let offloads = config.learner.offload_optimizer;
    // For each trained parameter: the master weight and two moments, of which the first may be the working weight itself.
    let optimizer = if config.precision == Precision::Bf16Pure { 6.0 } else { 12.0 };
    let own_optimizer = match config.precision {
        _ if offloads => 0.0,
        Precision::Bf16 => optimizer,
        _ => optimizer - size,
    };
    let unsharded = size + 4.0 + own_optimizer / learners;
    let (mut on_device, mut trained) = adapters.map_or((0.0, 0.0), |adapters| (adapters * unsharded, adapters));

    let policy = &models.policy;
    for model in adapters.is_none().then_some(policy).into_iter().chain(models.critic(config)) {
        let parameters = model.parameters() as f64;
        let gathered = model.gathered_parameters() as f64;
        let own = if offloads { size } else { optimizer };
        trained += parameters;
        on_device += match config.shards_parameters() {
            true => (own + 4.0) * parameters / learners + (size + 4.0) * gathered,
            false => unsharded * parameters,
        };
    }
    let storage = if adapters.is_some() { Storage::of_learner(config, planned(config)) } else { Storage::PLAIN };
    if storage != Storage::PLAIN {
        // A GPU's forward pass widens a whole matrix, and a CPU's none.
        let most = if config.device == DeviceChoice::Cpu { WIDENED as f64 } else { f64::INFINITY };
        on_device += storage.bytes(policy, planned(config).kind) + size * storage.largest_copy(policy).min(most);
    }
    let base = (adapters.is_some() || config.has_reference()).then_some(policy).filter(|_| storage == Storage::PLAIN);
    for frozen in base.into_iter().chain(models.teacher(config)) {
        let parameters = frozen.parameters() as f64;
        let gathered = frozen.gathered_parameters() as f64;
        on_device += size * if config.shards_parameters() { parameters / learners + gathered } else { parameters };
    }
    (on_device, f64::from(offloads) * optimizer * trained / learners)
}

/// For learner 0, each other learner, and each rank of a rollout server.
pub fn needs(config: &Config, models: &Models, longest_prompt: usize) -> [Need; 3] {
    let (model, of_server) = (&models.policy, models.of_server(config));
    let size = value_bytes(config);
    let [hidden, vocabulary] = [model.hidden, model.vocabulary].map(|width| width as f64);
    let group = |samples: usize| longest_prompt + samples * models.demand.longest_sample;

    let (learner, offloaded) =
        learner_state(config, models, (config.lora_rank > 0).then(|| trained_parameters(config, model)));
    let own_share = config.prompts_per_step.div_ceil(config.learners) * group(config.group_size);
    let tokens = config.micro_batch_tokens().min(own_share).max(group(1)) as f64;
    let logits = size * ((tokens * vocabulary).min(CHUNK_LOGITS as f64) + vocabulary * hidden);
    let passes = tokens * models.pass_bytes_per_token(config) + logits;

    let (samples, apart) = (!config.algo.is_supervised(), f64::from(!config.single_node));
    let sent =
        |model: &Architecture| sampler(config).kind.elt_size_in_bytes() as f64 * trained_parameters(config, model);
    let kept_versions = match config.staleness {
        _ if !samples => 0.0,
        Staleness::Bounded(k) if config.deterministic => k as f64 + 2.0 + apart,
        // Its sampler copies from the learner's own tensors.
        _ if config.single_node => 0.0,
        _ => 3.0,
    };
    let holders = if config.shards_parameters() && config.lora_rank == 0 { config.learners } else { 1 };
    let versions = kept_versions * sent(model) / holders as f64;

    let lanes = models.demand.lanes(config.rollout.lanes);
    // Episodes keep their rows while they wait, and hold no lane then.
    let sequences = lanes.max(models.demand.episodes.unwrap_or(0));
    let shape = cache_shape(config, models);
    let bytes = |rows: usize| shape.bytes(rows, lanes, models.demand.longest_sample) as f64;
    let cache = bytes(sequences.div_ceil(models.demand.group_size) * group(models.demand.group_size));
    let cache = cache.min(config.cache_gb() * 1e9).max(bytes(group(1)));
    let read_at_once = Limits::step_tokens(config.device != DeviceChoice::Cpu) as f64;
    let sampling =
        2.0 * size * lanes as f64 * vocabulary + pass_memory(config, &of_server).forward_only() * read_at_once;
    let scorers = size * config.reward.models().map(|name| models.named(name).parameters()).sum::<u64>() as f64;
    // A version goes into the memory of the one before it, unless a relay may still be asked for that.
    let fetched = apart * sent(&of_server) * if config.rollout.relay_fanout > 0 { 2.0 } else { 1.0 };

    // A tower is loaded only with the first image. A GPU must have kept room for it, and a host is seldom so full.
    let may_see = config.prompts.images && config.device != DeviceChoice::Cpu;
    let tower = f64::from(may_see) * size * model.tower_parameters() as f64;
    let (learner, scorers) = (learner + tower, scorers + apart * tower);

    let need = |role, processes, bytes: [f64; 4], own_process: f64| {
        let [state_gb, activations_gb, kv_cache_gb, copies_gb] = bytes.map(|bytes| bytes / 1e9);
        let (device_gb, host_gb) = (state_gb + activations_gb + kv_cache_gb, copies_gb + own_process * PROCESS_GB);
        let total_gb = device_gb + host_gb;
        Need { role, processes, state_gb, activations_gb, kv_cache_gb, device_gb, host_gb, copies_gb, total_gb }
    };
    let ranks = usize::from(samples) * config.rollouts * config.gpus_per_rollout.max(1);
    [
        need("learner 0", 1, [learner, passes, 0.0, offloaded + versions], 1.0),
        need(
            "other learners",
            config.learners - 1,
            [learner, passes, 0.0, offloaded + f64::from(holders > 1) * versions],
            1.0,
        ),
        need("rollout servers", ranks, [server_state(config, &of_server) + scorers, sampling, cache, fetched], apart),
    ]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn seven_billion_parameters_need_what_the_arithmetic_says() {
        assert_eq!(
            set_ups(7e9, 4e7, 80.0).map(|row| (row.gb, row.gpus)),
            [(252.0, 4), (126.0, 2), (112.0, 2), (14.64, 1)]
        );
    }

    fn needs_of_7b(settings: &str) -> [Need; 3] {
        let config = Config::from_toml(settings).unwrap();
        needs(&config, &Models { policy: qwen_7b(), others: BTreeMap::new(), demand: config.demand() }, 0)
    }

    fn qwen_7b() -> Architecture {
        let json = r#"{"model_type": "qwen2", "vocab_size": 152064, "hidden_size": 3584, "intermediate_size": 18944,
            "num_hidden_layers": 28, "num_attention_heads": 28, "num_key_value_heads": 4}"#;
        Architecture::from_json(json.as_bytes()).unwrap()
    }

    #[test]
    fn no_process_is_planned_to_hold_a_whole_sharded_model() {
        let [first, others, server] = needs_of_7b(
            "device = 'cuda'\nprecision = 'bf16'\nlearners = 8\ngpus_per_rollout = 4\nlearner.shard = 'parameters'",
        );
        // By hand: 15.23 GB of weights, in three versions among the learners and one among the ranks.
        assert!(first.host_gb == others.host_gb && (first.copies_gb - 3.0 * 15.23 / 8.0).abs() < 0.01);
        assert!([server.state_gb, server.copies_gb].iter().all(|gb| (gb - 15.23 / 4.0).abs() < 0.01), "{server:?}");
    }

    #[test]
    fn one_process_holds_a_base_once_at_four_and_a_half_bits_a_weight() {
        let [learner, _, server] = needs_of_7b(
            "device = 'cuda'\nprecision = 'bf16'\nsingle_node = true\nlora_rank = 16\nbase_precision = 'int4'",
        );
        // By hand: 6.525e9 weights in blocks, 1.09e9 outside them, 4.04e7 in adapters, and 1.36e8 in the widest matrix.
        assert!(
            (learner.state_gb - (3.670 + 2.181 + 0.727 + 0.272)).abs() < 0.01 && server.state_gb < 0.1,
            "{learner:?}"
        );
    }

    #[test]
    fn a_7b_model_s_cache_and_sharded_state_match_a_calculation_by_hand() {
        let model = qwen_7b();
        assert_eq!((model.parameters(), 2 * model.cached_per_token()), (7_615_616_512, 57_344));
        let settings = "precision = 'bf16'\nlearners = 4\nmax_new_tokens = 16384\n[rollout]\nlanes = 64\ncache_gb = 80";
        let [learner, _, server] = needs_of_7b(settings);
        assert!((learner.state_gb - 7.6156 * 9.0).abs() < 0.01 && (server.kv_cache_gb - 60.13).abs() < 0.01);
    }
}
