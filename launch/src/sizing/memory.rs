//! How much memory training needs: by parameter count alone, and for each role of a real run.

use std::collections::BTreeMap;

use serde::Serialize;
use stagger_common::Config;
use stagger_common::config::{Algo, Demand, DeviceChoice, Kernels, Precision, Staleness};
use stagger_model::{Architecture, CHUNK_LOGITS, CacheShape, Compute, Lora, PassMemory};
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
    /// Never on a GPU: copies of the weights, and the program itself.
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

fn pass_memory(config: &Config, model: &Architecture) -> PassMemory {
    // On a GPU that passes its check, `auto` becomes `fused`.
    let kernels = if config.kernels == Kernels::Auto { Kernels::Fused } else { config.kernels };
    PassMemory::new(model, kernels, Compute::planned(config.device, config.precision))
}

fn pass_bytes_per_token(config: &Config, model: &Architecture) -> f64 {
    pass_memory(config, model).in_training(config.learner.activation_checkpointing)
}

/// For so many rows, which `lanes` sequences share.
pub(crate) fn cache_bytes(config: &Config, models: &Models, rows: usize, lanes: usize) -> f64 {
    CacheShape::new(&models.policy, sampler_value_bytes(config) as usize).bytes(
        rows,
        lanes,
        models.demand.longest_sample,
    ) as f64
}

fn sampler_value_bytes(config: &Config) -> f64 {
    match config.rollout.precision {
        Precision::Auto => value_bytes(config),
        Precision::Fp32 => 4.0,
        Precision::Bf16 | Precision::Bf16Pure => 2.0,
    }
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
    let base = (adapters.is_some() || config.has_reference()).then_some(policy);
    for frozen in base.into_iter().chain(models.teacher(config)) {
        let parameters = frozen.parameters() as f64;
        let gathered = frozen.gathered_parameters() as f64;
        on_device += size * if config.shards_parameters() { parameters / learners + gathered } else { parameters };
    }
    (on_device, f64::from(offloads) * optimizer * trained / learners)
}

/// For learner 0, each other learner, and each rollout server.
pub fn needs(config: &Config, models: &Models, longest_prompt: usize) -> [Need; 3] {
    let model = &models.policy;
    let size = value_bytes(config);
    let parameters = model.parameters() as f64;
    let weights = size * parameters;
    let [hidden, vocabulary] = [model.hidden, model.vocabulary].map(|width| width as f64);
    let group = |samples: usize| longest_prompt + samples * models.demand.longest_sample;

    let lora = Lora::new(config.lora_rank, &config.lora);
    let adapters = lora.as_ref().map(|lora| lora.parameters(model) as f64);
    let trained = adapters.unwrap_or(parameters);
    let (learner, offloaded) = learner_state(config, models, adapters);
    let scorers = size * config.reward.models().map(|name| models.named(name).parameters()).sum::<u64>() as f64;
    let samples = !config.algo.is_supervised();
    let sent = sampler_value_bytes(config) * trained;
    let own_share = config.prompts_per_step.div_ceil(config.learners) * group(config.group_size);
    let tokens = config.micro_batch_tokens().min(own_share).max(group(1)) as f64;
    let logits = size * ((tokens * vocabulary).min(CHUNK_LOGITS as f64) + vocabulary * hidden);
    let passes = tokens * models.pass_bytes_per_token(config) + logits;
    let served = match config.staleness {
        Staleness::Bounded(k) if config.deterministic => k as f64 + 2.0,
        // Its sampler reads the learner's own tensors, and only an evaluation needs them later.
        _ if config.single_node => f64::from(config.eval.every > 0),
        _ => 2.0,
    };

    let lanes = models.demand.lanes(config.rollout.lanes);
    // Episodes keep their rows while they wait, and hold no lane then.
    let sequences = lanes.max(models.demand.episodes.unwrap_or(0));
    let cache = cache_bytes(
        config,
        models,
        sequences.div_ceil(models.demand.group_size) * group(models.demand.group_size),
        lanes,
    );
    let cache = cache.min(config.cache_gb() * 1e9).max(cache_bytes(config, models, group(1), lanes));
    let read_at_once = Limits::step_tokens(config.device != DeviceChoice::Cpu) as f64;
    let sampling = 2.0 * size * lanes as f64 * vocabulary + pass_memory(config, model).forward_only() * read_at_once;

    // A CPU's sampler lays the output layer out for its kernel, and still looks up a tied embedding by row.
    let tied_copy = if config.device == DeviceChoice::Cpu && model.tied { vocabulary * hidden } else { 0.0 };
    let tied_copy = sampler_value_bytes(config) * tied_copy;

    // To export sharded weights, learner 0 gathers them all on its host. A CPU's passes have ended by then, and left it room.
    let left_by_passes = if config.device == DeviceChoice::Cpu { passes } else { 0.0 };
    let exported = f64::from(config.shards_parameters()) * (weights - left_by_passes).max(0.0);

    let apart = f64::from(!config.single_node);
    let need = |role, processes, bytes: [f64; 4], own_process: f64| {
        let [state_gb, activations_gb, kv_cache_gb, copies_gb] = bytes.map(|bytes| bytes / 1e9);
        let host_gb = copies_gb + own_process * PROCESS_GB;
        let total_gb = state_gb + activations_gb + kv_cache_gb + host_gb;
        Need { role, processes, state_gb, activations_gb, kv_cache_gb, host_gb, copies_gb, total_gb }
    };
    [
        need(
            "learner 0",
            1,
            [
                learner,
                passes,
                0.0,
                offloaded
                    + exported
                    + f64::from(samples)
                        * ((served + apart) * sent + if lora.is_some() { apart * weights } else { 0.0 }),
            ],
            1.0,
        ),
        need("other learners", config.learners - 1, [learner, passes, 0.0, offloaded], 1.0),
        need(
            "rollout servers",
            config.rollouts * usize::from(samples),
            [sampler_value_bytes(config) * parameters + scorers, sampling, cache, 2.0 * apart * sent + tied_copy],
            apart,
        ),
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
    fn learner_0_needs_room_on_its_host_to_export_a_sharded_model() {
        let more_than_others = |shard: &str| {
            let settings =
                format!("algo = 'sft'\ndevice = 'cuda'\nprecision = 'bf16'\nlearners = 4\nlearner.shard = '{shard}'");
            let [first, others, _] = needs_of_7b(&settings);
            first.host_gb - others.host_gb
        };
        assert!((more_than_others("parameters") - 2.0 * 7.6156).abs() < 0.01 && more_than_others("optimizer") == 0.0);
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
