//! Starts a run's processes, starts again those that are lost, and takes all of them down when it ends.

use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::{Result, ensure};
use serde_json::json;
use stagger_common::files::write_atomically;
use stagger_common::records::{Role, WORKERS_FILE};
use stagger_coordinator::Ending;
use stagger_learner::checkpoint::{self, Checkpoint};

use super::access::{self, Door};
use super::process::{Fate, Process};
use super::progress::Progress;
use super::resume;
use super::run_folder::RunFolder;
use super::worker::Assignment;
use crate::job::Job;
use crate::job::placement::{Placement, Seat};
use crate::sizing::tuning::Tuning;

const TICK: Duration = Duration::from_millis(25);
/// Learners that wait for the same stalled one give up within so many ticks of each other.
const WAITERS_TICKS: usize = 400;

pub fn write_workers<'a>(out: &Path, workers: impl Iterator<Item = (&'a Seat, u32)>) -> Result<()> {
    let workers: Vec<_> =
        workers.map(|(seat, pid)| json!({"role": seat.role, "rank": seat.rank, "pid": pid})).collect();
    write_atomically(&out.join(WORKERS_FILE), format!("{:#}\n", json!(workers)))
}

pub fn supervise(
    job: &Job,
    placement: &Placement,
    tunings: &[Tuning],
    folder: &RunFolder,
    door: &Door,
    mut checkpoint: Option<Checkpoint>,
    interrupted: &AtomicBool,
) -> Result<Ending> {
    let mut restarts = 0;
    loop {
        // Made first and so dropped last, after the processes that use it.
        let private =
            tempfile::Builder::new().prefix("stagger-").permissions(PermissionsExt::from_mode(0o700)).tempdir()?;
        let loss = match Crew::start(job, placement, tunings, folder, door, private.path(), checkpoint.as_ref())?
            .watch(interrupted)?
        {
            Ok(ending) => return Ok(ending),
            Err(loss) => loss,
        };
        ensure!(
            restarts < job.config.learner.max_restarts,
            "{loss}; the {restarts} restarts of `learner.max_restarts` are used up"
        );
        restarts += 1;
        checkpoint = resume::newest(&folder.path)?;
        checkpoint::rewind(&folder.path, checkpoint.as_ref())?;
        say!(
            "warning: {loss}; starting again after step {}",
            checkpoint.as_ref().map(Checkpoint::version).unwrap_or_default()
        );
    }
}

/// The processes of one start of the learners.
struct Crew<'a> {
    job: &'a Job,
    folder: &'a RunFolder,
    private: &'a Path,
    learners: Vec<Process>,
    /// Each server, and how often it was started again.
    servers: Vec<(Process, usize)>,
    progress: Progress,
}

impl<'a> Crew<'a> {
    fn start(
        job: &'a Job,
        placement: &Placement,
        tunings: &[Tuning],
        folder: &'a RunFolder,
        door: &Door,
        private: &'a Path,
        checkpoint: Option<&Checkpoint>,
    ) -> Result<Self> {
        // A run that others may join shares the user's token. Any other has one of its own.
        let own = door.listen.is_none().then(|| private.join("token"));
        let token_file = access::token_file(door.token_file.as_deref().or(own.as_deref()))?;
        let progress = Progress::new(&folder.path, &job.config);
        let mut crew = Self { job, folder, private, learners: Vec::new(), servers: Vec::new(), progress };
        for (seat, &tuning) in placement.seats.iter().zip(tunings) {
            let assignment = Assignment {
                seat: seat.clone(),
                tuning,
                nccl: placement.nccl,
                out: folder.path.clone(),
                private: private.to_owned(),
                model: job.source.place(),
                checkpoint: checkpoint.map(|checkpoint| checkpoint.folder.clone()),
                listen: door.listen,
                token_file: token_file.clone(),
            };
            let process = Process::start(assignment, folder)?;
            if seat.role == Role::Learner { crew.learners.push(process) } else { crew.servers.push((process, 0)) }
        }
        crew.write_workers()?;
        Ok(crew)
    }

    /// The inner error tells of a lost learner, after which the run may start again.
    fn watch(&mut self, interrupted: &AtomicBool) -> Result<Result<Ending, String>> {
        let mut stopping = false;
        loop {
            std::thread::sleep(TICK);
            self.poll_learners()?;
            self.progress.bar.listen_to_learner(self.private);
            self.progress.poll();
            if !stopping && interrupted.load(Ordering::Relaxed) {
                stopping = true;
                self.progress.bar.say("saving a checkpoint; interrupt again to stop at once");
                self.learners.iter().for_each(Process::ask_to_stop);
            }
            match self.learners[0].fate {
                Some(Fate::Done) => return Ok(Ok(Ending::Finished)),
                Some(Fate::Interrupted) => return Ok(Ok(Ending::Interrupted)),
                _ => {}
            }
            if self.learners.iter().any(|learner| learner.fate.as_ref().is_some_and(|fate| *fate != Fate::Done)) {
                let loss = self.blame()?;
                return Ok(if interrupted.load(Ordering::Relaxed) { Ok(Ending::Interrupted) } else { Err(loss) });
            }
            if !stopping {
                self.tend_servers()?;
            }
        }
    }

    fn poll_learners(&mut self) -> Result<()> {
        self.learners.iter_mut().try_for_each(|learner| learner.poll(&self.job.config))
    }

    /// One learner's end takes the others with it, so this looks for the first cause. An error of a learner's own
    /// would only come again, and ends the run.
    fn blame(&mut self) -> Result<String> {
        for tick in 0..WAITERS_TICKS {
            std::thread::sleep(TICK);
            self.poll_learners()?;
            let suspects = self.learners.iter().filter(|learner| !learner.has_given_up());
            if tick >= 10 && (suspects.clone().count() <= 1 || suspects.clone().any(|learner| learner.fate.is_some())) {
                break;
            }
        }
        let (gave_up, others): (Vec<_>, Vec<_>) = self.learners.iter().partition(|learner| learner.has_given_up());
        let guilt = |learner: &&Process| match &learner.fate {
            Some(Fate::Lost(_)) => 0,
            Some(Fate::Failed(_)) => 1,
            Some(Fate::Interrupted) => 2,
            None => 3,
            Some(Fate::Done) => 4,
        };
        let culprit = others.iter().copied().min_by_key(guilt).filter(|learner| guilt(learner) < 4);
        let Some(culprit) = culprit else { return Ok(gave_up[0].obituary()) };
        ensure!(guilt(&culprit) != 1, culprit.obituary());
        if culprit.fate.is_some() {
            return Ok(culprit.obituary());
        }
        let stalled = Vec::from_iter(others.iter().filter(|other| other.fate.is_none()).map(|other| other.obituary()));
        Ok(format!("{}, and learner {} gave up waiting", stalled.join(" or "), gave_up[0].assignment.seat.rank))
    }

    fn tend_servers(&mut self) -> Result<()> {
        let config = &self.job.config;
        for index in (0..self.servers.len()).rev() {
            let (server, restarts) = &mut self.servers[index];
            server.poll(config)?;
            if server.fate.as_ref().is_none_or(|fate| *fate == Fate::Done) {
                continue;
            }
            let obituary = server.obituary();
            if *restarts < config.rollout.max_restarts {
                self.progress.bar.say(&format!("warning: {obituary}; starting it again"));
                (*server, *restarts) = (Process::start(server.assignment.clone(), self.folder)?, *restarts + 1);
            } else {
                self.servers.remove(index);
                ensure!(
                    !self.servers.is_empty(),
                    "{obituary}; no server is left, and `rollout.max_restarts` is used up"
                );
                self.progress.bar.say(&format!("warning: {obituary}; going on without it"));
            }
            self.write_workers()?;
        }
        Ok(())
    }

    fn write_workers(&self) -> Result<()> {
        let all = self.learners.iter().chain(self.servers.iter().map(|(server, _)| server));
        write_workers(&self.folder.path, all.map(|process| (&process.assignment.seat, process.id())))
    }
}
