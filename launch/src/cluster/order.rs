//! A run that is handed to a scheduler: checked here, where there may be no GPU, and sized for the GPUs that it will get.

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use stagger_common::Config;
use stagger_common::config::keys::Keys;
use stagger_common::config::{DeviceChoice, Overrides, Rule, SamplerPrecision, Setting};
use stagger_common::records::CONFIG_FILE;

use crate::console::settings::Settings;
use crate::sizing::layouts::Layout;
use crate::sizing::memory::{self, Need};
use crate::sizing::on_gpus;
use crate::train::{Plan, access, branch, prometheus, resume, run_folder};

pub const SETTINGS_FILE: &str = "settings.toml";
pub const TOKEN_FILE: &str = "token";
const USUAL_GPU_GB: f64 = 80.0;
/// What CUDA's libraries take of the host's memory, in each process.
const CUDA_HOST_GB: f64 = 3.0;
/// A job asks for so much more memory than is planned.
const MARGIN: f64 = 1.25;

#[derive(clap::Args)]
pub struct Arguments {
    /// The run's folder, on a file system that the learners share [default: runs/DATE-TIME]
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
    /// Go on with the run in --out
    #[arg(long, requires = "out")]
    pub resume: bool,
    /// GPUs to use on each node; 0 trains on CPUs [default: those of one server, or 0 with --device cpu]
    #[arg(long, value_name = "N")]
    gpus_per_node: Option<usize>,
    /// Each GPU's memory; a run that cannot fit it is refused
    #[arg(long, value_name = "GB")]
    gpu_gb: Option<f64>,
    /// Cores for each process [default: --threads; or 4 beside a GPU, and 1 without]
    #[arg(long, value_name = "N")]
    cpus_per_task: Option<std::num::NonZero<usize>>,
    /// Print the result as JSON
    #[arg(long)]
    pub json: bool,
    #[command(flatten)]
    settings: Settings,
}

pub struct Order {
    /// An absolute path.
    pub out: PathBuf,
    /// What the learners are told. They adapt the other defaults to their own devices.
    given: Overrides,
    pub config: Config,
    /// 0 on CPUs.
    pub gpus_per_node: usize,
    /// Of each server.
    pub ranks: usize,
    /// For each learner, and each rank of a server.
    pub cpus: usize,
    needs: [Need; 3],
}

impl Order {
    pub fn new(arguments: &Arguments) -> Result<Self> {
        let out = std::path::absolute(run_folder::choose(arguments.out.as_deref()))?;
        let mut given = arguments.settings.for_training()?;
        if arguments.resume {
            given = resume::settings(&out, &given)?;
        } else {
            given = branch::settings(&given)?;
            run_folder::check_unused(&out)?;
        }
        let plain = given.resolve()?;
        ensure!(!plain.single_node, "a batch job has a task for each role; leave out `--single-node`");
        let has_gpus = arguments.gpus_per_node.map_or(plain.device != DeviceChoice::Cpu, |gpus| gpus > 0);
        ensure!(
            plain.device == DeviceChoice::Auto || (plain.device == DeviceChoice::Cuda) == has_gpus,
            "`--gpus-per-node {}` does not go with `--device {}`",
            arguments.gpus_per_node.unwrap_or_default(),
            plain.device
        );
        let config = checked_here(&out, &given, has_gpus)?;
        given.insert("device", if has_gpus { "cuda" } else { "cpu" })?;
        let gpu_gb = arguments.gpu_gb.unwrap_or(USUAL_GPU_GB);
        let (on_gpus, models) = on_gpus::settle(&given, gpu_gb)?;
        let (mut ranks, mut needs) = (
            config.gpus_per_rollout.max(1),
            memory::needs(&config, &models, config.prompts.max_tokens.min(models.policy.context)),
        );
        if has_gpus {
            let layout = Layout::new(&on_gpus, &models, gpu_gb);
            if let Some(reason) = layout.too_large(&models, gpu_gb) {
                refuse_or_warn(&reason, Layout::smallest(&on_gpus, &models, gpu_gb), arguments.gpu_gb)?;
            }
            (ranks, needs) = (layout.config.gpus_per_rollout, layout.needs(&models));
        }
        let gpus_per_node = arguments.gpus_per_node.unwrap_or(if has_gpus { ranks } else { 0 });
        ensure!(
            !has_gpus || ranks <= gpus_per_node,
            "each server takes {ranks} GPUs of one node, and `--gpus-per-node` is {gpus_per_node}; raise it, or give `--gpus-per-rollout`"
        );
        if has_gpus || ranks > 1 {
            given.insert("gpus_per_rollout", ranks as i64)?;
        }
        // Beside a GPU, other threads move weights, tokenize and run rewards.
        let usual = if config.threads > 0 { config.threads } else { [1, 4][usize::from(has_gpus)] };
        let cpus = arguments.cpus_per_task.map_or(usual, usize::from);
        Ok(Self { out, given, config, gpus_per_node, ranks, cpus, needs })
    }

    pub fn servers(&self) -> usize {
        if self.config.algo.is_supervised() { 0 } else { self.config.rollouts }
    }

    /// Of the host's memory: for the learner that takes most, and for each rank of a server.
    pub fn megabytes(&self) -> [u64; 2] {
        let [learner, _, server] = &self.needs;
        [learner, server].map(|need| {
            let gb = if self.gpus_per_node > 0 { need.host_gb + CUDA_HOST_GB } else { need.total_gb };
            if need.processes > 0 { (1000.0 * MARGIN * gb).ceil() as u64 } else { 0 }
        })
    }

    /// What a server must be told, and does not learn from learner 0.
    pub fn server_flags(&self) -> Vec<String> {
        let is_for_network = |setting: &Setting| match setting.key.as_str() {
            "tls.key" => prometheus::is_public(&self.config.prometheus),
            key => key.starts_with("tls.") || key.starts_with("prometheus."),
        };
        let own = self
            .config
            .values()
            .into_iter()
            .filter(|(setting, _)| setting.has(Rule::OnHost) && is_for_network(setting));
        let device = format!("--device={}", if self.gpus_per_node > 0 { "cuda" } else { "cpu" });
        let own = own.filter_map(|(setting, value)| Some(format!("--set={}={}", setting.key, value.as_str()?)));
        [device].into_iter().chain(own).collect()
    }

    /// Writes the token, the settings, and any keys of theirs apart from them.
    pub fn write(&self, folder: &Path) -> Result<()> {
        access::token_file(Some(&folder.join(TOKEN_FILE)))?;
        let mut given = self.given.clone();
        if given.contains("reward") {
            let mut keys = Keys::default();
            given.insert("reward", keys.hide("", given.text("reward")))?;
            keys.save(folder)?;
        }
        Ok(std::fs::write(folder.join(SETTINGS_FILE), given.to_toml())?)
    }
}

/// Every check that comes before a run, on this host's CPU.
fn checked_here(out: &Path, given: &Overrides, has_gpus: bool) -> Result<Config> {
    let (mut given, has_begun) = (given.clone(), out.join(CONFIG_FILE).exists());
    given.insert("device", "cpu")?;
    let plan = if has_begun { resume::plan(out, &given)?.0 } else { Plan::new(&given)? };
    if !has_begun {
        branch::check(&plan)?;
    }
    let config = plan.job.config;
    ensure!(has_gpus || config.rollout.precision != SamplerPrecision::Fp8, crate::sizing::ranks::NO_FP8);
    prometheus::check(&config.prometheus, &config.tls).map(|()| config)
}

/// Without the GPUs' size, it can only warn.
fn refuse_or_warn(reason: &str, fitting: Option<Layout>, gpu_gb: Option<f64>) -> Result<()> {
    let remedy = match fitting {
        Some(layout) => format!("`{}` with `learner.shard=auto` would", layout.flags()),
        None => "no number of learners would; see `launch plan`".into(),
    };
    let problem =
        format!("this run does not fit GPUs of {} GB, since {reason}; {remedy}", gpu_gb.unwrap_or(USUAL_GPU_GB));
    ensure!(gpu_gb.is_none(), problem);
    say!("warning: {problem}; give `--gpu-gb` if yours are larger");
    Ok(())
}
