//! Live progress on standard error, read from the run's metrics as they are written.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{BufRead, BufReader, Write};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc;
use std::time::{Duration, Instant};

use indicatif::{HumanDuration, ProgressBar, ProgressStyle};
use stagger_common::Config;
use stagger_common::activity::{self, Activity};
use stagger_common::config::keys;
use stagger_common::records::{Evaluation, LOGS_FOLDER, Record, StepMetrics, tokens_per_s};
use stagger_lab::Health;
use stagger_learner::checkpoint;

use crate::console::output::printable;

const WARNINGS_FILE: &str = "warnings.log";

/// In a run's private folder, it holds what learner 0 is doing.
const ACTIVITY_FILE: &str = "activity";
/// Stands between a step and the work within it.
const WITHIN: &str = "; ";
const POLL: Duration = Duration::from_millis(200);
/// A bar shows what is going on within a step that has taken this long.
const SLOW_STEP: Duration = Duration::from_secs(2);

/// A bar on a terminal, and a line every few seconds anywhere else.
pub struct Bar {
    bar: ProgressBar,
    printed: Option<Instant>,
    under_way: Activity,
    step_began: Instant,
}

impl Bar {
    /// For a run that has `done` so many of its `steps`.
    fn new(done: u64, steps: u64) -> Self {
        let template = "{bar:20} step {pos}/{len}  {prefix}{wide_msg}";
        let style = ProgressStyle::with_template(template).expect("a valid template");
        let bar = ProgressBar::new(steps).with_style(style).with_position(done);
        Self { bar, printed: None, under_way: Activity::begin(work_after(done, steps)), step_began: Instant::now() }
    }

    fn show(&mut self, step: u64, message: String) {
        let steps = self.bar.length().unwrap_or_default();
        if self.bar.is_hidden() && (step == steps || self.printed.is_none_or(|at| at.elapsed().as_secs() >= 2)) {
            say!("step {step}/{steps}  {message}");
            self.printed = Some(Instant::now());
        }
        self.under_way = Activity::begin(work_after(step, steps));
        self.step_began = Instant::now();
        self.bar.set_position(step);
        self.bar.set_message(message);
    }

    /// On a terminal, the bar itself fills a slow step's silence.
    fn tick(&self) {
        if !self.bar.is_hidden() {
            let (time, what) = (self.step_began.elapsed(), activity::newest().unwrap_or_default());
            let what = what.rsplit(WITHIN).next().unwrap_or_default();
            self.bar.set_prefix(if time < SLOW_STEP {
                String::new()
            } else {
                format!("[{} s, {what}]  ", time.as_secs())
            });
            activity::heard();
        }
    }

    /// Adds what learner 0 [tells](tell_supervisor) of a slow step.
    pub fn listen_to_learner(&self, private: &Path) {
        if self.step_began.elapsed() >= SLOW_STEP {
            let step = work_after(self.bar.position(), self.bar.length().unwrap_or_default());
            let told = std::fs::read_to_string(private.join(ACTIVITY_FILE)).unwrap_or_default();
            self.under_way.set(if told.is_empty() { step } else { format!("{step}{WITHIN}{told}") });
        }
    }

    pub fn say(&self, line: &str) {
        self.bar.suspend(|| say!("{line}"));
    }
}

fn work_after(done: u64, steps: u64) -> String {
    if done < steps { format!("working on step {}/{steps}", done + 1) } else { "finishing the run".into() }
}

/// For learner 0 in a process of its own.
pub fn tell_supervisor(private: &Path) {
    let (file, partial) = (private.join(ACTIVITY_FILE), private.join(ACTIVITY_FILE).with_extension("partial"));
    std::thread::spawn(move || {
        loop {
            std::thread::sleep(Duration::from_secs(1));
            let written = std::fs::write(&partial, activity::newest().unwrap_or_default());
            let _ = written.and_then(|()| std::fs::rename(&partial, &file));
        }
    });
}

/// A file of records, read as it grows.
struct Tail {
    path: PathBuf,
    reader: Option<BufReader<File>>,
    /// A line that is not yet whole.
    line: Vec<u8>,
}

impl Tail {
    fn of<R: Record>(run: &Path) -> Self {
        Self { path: run.join(R::FILE), reader: None, line: Vec::new() }
    }

    fn next<R: Record>(&mut self) -> Option<R> {
        self.reader = self.reader.take().or_else(|| File::open(&self.path).ok().map(BufReader::new));
        self.reader.as_mut()?.read_until(b'\n', &mut self.line).ok()?;
        let whole = self.line.ends_with(b"\n").then(|| std::mem::take(&mut self.line))?;
        serde_json::from_slice(&whole).ok()
    }
}

pub struct Progress {
    pub bar: Bar,
    steps: u64,
    metrics: Tail,
    evaluations: Tail,
    recent: VecDeque<StepMetrics>,
    health: Health,
    /// A disk that is full fails the run elsewhere.
    log: Option<File>,
}

impl Progress {
    pub fn new(run: &Path, config: &Config) -> Self {
        Self {
            bar: Bar::new(checkpoint::saved_step(run).unwrap_or_default(), config.steps),
            steps: config.steps,
            metrics: Tail::of::<StepMetrics>(run),
            evaluations: Tail::of::<Evaluation>(run),
            recent: VecDeque::new(),
            health: Health::new(config),
            // A resumed run's records are read from their start, so its warnings all come again.
            log: File::create(run.join(LOGS_FOLDER).join(WARNINGS_FILE)).ok(),
        }
    }

    pub fn poll(&mut self) {
        self.bar.tick();
        let (shown, mut warnings) = (self.recent.back().map(|last| last.step), Vec::new());
        while let Some(step) = self.metrics.next() {
            warnings.extend(self.health.observe(&step));
            self.recent.push_back(step);
            self.recent.drain(..self.recent.len().saturating_sub(10));
        }
        while let Some(evaluation) = self.evaluations.next() {
            warnings.extend(self.health.observe_evaluation(&evaluation));
        }
        for warning in warnings {
            let line = format!("warning: {}", printable(&keys::hidden(&warning)));
            self.bar.say(&line);
            let _ = self.log.as_mut().map(|log| writeln!(log, "{line}"));
        }
        let recent = &*self.recent.make_contiguous();
        let (Some(first), Some(last)) = (recent.first(), recent.last().filter(|last| Some(last.step) != shown)) else {
            return;
        };
        let reward = recent.iter().map(|step| step.reward).sum::<f64>() / recent.len() as f64;
        let pace =
            if recent.len() > 1 { (last.time_s - first.time_s) / (recent.len() - 1) as f64 } else { last.time_s };
        let left = Duration::try_from_secs_f64(pace * self.steps.saturating_sub(last.step) as f64).unwrap_or_default();
        let (rate, lag) = (tokens_per_s(recent).unwrap_or_default(), last.lag_mean.unwrap_or_default());
        let steps = recent.len();
        let figures = match last.loss {
            Some(loss) if last.completion_tokens == 0 => format!("loss {loss:.3}"),
            _ => format!("reward {reward:.3} (mean of last {steps})  {rate:.0} tokens/s  lag {lag:.1}"),
        };
        let share = |role: &str, share: Option<f64>, of: &str| {
            share.map(|share| format!("  {role} at {:.0}% of {of}", 100.0 * share)).unwrap_or_default()
        };
        let learner = share("learner", last.learner_peak_share, "peak");
        let sampler = share("sampler", last.sampler_bandwidth_share, "bandwidth");
        self.bar.show(last.step, format!("{figures}  {:#} left{learner}{sampler}", HumanDuration(left)));
    }
}

/// Shows the progress of the run in `out` while `work` goes on.
pub fn watch<T>(out: &Path, config: &Config, interrupted: &AtomicBool, work: impl FnOnce() -> T) -> T {
    let mut progress = Progress::new(out, config);
    std::thread::scope(|scope| {
        let (_running, ended) = mpsc::channel::<()>();
        scope.spawn(move || {
            let mut is_stopping = false;
            while ended.recv_timeout(POLL) == Err(mpsc::RecvTimeoutError::Timeout) {
                if !is_stopping && interrupted.load(Ordering::Relaxed) {
                    is_stopping = true;
                    progress.bar.say("saving a checkpoint");
                }
                progress.poll();
            }
            progress.poll();
        });
        work()
    })
}
