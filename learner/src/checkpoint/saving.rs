//! Writes a checkpoint on a thread of its own, while the next step is sampled and its gradient computed.
//!
//! The optimizer's state is not copied. Its next update waits instead, if the writing has not ended by then. Each rank
//! leaves its files' checksums beside them, and rank 0 gives the folder its name once it has found them all.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};
use stagger_common::files::{read_json, write_atomically};
use stagger_common::records::{CHECKPOINTS_FOLDER, Evaluation, Record, SampleRecord, Span, StepMetrics, TokenRecord};
use stagger_common::{Config, Snapshot, Version, pulse};
use stagger_coordinator::ResumeState;
use stagger_model::{Mark, Mesh, runtime};
use tch::Tensor;
use xxhash_rust::xxh3::xxh3_64;

use super::{FORMAT, PARTIAL, STATE_FILE, State, retention, served, shard};
use crate::Trainable;

const POLL: Duration = Duration::from_millis(5);
/// How long rank 0 still waits for the others' files once its own training has failed. They may be why.
const GRACE: Duration = Duration::from_secs(2);

pub(crate) struct Saving {
    thread: Option<JoinHandle<Result<()>>>,
    /// Closed when nobody waits for the result any more.
    wanted: Option<Sender<()>>,
}

/// All that one rank needs to write its part of a checkpoint, for as long as no update comes.
pub(crate) struct Ready {
    run: PathBuf,
    version: Version,
    rank: usize,
    tensors: Vec<Tensor>,
    updated: Mark,
    older: Vec<Arc<Snapshot>>,
    head: Option<Head>,
}

/// What a checkpoint has of the servers' side.
pub(crate) struct Served {
    /// This rank's part of the older versions that leases may still name.
    pub older: Vec<Arc<Snapshot>>,
    /// On rank 0, the orchestrator's state and its data's fingerprint.
    pub head: Option<(ResumeState, u64)>,
}

/// What rank 0 adds to the ranks' files.
struct Head {
    state: State,
    resumed: ResumeState,
    config: Config,
}

impl Ready {
    /// `models` are the policy and then any critic.
    pub fn new(
        run: &Path,
        version: Version,
        models: &[&mut Trainable],
        mesh: &Mesh,
        config: &Config,
        Served { older, head }: Served,
    ) -> Self {
        let served_by = if older.is_empty() { 1 } else { models[0].decoder.weights.trained.holder().count };
        let head = head.map(|(resumed, data_fingerprint)| {
            let state = State {
                // Only a checkpoint that needs it has the later format.
                format: if served_by > 1 { FORMAT } else { 1 },
                served_by,
                ledger: resumed.position.clone(),
                time_s: resumed.time_s,
                updates: models[0].optimizer.updates,
                critic_updates: models.get(1).map_or(0, |critic| critic.optimizer.updates),
                learners: mesh.size(),
                slices: models.iter().flat_map(|model| &model.optimizer.weights).map(|slice| slice.numel()).collect(),
                data_fingerprint,
                served: resumed.served.iter().map(|(version, (_, time_s))| (version.0, *time_s)).collect(),
                checksums: BTreeMap::new(),
            };
            Head { state, resumed, config: config.clone() }
        });
        let updated = Mark::after_queued_work(models[0].device());
        Self { run: run.into(), version, rank: mesh.rank(), tensors: shard::tensors(models), updated, older, head }
    }

    /// The same checkpoint, with the updates that the `models` have had since.
    pub fn renewed(self, models: &[&mut Trainable], mesh: &Mesh, config: &Config) -> Self {
        let head = self.head.map(|head| (head.resumed, head.state.data_fingerprint));
        Self::new(&self.run, self.version, models, mesh, config, Served { older: self.older, head })
    }

    /// Begins to write into the folder `partial`, which holds nothing of any other checkpoint. `readers` are dropped once the
    /// tensors have been read.
    pub fn start(self, partial: &str, readers: Vec<Sender<()>>) -> Saving {
        let Self { run, version, rank, tensors, updated, older, head } = self;
        let partial = run.join(CHECKPOINTS_FOLDER).join(partial);
        let whole = partial.with_file_name(format!("step-{:08}", version.0));
        let failure = format!("cannot write the checkpoint {}", whole.display());
        let (wanted, abandoned) = mpsc::channel();
        let write = move || {
            std::fs::create_dir_all(&partial)?;
            let own = partial.join(shard::file(rank));
            let checksum = updated.then(|| shard::write(&own, tensors))?;
            drop(readers);
            let mut checksums = BTreeMap::from([(shard::file(rank), checksum)]);
            for snapshot in older {
                let name = served::file(snapshot.version().0, rank);
                let mut file = File::create(partial.join(&name))?;
                file.write_all(snapshot.bytes()).and_then(|()| file.sync_all())?;
                checksums.insert(name, xxh3_64(snapshot.bytes()));
            }
            write_atomically(&own.with_extension("sum"), serde_json::to_vec(&checksums)?)?;
            head.map_or(Ok(()), |head| head.complete(&run, &partial, &whole, &abandoned))
        };
        Saving { thread: Some(std::thread::spawn(|| runtime::guard(write).context(failure))), wanted: Some(wanted) }
    }
}

impl Saving {
    /// Every rank calls this, once its last checkpoint is done. The arguments are those of [`Ready::new`].
    pub fn start(
        run: &Path,
        version: Version,
        models: &mut [&mut Trainable],
        mesh: &mut Mesh,
        config: &Config,
        served: Served,
    ) -> Result<Self> {
        // No rank writes before rank 0 has given the last one its name.
        mesh.meet()?;
        let mut readers = Vec::new();
        for model in models.iter_mut() {
            let (reader, being_saved) = mpsc::channel();
            model.being_saved = Some(being_saved);
            readers.push(reader);
        }
        Ok(Ready::new(run, version, models, mesh, config, served).start(PARTIAL, readers))
    }

    pub fn is_done(&self) -> bool {
        self.thread.as_ref().is_none_or(JoinHandle::is_finished)
    }

    pub fn wait(mut self) -> Result<()> {
        self.thread.take().map_or(Ok(()), |thread| thread.join().map_err(|_| anyhow!("writing a checkpoint failed"))?)
    }
}

impl Drop for Saving {
    /// A run that fails in the next step should still have this checkpoint.
    fn drop(&mut self) {
        self.wanted = None;
        let _ = self.thread.take().map(JoinHandle::join);
    }
}

impl Head {
    fn complete(mut self, run: &Path, partial: &Path, whole: &Path, abandoned: &Receiver<()>) -> Result<()> {
        let mut deadline = Instant::now() + Duration::from_secs_f64(self.config.learner.timeout_s);
        for rank in 0..self.state.learners {
            let sum = partial.join(shard::file(rank)).with_extension("sum");
            // Listing the folder makes a network file system look again.
            while !partial.read_dir()?.flatten().any(|entry| entry.path() == sum) {
                ensure!(Instant::now() < deadline, "learner {rank} did not write its part within `learner.timeout_s`");
                if abandoned.recv_timeout(POLL) == Err(RecvTimeoutError::Disconnected) {
                    deadline = deadline.min(Instant::now() + GRACE);
                    std::thread::sleep(POLL);
                }
                pulse::beat();
            }
            self.state.checksums.append(&mut read_json(&sum)?);
            std::fs::remove_file(sum)?;
        }
        write_atomically(&partial.join(STATE_FILE), serde_json::to_vec(&self.state)?)?;
        // The records of the steps that the checkpoint stands for must be as durable as it is.
        let records = [StepMetrics::FILE, SampleRecord::FILE, TokenRecord::FILE, Evaluation::FILE, Span::FILE]
            .map(|name| run.join(name));
        let sync = |path: &Path| File::open(path)?.sync_all();
        records.iter().filter(|path| path.exists()).try_for_each(|path| sync(path))?;
        sync(partial)?;

        std::fs::rename(partial, whole)?;
        sync(&run.join(CHECKPOINTS_FOLDER))?;
        sync(run)?;
        retention::prune(run, &self.config, self.state.ledger.evaluating)
    }
}
