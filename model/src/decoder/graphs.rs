//! Decode steps over fixed buffers, sampling included, so that a GPU replays each as one CUDA graph.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use anyhow::Result;
use tch::{Kind, Tensor};

use super::infer::{Inputs, longest};
use super::{Decoder, Draw, Drawn, Feed, KvCache};
use crate::bridge::Graph;
use crate::family::spec::LayerSpec;
use crate::ops::{Form, has_grouped_product};
use crate::runtime;

/// Sequences up to this length share a graph. Beyond it, each doubling has its own.
const SHORT: usize = 1024;

/// Belongs to one decoder and one cache, whose addresses its graphs hold. Weights may change, but only in place.
#[derive(Default)]
pub struct Graphs {
    /// By the number of lanes, and the bound on their lengths.
    steps: BTreeMap<(usize, usize), Step>,
    /// The shape of the cache's tables, which move whenever it changes.
    tables: Vec<i64>,
    capture_time: Duration,
}

struct Step {
    inputs: Inputs,
    drawn: Tensor,
    graph: Option<Graph>,
}

/// Few enough sizes that capturing them all is quick, with at most a fifth of a large batch spent on padding.
pub(crate) fn padded(lanes: usize) -> usize {
    lanes.next_multiple_of((lanes.next_power_of_two() / 8).max(8))
}

impl Graphs {
    /// Nothing where a step reads from the device, as libtorch's plain attention and its deterministic writes do.
    pub fn new(decoder: &Decoder) -> Option<Self> {
        let usable = match decoder.form {
            Form::Cuda | Form::Interpreted => true,
            Form::Portable => {
                decoder.compute().has_flash(decoder.architecture.head_size) && !runtime::is_deterministic()
            }
            Form::Cpu => false,
        };
        let is_fused = decoder.form != Form::Portable;
        let stays_on_device = |layer: &LayerSpec| match layer.experts() {
            Some(spec) => {
                let is_grouped =
                    |[_, outputs, inputs]: [i64; 3]| has_grouped_product(decoder.compute(), [outputs, inputs]);
                is_fused
                    && is_grouped(spec.gate_up.shape)
                    && is_grouped(spec.down.shape)
                    && !runtime::is_deterministic()
            }
            None => layer.linear_attention().is_none() || !runtime::is_deterministic(),
        };
        (usable && decoder.architecture.specs().all(stays_on_device)).then(Self::default)
    }

    /// The time since the last call that went into making graphs, and not into steps.
    pub fn take_capture_time(&mut self) -> Duration {
        std::mem::take(&mut self.capture_time)
    }

    /// As [`Decoder::feed`] followed by [`Decoder::sample`].
    pub fn step(
        &mut self,
        decoder: &Decoder,
        cache: &mut KvCache,
        feeds: &[Feed],
        draws: &[Draw],
    ) -> Result<Vec<Drawn>> {
        if self.tables != cache.tables.size() {
            self.steps.clear();
            self.tables = cache.tables.size();
        }
        let device = decoder.compute().device;
        let lanes = padded(feeds.len()).max(crate::ops::cuda::fewest_rows(device) as usize);
        let longest = longest(feeds);
        // The portable attention copies out all the rows that it is told of.
        let grain = if decoder.form == Form::Portable {
            (longest.next_power_of_two() / 8).max(256)
        } else {
            longest.next_power_of_two().max(SHORT)
        };
        let longest = longest.next_multiple_of(grain).min(self.tables[1] as usize);
        let inputs = Inputs::new(cache, feeds, draws, lanes);
        let mut step = self.steps.remove(&(lanes, longest)).unwrap_or_else(|| Step {
            inputs: Inputs(inputs.0.empty_like()),
            drawn: Tensor::empty([lanes as i64, 3], (Kind::Float, device)),
            graph: None,
        });
        step.inputs.0.copy_(&inputs.0);
        let work = || {
            let logits = decoder.logits(&decoder.step(cache, &step.inputs, longest, Vec::new()), None);
            step.drawn.shallow_clone().copy_(&decoder.ops.sample(&logits, &step.inputs.draws()));
        };
        match &step.graph {
            Some(graph) => graph.replay()?,
            None if device.is_cuda() => {
                let sibling = self.steps.values().find_map(|other| other.graph.as_ref());
                let start = Instant::now();
                let graph = step.graph.insert(Graph::capture(device, sibling, &work)?);
                self.capture_time += start.elapsed();
                graph.replay()?;
            }
            None => work(),
        }
        let drawn = Drawn::read(&step.drawn.narrow(0, 0, feeds.len() as i64));
        self.steps.insert((lanes, longest), step);
        Ok(drawn)
    }
}
