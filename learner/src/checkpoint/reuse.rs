//! What a checkpoint is good for besides resuming: an export of its weights, and the start of another run.

use std::fs::File;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use stagger_common::files::write_atomically;
use stagger_common::records::{CHECKPOINTS_FOLDER, MODEL_FOLDER, Record, StepMetrics};
use stagger_common::{Config, Version};
use stagger_coordinator::Standings;
use stagger_model::Buckets;

use super::{Checkpoint, PARTIAL, STATE_FILE, State, list, remove, served, shard};

impl Checkpoint {
    /// A kept checkpoint of a run, by its step's number, or as `best` or `last`. It is not yet verified. While this lives, the run
    /// does not prune it.
    pub fn find(run: &Path, config: &Config, which: &str) -> Result<Self> {
        loop {
            let folder = Self::choose(run, config, which)?;
            // A file system without locks only loses this protection.
            let held = File::open(&folder).ok().inspect(|folder| drop(folder.lock_shared()));
            if folder.symlink_metadata().is_ok() {
                let opened = Self::open(&folder).map(|checkpoint| Self { _held: held, ..checkpoint });
                return opened.with_context(|| format!("the checkpoint {} is damaged", folder.display()));
            }
        }
    }

    fn choose(run: &Path, config: &Config, which: &str) -> Result<PathBuf> {
        let all = list(run)?;
        let name = run.display();
        ensure!(!all.is_empty(), "{name} has no checkpoint; a run keeps none under `--checkpoint-every 0`");
        let kept = Vec::from_iter(all.keys().copied());
        let step = match which {
            "last" => {
                let ended = StepMetrics::read_all(run)?.last().map(|step| step.step);
                ensure!(
                    !run.join(MODEL_FOLDER).exists() || ended <= kept.last().copied(),
                    "{name} kept no checkpoint of its last step, only of {kept:?}; its final model is {name}/{MODEL_FOLDER}"
                );
                kept[kept.len() - 1]
            }
            "best" => Standings::read(run, config)?
                .best(1)
                .with_context(|| format!("{name} has no held-out score after a step; train with `eval.every`"))?,
            _ => which
                .parse()
                .ok()
                .with_context(|| format!("a step is a number, `best` or `last`, and not `{which}`"))?,
        };
        all.get(&step).cloned().with_context(|| format!("{name} has no checkpoint of step {step}; it has {kept:?}"))
    }

    /// Fails unless every byte is as it was written.
    pub fn checked(self) -> Result<Self> {
        let name = self.folder.display().to_string();
        ensure!(self.state.format <= super::FORMAT, "{name} has format {}; upgrade Stagger", self.state.format);
        self.verified().with_context(|| format!("the checkpoint {name} is damaged"))
    }

    /// Fills the policy's buckets with its master weights, one at a time.
    pub fn read_weights(&self, buckets: &Buckets) -> Result<()> {
        shard::read_weights(&self.folder, self.state.learners, &self.state.slices, buckets)
            .with_context(|| format!("cannot read {}", self.folder.display()))
    }

    /// Makes it the first checkpoint of the new run in `run`, whose parent had the settings `before`.
    pub fn branch(
        self,
        run: &Path,
        before: &Config,
        config: &Config,
        data_fingerprint: u64,
        has_same_rows: bool,
    ) -> Result<Self> {
        let Self { folder: from, mut state, _held } = self;
        let all = run.join(CHECKPOINTS_FOLDER);
        let version = state.ledger.version.0;
        // Older versions are stored in the sampler's precision, and only a deterministic run asks for them.
        let precisions = |config: &Config| (config.precision, config.rollout.precision.unquantized());
        let is_usable = |older: &u64| {
            config.deterministic && precisions(before) == precisions(config) && state.served.contains_key(older)
        };
        let earliest = (0..version).rev().take_while(is_usable).last().unwrap_or(version);
        for (unused, _) in state.served.extract_if(..earliest, |_, _| true) {
            for rank in 0..state.served_by {
                state.checksums.remove(&served::file(unused, rank));
            }
        }
        let ledger = state.ledger.branch(config, Version(earliest), has_same_rows);
        let state = State { ledger, time_s: 0.0, data_fingerprint, ..state };

        let partial = all.join(PARTIAL);
        let folder = all.join(format!("step-{version:08}"));
        let write = || -> Result<()> {
            remove(&partial).and_then(|()| std::fs::create_dir_all(&partial))?;
            for name in state.checksums.keys() {
                // A checkpoint's files never change, so on one file system two runs can share them.
                let theirs = from.join(name);
                let own = partial.join(name);
                std::fs::hard_link(&theirs, &own).or_else(|_| std::fs::copy(&theirs, &own).map(drop))?;
            }
            write_atomically(&partial.join(STATE_FILE), serde_json::to_vec(&state)?)?;
            Ok(std::fs::rename(&partial, &folder)?)
        };
        write().with_context(|| format!("cannot copy the checkpoint {}", from.display()))?;
        Ok(Self { folder, state, _held: None })
    }
}
