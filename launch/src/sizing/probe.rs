//! Measures GPUs' free memory and checks the fused kernels, in a child process. A bad launch poisons a CUDA context,
//! and merely asking for the free memory makes one, which would hold memory for as long as the launcher lives.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::io::{BufRead, BufReader, Seek};
use std::process::Stdio;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};
use stagger_common::config::{Kernels, Precision};
use stagger_common::pulse;
use stagger_model::runtime::Fallback;
use stagger_model::{Architecture, Compute, Uses, check_kernels, runtime};
use tch::{Device, Kind};

use crate::console::{output, signals};

/// A kernel that never ends counts as a failed one.
const DEADLINE: Duration = Duration::from_secs(300);

#[derive(Serialize, Deserialize)]
pub struct Probe {
    /// With none, the kernels are checked on the CPU.
    pub gpus: Vec<usize>,
    /// Each model's `config.json`. With none, only the memory is measured.
    pub models: Vec<String>,
    pub precisions: Vec<Precision>,
    pub uses: Uses,
    pub kernels: Kernels,
    pub deterministic: bool,
}

/// The child prints each as it happens, so that even a crash can be laid at a check's door.
#[derive(Serialize, Deserialize)]
enum Event {
    FreeBytes(u64),
    Began(String, Fallback),
    Passed,
    Failed(String),
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Findings {
    /// For each of the GPUs.
    pub free_bytes: Vec<u64>,
    pub passed: Vec<String>,
    /// The first check that failed, and how.
    pub problem: Option<String>,
    pub fallback: Option<Fallback>,
}

impl Probe {
    /// A process asks each question once. A GPU's free memory is what it had when it was first asked about, since what
    /// this process has taken since then is its own to use again.
    pub fn run(&self) -> Result<Findings> {
        thread_local! {
            static ANSWERS: RefCell<BTreeMap<String, Findings>> = RefCell::default();
            static FREE_BYTES: RefCell<BTreeMap<usize, u64>> = RefCell::default();
        }
        let request = serde_json::to_string(self)?;
        let known = ANSWERS.with_borrow(|answers| answers.get(&request).cloned());
        let mut findings = known.map_or_else(|| self.ask(&request), Ok)?;
        for (gpu, bytes) in self.gpus.iter().zip(&mut findings.free_bytes) {
            *bytes = FREE_BYTES.with_borrow_mut(|first| *first.entry(*gpu).or_insert(*bytes));
        }
        ANSWERS.with_borrow_mut(|answers| answers.insert(request, findings.clone()));
        Ok(findings)
    }

    fn ask(&self, request: &str) -> Result<Findings> {
        let [mut events, mut errors] = [tempfile::tempfile()?, tempfile::tempfile()?];
        let mut command = signals::this_program()?;
        command.args(["probe", request]).stdin(Stdio::null());
        let mut child = command.stdout(events.try_clone()?).stderr(errors.try_clone()?).spawn()?;
        let start = Instant::now();
        while child.try_wait()?.is_none() {
            if start.elapsed() > DEADLINE {
                child.kill()?;
            }
            pulse::beat();
            std::thread::sleep(Duration::from_millis(10));
        }
        let status = child.wait()?;
        events.rewind()?;
        errors.rewind()?;
        let last_words = BufReader::new(errors).lines().map_while(Result::ok).last().unwrap_or_default();
        let crash = (!status.success()).then(|| format!("its process ended ({status}) {last_words}").trim().to_owned());
        let findings = Findings::read(&std::io::read_to_string(events)?, crash);
        if findings.free_bytes.len() < self.gpus.len() {
            return Err(anyhow::anyhow!(last_words)).context("cannot measure the free memory of a GPU");
        }
        Ok(findings)
    }

    /// The child's part.
    pub fn answer(request: &str) -> Result<()> {
        let probe: Self = serde_json::from_str(request)?;
        runtime::start(1, probe.deterministic);
        for gpu in &probe.gpus {
            tell(Event::FreeBytes(runtime::gpu_free_bytes(*gpu)?))?;
        }
        probe.check().or_else(|error| tell(Event::Failed(format!("{error:#}"))))
    }

    fn check(&self) -> Result<()> {
        // One GPU stands for its like.
        let mut gpus = self.gpus.clone();
        gpus.dedup_by_key(|gpu| runtime::gpu_bytes(*gpu));
        let devices = if gpus.is_empty() { vec![Device::Cpu] } else { gpus.into_iter().map(Device::Cuda).collect() };
        let mut checks = Vec::new();
        for model in &self.models {
            let architecture = Architecture::from_json(model.as_bytes())?;
            for (&device, &precision) in devices.iter().flat_map(|one| std::iter::repeat(one).zip(&self.precisions)) {
                let compute = Compute { device, kind: Kind::Float }.with(precision);
                checks.extend(check_kernels(self.kernels, &architecture, self.uses, compute)?);
            }
        }
        // The first failure ends the checks, so those that a run can do without come last.
        checks.sort_by_key(|check| check.fallback);
        for check in checks {
            tell(Event::Began(check.name.into(), check.fallback))?;
            check.run()?;
            tell(Event::Passed)?;
        }
        Ok(())
    }
}

fn tell(event: Event) -> Result<()> {
    output::line(serde_json::to_string(&event)?)
}

impl Findings {
    fn read(events: &str, crash: Option<String>) -> Self {
        let mut findings = Self::default();
        let mut under_way = None;
        let mut failure = None;
        // A library may print lines of its own.
        for event in events.lines().filter_map(|line| serde_json::from_str(line).ok()) {
            match event {
                Event::FreeBytes(bytes) => findings.free_bytes.push(bytes),
                Event::Began(name, fallback) => under_way = Some((name, fallback)),
                Event::Passed => findings
                    .passed
                    .extend(under_way.take().map(|(name, _)| name).filter(|name| !findings.passed.contains(name))),
                Event::Failed(cause) => failure = Some(cause),
            }
        }
        if let Some(cause) = failure.or(crash) {
            let (name, fallback) = under_way.unzip();
            let what = name.map(|name| format!("the check of the fused kernels for {name} failed: "));
            findings.problem = Some(what.unwrap_or_default() + &cause);
            findings.fallback = fallback.or(Some(Fallback::PortableKernels));
        }
        findings
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mismatch_or_a_crash_is_laid_at_the_check_that_was_under_way() {
        let events = r#"{"FreeBytes": 7}
            {"Began": ["norm", "PortableKernels"]}
            noise
            "Passed"
            {"Began": ["long sequences", "FlashAttention"]}
        "#;
        let found = |more: &str, crash: Option<&str>| Findings::read(&format!("{events}{more}"), crash.map(Into::into));
        let failed = |cause| Findings {
            free_bytes: vec![7],
            passed: vec!["norm".into()],
            problem: Some(format!("the check of the fused kernels for long sequences failed: {cause}")),
            fallback: Some(Fallback::FlashAttention),
        };
        assert_eq!(found("", Some("signal 11")), failed("signal 11"));
        assert_eq!(found("{\"Failed\":\"it differs\"}", Some("signal 6")), failed("it differs"));
        assert_eq!(found("\"Passed\"", None).problem, None);
    }
}
