//! What a server asks of its devices: among how many it divides its model, and whether they have its precision.

use anyhow::{Result, ensure};
use stagger_common::Config;
use stagger_common::config::{Demand, Kernels, SamplerPrecision};
use stagger_model::{Architecture, runtime};
use tch::Device;

use super::memory::Models;
use super::shapes;
use super::sizes::{USABLE, server_gb};

/// A server's ranks are on one host, and few hosts have more.
pub const MOST: usize = 8;
pub const NO_FP8: &str = "`rollout.precision = fp8` needs a GPU from Ada or Hopper on; use `int8`";

/// The fewest, of up to `most`, that have room for a whole group of the longest sequences. They double, as heads do.
pub fn needed(config: &Config, models: &Models, gpu_gb: f64, most: usize) -> usize {
    let fits = |ranks: usize| {
        let config = Config { gpus_per_rollout: ranks, ..config.clone() };
        server_gb(&config, models, models.demand.largest_group) <= USABLE * gpu_gb
    };
    let most = most.clamp(1, MOST);
    let mut choices = std::iter::successors(Some(1), |ranks| Some(2 * ranks)).take_while(|ranks| *ranks < most);
    choices.find(|ranks| fits(*ranks)).unwrap_or(most)
}

pub fn check_precision(config: &Config, device: Device) -> Result<()> {
    let has_fp8 = runtime::gpu_has_fp8(device) || config.kernels == Kernels::Interpreted;
    ensure!(has_fp8 || config.rollout.precision != SamplerPrecision::Fp8 || config.algo.is_supervised(), NO_FP8);
    Ok(())
}

/// The settings for a server on a `device`, with so many GPUs `at_hand`.
pub fn settled(config: &Config, demand: Demand, model: &Architecture, device: Device, at_hand: usize) -> Config {
    let mut config = config.clone();
    // Ranks change rounding, so their number must not follow that of the servers.
    let at_hand = if config.deterministic && !config.single_node { MOST } else { at_hand };
    config.gpus_per_rollout = match device {
        Device::Cuda(gpu) if config.gpus_per_rollout == 0 && at_hand > 1 => {
            let models = Models { demand: demand.within(model.context), ..shapes::of_run(&config, model) };
            needed(&config, &models, runtime::gpu_bytes(gpu) as f64 / 1e9, at_hand)
        }
        _ => config.gpus_per_rollout.max(1),
    };
    config
}
