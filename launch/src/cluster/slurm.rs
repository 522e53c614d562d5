//! `launch slurm`: a batch script with one task for each GPU or process, learners first.

use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use serde_json::json;

use super::order::{self, Order};
use crate::console::failure::preflight;
use crate::console::output;

/// Holds the id of the last job submitted.
const JOB_FILE: &str = "job";

#[derive(clap::Args)]
pub struct Arguments {
    /// Submit the script with sbatch, besides writing it
    #[arg(long)]
    submit: bool,
    /// Print the script, and change nothing
    #[arg(long, conflicts_with = "submit")]
    dry_run: bool,
    /// The job's time limit, as minutes, HOURS:MM:SS or DAYS-HOURS; a run that reaches it saves, and is queued again
    #[arg(long, value_name = "LIMIT", value_parser = time_limit)]
    time: Option<String>,
    /// Seconds before the time limit at which the run saves a checkpoint and is queued again
    #[arg(long, value_name = "SECONDS", default_value_t = 120)]
    notice: u16,
    /// Another option for sbatch, such as --sbatch=--partition=gpu
    #[arg(long, value_name = "OPTION", allow_hyphen_values = true)]
    sbatch: Vec<String>,
    #[command(flatten)]
    order: order::Arguments,
}

fn time_limit(text: &str) -> Result<String> {
    let (days, rest) = text.split_once('-').unwrap_or(("0", text));
    let is_number = |part: &str| !part.is_empty() && part.bytes().all(|byte| byte.is_ascii_digit());
    ensure!(is_number(days) && rest.splitn(3, ':').all(is_number), "write it as 90, 4:00:00 or 2-12");
    Ok(text.into())
}

pub fn run(arguments: &Arguments) -> Result<()> {
    let (order, script) = preflight(|| {
        let order = Order::new(&arguments.order)?;
        ensure!(
            arguments.order.resume || !order.out.join("slurm").join(JOB_FILE).exists(),
            "a job was already submitted for {}; choose another `--out`, or add `--resume`",
            order.out.display()
        );
        script(arguments, &order).map(|script| (order, script))
    })?;
    if arguments.dry_run {
        return output::line(script);
    }
    let (folder, mut job) = (order.out.join("slurm"), None);
    order.write(&folder)?;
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
        arguments.order.json,
        &json!({"script": folder.join("job.sh"), "job": job, "log": folder.join("job.log"), "out": order.out}),
    )
}

/// How a job's tasks are counted.
struct Tasks {
    all: usize,
    /// The first of the servers', and how many each has. It starts its own ranks, so its other tasks only hold their GPUs.
    first_server: usize,
    each_server: usize,
    cpus: usize,
}

impl Tasks {
    /// With GPUs, a server's tasks start at a multiple of their number, and so lie on one node.
    fn of(order: &Order) -> Self {
        let (each_server, cpus) =
            if order.gpus_per_node > 0 { (order.ranks, order.cpus) } else { (1, order.cpus * order.ranks) };
        let first_server = order.config.learners.next_multiple_of(each_server);
        Self { all: first_server + order.servers() * each_server, first_server, each_server, cpus }
    }
}

fn script(arguments: &Arguments, order: &Order) -> Result<String> {
    let (Order { out, config, gpus_per_node, ranks, .. }, tasks) = (order, Tasks::of(order));
    let mut options = vec![
        format!("--ntasks={}", tasks.all),
        format!("--cpus-per-task={}", tasks.cpus),
        format!("--signal=TERM@{}", arguments.notice),
    ];
    options.extend(arguments.time.iter().map(|limit| format!("--time={limit}")));
    let on_a_node = (gpus_per_node / ranks * ranks).min(tasks.all);
    if *gpus_per_node > 0 {
        options.extend([
            format!("--nodes={}", tasks.all.div_ceil(on_a_node)),
            format!("--ntasks-per-node={on_a_node}"),
            format!("--gpus-per-node={on_a_node}"),
        ]);
    }
    // Without it, a job gets the cluster's default, which is often a few GB. Slurm refuses two ways of asking.
    if !arguments.sbatch.iter().any(|option| option.starts_with("--mem")) {
        let [learner, rank] = order.megabytes();
        options.push(match gpus_per_node {
            0 => format!("--mem-per-cpu={}M", learner.max(rank * *ranks as u64).div_ceil(tasks.cpus as u64)),
            _ => {
                let of_task = |task: usize| if task < config.learners { learner } else { rank };
                let of_node = |first: usize| (first..tasks.all.min(first + on_a_node)).map(of_task).sum::<u64>();
                format!("--mem={}M", (0..tasks.all).step_by(on_a_node).map(of_node).max().unwrap_or_default())
            }
        });
    }
    for option in &arguments.sbatch {
        ensure!(
            option.starts_with('-') && !option.contains(char::is_control),
            "`--sbatch` takes one option of sbatch, such as --sbatch=--partition=gpu"
        );
        options.push(match option.split_once('=') {
            Some((name, value)) if value.contains([' ', '#', '"', '\'', '\\']) => {
                format!("{name}=\"{}\"", value.replace('\\', r"\\").replace('"', "\\\""))
            }
            _ => option.clone(),
        });
    }
    let path = |path: &Path| {
        let text = path.to_str().with_context(|| format!("{} is not UTF-8", path.display()))?;
        anyhow::Ok(shlex::try_quote(text)?.into_owned())
    };
    // From a wheel, the nodes must start the script that finds PyTorch.
    let program =
        std::env::var_os("STAGGER_LAUNCHER").map_or_else(std::env::current_exe, |script| Ok(script.into()))?;
    let variables = [
        format!("launch={}", path(&program)?),
        format!("out={}", path(out)?),
        format!("folder={}", path(&std::env::current_dir()?)?),
        format!("learners={}", config.learners),
        format!("first_server={}", tasks.first_server),
        format!("each_server={}", tasks.each_server),
        format!("learner_restarts={}", config.learner.max_restarts),
        format!("server_restarts={}", config.rollout.max_restarts),
        format!("server=({})", shlex::try_join(order.server_flags().iter().map(String::as_str))?),
    ];
    let options: String = options.iter().map(|option| format!("#SBATCH {option}\n")).collect();
    let fixed = "#!/bin/bash\n#SBATCH --job-name=stagger\n#SBATCH --requeue\n#SBATCH --output=/dev/null";
    Ok(format!("{fixed}\n{options}\n{}\n\n{}", variables.join("\n"), include_str!("job.sh")))
}
