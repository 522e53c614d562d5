//! `launch slurm`: a batch script with one task for each process, learners first.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
use stagger_common::Config;
use stagger_common::config::DeviceChoice;
use stagger_common::config::keys::Keys;
use stagger_common::config::{Rule, Setting};
use stagger_common::records::CONFIG_FILE;

use crate::console::failure::preflight;
use crate::console::output;
use crate::console::settings::Settings;
use crate::sizing::memory::{self, Need};
use crate::sizing::on_gpus;
use crate::train::{Plan, access, branch, prometheus, resume, run_folder};

/// Holds the id of the last job submitted.
const JOB_FILE: &str = "job";
const USUAL_GPU_GB: f64 = 80.0;
const CUDA_HOST_GB: f64 = 3.0;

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
    /// Each GPU's memory; a run that cannot fit it is refused
    #[arg(long, value_name = "GB")]
    gpu_gb: Option<f64>,
    /// Cores for each process [default: --threads; or 4 beside a GPU, and 1 without]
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
    let (mut given, script) = preflight(|| {
        let mut given = arguments.settings.for_training()?;
        if arguments.resume {
            given = resume::settings(&out, &given)?;
        } else {
            given = branch::settings(&given)?;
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
        let plan = if has_begun { resume::plan(&out, &given)?.0 } else { Plan::new(&given)? };
        if !has_begun {
            branch::check(&plan)?;
        }
        let config = plan.job.config;
        prometheus::check(&config.prometheus, &config.tls)?;
        given.insert("device", if gpus > 0 { "cuda" } else { "cpu" })?;
        let gpu_gb = arguments.gpu_gb.unwrap_or(USUAL_GPU_GB);
        let (on_gpus, models) = on_gpus::settle(&given, gpu_gb)?;
        if gpus > 0 {
            check_fit(&on_gpus::verdict(&on_gpus, &models, gpu_gb), arguments.gpu_gb)?;
        }
        let needs = memory::needs(
            if gpus > 0 { &on_gpus } else { &config },
            &models,
            config.prompts.max_tokens.min(models.policy.context),
        );
        Ok((given, script(arguments, &config, gpus, &needs, &out)?))
    })?;
    if arguments.dry_run {
        return output::line(script);
    }
    let (folder, mut job) = (out.join("slurm"), None);
    access::token_file(Some(&folder.join("token")))?;
    if given.contains("reward") {
        let mut keys = Keys::default();
        given.insert("reward", keys.hide("", given.text("reward")))?;
        keys.save(&folder)?;
    }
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

/// Without the GPUs' size, it can only warn.
fn check_fit(verdict: &Value, gpu_gb: Option<f64>) -> Result<()> {
    if verdict["fits"] == true {
        return Ok(());
    }
    let remedy = match &verdict["smallest_layout"]["learners"] {
        Value::Null => "no number of learners would; see `launch plan`".into(),
        count => format!("`--learners {count}` with `learner.shard=auto` would"),
    };
    let problem = format!("this run does not fit GPUs of {} GB, and {remedy}", gpu_gb.unwrap_or(USUAL_GPU_GB));
    ensure!(gpu_gb.is_none(), problem);
    say!("warning: {problem}; give `--gpu-gb` if yours are larger");
    Ok(())
}

/// Without it, a job gets the cluster's default, which is often a few GB. Learner 0 has the most, and is on the first node.
fn memory_option(needs: &[Need; 3], gpus: usize, tasks: usize, cpus: usize) -> String {
    let megabytes = |gb: f64| (1250.0 * gb).ceil() as u64;
    let present = || needs.iter().filter(|need| need.processes > 0);
    if gpus == 0 {
        return format!(
            "--mem-per-cpu={}M",
            megabytes(present().map(|need| need.total_gb).fold(0.0, f64::max) / cpus as f64)
        );
    }
    // The export passes through learner 0's memory, and CUDA's libraries take some of each process's.
    let first = needs[0].host_gb + needs[2].state_gb;
    let other = present().skip(1).map(|need| need.host_gb).fold(0.0, f64::max);
    let on_a_node = gpus.min(tasks) as f64;
    format!("--mem={}M", megabytes(first.max(other) + other * (on_a_node - 1.0) + CUDA_HOST_GB * on_a_node))
}

fn script(arguments: &Arguments, config: &Config, gpus: usize, needs: &[Need; 3], out: &Path) -> Result<String> {
    let tasks = config.learners + if config.algo.is_supervised() { 0 } else { config.rollouts };
    // Beside a GPU, other threads move weights, tokenize and run rewards.
    let usual = if config.threads > 0 {
        config.threads
    } else if gpus > 0 {
        4
    } else {
        1
    };
    let cpus = arguments.cpus_per_task.map_or(usual, usize::from);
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
    // Slurm refuses two ways of asking for memory.
    if !arguments.sbatch.iter().any(|option| option.starts_with("--mem")) {
        options.push(memory_option(needs, gpus, tasks, cpus));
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
    let is_for_network = |setting: &Setting| match setting.key.as_str() {
        "tls.key" => prometheus::is_public(&config.prometheus),
        key => key.starts_with("tls.") || key.starts_with("prometheus."),
    };
    let own = config.values().into_iter().filter(|(setting, _)| setting.has(Rule::OnHost) && is_for_network(setting));
    let own = own.filter_map(|(setting, value)| Some(quoted(&format!("--set={}={}", setting.key, value.as_str()?))));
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
