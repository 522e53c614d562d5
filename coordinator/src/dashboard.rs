//! Copies a run's records to where dashboards look: TensorBoard's event file, and Prometheus's gauges.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Write;
use std::path::Path;
use std::time::SystemTime;

use anyhow::{Context, Result};
use prost::Message;
use serde::Serialize;
use serde_json::Value;
use stagger_common::records::{Evaluation, Record, TENSORBOARD_FOLDER};

/// The fields of TensorFlow's `Event` that scalars need.
#[derive(Message)]
struct Event {
    #[prost(double, tag = "1")]
    wall_time: f64,
    #[prost(uint64, tag = "2")]
    step: u64,
    #[prost(string, tag = "3")]
    file_version: String,
    #[prost(message, tag = "5")]
    summary: Option<Summary>,
}

#[derive(Message)]
struct Summary {
    #[prost(message, repeated, tag = "1")]
    values: Vec<Scalar>,
}

#[derive(Message)]
struct Scalar {
    #[prost(string, tag = "1")]
    tag: String,
    #[prost(float, optional, tag = "2")]
    value: Option<f32>,
}

/// With more, a `data_source` is probably a row's own name.
const MOST_SOURCES: usize = 32;

pub struct Dashboard {
    events: File,
    /// When the run would have begun, had it never paused.
    origin: f64,
}

/// A record's numbers by name, with each named score as `scores/NAME`. What was logged, and each of several sources'
/// reward, are named likewise.
pub fn numbers(record: &impl Serialize) -> BTreeMap<String, f64> {
    let record = serde_json::to_value(record).unwrap_or_default();
    let fields = |object: &Value, prefix: &str| {
        let all = object.as_object().into_iter().flatten();
        all.filter_map(|(name, value)| Some((format!("{prefix}{name}"), value.as_f64()?))).collect::<Vec<_>>()
    };
    let mut sources = fields(&record["rewards_by_source"], "rewards_by_source/");
    if !(2..=MOST_SOURCES).contains(&sources.len()) {
        sources.clear();
    }
    let (scores, logged) = (fields(&record["scores"], "scores/"), fields(&record["logged"], "logged/"));
    [fields(&record, ""), scores, logged, sources].concat().into_iter().collect()
}

impl Dashboard {
    /// The events are written anew from the records, so that a resumed run has each step in them once.
    pub fn new<Step: Record>(run: &Path, elapsed_s: f64) -> Result<Self> {
        let (folder, now) = (run.join(TENSORBOARD_FOLDER), SystemTime::UNIX_EPOCH.elapsed()?);
        if folder.exists() {
            std::fs::remove_dir_all(&folder)?;
        }
        std::fs::create_dir(&folder)?;
        let events = File::create(folder.join(format!("events.out.tfevents.{}.stagger", now.as_secs())))?;
        let mut dashboard = Self { events, origin: now.as_secs_f64() - elapsed_s };
        dashboard.write(Event {
            wall_time: dashboard.origin,
            file_version: "brain.Event:2".into(),
            ..Event::default()
        })?;
        Step::read_all(run)?.iter().try_for_each(|step| dashboard.show("train", step))?;
        let mut scored = Evaluation::read_all(run)?.into_iter().filter(|evaluation| evaluation.prompts > 0);
        scored.try_for_each(|evaluation| dashboard.show("eval", &evaluation))?;
        Ok(dashboard)
    }

    pub fn show(&mut self, section: &str, record: &impl Serialize) -> Result<()> {
        let mut numbers = numbers(record);
        let [step, time_s] = ["step", "time_s"].map(|name| numbers.remove(name).unwrap_or_default());
        for (name, value) in &numbers {
            let (name, labels) = match name.split_once('/') {
                Some(("scores", reward)) => ("score", vec![metrics::Label::new("reward", reward.to_owned())]),
                Some(("logged", name)) => ("logged", vec![metrics::Label::new("name", name.to_owned())]),
                Some((_, source)) => ("source_reward", vec![metrics::Label::new("source", source.to_owned())]),
                None => (&**name, Vec::new()),
            };
            metrics::describe_gauge!(
                format!("stagger_{section}_{name}"),
                format!("The latest `{name}` in the run's records")
            );
            metrics::gauge!(format!("stagger_{section}_{name}"), labels).set(*value);
        }
        let values = numbers
            .into_iter()
            .map(|(name, value)| Scalar { tag: format!("{section}/{name}"), value: Some(value as f32) });
        let summary = Some(Summary { values: values.collect() });
        self.write(Event { wall_time: self.origin + time_s, step: step as u64, summary, ..Event::default() })
    }

    /// As a TFRecord: the length and the bytes, each followed by its masked CRC-32C.
    fn write(&mut self, event: Event) -> Result<()> {
        let checked = |bytes: &[u8]| {
            [bytes, &crc32c::crc32c(bytes).rotate_right(15).wrapping_add(0xa282_ead8).to_le_bytes()].concat()
        };
        let record = [checked(&(event.encoded_len() as u64).to_le_bytes()), checked(&event.encode_to_vec())].concat();
        self.events.write_all(&record).context("cannot write TensorBoard's events")
    }
}
