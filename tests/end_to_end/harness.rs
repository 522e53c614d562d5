//! Runs `launch` in a folder of its own, with an empty environment and a deadline.

use std::fs::File;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpListener;
use std::path::PathBuf;
use std::process::{Child, Command};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::Value;
use stagger_common::activity::MARK;
use tempfile::TempDir;

pub const FIXTURES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/fixtures");
/// Far beyond any honest run, so that it catches only hangs.
const DEADLINE: Duration = Duration::from_secs(180);

pub struct Place(TempDir, Vec<(&'static str, String)>);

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

/// Makes the Python environment of this name, with the packages after it, unless it is there. Returns its folder.
pub fn install(name_and_packages: &str) -> String {
    let made =
        Command::new(format!("{FIXTURES}/../../scripts/tools")).args(name_and_packages.split(' ')).output().unwrap();
    assert!(made.status.success(), "{}", String::from_utf8_lossy(&made.stderr));
    String::from_utf8(made.stdout).unwrap().trim().to_owned()
}

pub fn column(rows: &[Value], name: &str) -> Vec<f64> {
    rows.iter().map(|row| row[name].as_f64().unwrap_or_else(|| panic!("no {name} in {row}"))).collect()
}

/// Whether two lists are equally long, and differ nowhere by as much as `tolerance`.
pub fn are_close(ours: &[f64], expected: &[f64], tolerance: f64) -> bool {
    ours.len() == expected.len() && ours.iter().zip(expected).all(|(a, b)| (a - b).abs() < tolerance)
}

pub fn mean(values: &[f64]) -> f64 {
    values.iter().sum::<f64>() / values.len() as f64
}

/// Serves HTTP on loopback, and returns its URL. `answer` gets the request's head and its body, and gives the status,
/// any header lines, and the body.
pub fn mock(answer: impl Fn(&str, &str) -> (u16, String, String) + Send + Sync + 'static) -> String {
    let (listener, answer) = (TcpListener::bind("127.0.0.1:0").unwrap(), Arc::new(answer));
    let url = format!("http://{}", listener.local_addr().unwrap());
    std::thread::spawn(move || {
        for (socket, answer) in listener.incoming().flatten().zip(std::iter::repeat(answer)) {
            std::thread::spawn(move || {
                let mut reader = BufReader::new(&socket);
                let head: Vec<String> =
                    reader.by_ref().lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
                let length =
                    head.iter().find_map(|line| line.to_lowercase().strip_prefix("content-length: ")?.parse().ok());
                let (status, headers, body) =
                    answer(&head.join("\n"), &std::io::read_to_string(reader.take(length.unwrap_or(0))).unwrap());
                let sent = if head[0].starts_with("HEAD") { "" } else { &body };
                let _ = write!(
                    &socket,
                    "HTTP/1.1 {status} Mock\r\n{headers}connection: close\r\ncontent-length: {}\r\n\r\n{sent}",
                    body.len()
                );
            });
        }
    });
    url
}

/// A model with no blocks, which is nearly all its embedding of zeros.
pub fn write_wide_model(place: &Place, vocabulary: i64) {
    let layer = |name: &str, shape: &[i64]| (name.to_owned(), tch::Tensor::zeros(shape, tch::kind::FLOAT_CPU));
    for name in ["tokenizer.json", "tokenizer_config.json"] {
        place.write(&format!("wide/{name}"), std::fs::read(format!("{}/../../model/tiny/{name}", FIXTURES)).unwrap());
    }
    let shape = r#""hidden_size": 64, "intermediate_size": 1, "num_hidden_layers": 0, "num_attention_heads": 1"#;
    let config =
        format!(r#"{{"model_type": "llama", "tie_word_embeddings": true, "vocab_size": {vocabulary}, {shape}}}"#);
    place.write("wide/config.json", config);
    let tensors = [layer("model.embed_tokens.weight", &[vocabulary, 64]), layer("model.norm.weight", &[64])];
    tch::Tensor::write_safetensors(&tensors, place.path("wide/model.safetensors")).unwrap();
}

impl Place {
    pub fn new() -> Self {
        Self(tempfile::tempdir().unwrap(), Vec::new())
    }

    pub fn with(mut self, variable: &'static str, value: impl Into<String>) -> Self {
        self.1.push((variable, value.into()));
        self
    }

    /// With the PATH, on which Python is found.
    pub fn with_python() -> Self {
        Self::new().with("PATH", std::env::var("PATH").unwrap())
    }

    /// Its `python3` has PyTorch, the clients of OpenAI and of Weights & Biases, and this checkout's `stagger` package.
    /// They are installed on first use.
    pub fn with_clients() -> Self {
        static HOME: OnceLock<String> = OnceLock::new();
        Self::with_packages(HOME.get_or_init(|| install("clients openai==3.76.1 wandb==0.32.0 cloudpickle==3.1.3")))
    }

    /// Its `python3` is that of an environment that was [installed](install) at `home`.
    pub fn with_packages(home: &str) -> Self {
        // The PyTorch that setup installs has no compiled files, and compiling them anew takes seconds each time.
        Self::new()
            .with("PATH", format!("{home}/bin"))
            .with("PYTHONPYCACHEPREFIX", format!("{home}/compiled"))
            .with("PYTHONPATH", format!("{FIXTURES}/../../python"))
            .with("STAGGER_LAUNCHER", env!("CARGO_BIN_EXE_launch"))
    }

    /// How far the second run's model is from the first's, for its size.
    pub fn distance(&self, first: &str, second: &str) -> f64 {
        let compared = self.run(&format!("compare {first}/model {second}/model --unrounded --json")).json();
        compared["relative_update"].as_f64().unwrap_or_else(|| panic!("{compared}"))
    }

    /// Runs a Python script here, which must succeed.
    pub fn python(&self, script: &str, arguments: &[&str]) {
        let mut python = Command::new("python3");
        python.env_clear().envs(self.1.clone()).current_dir(self.0.path()).args(["-c", script]).args(arguments);
        let ended = python.output().unwrap();
        assert!(ended.status.success(), "{}", String::from_utf8_lossy(&ended.stderr));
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
        self.start_with(arguments, &[])
    }

    pub fn start_with(&self, arguments: &str, variables: &[(&str, &str)]) -> Running<'_> {
        let streams = tempfile::tempdir().unwrap();
        let [stdout, stderr] = ["stdout", "stderr"].map(|name| File::create(streams.path().join(name)).unwrap());
        let mut command = Command::new(env!("CARGO_BIN_EXE_launch"));
        command.args(arguments.split_whitespace().map(|argument| argument.replace("FIXTURES", FIXTURES)));
        let child = command
            .env_clear()
            .envs(self.1.clone())
            .envs(variables.to_vec())
            .current_dir(self.0.path())
            .stdout(stdout)
            .stderr(stderr)
            .spawn()
            .unwrap();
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
        // These lines come whenever the machine is slow.
        let stderr = self.stream("stderr").split_inclusive('\n').filter(|line| !line.starts_with(MARK)).collect();
        Ended { code, stdout: self.stream("stdout"), stderr }
    }

    pub fn stream(&self, name: &str) -> String {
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

    pub fn lines(self) -> Vec<Value> {
        self.ok().stdout.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }

    pub fn json(self) -> Value {
        serde_json::from_str(&self.ok().stdout).unwrap()
    }
}
