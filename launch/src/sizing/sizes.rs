//! Fits the micro-batch, the KV cache and the lanes to one device's memory.
//!
//! The roles on a device take their shares in turn. Weights and optimizer state come first. Then each learner gets
//! a micro-batch, up to the size beyond which it gains nothing. The servers' caches divide the rest.

use serde::{Deserialize, Serialize};
use stagger_common::Config;
use stagger_common::config::{Demand, Precision, Shard};
use stagger_common::records::Role;
use stagger_model::FUSED_CHUNK_LOGITS;

use super::memory::{self, Models, Need};

/// The rest is lost between allocations.
pub(crate) const USABLE: f64 = 0.9;
/// A process's CUDA context, and the workspaces of cuBLAS and NCCL.
const GPU_PROCESS_GB: f64 = 1.5;
/// The most that learners take of what the state leaves, on a device that has servers too.
const LEARNERS_SHARE: f64 = 2.0 / 3.0;
/// A GPU is far from its speed with fewer tokens in a pass.
const USEFUL_TOKENS: usize = 4096;
/// A lane is worth having if the cache can give it this many rows.
const ROWS_A_LANE: usize = 256;

/// One device, and who will use it.
#[derive(Clone, Copy, Debug)]
pub struct DeviceMemory {
    pub is_gpu: bool,
    pub free_gb: f64,
    pub total_gb: f64,
    pub learners: usize,
    pub servers: usize,
}

/// The settings of these names: as they were given, or else fitted.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Sizes {
    pub micro_batch_tokens: usize,
    pub cache_gb: f64,
    pub lanes: usize,
    pub shards_parameters: bool,
    pub activation_checkpointing: bool,
}

impl Sizes {
    pub fn fit(config: &Config, models: &Models, room: DeviceMemory) -> Self {
        // The layout changes rounding too.
        let servers = if config.deterministic { room.servers.min(1) } else { room.servers };
        let config = &arranged(config, models, DeviceMemory { servers, ..room });
        let micro_batch_tokens = match config.learner.micro_batch_tokens {
            // Its size changes rounding, so it must follow neither from other programs nor from the number of servers.
            0 if config.deterministic => {
                micro_batch(config, models, DeviceMemory { free_gb: room.total_gb, servers: 1, ..room })
            }
            0 => micro_batch(config, models, room),
            given => given,
        };
        // JSON has no infinity.
        let cache_gb = config.rollout.cache_gb.min(1e9);
        let mut sizes = Self {
            micro_batch_tokens,
            cache_gb,
            lanes: models.demand.lanes(config.rollout.lanes),
            shards_parameters: config.shards_parameters(),
            activation_checkpointing: config.learner.activation_checkpointing,
        };
        if config.rollout.lanes == 0 && room.is_gpu {
            sizes.lanes = models.demand.useful_lanes.min(1024).max(models.demand.largest_group);
        }
        if config.rollout.cache_gb == 0.0 {
            let left =
                spare_gb(config, models, room) - room.learners as f64 * sizes.pass_gb(config, models, room.is_gpu);
            let [.., server] = needs(&sizes.applied_to(config), models);
            // With nothing left, the run may still fit: no estimate is exact, and a host can swap.
            let passes_gb = if takes_turns(config, room) { 0.0 } else { server.activations_gb };
            sizes.cache_gb = (left / room.servers.max(1) as f64 - passes_gb).max(0.25);
        }
        if config.rollout.lanes == 0 {
            // A given cache is shared out by pausing sequences, but a recurrent state is a lane's for good.
            let rows = if config.rollout.cache_gb == 0.0 { models.demand.longest_sample.min(ROWS_A_LANE) } else { 1 };
            let lane_bytes = memory::cache_bytes(config, models, rows, 1);
            sizes.lanes =
                sizes.lanes.min((sizes.cache_gb * 1e9 / lane_bytes) as usize).max(models.demand.largest_group);
        }
        sizes
    }

    pub fn applied_to(self, config: &Config) -> Config {
        let mut config = config.clone();
        config.learner.micro_batch_tokens = self.micro_batch_tokens;
        config.rollout.cache_gb = self.cache_gb;
        config.rollout.lanes = self.lanes;
        config.learner.shard = if self.shards_parameters { Shard::Parameters } else { Shard::Optimizer };
        config.learner.activation_checkpointing = self.activation_checkpointing;
        config
    }

    /// The most that the tensors of one process in this role may take of a GPU that it shares. libtorch keeps all that it once
    /// had, so one process would otherwise run out for what another holds unused.
    pub fn share_gb(self, config: &Config, models: &Models, room: DeviceMemory, role: Role) -> f64 {
        let config = &self.applied_to(config);
        let [learner, _, server] = needs(config, models);
        // Each has its state, and what is left goes in proportion to what each is planned to use besides.
        let [of_learner, of_server] = [self.pass_gb(config, models, true), server.activations_gb + server.kv_cache_gb];
        let [learners, servers] = [room.learners as f64, room.servers as f64];
        let left = room.free_gb
            - learners * (GPU_PROCESS_GB + learner.state_gb)
            - servers * (GPU_PROCESS_GB + server.state_gb);
        let scale = left.max(0.0) / (learners * of_learner + servers * of_server);
        match role {
            Role::Learner => learner.state_gb + scale * of_learner,
            Role::Rollout => server.state_gb + scale * of_server,
        }
    }

    /// What a learner's largest pass takes. One sequence is never cut, however long it is.
    pub fn pass_gb(self, config: &Config, models: &Models, is_gpu: bool) -> f64 {
        pass_gb(config, models, self.micro_batch_tokens.max(models.demand.longest_sample), is_gpu)
    }
}

/// Settles `learner.shard = auto` as the fastest way that leaves room for a useful pass or, if none does, the most frugal. It
/// goes by the device's whole memory, so that other programs do not change it.
pub fn arranged(config: &Config, models: &Models, room: DeviceMemory) -> Config {
    if config.learner.shard != Shard::Auto || room.learners == 0 {
        return config.clone();
    }
    // Gathering goes on beside the arithmetic, and computing each block again adds a third to it.
    let ways =
        [(Shard::Optimizer, false), (Shard::Parameters, false), (Shard::Optimizer, true), (Shard::Parameters, true)];
    let [ways @ .., frugal] = ways.map(|(shard, recomputes)| {
        let mut config = config.clone();
        config.learner.shard = shard;
        config.learner.activation_checkpointing |= recomputes;
        config
    });
    let useful =
        if room.is_gpu && config.learner.micro_batch_tokens == 0 { USEFUL_TOKENS } else { config.micro_batch_tokens() };
    let fits = |config: &Config| {
        let prompt = if room.is_gpu { config.prompts.max_tokens.min(models.policy.context) } else { 0 };
        let tokens = useful.max(prompt + models.demand.longest_sample);
        let passes = room.learners as f64 * pass_gb(config, models, tokens, room.is_gpu);
        passes <= spare_gb(config, models, DeviceMemory { free_gb: room.total_gb, ..room })
    };
    ways.into_iter().find(fits).unwrap_or(frugal)
}

/// The least that a learner takes of its GPU: enough for one sequence of the greatest length.
pub fn learner_gb(config: &Config, models: &Models) -> f64 {
    let tokens = longest_prompt(config, models) + models.demand.longest_sample;
    let [learner, ..] = needs(config, models);
    GPU_PROCESS_GB + learner.state_gb + pass_gb(config, models, tokens.max(config.learner.micro_batch_tokens), true)
}

/// The cache for so many `sequences` of the greatest length at once. Those of a group share their prompt.
pub fn cache_gb(config: &Config, models: &Models, sequences: usize) -> f64 {
    let Demand { group_size, longest_sample, .. } = models.demand;
    let rows = sequences.div_ceil(group_size) * longest_prompt(config, models) + sequences * longest_sample;
    memory::cache_bytes(config, models, rows, sequences.max(models.demand.largest_group)) / 1e9
}

/// What each rank of a server takes of its GPU, with that cache.
pub fn server_gb(config: &Config, models: &Models, sequences: usize) -> f64 {
    let [.., server] = needs(config, models);
    let own = if config.single_node { 0.0 } else { GPU_PROCESS_GB + server.activations_gb };
    own + server.state_gb + cache_gb(config, models, sequences)
}

fn longest_prompt(config: &Config, models: &Models) -> usize {
    config.prompts.max_tokens.min(models.policy.context)
}

fn needs(config: &Config, models: &Models) -> [Need; 3] {
    memory::needs(config, models, longest_prompt(config, models))
}

/// What is left once every role has its weights and its optimizer state.
fn spare_gb(config: &Config, models: &Models, room: DeviceMemory) -> f64 {
    let [learner, _, server] = needs(config, models);
    let fixed = |need: Need| need.state_gb + if room.is_gpu { GPU_PROCESS_GB } else { need.host_gb };
    let of_server = if takes_turns(config, room) { server.state_gb } else { fixed(server) };
    USABLE * room.free_gb - room.learners as f64 * fixed(learner) - room.servers as f64 * of_server
}

/// Whether both roles are one process on a GPU. They then have one context, and the sampler's passes fit where the learner's were.
fn takes_turns(config: &Config, room: DeviceMemory) -> bool {
    config.single_node && room.is_gpu
}

/// A GPU keeps the tokens' logits too, as far as they make one chunk.
fn pass_gb(config: &Config, models: &Models, tokens: usize, is_gpu: bool) -> f64 {
    let logits = if is_gpu { (tokens as i64 * models.policy.vocabulary).min(FUSED_CHUNK_LOGITS) } else { 0 };
    (tokens as f64 * models.pass_bytes_per_token(config) + logits as f64 * memory::value_bytes(config)) / 1e9
}

fn micro_batch(config: &Config, models: &Models, room: DeviceMemory) -> usize {
    // A CPU is no faster with more, and a GPU's attention in fp32 pads every sequence to the longest.
    let most = if room.is_gpu && config.precision != Precision::Fp32 { 12_288 } else { config.micro_batch_tokens() };
    if config.deterministic && !room.is_gpu {
        return most;
    }
    let share = match room.servers {
        // It counts one server, and must leave room for any others.
        _ if config.deterministic => LEARNERS_SHARE / 2.0,
        0 => 1.0,
        _ => LEARNERS_SHARE,
    } / room.learners.max(1) as f64;
    let fitting = (share * spare_gb(config, models, room) / pass_gb(config, models, 1, room.is_gpu)) as usize;
    (fitting / 256 * 256).clamp(256, most)
}

#[cfg(test)]
mod tests {
    use stagger_model::Architecture;

    use super::*;

    const H100: DeviceMemory = DeviceMemory { is_gpu: true, free_gb: 84.0, total_gb: 85.0, learners: 1, servers: 1 };

    fn qwen(hidden: i64, inner: i64, heads: i64, kv_heads: i64) -> Architecture {
        let json = serde_json::json!({
            "model_type": "qwen2", "vocab_size": 151_936, "hidden_size": hidden, "intermediate_size": inner,
            "num_hidden_layers": 28, "num_attention_heads": heads, "num_key_value_heads": kv_heads,
            "tie_word_embeddings": hidden < 3000,
        });
        Architecture::from_json(json.to_string().as_bytes()).unwrap()
    }

    fn fit(settings: &str, model: &Architecture, room: DeviceMemory) -> Sizes {
        let config = Config::from_toml(&format!("precision = 'bf16'\nprompts_per_step = 32\n{settings}")).unwrap();
        Sizes::fit(&config, &models_of(&config, model), room)
    }

    fn models_of(config: &Config, policy: &Architecture) -> Models {
        Models { policy: policy.clone(), others: Default::default(), demand: config.demand() }
    }

    #[test]
    fn roles_on_one_gpu_get_large_passes_and_all_their_lanes_and_together_fit() {
        let sizes = fit("max_new_tokens = 4096", &qwen(1536, 8960, 12, 2), H100);
        assert!(sizes.micro_batch_tokens > 8192 && sizes.lanes == 512, "{sizes:?}");
        // By hand: 20 bytes for each of 1.54e9 parameters, 2.5 MB for a token in a pass, and 28,672 bytes in the cache.
        assert!(30.9 + 0.0025 * sizes.micro_batch_tokens as f64 + sizes.cache_gb < 0.9 * 84.0, "{sizes:?}");
        assert!(sizes.cache_gb * 1e9 / 28_672.0 > 256.0 * 1024.0, "{sizes:?}");
    }

    #[test]
    fn servers_divide_what_their_weights_leave_and_lose_lanes_when_that_is_little() {
        let fit = |free_gb, servers| {
            fit("", &qwen(3584, 18_944, 28, 4), DeviceMemory { free_gb, learners: 0, servers, ..H100 })
        };
        assert!((55.0..61.0).contains(&fit(84.0, 1).cache_gb) && (18.0..23.0).contains(&fit(84.0, 2).cache_gb));
        assert!((100..300).contains(&fit(23.0, 1).lanes) && fit(1.0, 1).lanes >= 8);
    }

    #[test]
    fn what_is_set_stays_and_a_deterministic_micro_batch_ignores_the_servers_and_other_programs() {
        let model = qwen(1536, 8960, 12, 2);
        let given = fit("learner.micro_batch_tokens = 7\nrollout = {cache_gb = 0.001, lanes = 9}", &model, H100);
        assert_eq!(given, Sizes { micro_batch_tokens: 7, cache_gb: 0.001, lanes: 9, ..given });
        let tokens = |settings, room| fit(settings, &model, room).micro_batch_tokens;
        let crowded = DeviceMemory { free_gb: 60.0, servers: 3, ..H100 };
        assert!(tokens("", crowded) < tokens("", H100));
        assert_eq!(tokens("deterministic = true", crowded), tokens("deterministic = true", H100));
        assert_eq!(tokens("", DeviceMemory { is_gpu: false, ..H100 }), 1280);
    }

    #[test]
    fn a_deterministic_layout_ignores_the_number_of_servers() {
        let recomputes = |settings: &str, servers| {
            let settings = format!("learner.shard = 'auto'\n{settings}");
            fit(&settings, &qwen(1536, 8960, 12, 2), DeviceMemory { servers, ..H100 }).activation_checkpointing
        };
        assert_eq!([1, 9].map(|servers| recomputes("", servers)), [false, true]);
        assert_eq!([1, 9].map(|servers| recomputes("deterministic = true", servers)), [false, false]);
    }

    #[test]
    fn blocks_are_computed_again_when_one_long_prompt_would_not_fit_otherwise() {
        let recomputes = |tokens: usize| {
            let settings = format!("learner.shard = 'auto'\nprompts.max_tokens = {tokens}");
            fit(&settings, &qwen(1536, 8960, 12, 2), H100).activation_checkpointing
        };
        // By hand: at 2.5 MB a token, the longer takes 75 GB, beside 31 GB of state.
        assert_eq!([1000, 30_000].map(recomputes), [false, true]);
    }

    #[test]
    fn both_roles_of_an_8b_model_with_lora_share_80_gb_at_32_768_tokens() {
        let json = r#"{"model_type": "qwen3", "vocab_size": 151936, "hidden_size": 4096, "intermediate_size": 12288,
            "num_hidden_layers": 36, "num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128,
            "max_position_embeddings": 40960, "tie_word_embeddings": false}"#;
        let config = Config::from_toml("precision = 'bf16'\nlora_rank = 16\nmax_new_tokens = 30720").unwrap();
        let models = models_of(&config, &Architecture::from_json(json.as_bytes()).unwrap());
        assert!(
            crate::sizing::layouts::Layout::new(&Config { single_node: true, ..config.clone() }, &models, 80.0).fits
        );

        let room = DeviceMemory { free_gb: 80.0, total_gb: 80.0, ..H100 };
        let sizes = Sizes::fit(&config, &models, room);
        let [learner, server] = [Role::Learner, Role::Rollout].map(|role| sizes.share_gb(&config, &models, room, role));
        // By hand: each has 16.4 GB of weights. The learner keeps 19.3 GB of blocks' inputs, 4.3 GB of logits and 12 GB
        // for one block, and the server 4.8 GB of keys and values.
        assert!(sizes.activation_checkpointing && learner > 52.0 && server > 22.0, "{learner} and {server}");
    }

    #[test]
    fn the_shares_of_a_gpu_cover_what_each_role_plans_and_together_fill_it() {
        let config = Config::from_toml("precision = 'bf16'\nprompts_per_step = 64\nmax_new_tokens = 4096").unwrap();
        let models = models_of(&config, &qwen(1536, 8960, 12, 2));
        let room = DeviceMemory { servers: 2, ..H100 };
        let sizes = Sizes::fit(&config, &models, room);
        let [learner, server] = [Role::Learner, Role::Rollout].map(|role| sizes.share_gb(&config, &models, room, role));
        // By hand: 18 bytes for each of 1.54e9 parameters in a learner, 2 in a server, and 1.5 GB for each context.
        assert!(learner > 27.8 + sizes.pass_gb(&config, &models, true) && server > 3.08 + sizes.cache_gb);
        assert!((learner + 2.0 * server + 3.0 * 1.5 - 84.0).abs() < 1e-6, "{learner} and {server}");
    }

    #[test]
    fn a_cache_leaves_room_for_a_reward_model_that_is_larger_than_the_policy() {
        let mut models = models_of(&Config::default(), &qwen(1536, 8960, 12, 2));
        models.others.insert("large".into(), qwen(3584, 18_944, 28, 4));
        let cache_gb = |reward: &str| {
            let config = Config::from_toml(&format!("precision = 'bf16'\nreward = '{reward}'")).unwrap();
            Sizes::fit(&config, &models, DeviceMemory { learners: 0, ..H100 }).cache_gb
        };
        assert!((cache_gb("math") - cache_gb("model:large") - 15.23).abs() < 0.01);
    }
}
