//! Checkpoints: a folder for each, which gets its name only once all of it is on disk. `docs/run-folder.md` gives
//! the format.

mod retention;
mod reuse;
mod saving;
mod served;
mod shard;
mod standby;

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};
use stagger_common::files::read_text;
use stagger_common::records::{
    CHECKPOINTS_FOLDER, Evaluation, Record, STATE_FILE, SampleRecord, Span, StepMetrics, TokenRecord,
};
use stagger_common::{Snapshot, Version, pulse};
use stagger_coordinator::ResumeState;
use stagger_coordinator::ledger::Position;
use stagger_model::Mesh;
use xxhash_rust::xxh3::Xxh3;

pub(crate) use self::saving::{Ready, Saving, Served};
pub(crate) use self::standby::{GivenUp, Standby};
use crate::Trainable;

const FORMAT: u32 = 2;
/// The names of a checkpoint's folder before it is whole, and while it is removed. A stop may come while another is written.
const PARTIAL: &str = "partial";
const PARTIAL_AT_STOP: &str = "partial-at-stop";
const PRUNED: &str = "pruned";

#[derive(Serialize, Deserialize)]
struct State {
    format: u32,
    ledger: Position,
    time_s: f64,
    /// Optimizer updates so far.
    updates: u64,
    #[serde(default)]
    critic_updates: u64,
    /// How many ranks saved, and the length of each one's slice of each bucket.
    learners: usize,
    slices: Vec<usize>,
    data_fingerprint: u64,
    /// When each stored older version was published.
    served: BTreeMap<u64, f64>,
    /// How many ranks each wrote a part of those.
    #[serde(default = "one")]
    served_by: usize,
    /// The XXH3 of every other file.
    checksums: BTreeMap<String, u64>,
}

pub struct Checkpoint {
    pub folder: PathBuf,
    state: State,
    /// Its folder, under a lock that keeps a run that is still going from pruning it.
    _held: Option<File>,
}

fn one() -> usize {
    1
}

impl Checkpoint {
    pub fn open(folder: &Path) -> Result<Self> {
        let state = serde_json::from_str(&read_text(&folder.join(STATE_FILE))?).context(STATE_FILE)?;
        Ok(Self { folder: folder.to_owned(), state, _held: None })
    }

    /// The newest checkpoint of a run whose every byte is as it was written. `damaged` hears of each newer one.
    /// Having none is no error, but having only damaged ones is.
    pub fn newest(run: &Path, mut damaged: impl FnMut(&str)) -> Result<Option<Self>> {
        let mut last_damage = None;
        for (_, folder) in list(run)?.iter().rev() {
            let stored: Option<serde_json::Value> =
                read_text(&folder.join(STATE_FILE)).ok().and_then(|text| serde_json::from_str(&text).ok());
            if let Some(format) =
                stored.and_then(|state| state["format"].as_u64()).filter(|format| *format > FORMAT.into())
            {
                bail!("{} has format {format}, and this Stagger reads format {FORMAT}; upgrade it", folder.display());
            }
            match Self::open(folder).and_then(Self::verified) {
                Ok(checkpoint) => {
                    last_damage.inspect(|damage: &String| damaged(damage));
                    return Ok(Some(checkpoint));
                }
                Err(cause) => {
                    let damage = format!("the checkpoint {} is damaged: {cause:#}", folder.display());
                    last_damage.replace(damage).inspect(|newer| damaged(newer));
                }
            }
        }
        last_damage.map_or(Ok(None), |damage| bail!("{damage}; there is no other, so start a new run"))
    }

    pub fn version(&self) -> Version {
        self.state.ledger.version
    }

    pub fn data_fingerprint(&self) -> u64 {
        self.state.data_fingerprint
    }

    pub fn has_older_versions(&self) -> bool {
        !self.state.served.is_empty()
    }

    /// With what this rank holds of each older version. The `policy` must have been restored.
    pub(crate) fn resume_state(&self, policy: &mut Trainable) -> Result<ResumeState> {
        let load = |(&version, &time_s): (&u64, &f64)| {
            let bytes = served::read(&self.folder, version, self.state.served_by, policy)?;
            Ok((Version(version), (Arc::new(Snapshot::new(Version(version), bytes)), time_s)))
        };
        let served = self.state.served.iter().map(load).collect::<Result<_>>()?;
        Ok(ResumeState { position: self.state.ledger.clone(), time_s: self.state.time_s, served })
    }

    /// `models` are the policy, and then any critic.
    pub(crate) fn restore(&self, models: &mut [&mut Trainable], mesh: &mut Mesh) -> Result<()> {
        let State { learners, slices, updates, critic_updates, .. } = &self.state;
        shard::read(&self.folder, *learners, slices, models, mesh.rank())
            .with_context(|| format!("cannot read {}", self.folder.display()))?;
        models.iter_mut().zip([updates, critic_updates]).try_for_each(|(model, updates)| {
            model.optimizer.updates = *updates;
            model.spread_masters(mesh)
        })
    }

    fn verified(self) -> Result<Self> {
        for (name, expected) in &self.state.checksums {
            let found = checksum(&self.folder.join(name)).with_context(|| name.clone())?;
            ensure!(found == *expected, "{name} was changed or cut short");
        }
        Ok(self)
    }
}

/// The step of a run's newest checkpoint, which is not verified.
pub fn saved_step(run: &Path) -> Result<u64> {
    Ok(list(run)?.into_keys().next_back().unwrap_or(0))
}

/// Takes a run's records back to a checkpoint, or to the start, so that each step will stand in them once.
pub fn rewind(run: &Path, checkpoint: Option<&Checkpoint>) -> Result<()> {
    let state = checkpoint.map(|checkpoint| &checkpoint.state);
    let done = |step: u64| state.is_some_and(|state| step <= state.ledger.version.0);
    // Later checkpoints were found damaged. Set aside, they no longer count among those to keep.
    for (_, folder) in list(run)?.iter().filter(|(step, _)| !done(**step)) {
        remove(&folder.with_extension("damaged"))?;
        std::fs::rename(folder, folder.with_extension("damaged"))?;
    }
    [PARTIAL, PARTIAL_AT_STOP].iter().try_for_each(|name| remove(&run.join(CHECKPOINTS_FOLDER).join(name)))?;
    let evaluating = state.and_then(|state| state.ledger.evaluating);
    StepMetrics::retain(run, |row| done(row.step))?;
    SampleRecord::retain(run, |row| done(row.step))?;
    TokenRecord::retain(run, |row| done(row.sample.step))?;
    Evaluation::retain(run, |row| done(row.step) && evaluating != Some(Version(row.step)))?;
    Span::retain(run, |row| state.is_some_and(|state| row.end_s <= state.time_s))
}

/// A run's checkpoint folders, by step.
fn list(run: &Path) -> Result<BTreeMap<u64, PathBuf>> {
    let all = run.join(CHECKPOINTS_FOLDER);
    let mut folders = BTreeMap::new();
    for entry in all.exists().then(|| all.read_dir()).transpose()?.into_iter().flatten() {
        let path = entry?.path();
        let step = path.file_name().and_then(|name| name.to_str()?.strip_prefix("step-")?.parse::<u64>().ok());
        folders.extend(step.map(|step| (step, path)));
    }
    Ok(folders)
}

fn remove(folder: &Path) -> std::io::Result<()> {
    if folder.exists() { std::fs::remove_dir_all(folder) } else { Ok(()) }
}

fn checksum(path: &Path) -> std::io::Result<u64> {
    let (mut file, mut hash, mut buffer) = (File::open(path)?, Xxh3::new(), vec![0; 1 << 20]);
    while let read @ 1.. = file.read(&mut buffer)? {
        hash.update(&buffer[..read]);
        pulse::beat();
    }
    Ok(hash.digest())
}
