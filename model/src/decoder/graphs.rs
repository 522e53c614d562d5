//! Decode steps over fixed buffers, sampling included, so that a GPU replays each as one CUDA graph.
//!
//! A step is only queued. The next can be queued before its tokens have reached the host, and takes them from the device.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use anyhow::Result;
use serde::{Deserialize, Serialize};
use tch::{Kind, Tensor};

use super::infer::{Inputs, longest};
use super::{Decoder, Draw, Drawn, Feed, KvCache};
use crate::device::{Arriving, Graph};
use crate::ops::Form;
use crate::ops::packing::indices;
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
    /// `[lanes, 3]`: what the last step drew.
    last_drawn: Option<Tensor>,
    capture_time: Duration,
}

struct Step {
    inputs: Inputs,
    drawn: Tensor,
    graph: Graph,
}

/// The lane `to` is fed the token that the lane `from` drew in the step before, whatever its own [`Feed`] says.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Carried {
    pub from: usize,
    pub to: usize,
}

/// The tokens of a step that has been queued.
pub struct Drawing(Arriving);

impl Drawing {
    /// Waits for that step, and for none after it.
    pub fn wait(self) -> Vec<Drawn> {
        Drawn::all(&self.0.wait())
    }
}

/// Few enough sizes that capturing them all is quick, with at most a fifth of a large batch spent on padding.
pub(crate) fn padded(lanes: usize) -> usize {
    lanes.next_multiple_of((lanes.next_power_of_two() / 8).max(8))
}

impl Graphs {
    /// Nothing where a step reads from the device, as libtorch's plain attention, its loop over experts and its
    /// deterministic writes do.
    pub fn new(decoder: &Decoder) -> Option<Self> {
        let usable = match decoder.form {
            Form::Cuda | Form::Interpreted => true,
            Form::Portable => {
                decoder.compute().has_flash(decoder.architecture.head_size)
                    && decoder.architecture.experts_per_token() == 0
                    && !runtime::is_deterministic()
            }
            Form::Cpu => false,
        };
        usable.then(Self::default)
    }

    /// The time since the last call that went into making graphs, and not into steps.
    pub fn take_capture_time(&mut self) -> Duration {
        std::mem::take(&mut self.capture_time)
    }

    /// Queues what [`Decoder::feed`] and then [`Decoder::sample`] do.
    pub fn start(
        &mut self,
        decoder: &Decoder,
        cache: &KvCache,
        feeds: &[Feed],
        draws: &[Draw],
        carried: &[Carried],
    ) -> Result<Drawing> {
        if self.tables != cache.tables.size() {
            self.steps.clear();
            self.tables = cache.tables.size();
        }
        let lanes = padded(feeds.len()).max(crate::ops::cuda::fewest_rows() as usize);
        let longest = longest(feeds);
        // The portable attention copies out all the rows that it is told of.
        let grain = if decoder.form == Form::Portable {
            (longest.next_power_of_two() / 8).max(256)
        } else {
            longest.next_power_of_two().max(SHORT)
        };
        let longest = longest.next_multiple_of(grain).min(self.tables[1] as usize);
        if !self.steps.contains_key(&(lanes, longest)) {
            let step = self.capture(decoder, cache, lanes, longest)?;
            self.steps.insert((lanes, longest), step);
        }

        let Step { inputs, drawn, graph } = &self.steps[&(lanes, longest)];
        inputs.0.shallow_clone().copy_(&Inputs::new(cache, feeds, draws, lanes).0);
        if !carried.is_empty() {
            carry(self.last_drawn.as_ref().expect("a step came before"), &inputs.tokens(), carried);
        }
        graph.replay()?;
        self.last_drawn = Some(drawn.shallow_clone());
        Ok(Drawing(Arriving::start(&drawn.narrow(0, 0, feeds.len() as i64))))
    }

    fn capture(&mut self, decoder: &Decoder, cache: &KvCache, lanes: usize, longest: usize) -> Result<Step> {
        let (start, device) = (Instant::now(), decoder.compute().device);
        // A capture runs the step too, and a recurrent state must take each token only once. So all its lanes are padding.
        let inputs = Inputs::new(cache, &[], &[], lanes);
        let drawn = Tensor::empty([lanes as i64, 3], (Kind::Float, device));
        let graph = Graph::capture(device, self.steps.values().next().map(|other| &other.graph), &|| {
            let logits = decoder.logits(&decoder.step(cache, &inputs, longest, None), None);
            drawn.shallow_clone().copy_(&decoder.ops.sample(&logits, &inputs.draws()));
        })?;
        self.capture_time += start.elapsed();
        Ok(Step { inputs, drawn, graph })
    }
}

fn carry(drawn: &Tensor, tokens: &Tensor, carried: &[Carried]) {
    // Choosing among both is a gather. A deterministic libtorch would wait for the device in a scatter.
    let both = Tensor::cat(&[tokens, &drawn.select(1, 0).to_kind(Kind::Int64)], 0);
    let lanes = tokens.numel();
    let mut sources = Vec::from_iter(0..lanes);
    carried.iter().for_each(|Carried { from, to }| sources[*to] = lanes + from);
    tokens.shallow_clone().copy_(&both.index_select(0, &indices(sources, tokens.device())));
}
