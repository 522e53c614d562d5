//! A sweep's folder: the list of its runs, and their results as rows and grouped across seeds.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};
use stagger_common::config::keys::{self, Keys};
use stagger_common::config::{FORMAT, Staleness};
use stagger_common::files::{read_json, write_atomically, write_json};
use stagger_common::{Config, migrate};

use crate::answer::Answer;
use crate::statistics::Spread;
use crate::{Run, Summary};

pub const MANIFEST_FILE: &str = "sweep.json";
pub const SUMMARY_FILE: &str = "summary.json";

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Status {
    Pending,
    Done,
    Failed,
    Timeout,
    Interrupted,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Experiment {
    pub id: String,
    pub name: String,
    pub phase: String,
    /// The resolved `config.toml`.
    pub config: String,
    /// Defaults that it keeps on a resume, where a new experiment would get others. As a config file.
    pub kept_defaults: String,
    /// Of the rows, and of the files of any Python rewards.
    pub data_fingerprint: u64,
    /// Then that may differ from today's, though no file has changed.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub may_be_misread: bool,
    pub status: Status,
    pub error: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Sweep {
    format: u32,
    /// `train`, `sft`, `dpo` or `reward-model`.
    pub command: String,
    /// The study that this sweep belongs to, if any.
    pub study: Option<String>,
    /// The settings that its grid or its file names, apart from the seed.
    pub varied: Vec<String>,
    pub experiments: Vec<Experiment>,
}

/// The finished runs that differ only in their seed.
pub struct Arm {
    pub name: String,
    pub config: Config,
    /// `key=value` for each varied setting but the staleness.
    pub family: String,
    pub runs: Vec<Run>,
}

/// A run that no arm holds.
pub struct Unfinished {
    pub family: String,
    pub staleness: Staleness,
    /// It ended with an error, and was not merely stopped or never started.
    pub failed: bool,
}

impl Experiment {
    /// Its run's folder. Only letters, digits and a few marks of the id reach the file system.
    pub fn folder(&self, sweep: &Path) -> PathBuf {
        let plain = |(index, c): (usize, char)| c.is_alphanumeric() || "_-".contains(c) || (c == '.' && index > 0);
        let name: String =
            self.id.chars().enumerate().map(|pair| if plain(pair) { pair.1 } else { '_' }).take(200).collect();
        sweep.join("runs").join(name)
    }
}

fn setting(config: &Config, key: &str) -> Value {
    config.shown_values().remove(key).unwrap_or_default()
}

fn plain(value: &Value) -> String {
    value.as_str().map_or_else(|| if value.is_null() { String::new() } else { value.to_string() }, str::to_owned)
}

impl Sweep {
    pub fn new(command: String, study: Option<String>, varied: Vec<String>, experiments: Vec<Experiment>) -> Self {
        Self { format: FORMAT, command, study, varied, experiments }
    }

    pub fn open(folder: &Path) -> Result<Self> {
        let path = folder.join(MANIFEST_FILE);
        let mut stored: Value = read_json(&path)?;
        migrate::sweep(&mut stored).with_context(|| path.display().to_string())?;
        let format = &stored["format"];
        ensure!(*format == FORMAT, "{} has format {format}, and this Stagger reads format {FORMAT}", path.display());
        let mut sweep: Self = serde_json::from_value(stored).with_context(|| path.display().to_string())?;
        let keys = Keys::of(folder);
        for experiment in sweep.experiments.iter_mut().filter(|experiment| experiment.config.contains(keys::MARK)) {
            let config = Config::from_toml(&experiment.config)?;
            if let Some(reward) = keys.whole(&experiment.id, &config.reward.to_string()) {
                experiment.config = Config { reward: reward.parse()?, ..config }.to_toml();
            }
        }
        Ok(sweep)
    }

    /// Writes the list of runs and `results.csv`, each atomically.
    pub fn save(&self, folder: &Path) -> Result<()> {
        let (mut shown, mut keys) = (self.clone(), Keys::of(folder));
        for experiment in shown.experiments.iter_mut().filter(|experiment| experiment.config.contains("://")) {
            experiment.config = keys.take(&experiment.id, &Config::from_toml(&experiment.config)?);
        }
        keys.save(folder)?;
        write_json(&folder.join(MANIFEST_FILE), &shown)?;
        let (rows, mut writer) = (self.rows(folder)?, csv::Writer::from_writer(Vec::new()));
        rows.iter().take(1).try_for_each(|row| writer.write_record(row.keys()))?;
        for row in &rows {
            // A spreadsheet would run text that begins like a formula.
            let is_formula =
                |value: &Value| value.as_str().is_some_and(|text| text.starts_with(['=', '+', '-', '@', '\t', '\r']));
            writer.write_record(
                row.values().map(|value| format!("{}{}", if is_formula(value) { "'" } else { "" }, plain(value))),
            )?;
        }
        write_atomically(&folder.join("results.csv"), writer.into_inner()?)
    }

    /// A row for each run, with what it has achieved so far.
    pub fn rows(&self, folder: &Path) -> Result<Vec<Map<String, Value>>> {
        let row = |experiment: &Experiment| {
            let Experiment { id, name, phase, status, error, .. } = experiment;
            let config = Config::from_toml(&experiment.config)?;
            let run = (*status != Status::Pending).then(|| Run::open(&experiment.folder(folder)).ok()).flatten();
            let Summary {
                start_reward,
                reward,
                held_out_reward,
                tokens_per_s,
                lag_mean,
                lag_max,
                time_s,
                loss,
                accuracy,
                ..
            } = run.map(|run| run.summary()).unwrap_or_default();
            let mut row = Map::new();
            let mut add = |fields: Value| row.extend(fields.as_object().cloned().unwrap_or_default());
            add(json!({"id": id, "name": name, "phase": phase}));
            // The setting `reward` and the result `reward` need a column each.
            let column = |key: &String| if key == "reward" { "reward_function".to_owned() } else { key.clone() };
            add(self.varied.iter().map(|key| (column(key), setting(&config, key))).collect());
            add(json!({"seed": config.seed, "status": status, "reward": reward, "held_out_reward": held_out_reward}));
            add(json!({"tokens_per_s": tokens_per_s, "lag_mean": lag_mean, "lag_max": lag_max, "time_s": time_s}));
            add(json!({"loss": loss, "accuracy": accuracy, "error": error, "start_reward": start_reward}));
            Ok(row)
        };
        self.experiments.iter().map(row).collect()
    }

    pub fn arms(&self, folder: &Path) -> Result<Vec<Arm>> {
        let mut arms: Vec<Arm> = Vec::new();
        for experiment in self.experiments.iter().filter(|experiment| experiment.status == Status::Done) {
            let run = Run::open(&experiment.folder(folder))?;
            let config = Config { seed: 0, ..Config::from_toml(&experiment.config)? };
            if let Some(arm) = arms.iter_mut().find(|arm| arm.config == config) {
                arm.runs.push(run);
                continue;
            }
            arms.push(Arm { name: experiment.name.clone(), family: self.family(&config), config, runs: vec![run] });
        }
        Ok(arms)
    }

    pub fn answer(&self, arms: &[Arm]) -> Result<Answer> {
        let mut unfinished = Vec::new();
        for experiment in self.experiments.iter().filter(|experiment| experiment.status != Status::Done) {
            let config = Config::from_toml(&experiment.config)?;
            let failed = experiment.status == Status::Failed;
            unfinished.push(Unfinished { family: self.family(&config), staleness: config.staleness, failed });
        }
        Ok(Answer::of(arms, &unfinished))
    }

    fn family(&self, config: &Config) -> String {
        let others = self.varied.iter().filter(|key| *key != "staleness");
        others.map(|key| format!("{key}={}", plain(&setting(config, key)))).collect::<Vec<_>>().join(", ")
    }
}

impl Arm {
    /// One figure of each run's summary, across the seeds.
    pub fn spread(&self, figure: impl Fn(&Summary) -> Option<f64>) -> Option<Spread> {
        Spread::of(self.runs.iter().filter_map(|run| figure(&run.summary())))
    }
}
