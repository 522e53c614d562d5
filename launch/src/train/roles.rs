//! Puts a learner's parts together: with the gRPC service in a worker, or with a rollout server in single-node mode.

use std::net::TcpListener;
use std::path::Path;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex, mpsc};
use std::time::Duration;

use anyhow::{Context, Result};
use serde_json::json;
use stagger_common::config::Algo;
use stagger_common::records::Role;
use stagger_learner::checkpoint::Checkpoint;
use stagger_learner::data::Data;
use stagger_learner::{Coordinator, Ending, Leader, Service, Trainer, Tutor};
use stagger_model::{Collective, ModelFiles, Scorer, Tokenizer, export};
use stagger_proto::Access;
use stagger_rollout::Server;
use tracing::info;

use super::progress::Progress;
use super::{Plan, resume, supervisor};
use crate::job::Job;
use crate::run_folder::RunFolder;
use crate::tuning::{Tuning, describe};

/// A reward model's offset is its mean score over at most this many rows.
const CENTRING_ROWS: usize = 256;

pub fn trainer(job: &Job, tuning: Tuning, collective: Collective, checkpoint: Option<&Checkpoint>) -> Result<Trainer> {
    info!("{}", describe(Role::Learner, &tuning));
    let mut trainer = Trainer::new(&tuning.adopt(&job.config), &job.source, job.compute, collective)?;
    checkpoint.map_or(Ok(()), |checkpoint| trainer.restore(checkpoint))?;
    info!("loaded {} in {} on {:?}", job.config.model, job.config.precision, job.compute.device);
    Ok(trainer)
}

fn coordinator(job: &Job, data: Data, trainer: &Trainer, checkpoint: Option<&Checkpoint>) -> Result<Arc<Coordinator>> {
    resume::check_data(&job.config, &data, checkpoint)?;
    let standing = checkpoint.map(Checkpoint::standing).transpose()?;
    let latest = if job.config.single_node { trainer.snapshot_in_place() } else { trainer.start_snapshot() };
    Ok(Arc::new(Coordinator::new(&job.config, data, latest, standing)))
}

/// Runs learner 0, for rollout servers in other processes.
pub fn head(
    job: &Job,
    trainer: &mut Trainer,
    data: Data,
    checkpoint: Option<&Checkpoint>,
    out: &Path,
    interrupted: &AtomicBool,
    listen: impl FnOnce() -> Result<(TcpListener, Access)>,
) -> Result<Ending> {
    if job.config.algo.is_supervised() {
        return teach(job, trainer, &data, out, interrupted);
    }
    let (coordinator, (listener, access)) = (coordinator(job, data, trainer, checkpoint)?, listen()?);
    let _service = Service::start(coordinator.clone(), &job.source, trainer.frozen(), listener, access)?;
    let leader = Leader::new(coordinator.clone(), Tokenizer::new(&job.source.files)?, out, interrupted, None)?;
    lead(job, trainer, leader, out).inspect(|_| coordinator.see_off())
}

fn teach(job: &Job, trainer: &mut Trainer, data: &Data, out: &Path, interrupted: &AtomicBool) -> Result<Ending> {
    let ending = trainer.run(out, Some(&mut Tutor::new(&job.config, data, out, interrupted)?))?;
    let mut files = job.source.files.clone();
    if ending == Ending::Finished && job.config.algo == Algo::RewardModel {
        let rows = data.train.iter().step_by(data.train.len().div_ceil(CENTRING_ROWS));
        let scores = trainer.policy.decoder.scores(rows.flat_map(|row| &row.lesson.parts).map(|part| &part.prompt[..]));
        files.amend(json!({Scorer::OFFSET: scores.iter().sum::<f64>() / scores.len() as f64}))?;
    }
    finish(ending, job, &files, trainer, out)
}

fn lead(job: &Job, trainer: &mut Trainer, mut leader: Leader, out: &Path) -> Result<Ending> {
    let ending = trainer.run(out, Some(&mut leader))?;
    finish(ending, job, &job.source.files, trainer, out)
}

fn finish(ending: Ending, job: &Job, files: &ModelFiles, trainer: &Trainer, out: &Path) -> Result<Ending> {
    if ending == Ending::Finished {
        export(files, &trainer.policy.decoder.weights, &job.config.model, out)?;
    }
    info!("{ending:?}");
    Ok(ending)
}

/// Both roles take turns on this thread, so that each has all the cores and neither spins against the other.
pub fn single_node(
    plan: Plan,
    tuning: Tuning,
    folder: &RunFolder,
    checkpoint: Option<&Checkpoint>,
    interrupted: &AtomicBool,
) -> Result<Ending> {
    let Plan { job, data, placement } = plan;
    crate::output::log_to(Mutex::new(folder.log("single-node")?));
    supervisor::write_workers(&folder.path, placement.seats.iter().map(|seat| (seat, std::process::id())))?;
    crate::prometheus::serve(&job.config, "learner", 0, 0, Some(&folder.path))?;
    job.start_runtime();
    let mut trainer = trainer(&job, tuning, Collective::alone(), checkpoint)?;
    if job.config.algo.is_supervised() {
        return watched(&job, folder, || teach(&job, &mut trainer, &data, &folder.path, interrupted));
    }
    let coordinator = coordinator(&job, data, &trainer, checkpoint)?;
    let base = |_| trainer.frozen_in_place().context("the learner has no frozen weights");
    info!("{}", describe(Role::Rollout, &tuning));
    let mut server = Server::new(&tuning.adopt(&job.config), &job.source.files, job.compute, 0, base)?;
    let (id, mut orders) = coordinator.join();
    let turn = || {
        while let Ok(order) = orders.try_recv() {
            server.receive(order);
        }
        server.turn()?.into_iter().try_for_each(|report| Ok(coordinator.report(id, report)?))
    };
    let tokenizer = Tokenizer::new(&job.source.files)?;
    let leader = Leader::new(coordinator.clone(), tokenizer, &folder.path, interrupted, Some(Box::new(turn)))?;
    watched(&job, folder, || lead(&job, &mut trainer, leader, &folder.path))
}

/// Shows the run's progress while `work` goes on.
pub fn watched(job: &Job, folder: &RunFolder, work: impl FnOnce() -> Result<Ending>) -> Result<Ending> {
    let mut progress = Progress::new(&folder.path, job.config.steps);
    std::thread::scope(|scope| {
        let (_running, ended) = mpsc::channel::<()>();
        scope.spawn(move || {
            while ended.recv_timeout(Duration::from_millis(200)) == Err(mpsc::RecvTimeoutError::Timeout) {
                progress.poll();
            }
            progress.poll();
        });
        work()
    })
}
