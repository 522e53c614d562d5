//! Turns what an earlier release stored into today's formats. No other module knows that there was one.
//!
//! Format 1 has two writers, and both misread some files. The first release lacked many settings. The second kept the first's
//! runs going with its `legacy` settings. Whoever only reads a folder gets the new form in memory, and a resume stores it.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde_json::Value as Json;
use toml::{Table, Value};

use crate::config::{DeviceChoice, FORMAT, Precision, Schedule, Sources, Staleness, Tis};
use crate::files::{read_json, read_text, write_atomically};
use crate::records::{CHECKPOINTS_FOLDER, CONFIG_FILE, Record, STATE_FILE, StepMetrics};
use crate::{Config, terminal};

/// An empty file in a run's folder. Its config is of format 2, but its checkpoints know the rows as they were once read.
const MISREAD_MARK: &str = "rows-to-read-again";

/// Takes `format` out of a file of settings, and writes down what a run of format 1 had without saying so.
pub(crate) fn settings(table: &mut Table) -> Result<()> {
    let Some(format) = table.remove("format") else {
        // Somebody wrote this one by hand.
        table.remove("legacy");
        return Ok(());
    };
    ensure!(
        format.as_integer().is_some_and(|format| (1..=FORMAT.into()).contains(&format)),
        "this Stagger reads format {FORMAT}, and the file has format {format}; upgrade Stagger"
    );
    if format.as_integer() != Some(1) {
        return Ok(());
    }
    table.remove("legacy");
    let number = |table: &Table, section: &str, key: &str| table.get(section)?.get(key)?.as_integer();
    let largest_group = table.get("group_size").and_then(Value::as_integer).max(number(table, "eval", "samples"));
    let lanes = number(table, "rollout", "lanes").filter(|lanes| *lanes > 0);
    // A deterministic run took a lane for each sample of a group, whatever this said.
    if let (Some(Value::Boolean(true)), Some(lanes)) = (table.get("deterministic"), lanes) {
        table["rollout"]["lanes"] = lanes.max(largest_group.unwrap_or(0)).into();
    }
    // Only a config that a release wrote has every section.
    let is_whole = ["optimizer", "rollout", "tls"].iter().all(|section| table.contains_key(*section));
    if let (Some(Value::Table(eval)), true) = (table.get_mut("eval"), is_whole) {
        eval.entry("keep_best").or_insert(false.into());
        eval.entry("allow_overlap").or_insert(true.into());
    }
    if let (Some(Value::Table(prompts)), true) = (table.get_mut("prompts"), is_whole) {
        prompts.entry("unseen").or_insert("drop".into());
        prompts.entry("images").or_insert(false.into());
    }
    // A mixture had no balancing loss, and its experts no adapters.
    if let (Some(Value::Table(loss)), true) = (table.get_mut("loss"), is_whole) {
        loss.entry("balancing").or_insert(0.0.into());
    }
    let has_adapters = is_whole && table.get("lora_rank").and_then(Value::as_integer) > Some(0);
    if let (Some(Value::Table(lora)), true) = (table.get_mut("lora"), has_adapters) {
        lora.entry("experts").or_insert(false.into());
    }
    Ok(())
}

/// Whether the run with this stored `config` has this fault of the first release, which wrote no `legacy` section.
fn has_fault(config: &str, name: &str) -> bool {
    let stored: Table = config.parse().unwrap_or_default();
    let switch = stored.get("legacy").and_then(|legacy| legacy.get(name)?.as_bool());
    is_format_1(config) && switch != Some(false)
}

fn is_format_1(config: &str) -> bool {
    config.parse::<Table>().is_ok_and(|stored| stored.get("format").and_then(Value::as_integer) == Some(1))
}

fn stored_config(run: &Path) -> String {
    read_text(&run.join(CONFIG_FILE)).unwrap_or_default()
}

/// Keeps what only the old config of `run` tells, before `config` is stored over it.
pub(crate) fn before_new_config(run: &Path, config: &Config) -> Result<()> {
    let has_schedule = config.optimizer.warmup_steps > 0 || config.optimizer.schedule != Schedule::Constant;
    if config.critic.warmup_steps > 0 && has_schedule && has_fault(&stored_config(run), "schedule") {
        let warning = "the release that began this run counted the critic's warm-up against the policy's schedule, \
                       and from here on it does not count";
        terminal::warn(warning.into());
    }
    if may_have_misread(run) { write_atomically(&run.join(MISREAD_MARK), "") } else { Ok(()) }
}

/// Whether the checkpoints of `run` may hold another fingerprint of its rows, though none of them has changed.
///
/// The second release misread few files, so it gets the benefit of the doubt only for those that are older than its records.
pub fn may_have_misread(run: &Path) -> bool {
    let stored = stored_config(run);
    let config = Config::from_toml(&stored).unwrap_or_default();
    let modified = |path: &Path| path.metadata().and_then(|status| status.modified()).ok();
    let places = [&config.data, &config.eval.data, &config.pretrain.data].into_iter().flat_map(Sources::places);
    let files = |place: &str| [place.into()].into_iter().chain(glob::glob(place).into_iter().flatten().flatten());
    let is_untouched = || places.flat_map(files).all(|file| modified(&file) <= modified(&run.join(StepMetrics::FILE)));
    run.join(MISREAD_MARK).exists() || has_fault(&stored, "inputs") || (is_format_1(&stored) && is_untouched())
}

/// Gives the checkpoints of such a run the `fingerprint` of its rows as they are read today, and says so if that is news.
/// Each file is replaced in one step, and the mark goes last, so after a crash this is simply done again.
pub fn checkpoints(run: &Path, fingerprint: u64) -> Result<()> {
    if !run.join(MISREAD_MARK).exists() {
        return Ok(());
    }
    let mut was_misread = false;
    for folder in run.join(CHECKPOINTS_FOLDER).read_dir().into_iter().flatten() {
        let path = folder?.path().join(STATE_FILE);
        // A damaged checkpoint is its reader's to report.
        if let Ok(mut state @ Json::Object(_)) = read_json(&path)
            && state["data_fingerprint"] != fingerprint
        {
            was_misread = true;
            state["data_fingerprint"] = fingerprint.into();
            write_atomically(&path, state.to_string())?;
        }
    }
    if was_misread {
        warn_of_misreading();
    }
    Ok(std::fs::remove_file(run.join(MISREAD_MARK))?)
}

pub fn warn_of_misreading() {
    let warning = "the release that began this run misread some of its rows, or they have changed since; \
                   the run goes on with the right reading";
    terminal::warn(warning.into());
}

/// Brings a `sweep.json` of format 1 up to date. Each experiment keeps those of its defaults that have changed since, or
/// it would count as another experiment.
pub fn sweep(stored: &mut Json) -> Result<()> {
    if stored["format"] != 1 {
        return Ok(());
    }
    for experiment in stored["experiments"].as_array_mut().into_iter().flatten() {
        let text = experiment["config"].as_str().context("an experiment has no config")?;
        let config = Config::from_toml(text)?;
        experiment["may_be_misread"] = has_fault(text, "inputs").into();
        let former = [
            ("staleness = 1\n", config.staleness == Staleness::Bounded(1)),
            ("tis = 'token-tis'\n", config.tis == Tis::TokenTis),
            ("learner.micro_batch_tokens = 1280\n", config.learner.micro_batch_tokens == 1280),
            ("rollout.cache_gb = 8.0\n", config.rollout.cache_gb == 8.0),
            ("eval.keep_best = false\n", !config.eval.keep_best),
            (
                "eval.allow_overlap = true\nprompts.unseen = 'drop'\nprompts.images = false\nloss.balancing = 0.0\n",
                true,
            ),
            ("lora.experts = false\n", !config.lora.experts),
            ("precision = 'fp32'\n", config.device == DeviceChoice::Cpu && config.precision == Precision::Fp32),
        ];
        experiment["kept_defaults"] =
            String::from_iter(former.iter().filter(|(_, had)| *had).map(|(line, _)| *line)).into();
        experiment["config"] = config.to_toml().into();
    }
    stored["format"] = FORMAT.into();
    Ok(())
}
