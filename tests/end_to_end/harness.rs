//! Runs `launch` in a folder of its own, with an empty environment and a deadline.

use std::fs::File;
use std::path::PathBuf;
use std::process::{Child, Command};
use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::Value;
use tempfile::TempDir;

pub const FIXTURES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/fixtures");
/// Far beyond any honest run, so that it catches only hangs.
const DEADLINE: Duration = Duration::from_secs(180);

pub struct Place(TempDir);

/// Killed when dropped, which takes its workers down too.
pub struct Running<'a> {
    child: Child,
    place: &'a Place,
    streams: TempDir,
}

pub struct Ended {
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

pub fn until<T>(what: &str, mut check: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        if let Some(found) = check() {
            return found;
        }
        assert!(start.elapsed() < DEADLINE, "gave up waiting for {what}");
        std::thread::sleep(Duration::from_millis(10));
    }
}

pub fn signal(pid: i32, signal: Signal) {
    kill(Pid::from_raw(pid), signal).unwrap();
}

/// A process that has ended but that nobody has waited for counts as gone.
pub fn is_alive(pid: i32) -> bool {
    let mut system = sysinfo::System::new();
    let pid = sysinfo::Pid::from(pid as usize);
    system.refresh_processes(sysinfo::ProcessesToUpdate::Some(&[pid]), true);
    system.process(pid).is_some_and(|process| process.status() != sysinfo::ProcessStatus::Zombie)
}

pub fn column(rows: &[Value], name: &str) -> Vec<f64> {
    rows.iter().map(|row| row[name].as_f64().unwrap_or_else(|| panic!("no {name} in {row}"))).collect()
}

pub fn mean(values: &[f64]) -> f64 {
    values.iter().sum::<f64>() / values.len() as f64
}

impl Place {
    pub fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        std::fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        std::fs::write(self.path(name), contents).unwrap();
    }

    pub fn read(&self, name: &str) -> Vec<u8> {
        std::fs::read(self.path(name)).unwrap_or_else(|error| panic!("{name}: {error}"))
    }

    pub fn text(&self, name: &str) -> String {
        String::from_utf8(self.read(name)).unwrap()
    }

    /// The whole lines of a JSON Lines file, which may not exist yet.
    pub fn rows(&self, name: &str) -> Vec<Value> {
        let text = std::fs::read_to_string(self.path(name)).unwrap_or_default();
        text.split_inclusive('\n')
            .filter(|line| line.ends_with('\n'))
            .map(|line| serde_json::from_str(line).unwrap())
            .collect()
    }

    pub fn metrics(&self, run: &str) -> Vec<Value> {
        self.rows(&format!("{run}/metrics.jsonl"))
    }

    /// The process ids of one role, or of both if it is empty.
    pub fn workers(&self, run: &str, role: &str) -> Vec<i32> {
        let workers: Vec<Value> = serde_json::from_slice(&self.read(&format!("{run}/workers.json"))).unwrap();
        workers
            .iter()
            .filter(|w| role.is_empty() || w["role"] == role)
            .map(|w| w["pid"].as_i64().unwrap() as i32)
            .collect()
    }

    /// `FIXTURES` in an argument stands for that folder.
    pub fn start(&self, arguments: &str) -> Running<'_> {
        let streams = tempfile::tempdir().unwrap();
        let [stdout, stderr] = ["stdout", "stderr"].map(|name| File::create(streams.path().join(name)).unwrap());
        let mut command = Command::new(env!("CARGO_BIN_EXE_launch"));
        command.args(arguments.split_whitespace().map(|argument| argument.replace("FIXTURES", FIXTURES)));
        let child = command.env_clear().current_dir(self.0.path()).stdout(stdout).stderr(stderr).spawn().unwrap();
        Running { child, place: self, streams }
    }

    pub fn run(&self, arguments: &str) -> Ended {
        self.start(arguments).wait()
    }

    /// The run must be refused as bad input, in one line that has `expected` in it.
    pub fn refuses(&self, arguments: &str, expected: &str) {
        let Ended { code, stdout, stderr } = self.run(arguments);
        assert!(code == Some(2) && stdout.is_empty() && stderr.lines().count() == 1, "{arguments}: {code:?} {stderr}");
        assert!(stderr.contains(expected), "{arguments}: {stderr}");
    }
}

impl Running<'_> {
    pub fn pid(&self) -> i32 {
        self.child.id() as i32
    }

    pub fn reach(&mut self, run: &str, step: usize) {
        until("a step", || {
            let over = self.child.try_wait().unwrap().is_some();
            let reached = self.place.metrics(run).len() >= step;
            assert!(reached || !over, "it ended before step {step}: {}", self.stream("stderr"));
            reached.then_some(())
        });
    }

    pub fn wait(mut self) -> Ended {
        let code = until("the end of launch", || self.child.try_wait().unwrap()).code();
        Ended { code, stdout: self.stream("stdout"), stderr: self.stream("stderr") }
    }

    fn stream(&self, name: &str) -> String {
        std::fs::read_to_string(self.streams.path().join(name)).unwrap()
    }
}

impl Drop for Running<'_> {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

impl Ended {
    pub fn ok(self) -> Self {
        assert_eq!(self.code, Some(0), "{}", self.stderr);
        self
    }

    pub fn json(self) -> Value {
        serde_json::from_str(&self.ok().stdout).unwrap()
    }
}
