//! Puts a learner's parts together: with the gRPC service in a worker, or with a rollout server in single-node mode.

use std::path::Path;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex, mpsc};
use std::time::Duration;

use anyhow::Result;
use stagger_common::records::MODEL_FOLDER;
use stagger_learner::checkpoint::Checkpoint;
use stagger_learner::data::Data;
use stagger_learner::{Coordinator, Ending, Leader, Trainer};
use stagger_model::{Collective, Tokenizer, export};
use stagger_rollout::Server;
use tracing::info;

use super::progress::Progress;
use super::{Plan, resume, supervisor};
use crate::job::Job;
use crate::run_folder::RunFolder;

pub fn trainer(job: &Job, collective: Collective, checkpoint: Option<&Checkpoint>) -> Result<Trainer> {
    let mut trainer = Trainer::new(&job.config, &job.source, job.compute, collective)?;
    checkpoint.map_or(Ok(()), |checkpoint| trainer.restore(checkpoint))?;
    info!("loaded {} in {} on {:?}", job.config.model, job.config.precision, job.compute.device);
    Ok(trainer)
}

pub fn coordinator(
    job: &Job,
    data: Data,
    trainer: &Trainer,
    checkpoint: Option<&Checkpoint>,
) -> Result<Arc<Coordinator>> {
    resume::check_data(&job.config, &data, checkpoint)?;
    let standing = checkpoint.map(Checkpoint::standing).transpose()?;
    Ok(Arc::new(Coordinator::new(&job.config, data, trainer.snapshot(), standing)))
}

/// Runs learner 0, and exports the model if the run finishes.
pub fn lead(job: &Job, trainer: &mut Trainer, mut leader: Leader, out: &Path) -> Result<Ending> {
    let ending = trainer.run(out, Some(&mut leader))?;
    if ending == Ending::Finished {
        export(&job.source.files, &trainer.policy.decoder.weights, &out.join(MODEL_FOLDER))?;
    }
    info!("{ending:?}");
    Ok(ending)
}

/// Both roles take turns on this thread, so that each has all the cores and neither spins against the other.
pub fn single_node(
    plan: Plan,
    folder: &RunFolder,
    checkpoint: Option<&Checkpoint>,
    interrupted: &AtomicBool,
) -> Result<Ending> {
    let Plan { job, data, placement } = plan;
    tracing_subscriber::fmt().with_ansi(false).with_writer(Mutex::new(folder.log("single-node")?)).init();
    supervisor::write_workers(&folder.path, placement.seats.iter().map(|seat| (seat, std::process::id())))?;
    job.start_runtime();
    let mut trainer = trainer(&job, Collective::alone(), checkpoint)?;
    let coordinator = coordinator(&job, data, &trainer, checkpoint)?;
    let mut server = Server::new(&job.config, &job.source.files, job.compute, 0)?;
    let (id, mut orders) = coordinator.join();
    let turn = || {
        while let Ok(order) = orders.try_recv() {
            server.receive(order);
        }
        server.turn()?.into_iter().try_for_each(|report| Ok(coordinator.report(id, report)?))
    };
    let tokenizer = Tokenizer::new(&job.source.files)?;
    let leader = Leader::new(coordinator.clone(), tokenizer, &folder.path, interrupted, Some(Box::new(turn)));

    let mut progress = Progress::new(&folder.path, job.config.steps);
    std::thread::scope(|scope| {
        let (_running, ended) = mpsc::channel::<()>();
        scope.spawn(move || {
            while ended.recv_timeout(Duration::from_millis(200)) == Err(mpsc::RecvTimeoutError::Timeout) {
                progress.poll();
            }
            progress.poll();
        });
        lead(&job, &mut trainer, leader, &folder.path)
    })
}
