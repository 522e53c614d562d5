//! `launch slurm`: a batch script with one task for each process, learners first.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use serde_json::json;
use stagger_common::Config;
use stagger_common::config::DeviceChoice;
use stagger_common::records::CONFIG_FILE;

use crate::failure::preflight;
use crate::settings::Settings;
use crate::train::{Plan, resume};
use crate::{access, output, run_folder};

/// Holds the id of the last job submitted.
const JOB_FILE: &str = "job";

#[derive(clap::Args)]
pub struct Arguments {
    /// The run's folder, on a file system that the learners share [default: runs/DATE-TIME]
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
    /// Go on with the run in --out
    #[arg(long, requires = "out")]
    resume: bool,
    /// Submit the script with sbatch, besides writing it
    #[arg(long)]
    submit: bool,
    /// Print the script, and change nothing
    #[arg(long, conflicts_with = "submit")]
    dry_run: bool,
    /// GPUs to use on each node, one for each process; 0 trains on CPUs [default: 1, or 0 with --device cpu]
    #[arg(long, value_name = "N")]
    gpus_per_node: Option<usize>,
    /// Cores for each process [default: --threads, or 1]
    #[arg(long, value_name = "N")]
    cpus_per_task: Option<std::num::NonZero<usize>>,
    /// Seconds before the time limit at which the run saves a checkpoint and is queued again
    #[arg(long, value_name = "SECONDS", default_value_t = 120)]
    notice: u16,
    /// Another option for sbatch, such as --sbatch=--partition=gpu or --sbatch=--time=4:00:00
    #[arg(long, value_name = "OPTION", allow_hyphen_values = true)]
    sbatch: Vec<String>,
    /// Print the result as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    settings: Settings,
}

pub fn run(arguments: &Arguments) -> Result<()> {
    let out = std::path::absolute(run_folder::choose(arguments.out.as_deref()))?;
    let (given, script) = preflight(|| {
        let mut given = arguments.settings.overrides()?;
        if arguments.resume {
            given = resume::settings(&out, &given)?;
        } else {
            run_folder::check_unused(&out)?;
            ensure!(
                !out.join("slurm").join(JOB_FILE).exists(),
                "a job was already submitted for {}; choose another `--out`, or add `--resume`",
                out.display()
            );
        }
        let plain = given.resolve()?;
        ensure!(!plain.single_node, "a batch job has a task for each role; leave out `--single-node`");
        let gpus = arguments.gpus_per_node.unwrap_or((plain.device != DeviceChoice::Cpu).into());
        ensure!(
            plain.device == DeviceChoice::Auto || (plain.device == DeviceChoice::Cuda) == (gpus > 0),
            "`--gpus-per-node {gpus}` does not go with `--device {}`",
            plain.device
        );
        // The host that submits may have no GPU.
        given.insert("device", "cpu")?;
        let has_begun = out.join(CONFIG_FILE).exists();
        let config = if has_begun { resume::plan(&out, &given)?.0 } else { Plan::new(&given)? }.job.config;
        given.insert("device", if gpus > 0 { "cuda" } else { "cpu" })?;
        Ok((given, script(arguments, &config, gpus, &out)?))
    })?;
    if arguments.dry_run {
        return output::line(script);
    }
    let (folder, mut job) = (out.join("slurm"), None);
    access::token_file(Some(&folder.join("token")))?;
    std::fs::write(folder.join("settings.toml"), given.to_toml())?;
    std::fs::write(folder.join("job.sh"), script)?;
    if arguments.submit {
        let reply = Command::new("sbatch")
            .arg("--parsable")
            .arg(folder.join("job.sh"))
            .output()
            .context("cannot run sbatch; is this a Slurm host?")?;
        ensure!(reply.status.success(), "sbatch refused the job: {}", String::from_utf8_lossy(&reply.stderr).trim());
        std::fs::write(folder.join(JOB_FILE), &reply.stdout)?;
        job = Some(String::from_utf8_lossy(&reply.stdout).trim().to_owned());
    }
    output::fields(
        arguments.json,
        &json!({"script": folder.join("job.sh"), "job": job, "log": folder.join("job.log"), "out": out}),
    )
}

fn script(arguments: &Arguments, config: &Config, gpus: usize, out: &Path) -> Result<String> {
    let tasks = config.learners + if config.algo.is_supervised() { 0 } else { config.rollouts };
    let cpus = arguments.cpus_per_task.map_or(config.threads.max(1), usize::from);
    let mut options = vec![
        format!("--ntasks={tasks}"),
        format!("--cpus-per-task={cpus}"),
        format!("--signal=TERM@{}", arguments.notice),
    ];
    if gpus > 0 {
        let each = gpus.min(tasks);
        options.extend([
            format!("--nodes={}", tasks.div_ceil(each)),
            format!("--ntasks-per-node={each}"),
            format!("--gpus-per-node={each}"),
        ]);
    }
    for option in &arguments.sbatch {
        ensure!(
            option.starts_with('-') && !option.contains(char::is_control),
            "`--sbatch` takes one option of sbatch, such as --sbatch=--time=4:00:00"
        );
        options.push(match option.split_once('=') {
            Some((name, value)) if value.contains([' ', '#', '"', '\'', '\\']) => {
                format!("{name}=\"{}\"", value.replace('\\', r"\\").replace('"', "\\\""))
            }
            _ => option.clone(),
        });
    }
    let quoted = |text: &str| anyhow::Ok(shlex::try_quote(text)?.into_owned());
    let path = |path: &Path| quoted(path.to_str().with_context(|| format!("{} is not UTF-8", path.display()))?);
    let own = config
        .values()
        .into_iter()
        .filter(|(key, _)| ["tls.authority", "tls.certificate", "tls.name", "prometheus.address"].contains(key));
    let own = own.filter_map(|(key, value)| Some(format!("--set={key}={}", value.as_str()?))).map(|flag| quoted(&flag));
    // From a wheel, the nodes must start the script that finds PyTorch.
    let program =
        std::env::var_os("STAGGER_LAUNCHER").map_or_else(std::env::current_exe, |script| Ok(script.into()))?;
    let variables = [
        format!("launch={}", path(&program)?),
        format!("out={}", path(out)?),
        format!("folder={}", path(&std::env::current_dir()?)?),
        format!("learners={}", config.learners),
        format!("learner_restarts={}", config.learner.max_restarts),
        format!("server_restarts={}", config.rollout.max_restarts),
        format!(
            "server=(--device={} {})",
            if gpus > 0 { "cuda" } else { "cpu" },
            own.collect::<Result<Vec<_>>>()?.join(" ")
        ),
    ];
    let options: String = options.iter().map(|option| format!("#SBATCH {option}\n")).collect();
    let fixed = "#!/bin/bash\n#SBATCH --job-name=stagger\n#SBATCH --requeue\n#SBATCH --output=/dev/null";
    Ok(format!("{fixed}\n{options}\n{}\n\n{}", variables.join("\n"), include_str!("job.sh")))
}
