//! Defaults that depend on the model and the data. Whatever the user gives wins over them.

use stagger_common::config::Overrides;
use stagger_learner::data::ADDITION;
use stagger_model::Architecture;

#[derive(Clone, Copy, PartialEq)]
pub enum Purpose {
    Reinforce,
    Supervise,
    Generate,
}

/// Models of the built-in one's size, whatever folder they come from.
const TINY_PARAMETERS: u64 = 1_000_000;

pub fn presets(purpose: Purpose, architecture: &Architecture, data: &str) -> Overrides {
    let (tiny, addition) = (architecture.parameters() < TINY_PARAMETERS, data == ADDITION);
    let (reinforce, supervise) = (purpose == Purpose::Reinforce, purpose == Purpose::Supervise);
    let layers = [
        (tiny, "precision = 'fp32'\nlearner.micro_batch_tokens = 4096"),
        (tiny && addition, "reward = 'exact'\nmax_new_tokens = 6"),
        (tiny && !addition, "max_new_tokens = 16"),
        (tiny && reinforce, "lr = 3e-4\nsteps = 1000\nprompts_per_step = 32\ncheckpoint_every = 250"),
        (!tiny && addition, "max_new_tokens = 16"),
        (!tiny && addition && reinforce, "lr = 1e-5\nsteps = 60\nprompts_per_step = 4"),
        (supervise, "lr = 2e-5\nprompts_per_step = 16\nmax_new_tokens = 1"),
        (supervise && tiny, "lr = 3e-3\nsteps = 1000\nprompts_per_step = 64"),
    ];
    let layers = layers.into_iter().filter(|(applies, _)| *applies);
    layers
        .fold(Overrides::default(), |all, (_, toml)| all.then(&Overrides::from_toml(toml).expect("presets are valid")))
}
