//! Defaults that depend on the model, the data and the algorithm. Whatever the user gives wins over them.

use anyhow::Result;
use stagger_common::Config;
use stagger_common::config::{Algo, BasePrecision, CALCULATOR, Overrides, REPEATED_ADDITION};
use stagger_model::{Architecture, Source};

use crate::sizing::workload::Workload;

/// Models of the built-in one's size, whatever folder they come from.
pub fn is_tiny(architecture: &Architecture) -> bool {
    architecture.parameters() < 1_000_000
}

/// The built-in task that needs a tool brings it, and a model that can call it. The long one has its own model too.
/// A taskset brings its rows and its scoring. A teacher needs no reward.
pub fn of_data(given: &Overrides) -> Result<Overrides> {
    let plain = given.resolve()?;
    let mut brought = Overrides::default();
    if plain.data.as_str() == CALCULATOR {
        brought.insert("model", Source::TINY_CALCULATOR)?;
        if !plain.algo.is_supervised() && !plain.has_own_prompts() {
            brought.insert("tools", CALCULATOR)?;
        }
    }
    if plain.data.as_str() == REPEATED_ADDITION {
        brought.insert("model", Source::TINY_LONG)?;
    }
    if plain.env.taskset.is_some() {
        brought.insert("data", plain.env.to_string().as_str())?;
        brought.insert("reward", "")?;
        // Each episode is a process, and one worker can watch over them all.
        brought.insert("episodes.in_flight", 64)?;
        brought.insert("episodes.python_workers", 1)?;
    }
    if !plain.teacher.is_empty() && !given.contains("reward") && !plain.has_own_prompts() {
        brought.insert("distill.reward_weight", 0.0)?;
        // A built-in task has answers, so its reward is still watched.
        if !plain.data.is_built_in() {
            brought.insert("reward", "")?;
        }
    }
    Ok(brought)
}

/// `gpu_gb` is the memory of the GPU that the run is on, if it is on one.
pub fn presets(plain: &Config, architecture: &Architecture, gpu_gb: Option<f64>) -> Overrides {
    let tiny = is_tiny(architecture);
    let built_in = plain.data.is_built_in();
    let long = plain.data.places().contains(&REPEATED_ADDITION);
    let supervised = plain.algo.is_supervised();
    let lora = plain.lora_rank > 0;
    let ppo = plain.algo == Algo::Ppo;
    let dpo = plain.algo == Algo::Dpo;
    let on_gpu =
        gpu_gb.map(|gb| Workload::on_gpu(architecture, plain.prompts.max_tokens, gb)).filter(|_| !tiny && !built_in);
    let batch = on_gpu.map(|own| format!("prompts_per_step = {}", own.prompts_per_step)).unwrap_or_default();
    let length = on_gpu.map(|own| format!("max_new_tokens = {}", own.max_new_tokens)).unwrap_or_default();
    // gpt-oss's config has 0.9, which would drown the reward. Other families' reach 0.02.
    let balancing = format!("loss.balancing = {:?}", architecture.balancing.min(0.02));
    let layers = [
        (architecture.experts_per_token() > 0, balancing.as_str()),
        (!supervised, batch.as_str()),
        // In an episode, this is the length of one turn among many.
        (!supervised && !plain.has_episodes(), length.as_str()),
        (tiny, "precision = 'fp32'\nlearner.micro_batch_tokens = 4096"),
        (tiny && built_in, "reward = 'exact'\nmax_new_tokens = 6"),
        (tiny != built_in && (tiny || !plain.has_episodes()), "max_new_tokens = 16"),
        (lora, "lr = 1e-5"),
        // Whoever quantizes is short of memory. On a GPU, the sizes follow from its own.
        (
            gpu_gb.is_none() && plain.base_precision != BasePrecision::Auto,
            "learner.activation_checkpointing = true\nlearner.micro_batch_tokens = 640",
        ),
        (built_in, "lr = 1e-5\nsteps = 60\nprompts_per_step = 4"),
        (built_in && lora, "lr = 1e-4"),
        (tiny, "lr = 3e-4\nsteps = 1000\nprompts_per_step = 32\ncheckpoint_every = 250"),
        (tiny && plain.has_episodes(), "max_new_tokens = 24"),
        (tiny && plain.data.as_str() == CALCULATOR, "max_new_tokens = 24\nsteps = 100"),
        (long, "reward = 'math'\nmax_new_tokens = 1000"),
        (tiny && long, "lr = 5e-4\nsteps = 400\nprompts_per_step = 4\neval.temperature = 1.0"),
        (tiny && ppo, "critic.lr = 1e-3"),
        (supervised, "lr = 2e-5\nprompts_per_step = 16"),
        (supervised && lora, "lr = 2e-4"),
        (supervised && tiny, "lr = 3e-3\nprompts_per_step = 64"),
        (dpo, "beta = 0.1\nlr = 1e-6"),
        (dpo && lora, "lr = 1e-5"),
        ((dpo || plain.algo == Algo::RewardModel) && tiny, "lr = 3e-4\nsteps = 200"),
        (!plain.eval.data.is_empty(), "eval.every = 50"),
        (plain.sft.target_accuracy > 0.0, "eval.every = 10"),
    ];
    let layers = layers.into_iter().filter(|(applies, _)| *applies);
    layers
        .fold(Overrides::default(), |all, (_, toml)| all.then(&Overrides::from_toml(toml).expect("presets are valid")))
}
