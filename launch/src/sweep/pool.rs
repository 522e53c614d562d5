//! Runs a sweep's experiments as child processes, a few at a time, and records how each ended.

use std::fs::File;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Child;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use stagger_common::Config;
use stagger_common::activity::{self, Activity};
use stagger_common::config::DeviceChoice;
use stagger_common::records::LOGS_FOLDER;
use stagger_lab::sweep::{Experiment, Status, Sweep};

use crate::console::failure::last_error;
use crate::console::{output, signals};
use crate::job::placement;

const LOG_FILE: &str = "launch.log";
/// How long a run that is told to stop has to save its checkpoint.
const GRACE: Duration = Duration::from_secs(120);

/// The part of the machine that one run at a time has to itself. Empty lists restrict nothing.
#[derive(Default)]
pub struct Share {
    cores: Vec<usize>,
    gpus: Vec<String>,
}

struct Job {
    index: usize,
    share: Share,
    child: Child,
    /// The run ends by itself when this closes, so it cannot outlive the sweep.
    _tether: UnixStream,
    started: Instant,
    _activity: Activity,
    /// Why and when it was told to stop.
    stopping: Option<(Status, Instant)>,
}

pub fn shares(sweep: &Sweep, parallel: usize) -> Result<Vec<Share>> {
    if parallel == 1 {
        return Ok(vec![Share::default()]);
    }
    let on_gpus =
        |experiment: &Experiment| Config::from_toml(&experiment.config).is_ok_and(|c| c.device == DeviceChoice::Cuda);
    let count = if sweep.experiments.iter().any(on_gpus) { tch::Cuda::device_count() as usize } else { 0 };
    let gpus: Vec<String> = match std::env::var("CUDA_VISIBLE_DEVICES") {
        Ok(visible) => visible.split(',').take(count).map(str::to_owned).collect(),
        Err(_) => (0..count).map(|gpu| gpu.to_string()).collect(),
    };
    let cores = placement::cores();
    ensure!(
        parallel <= cores.len(),
        "`--parallel {parallel}` needs a core for each run, and there are {}",
        cores.len()
    );
    ensure!(count == 0 || parallel <= count, "`--parallel {parallel}` needs a GPU for each run, and there are {count}");
    let part = |len: usize, index: usize| index * (len / parallel)..(index + 1) * (len / parallel);
    Ok((0..parallel)
        .map(|index| Share { cores: cores[part(cores.len(), index)].into(), gpus: gpus[part(count, index)].into() })
        .collect())
}

/// Runs the `chosen` experiments that are not done. Returns whether the sweep was interrupted.
pub fn run(
    sweep: &mut Sweep,
    out: &Path,
    chosen: &[usize],
    mut free: Vec<Share>,
    timeout_s: Option<f64>,
) -> Result<bool> {
    let mut queue: Vec<usize> =
        chosen.iter().rev().copied().filter(|index| sweep.experiments[*index].status != Status::Done).collect();
    // Seed by seed, so that a machine whose speed drifts widens each setting's interval, and favours none.
    let seed = |index: &usize| Config::from_toml(&sweep.experiments[*index].config).map_or(0, |config| config.seed);
    queue.sort_by_cached_key(|index| std::cmp::Reverse(seed(index)));
    let (interruption, total, mut jobs) = (signals::interruption()?, queue.len(), Vec::<Job>::new());
    loop {
        let interrupted = interruption.load(Ordering::Relaxed);
        while !interrupted
            && !free.is_empty()
            && let Some(index) = queue.pop()
        {
            jobs.push(start(sweep, out, index, free.remove(0))?);
        }
        if jobs.is_empty() {
            return Ok(interrupted);
        }
        std::thread::sleep(Duration::from_millis(20));
        for place in (0..jobs.len()).rev() {
            let job = &mut jobs[place];
            let Some(exit) = job.child.try_wait()? else {
                let late = timeout_s.is_some_and(|limit| job.started.elapsed().as_secs_f64() > limit);
                match job.stopping {
                    None if interrupted || late => {
                        job.stopping = Some((if late { Status::Timeout } else { Status::Interrupted }, Instant::now()));
                        signals::ask_to_stop(&job.child);
                    }
                    Some((_, since)) if since.elapsed() > GRACE => job.child.kill()?,
                    _ => {}
                }
                continue;
            };
            let Job { index, share, started, stopping, .. } = jobs.remove(place);
            free.push(share);
            let experiment = &mut sweep.experiments[index];
            let log = experiment.folder(out).join(LOGS_FOLDER).join(LOG_FILE);
            (experiment.status, experiment.error) = match stopping {
                _ if exit.success() => (Status::Done, None),
                Some((status, _)) => (status, None),
                None => (Status::Failed, Some(last_error(&log).unwrap_or(exit.to_string()))),
            };
            let (status, seconds) =
                (format!("{:?}", experiment.status).to_lowercase(), started.elapsed().as_secs_f64());
            let cause = experiment.error.as_ref().map(|error| format!(": {error}")).unwrap_or_default();
            let id = output::printable(&experiment.id);
            say!("[{}/{total}] {id}: {status} after {seconds:.1} s{cause}", total - queue.len() - jobs.len());
            sweep.save(out)?;
        }
    }
}

/// The config goes into the run's folder first, so that a first start and a later one are both a resume.
fn start(sweep: &Sweep, out: &Path, index: usize, share: Share) -> Result<Job> {
    let folder = std::path::absolute(sweep.experiments[index].folder(out))?;
    std::fs::create_dir_all(folder.join(LOGS_FOLDER))?;
    Config::from_toml(&sweep.experiments[index].config)?.store_in(&folder)?;
    let log = File::options().append(true).create(true).open(folder.join(LOGS_FOLDER).join(LOG_FILE))?;
    let (tether, theirs) = UnixStream::pair()?;
    let mut command = signals::this_program()?;
    command.args(["--tethered", "--resume", "--out"]).arg(&folder);
    command.envs((!share.gpus.is_empty()).then(|| ("CUDA_VISIBLE_DEVICES", share.gpus.join(","))));
    command.process_group(0).stdin(OwnedFd::from(theirs)).stdout(log.try_clone()?).stderr(log);
    // A child inherits the cores of the thread that starts it.
    let spawn = || -> Result<Child> { placement::pin(&share.cores).map(|()| command.spawn())?.map_err(Into::into) };
    let child = std::thread::scope(|scope| scope.spawn(spawn).join().expect("spawning does not panic"))?;
    let (id, log) = (output::printable(&sweep.experiments[index].id), folder.join(LOGS_FOLDER).join(LOG_FILE));
    let activity = Activity::changing(move || format!("{id}: {}", latest_progress(&log).unwrap_or("starting".into())));
    Ok(Job { index, share, child, _tether: tether, started: Instant::now(), _activity: activity, stopping: None })
}

/// The last that a run has said of its progress.
fn latest_progress(log: &Path) -> Option<String> {
    let bytes = std::fs::read(log).ok()?;
    let of_line = |line: &str| match line.strip_prefix(activity::MARK) {
        Some(timed) => Some(timed.to_owned()),
        None => line.starts_with("step ").then(|| line.to_owned()),
    };
    String::from_utf8_lossy(&bytes).lines().rev().find_map(of_line)
}
