//! `launch doctor`: what this machine has, whether the fused kernels are right on it, and whether
//! a collective really runs on it.

use std::path::PathBuf;
use std::process::Stdio;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use serde_json::json;
use stagger_common::config::Kernels;
use stagger_common::records::Role;
use stagger_model::{Meeting, Mesh, Rendezvous, Source, runtime};
use tch::{Cuda, Device, Kind, Tensor};

use crate::cluster::World;
use crate::console::failure::preflight;
use crate::console::settings::Settings;
use crate::console::{output, signals};
use crate::job::placement::{self, Machine};
use crate::sizing::tuning;

const VALUES: i64 = 1 << 22;

#[derive(clap::Args)]
pub struct Arguments {
    /// Print the result as JSON
    #[arg(long)]
    json: bool,
    /// Be one rank of the check: the rendezvous file, the rank and the number of ranks, as JSON.
    #[arg(long, hide = true)]
    rank: Option<String>,
    #[command(flatten)]
    settings: Settings,
}

pub fn run(arguments: &Arguments) -> Result<()> {
    if let Some(rank) = &arguments.rank {
        let (file, rank, size, nccl): (PathBuf, usize, usize, bool) = serde_json::from_str(rank)?;
        let (meeting, device) = (Meeting::File(file), if nccl { Device::Cuda(rank) } else { Device::Cpu });
        let collective = Mesh::join(Rendezvous { meeting, rank, size, device, timeout: Duration::from_secs(60) })?;
        return output::line(exercise(collective, device)?);
    }
    let (config, world, compute, source) = preflight(|| {
        let (config, world) = (arguments.settings.overrides()?.resolve()?, World::detect()?);
        let (compute, source) = (world.compute(&config)?, Source::open(&config.model)?);
        Ok((config, world, compute, source))
    })?;
    let gpus = if let Device::Cuda(gpu) = compute.device { vec![gpu] } else { Vec::new() };
    let roles = [Role::Learner, Role::Rollout].map(|role| (role, compute.device));
    let probe = tuning::kernel_probe(&config, &source.files, compute, gpus, &roles)?;
    let findings = probe.run()?;
    let machine = Machine::detect(compute);
    let (nccl, ranks, seconds) = if world.size > 1 {
        let device = world.collective_device(compute.device);
        let collective = world.join(device, Duration::from_secs_f64(config.learner.timeout_s))?;
        (device.is_cuda(), world.size, exercise(collective, device)?)
    } else {
        let nccl = machine.gpus >= config.learners;
        let ranks = if nccl { machine.gpus } else { config.learners.max(2) };
        (nccl, ranks, on_this_host(ranks, nccl)?)
    };
    let report = json!({
        "stagger": env!("CARGO_PKG_VERSION"),
        "libtorch": runtime::libtorch(),
        "libtorch_has_cuda": tch::utils::has_cudart(),
        "gpus": Cuda::device_count(),
        "cores": machine.cores.len(),
        "cpu_instructions": runtime::cpu_instructions(),
        "libtorch_instructions": runtime::libtorch_instructions(),
        "cpu_has_bf16": runtime::cpu_has_bf16(),
        "device": if compute.device.is_cuda() { "cuda" } else { "cpu" },
        "precision": compute.precision(),
        "build_has_gpu_kernels": stagger_model::has_gpu_kernels(),
        "kernels": if findings.fallback == Some(runtime::Fallback::PortableKernels) { Kernels::Portable } else { probe.kernels },
        "kernel_checks_passed": findings.passed.join(", "),
        "kernel_problem": findings.problem,
        "gpu_free_gb": findings.free_bytes.first().map(|bytes| *bytes as f64 / 1e9),
        "collective": if nccl { "nccl" } else { "gloo" },
        "ranks": ranks,
        "collective_gb_per_s": 4e-9 * VALUES as f64 / seconds,
        "status": "ok",
    });
    if world.rank == 0 { output::fields(arguments.json, &report) } else { Ok(()) }
}

fn on_this_host(ranks: usize, nccl: bool) -> Result<f64> {
    let private = tempfile::tempdir()?;
    let start = |rank: usize| {
        let mut command = signals::this_program()?;
        command.args(["doctor", "--rank", &json!([private.path().join("store"), rank, ranks, nccl]).to_string()]);
        command.envs(placement::LOOPBACK).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn()
    };
    let mut seconds: f64 = 0.0;
    let children = (0..ranks).map(start).collect::<Result<Vec<_>, _>>()?;
    let results = children.into_iter().map(|child| child.wait_with_output()).collect::<Result<Vec<_>, _>>()?;
    for (rank, result) in results.iter().enumerate() {
        let last_line = |bytes: &[u8]| String::from_utf8_lossy(bytes).lines().last().unwrap_or_default().to_owned();
        ensure!(
            result.status.success(),
            "rank {rank} of the collective failed ({}): {}",
            result.status,
            last_line(&result.stderr)
        );
        seconds = seconds.max(last_line(&result.stdout).parse()?);
    }
    Ok(seconds)
}

/// Reduces and gathers as a training step does, and checks every value. Returns the seconds taken.
fn exercise(mut collective: Mesh, device: Device) -> Result<f64> {
    runtime::start(1, false);
    let (rank, size) = (collective.rank(), collective.size());
    let pattern = Tensor::arange(VALUES / size as i64 * size as i64, (Kind::Float, device)).remainder(1000);
    let values = &pattern * (rank + 1) as f64;
    ensure!(collective.broadcast(vec![rank as u8 + 7; 3])? == [7; 3], "a broadcast gave the wrong bytes");
    let start = Instant::now();
    collective.start_sum_slices(&values)?;
    collective.wait()?;
    collective.start_gather_slices(&values)?;
    collective.wait()?;
    ensure!(values.equal(&(pattern * (size * (size + 1) / 2) as f64)), "a sum over the ranks gave the wrong values");
    collective.part();
    Ok(start.elapsed().as_secs_f64())
}
