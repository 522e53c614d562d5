//! `inputs.json`: a run's models and reward code by their content, so that a resume can tell moved from changed.
//! The data's fingerprint is in each checkpoint.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};
use stagger_common::Config;
use stagger_common::config::PythonItem;
use stagger_common::files::{read_json, write_json};
use stagger_model::Source;
use stagger_task::hub::Repository;
use xxhash_rust::xxh3::xxh3_64;

use super::Plan;
use crate::job::paths;

const FILE: &str = "inputs.json";

#[derive(Serialize, Deserialize)]
pub struct Inputs {
    /// Where the run was.
    folder: PathBuf,
    /// By the job that each has.
    models: BTreeMap<String, Model>,
    /// Of each Python reward, in order.
    rewards: Vec<RewardCode>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct RewardCode {
    /// Or the name of a module.
    file: PathBuf,
    /// The XXH3 of that file, and of each neighbour that it imports.
    hashes: BTreeMap<PathBuf, String>,
}

impl RewardCode {
    pub fn of(file: &Path, loaded: &[PathBuf]) -> Result<Self> {
        let hashes = loaded.iter().map(|file| Ok((file.clone(), hash_of(file)?))).collect::<Result<_>>()?;
        if is_module(file) {
            return Ok(Self { file: file.into(), hashes });
        }
        // Python has given the paths in their plain form.
        let file = loaded.iter().find(|own| own.canonicalize().ok() == file.canonicalize().ok());
        Ok(Self { file: file.context("a reward's files include its own")?.clone(), hashes })
    }

    /// The files that differ, now that the reward's own is at `now`.
    fn changed(&self, now: &Path) -> Vec<PathBuf> {
        if is_module(now) {
            // Only Python knows where a module has moved to.
            let is_edited = |(file, hash): &(&PathBuf, &String)| hash_of(file).is_ok_and(|own| own != **hash);
            return self.hashes.iter().filter(is_edited).map(|(file, _)| file.clone()).collect();
        }
        let moved = |file: &Path| {
            let mut folders = self.file.ancestors().zip(now.ancestors()).skip(1);
            let found = folders.find_map(|(before, now)| Some(now.join(file.strip_prefix(before).ok()?)));
            found.filter(|_| file != self.file).unwrap_or(now.into())
        };
        let all = self.hashes.iter().map(|(file, hash)| (moved(file), hash));
        all.filter(|(file, hash)| hash_of(file).ok().as_ref() != Some(hash)).map(|(file, _)| file).collect()
    }
}

fn is_module(file: &Path) -> bool {
    file.to_str().is_some_and(PythonItem::is_module)
}

fn hash_of(file: &Path) -> Result<String> {
    let bytes = std::fs::read(file).with_context(|| format!("cannot read {}", file.display()))?;
    Ok(format!("{:016x}", xxh3_64(&bytes)))
}

#[derive(Serialize, Deserialize)]
struct Model {
    name: String,
    /// Of its weights and its config.json.
    hash: String,
    /// For a model from the Hub.
    commit: Option<String>,
}

impl Model {
    fn of(name: String, source: &Source) -> Result<Self> {
        let snapshot = source.folder.as_ref().filter(|_| !Path::new(&name).exists());
        let commit = snapshot.and_then(|folder| Some(folder.file_name()?.to_str()?.to_owned()));
        Ok(Self { name, hash: format!("{:016x}", source.content_hash()?), commit })
    }
}

impl Inputs {
    pub fn of(Plan { job, reward_code, .. }: &Plan, run: &Path) -> Result<Self> {
        let mut models = BTreeMap::new();
        for (role, name) in paths::models(&job.config) {
            let source = if role == "model" { job.source.clone() } else { Source::open(&name)? };
            models.insert(role, Model::of(name, &source)?);
        }
        Ok(Self { folder: std::path::absolute(run)?, models, rewards: reward_code.clone() })
    }

    pub fn read(run: &Path) -> Result<Option<Self>> {
        run.join(FILE).exists().then(|| read_json(&run.join(FILE))).transpose()
    }

    pub fn save(&self, run: &Path) -> Result<()> {
        write_json(&run.join(FILE), self)
    }

    /// Points the stored `config` of the run that is now in `run` at the same inputs: where they moved to, and for a
    /// model from the Hub, at its commit.
    pub fn find_again(&self, config: &mut Config, run: &Path) -> Result<()> {
        self.follow(config, run)?;
        paths::change_others(config, |name| {
            let commit = self.models.values().find(|model| model.name == name).and_then(|model| model.commit.as_ref());
            let pinned = commit.zip(Repository::parse(name)).map(|(commit, hub)| format!("{}@{commit}", hub.id()));
            Ok(pinned.unwrap_or(name.into()))
        })
    }

    /// Points a `config` at the inputs that have moved along with this run, which is now in `run`.
    pub fn follow(&self, config: &mut Config, run: &Path) -> Result<()> {
        paths::follow(config, &self.folder, &std::path::absolute(run)?)
    }

    /// The files of the Python rewards of `config` that differ from those that the run had.
    pub fn changed_reward_files(&self, config: &Config) -> Vec<PathBuf> {
        let pairs = self.rewards.iter().zip(paths::reward_files(config));
        pairs.flat_map(|(code, file)| code.changed(file.as_ref())).collect()
    }

    /// Whether each model of `config` is what it was. `hashes` remembers those that have been read, by name.
    pub fn has_models_of(&self, config: &Config, hashes: &mut BTreeMap<String, String>) -> Result<bool> {
        for (role, name) in paths::models(config) {
            if !hashes.contains_key(&name) {
                hashes.insert(name.clone(), Model::of(name.clone(), &Source::open(&name)?)?.hash);
            }
            if self.models.get(&role).is_none_or(|model| model.hash != hashes[&name]) {
                return Ok(false);
            }
        }
        Ok(true)
    }

    pub fn has_model(&self, source: &Source) -> Result<bool> {
        let hash = Model::of(String::new(), source)?.hash;
        Ok(self.models.get("model").is_some_and(|model| model.hash == hash))
    }

    /// Refuses Python that has changed, and so a model that the run still computes with.
    pub fn check_against(&self, before: &Self, config: &Config) -> Result<()> {
        for (role, Model { name, hash, .. }) in &self.models {
            let Some(old) = before.models.get(role).filter(|old| old.hash != *hash) else { continue };
            // The checkpoint holds every weight of the critic and, without LoRA, of the policy.
            let is_replaced = role == "critic" || (role == "model" && config.lora_rank == 0 && !config.has_reference());
            ensure!(
                is_replaced && old.name == *name,
                "the model's weights or config.json differ from those that the run began with: `{name}`; \
                 put them back, or start a new run"
            );
            say!("warning: the model `{name}` has changed since the run began; its weights come from the checkpoint");
        }
        for (now, old) in self.rewards.iter().zip(&before.rewards).filter(|(now, _)| is_module(&now.file)) {
            let mut new = now.hashes.iter().filter(|(_, hash)| !old.hashes.values().any(|own| own == *hash));
            new.try_for_each(|(file, _)| refuse_edited(file))?;
        }
        before.changed_reward_files(config).iter().try_for_each(|file| refuse_edited(file))
    }
}

pub fn refuse_edited(file: &Path) -> Result<()> {
    bail!(
        "{} has changed since the run began, and one record must not hold two experiments; put it back, \
         or go on in a branch, with `--from RUN --out NEW`",
        file.display()
    )
}
