//! Decode steps over fixed buffers, sampling included, so that a GPU replays each as one CUDA graph.

use std::collections::BTreeMap;

use anyhow::Result;
use tch::{Kind, Tensor};

use super::{Decoder, Draw, Drawn, KvCache, Lane};
use crate::bridge::Graph;
use crate::packing::Spans;

/// A lane's token, position and cache row, the start and length of each of its two spans, and its draw.
const FIELDS: usize = 9;

/// Belongs to one decoder and one cache, whose addresses its graphs hold. Weights may change, but only in place.
pub struct Replay {
    /// Bounds on the length of a prompt, and of a completion.
    longest: [usize; 2],
    buckets: BTreeMap<usize, Bucket>,
}

/// The buffers for one batch size.
struct Bucket {
    /// `[FIELDS, size + 1]` of 32-bit words: all that a step reads from the host, sent in one copy.
    table: Tensor,
    drawn: Tensor,
    graph: Option<Graph>,
}

/// Few enough sizes that capturing them all is quick, with at most a fifth of a large batch spent on padding.
fn padded(lanes: usize) -> usize {
    lanes.next_multiple_of((lanes.next_power_of_two() / 8).max(8))
}

impl Replay {
    /// Nothing without flash attention, since the plain kind reads from the device to find its shapes.
    pub fn new(decoder: &Decoder, longest: [usize; 2]) -> Option<Self> {
        let usable = decoder.compute().has_flash(decoder.architecture.head_size);
        usable.then(|| Self { longest, buckets: BTreeMap::new() })
    }

    /// As [`Decoder::decode`] followed by [`Decoder::sample`].
    pub fn step(
        &mut self,
        decoder: &Decoder,
        cache: &mut KvCache,
        lanes: &[Lane],
        draws: &[Draw],
    ) -> Result<Vec<Drawn>> {
        let (size, device) = (padded(lanes.len()), decoder.compute().device);
        let mut bucket = self.buckets.remove(&size).unwrap_or_else(|| Bucket {
            table: Tensor::empty([FIELDS as i64, size as i64 + 1], (Kind::Int, device)),
            drawn: Tensor::empty([size as i64, 3], (Kind::Float, device)),
            graph: None,
        });
        bucket.table.copy_(&table(lanes, draws, size, cache.spare_row()));
        let work = || bucket.drawn.shallow_clone().copy_(&run(decoder, cache, &bucket.table, self.longest));
        match &bucket.graph {
            Some(graph) => graph.replay()?,
            None if device.is_cuda() => {
                let sibling = self.buckets.values().find_map(|other| other.graph.as_ref());
                bucket.graph = Some(Graph::capture(device, sibling, &work)?);
            }
            None => work(),
        }
        let drawn = Drawn::read(&bucket.drawn.narrow(0, 0, lanes.len() as i64));
        self.buckets.insert(size, bucket);
        Ok(drawn)
    }
}

/// Padding lanes write and read only the cache's spare row. One more of them ends the lists of starts.
fn table(lanes: &[Lane], draws: &[Draw], size: usize, spare: usize) -> Tensor {
    let padding = Lane { token: 0, prompt: spare..spare + 1, own: spare..spare + 1 };
    let filler = std::iter::repeat((&padding, &Draw { temperature: 1.0, uniform: 0.5 }));
    let mut words = vec![0; FIELDS * (size + 1)];
    for (index, (Lane { token, prompt, own }, draw)) in lanes.iter().zip(draws).chain(filler).take(size + 1).enumerate()
    {
        let places = [prompt.len() + own.len() - 1, own.end - 1, prompt.start, prompt.len(), own.start, own.len()];
        let fields = [*token].into_iter().chain(places.map(|place| place as u32));
        for (field, word) in fields.chain([draw.temperature, draw.uniform].map(f32::to_bits)).enumerate() {
            words[field * (size + 1) + index] = word as i32;
        }
    }
    Tensor::from_slice(&words).view([FIELDS as i64, -1])
}

/// Takes everything that varies from `table`, and reads nothing back.
fn run(decoder: &Decoder, cache: &KvCache, table: &Tensor, longest: [usize; 2]) -> Tensor {
    let lanes = table.slice(1, 0, -1, 1);
    let inputs = [0, 1, 2].map(|field| lanes.get(field).to_kind(Kind::Int64));
    let spans = [(3, longest[0]), (5, longest[1])]
        .map(|(field, longest)| Spans::on_device(&table.get(field), lanes.get(field + 1), longest as i64));
    let logits = decoder.decode_rows(cache, inputs.each_ref(), spans.each_ref());
    decoder.ops.sample(&logits, &lanes.narrow(0, 7, 2).view_dtype(Kind::Float).tr())
}

#[cfg(test)]
mod tests {
    use stagger_common::config::{DeviceChoice, Precision};

    use super::*;
    use crate::{Compute, Source, Weights};

    /// All that a GPU does but the capture itself, against the CPU's own kernels.
    #[test]
    fn padded_steps_over_fixed_buffers_draw_what_plain_steps_do() {
        let source = Source::open(concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/fixtures/pytorch/qwen3")).unwrap();
        let compute = Compute::choose(DeviceChoice::Cpu, Precision::Fp32).unwrap();
        let load = || Decoder::new(&source.architecture, Weights::load(&source, compute).unwrap());
        let (plain, portable) = (load(), Decoder { ops: &crate::ops::Portable, ..load() });
        let [mut plain_cache, mut cache] = [&plain, &portable].map(|decoder| {
            let mut cache = decoder.new_cache(200);
            let _ = decoder.prefill(&mut cache, &[(&[9, 1, 40], 197), (&[5], 0)]);
            cache
        });
        let mut replay = Replay { longest: [7, 9], buckets: BTreeMap::new() };
        let lane = |index: usize| Lane {
            token: index as u32,
            prompt: [197..200, 0..1][index % 2].clone(),
            own: 1 + 9 * index..2 + 9 * index,
        };
        let mut lanes: Vec<Lane> = (0..19).map(lane).collect();
        for count in [19, 17, 9, 8, 3, 1] {
            lanes.drain(..lanes.len() - count);
            let draw = |index: usize| Draw {
                temperature: [0.7, 0.0, 1.3][index % 3],
                uniform: (index as f32 + 0.5) / count as f32,
            };
            let draws: Vec<Draw> = (0..count).map(draw).collect();
            let expected = plain.sample(&plain.decode(&mut plain_cache, &lanes), &draws);
            let drawn = replay.step(&portable, &mut cache, &lanes, &draws).unwrap();
            assert_eq!(drawn.len(), count);
            for ((lane, ours), expected) in lanes.iter_mut().zip(drawn).zip(expected) {
                assert!(
                    ours.token == expected.token && (ours.logprob - expected.logprob).abs() < 1e-4,
                    "{ours:?} {expected:?}"
                );
                (lane.token, lane.own.end) = (ours.token, lane.own.end + 1);
            }
        }
        assert_eq!(replay.buckets.into_keys().collect::<Vec<_>>(), [8, 16, 24]);
    }
}
