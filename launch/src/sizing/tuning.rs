//! Settles what the settings leave to the device: `kernels = auto`, and the sizes that are 0. A run's stored config
//! keeps them open, so that it fits whatever machine it is resumed on.

use std::collections::BTreeSet;

use anyhow::Result;
use serde::{Deserialize, Serialize};
use stagger_common::Config;
use stagger_common::config::{Demand, Kernels, Shard};
use stagger_common::records::Role;
use stagger_model::runtime::Fallback;
use stagger_model::{Compute, ModelFiles, Source, Uses, runtime};
use tch::Device;

use super::memory::Models;
use super::probe::Probe;
use super::shapes;
use super::sizes::{DeviceMemory, Sizes};

/// For one process.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Tuning {
    pub kernels: Kernels,
    pub fallback: Option<Fallback>,
    pub sizes: Sizes,
    /// Its part of a GPU that other processes use too.
    pub share_gb: Option<f64>,
}

impl Tuning {
    /// Takes up any fallback and any limit on its memory in this process, and returns the settings that it should use.
    pub fn adopt(self, config: &Config, device: Device) -> Result<Config> {
        self.fallback.into_iter().for_each(runtime::fall_back);
        self.share_gb.into_iter().try_for_each(|gb| runtime::limit_memory(device, (gb * 1e9) as u64))?;
        Ok(Config { kernels: self.kernels, ..self.sizes.applied_to(config) })
    }
}

/// A tuning for each of these learners and servers, with the devices of its ranks. None of them may have loaded its model yet.
pub fn tune(
    config: &Config,
    demand: Demand,
    files: &ModelFiles,
    compute: Compute,
    units: &[(Role, Vec<Device>)],
) -> Result<Vec<Tuning>> {
    let roles = &Vec::from_iter(units.iter().flat_map(|(role, devices)| devices.iter().map(|device| (*role, *device))));
    let gpu_of = |device: Device| if let Device::Cuda(gpu) = device { Some(gpu) } else { None };
    let gpus: Vec<usize> =
        BTreeSet::from_iter(roles.iter().filter_map(|(_, device)| gpu_of(*device))).into_iter().collect();
    let mut kernels = config.kernels;
    let mut fallback = None;
    let mut free_bytes = Vec::new();
    if !gpus.is_empty() {
        let mut probe = kernel_probe(config, files, compute, gpus.clone(), roles)?;
        probe.models.retain(|_| kernels == Kernels::Auto);
        let findings = probe.run()?;
        if kernels == Kernels::Auto {
            fallback = findings.fallback;
            kernels = if fallback == Some(Fallback::PortableKernels) { Kernels::Portable } else { Kernels::Fused };
            findings.problem.zip(fallback).inspect(|(problem, fallback)| warn(config, problem, *fallback));
        }
        free_bytes = findings.free_bytes;
    }

    let policy = files.architecture()?;
    let models = Models { demand: demand.within(policy.context), ..shapes::of_run(config, &policy) };
    let host = HostMemory::measure();
    let tuning = |&(role, device): &(Role, Device)| {
        let count = |role: Role| roles.iter().filter(|other| **other == (role, device)).count();
        let gpu = gpus.iter().zip(&free_bytes).find(|(gpu, _)| Some(**gpu) == gpu_of(device));
        let (free, total) = gpu.map_or((host.free, host.total), |(gpu, free)| (*free, runtime::gpu_bytes(*gpu)));
        let room = DeviceMemory {
            is_gpu: gpu.is_some(),
            free_gb: free as f64 / 1e9,
            total_gb: total as f64 / 1e9,
            learners: count(Role::Learner),
            servers: count(Role::Rollout),
        };
        let sizes = Sizes::fit(config, &models, room);
        let is_shared = room.is_gpu && room.learners + room.servers > 1 && !config.single_node;
        let share_gb = is_shared.then(|| sizes.share_gb(config, &models, room, role));
        (role, device, Tuning { kernels, fallback, sizes, share_gb })
    };
    // The ranks of a server have one cache between them, which must fit the fullest of their devices.
    let of_unit = |(role, devices): &(Role, Vec<Device>)| {
        let each = devices.iter().map(|device| tuning(&(*role, *device)));
        each.min_by(|(.., a), (.., b)| a.sizes.cache_gb.total_cmp(&b.sizes.cache_gb)).expect("it has a rank")
    };
    let tunings = Vec::from_iter(units.iter().map(of_unit));
    let is_frugal = |sizes: &Sizes| {
        sizes.shards_parameters || sizes.activation_checkpointing != config.learner.activation_checkpointing
    };
    let notable = tunings
        .iter()
        .filter(|(role, device, tuning)| device.is_cuda() || (*role == Role::Learner && is_frugal(&tuning.sizes)));
    for line in BTreeSet::from_iter(notable.map(|(role, _, tuning)| describe(*role, tuning))) {
        say!("{line}");
    }
    Ok(tunings.into_iter().map(|(.., tuning)| tuning).collect())
}

fn warn(config: &Config, problem: &str, fallback: Fallback) {
    let instead = match fallback {
        Fallback::PortableKernels => "the `portable` kernels",
        Fallback::FlashAttention => "flash attention in place of cuDNN's",
        Fallback::GroupsAlone => "one group at a time",
    };
    let bytes = if config.deterministic { ", and gives other bytes than where the check passes" } else { "" };
    say!("warning: {problem}; going on with {instead}, which is slower{bytes}");
}

/// For this process, which shares its device with `peers - 1` others in the same role.
pub fn tune_own(config: &Config, files: &ModelFiles, compute: Compute, role: Role, peers: usize) -> Result<Tuning> {
    Ok(tune(config, config.demand(), files, compute, &vec![(role, vec![compute.device]); peers])?[0])
}

pub fn describe(role: Role, Tuning { kernels, sizes, share_gb, .. }: &Tuning) -> String {
    let Sizes { micro_batch_tokens, cache_gb, lanes, shards_parameters, activation_checkpointing } = sizes;
    let shard = if *shards_parameters { Shard::Parameters } else { Shard::Optimizer };
    let sizes = match role {
        Role::Learner => format!(
            "learning with kernels={kernels} learner.micro_batch_tokens={micro_batch_tokens} learner.shard={shard} learner.activation_checkpointing={activation_checkpointing}"
        ),
        Role::Rollout => {
            format!("sampling with kernels={kernels} rollout.lanes={lanes} rollout.cache_gb={cache_gb:.1}")
        }
    };
    sizes + &share_gb.map(|gb| format!(", within {gb:.1} GB of a shared GPU")).unwrap_or_default()
}

/// Checks the fused kernels for every model that these roles load, in each precision that they use.
pub fn kernel_probe(
    config: &Config,
    files: &ModelFiles,
    compute: Compute,
    gpus: Vec<usize>,
    roles: &[(Role, Device)],
) -> Result<Probe> {
    let has = |role: Role| roles.iter().any(|(own, _)| *own == role);
    let mut others = Vec::new();
    for model in [&config.critic.model, &config.teacher].into_iter().filter(|own| has(Role::Learner) && !own.is_empty())
    {
        others.push(Source::open(model)?.files);
    }
    for model in config.reward.models().filter(|_| has(Role::Rollout)) {
        others.push(Source::open(model)?.files);
    }
    let models =
        others.iter().chain([files]).map(|files| String::from_utf8_lossy(&files.0["config.json"]).into_owned());
    let mut precisions = vec![compute.precision(), compute.with(config.rollout.precision.unquantized()).precision()];
    precisions.dedup();
    Ok(Probe {
        gpus,
        models: models.collect(),
        precisions,
        uses: Uses::of(config),
        kernels: if config.kernels == Kernels::Interpreted { Kernels::Interpreted } else { Kernels::Fused },
        deterministic: config.deterministic,
    })
}

/// In bytes, within any limit that a container sets.
pub struct HostMemory {
    pub free: u64,
    pub total: u64,
    pub swap: u64,
}

impl HostMemory {
    pub fn measure() -> Self {
        let mut system = sysinfo::System::new();
        system.refresh_memory();
        let limits = system.cgroup_limits();
        // A container's own figure for free memory counts its file cache as used.
        let left = limits.as_ref().map_or(u64::MAX, |limits| limits.total_memory.saturating_sub(limits.rss));
        Self {
            free: system.available_memory().min(left),
            total: limits.map_or(system.total_memory(), |limits| limits.total_memory),
            swap: system.total_swap(),
        }
    }
}
