//! Whether a run can fit this machine at all.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use anyhow::{Result, anyhow, ensure};
use stagger_common::Config;
use stagger_common::config::Shard;
use stagger_common::records::Role;
use stagger_model::runtime;
use stagger_task::data::Row;
use tch::Device;

use super::Plan;
use crate::job::placement::Seat;
use crate::sizing::memory::{self, Models, Need};
use crate::sizing::sizes::{DeviceMemory, arranged};
use crate::sizing::tuning::HostMemory;
use crate::sizing::{ranks, shapes};

/// What a process takes of the host's memory for itself, before it has a model. It shares libtorch's code with the others.
const PROCESS_GB: f64 = 0.15;

/// For learner 0, each other learner, and each rollout server, with `learner.shard` settled for this machine.
pub fn needs(plan: &Plan) -> [Need; 3] {
    let seats = &plan.placement.seats;
    let gpu = seats[0].gpu;
    let count = |role: Role| {
        let devices = seats.iter().filter(|seat| seat.role == role).flat_map(Seat::devices);
        devices.filter(|device| *device == seats[0].device()).count()
    };
    let total_gb = gpu.map_or_else(|| HostMemory::measure().total, runtime::gpu_bytes) as f64 / 1e9;
    let (learners, servers) = (count(Role::Learner), count(Role::Rollout));
    let room = DeviceMemory { is_gpu: gpu.is_some(), free_gb: total_gb, total_gb, learners, servers };
    let models = models(plan);
    needs_with(plan, &models, &arranged(&plan.placement.applied_to(&plan.job.config), &models, room))
}

fn models(Plan { job, .. }: &Plan) -> Models {
    shapes::of_run(&job.config, &job.source.architecture)
}

fn needs_with(Plan { job, data, .. }: &Plan, models: &Models, config: &Config) -> [Need; 3] {
    // An episode's prompt is known only once it is played.
    let of_episodes =
        job.config.has_episodes().then(|| job.config.prompts.max_tokens.min(job.source.architecture.context));
    let longest_prompt = of_episodes.or_else(|| data.train.iter().map(Row::longest).max()).unwrap_or(0);
    memory::needs(config, models, longest_prompt)
}

/// Counts only what no batch size changes, so that a run which might fit is never refused.
pub fn check(plan: &Plan) -> Result<()> {
    ranks::check_precision(&plan.job.config, plan.job.compute.device)?;
    either_way(plan, |needs| check_all(plan, needs))
}

/// Under `learner.shard = auto`, a run passes if it would with sharded parameters.
fn either_way(plan: &Plan, check: impl Fn([Need; 3]) -> Result<()>) -> Result<()> {
    let config = plan.placement.applied_to(&plan.job.config);
    let (models, mut sharded) = (models(plan), config.clone());
    let may_shard =
        std::mem::replace(&mut sharded.learner.shard, Shard::Parameters) == Shard::Auto && sharded.learners > 1;
    match check(needs_with(plan, &models, &config)) {
        Err(problem) if may_shard => check(needs_with(plan, &models, &sharded))
            .map_err(|_| anyhow!("{problem}; sharded parameters are not enough either")),
        checked => checked,
    }
}

fn check_all(plan: &Plan, needs: [Need; 3]) -> Result<()> {
    let ([first, other, server], mut loads) = (needs, BTreeMap::<Option<usize>, f64>::new());
    let mut copies_gb = 0.0;
    for seat in &plan.placement.seats {
        let need = if seat.role == Role::Rollout {
            &server
        } else if seat.rank == 0 {
            &first
        } else {
            &other
        };
        for device in seat.devices() {
            *loads.entry(if let Device::Cuda(gpu) = device { Some(gpu) } else { None }).or_default() += need.state_gb;
            copies_gb += need.copies_gb;
        }
    }
    loads.iter().try_for_each(|(gpu, needed)| check_load(*gpu, *needed))?;
    check_host(plan.placement.seats.iter().map(|seat| seat.ranks).sum(), loads.get(&None).unwrap_or(&0.0) + copies_gb)
}

/// For learner 0 on `device`, among `neighbours` learners on its host. Where the servers are is not known.
pub fn check_learner(plan: &Plan, device: Device, neighbours: usize) -> Result<()> {
    either_way(plan, |[first, other, _]| {
        let on_host = if device.is_cuda() { 0.0 } else { neighbours as f64 * first.state_gb };
        match device {
            Device::Cuda(gpu) => check_load(Some(gpu), first.state_gb)?,
            _ => check_load(None, on_host)?,
        }
        check_host(neighbours, on_host + first.copies_gb + (neighbours - 1) as f64 * other.copies_gb)
    })
}

/// Even on GPUs, the host holds the versions that are being sent and any optimizer state that is offloaded.
fn check_host(processes: usize, held_gb: f64) -> Result<()> {
    let (needed, present) = (processes as f64 * PROCESS_GB + held_gb, host_bytes() as f64 / 1e9);
    ensure!(
        needed <= present || present == 0.0,
        "{processes} processes need at least {needed:.1} GB of the host's memory, and this machine has {present:.1} GB; \
         lower `--rollouts` or `--learners`, or use LoRA (see `launch plan`)"
    );
    Ok(())
}

fn check_load(gpu: Option<usize>, needed: f64) -> Result<()> {
    let (place, bytes) =
        gpu.map_or(("this machine".into(), host_bytes()), |gpu| (format!("GPU {gpu}"), runtime::gpu_bytes(gpu)));
    let present = bytes as f64 / 1e9;
    ensure!(
        needed <= present || bytes == 0,
        "weights and optimizer state alone need {needed:.1} GB, and {place} has {present:.1} GB; \
         use a smaller model, fewer processes on each device, or more GPUs (see `launch plan`)"
    );
    Ok(())
}

fn host_bytes() -> u64 {
    static BYTES: LazyLock<u64> = LazyLock::new(|| {
        let HostMemory { total, swap, .. } = HostMemory::measure();
        total + swap
    });
    *BYTES
}
