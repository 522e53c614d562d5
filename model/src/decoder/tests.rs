//! What a pass asks of a GPU, counted on a CPU, and decode steps over a graph's fixed buffers.

use anyhow::Result;
use stagger_common::Config;
use stagger_common::config::Kernels;
use tch::{Device, Kind};

use super::*;
use crate::ops::cuda::{Backend, Fused, Launch, Variant};
use crate::{Continuations, Packed, Source, trace};

fn source(family: &str) -> Source {
    Source::open(&format!("{}/../tests/fixtures/pytorch/{family}", env!("CARGO_MANIFEST_DIR"))).unwrap()
}

/// Takes each launch that has a compiled variant, and runs nothing.
struct Idle;

impl Backend for Idle {
    fn run(&self, _: &Launch, variant: &Variant) -> Result<()> {
        assert!(variant.ptx().contains(&format!(".entry {}(", variant.kernel)));
        Ok(())
    }
}

/// The calls of `work` with a bf16 Qwen2 on the GPU's kernels, and how many more it makes with one more block.
fn calls_and_growth(work: impl Fn(&Decoder) -> Vec<String>) -> (Vec<String>, usize) {
    let [fewer, more] = [1, 2].map(|layers| {
        let (mut source, compute) = (source("qwen2"), Compute { device: Device::Cpu, kind: Kind::BFloat16 });
        let weights = Weights::to_train(&source, &Config::default(), compute, 1).unwrap();
        source.architecture.layers = layers;
        let mut decoder = Decoder { ops: &Fused(Idle), ..Decoder::new(&source.architecture, weights) };
        decoder.weights.blocks.truncate(layers);
        work(&decoder)
    });
    (more.clone(), more.len() - fewer.len())
}

fn waits(calls: &[String]) -> usize {
    calls.iter().filter(|call| *call == trace::WAIT).count()
}

#[test]
fn a_decode_step_launches_ten_kernels_for_a_block_and_waits_once() {
    let (calls, for_a_block) = calls_and_growth(|decoder| {
        let mut cache = decoder.new_cache(10);
        cache.reserve_tables(1, 10);
        let feed = Feed { token: 1, position: 3, table: 0, row: 3 };
        let draw = Draw { temperature: 1.0, uniform: 0.5 };
        trace::calls(|| drop(Graphs::default().step(decoder, &mut cache, &[feed], &[draw]).unwrap()))
    });
    assert_eq!((for_a_block, waits(&calls)), (10, 1), "{calls:?}");
}

#[test]
fn training_launches_thirty_one_kernels_for_a_block_and_never_waits() {
    let (calls, for_a_block) = calls_and_growth(|decoder| {
        let group = Continuations { prompt: &[1, 2, 3], completions: vec![&[4, 5, 6], &[7, 8]] };
        let packed = Packed::new(&[group], Device::Cpu);
        trace::calls(|| {
            let (log_probs, tape) = decoder.forward(&packed, Output::LogProbs(1.0), true);
            decoder.backward(tape, &log_probs, |_| Ok(())).unwrap();
        })
    });
    assert_eq!((for_a_block, waits(&calls)), (31, 0), "{calls:?}");
}

#[test]
fn a_trace_sees_casts_and_reads_but_no_views() {
    let x = Tensor::ones([2, 3], (Kind::Float, Device::Cpu));
    let calls = trace::calls(|| {
        let _ = x.narrow(0, 0, 1).to_kind(Kind::Float).to_kind(Kind::BFloat16).double_value(&[0, 0]);
    });
    assert!(calls[0] == "_to_copy" && waits(&calls) == 1, "{calls:?}");
}

/// All that a GPU does but the capture itself, against the CPU's own kernels.
#[test]
fn padded_steps_over_fixed_buffers_draw_what_plain_steps_do() {
    let (source, compute) = (source("qwen3"), Compute { device: Device::Cpu, kind: Kind::Float });
    for kernels in [Kernels::Portable, Kernels::Interpreted] {
        let prompts = [Prefill { tokens: &[9, 1, 40], rows: &[199, 120, 150] }, Prefill { tokens: &[5], rows: &[198] }];
        let [(plain, mut plain_cache), (decoder, mut cache)] = [Kernels::Auto, kernels].map(|kernels| {
            let weights = Weights::load(&source, compute).unwrap();
            let decoder = Decoder::with_kernels(&source.architecture, weights, kernels).unwrap();
            let mut cache = decoder.new_cache(200);
            let _ = decoder.prefill_rows(&mut cache, &prompts);
            cache.reserve_tables(11, 4);
            decoder.set_tables(&mut cache, &Vec::from_iter((0..11).map(|table| (table, prompts[table % 2].rows))));
            (decoder, cache)
        });
        let feed = |table: usize| Feed { token: table as u32, position: prompts[table % 2].rows.len(), table, row: 0 };
        let mut feeds: Vec<Feed> = (0..11).map(feed).collect();
        let (mut graphs, mut free_rows) = (Graphs::default(), 0..);
        for (step, count) in [11, 9, 8, 1].into_iter().enumerate() {
            feeds.drain(..feeds.len() - count);
            feeds.iter_mut().for_each(|feed| feed.row = free_rows.next().unwrap());
            [&mut plain_cache, &mut cache].into_iter().for_each(|cache| cache.reserve_tables(11, 4 + step));
            let draw = |index: usize| Draw {
                temperature: [0.7, 0.0, 1.3][index % 3],
                uniform: (index as f32 + 0.5) / count as f32,
            };
            let draws: Vec<Draw> = (0..count).map(draw).collect();
            let expected = plain.sample(&plain.feed(&mut plain_cache, &feeds), &draws);
            let drawn = graphs.step(&decoder, &mut cache, &feeds, &draws).unwrap();
            assert_eq!(drawn.len(), count);
            for ((feed, ours), expected) in feeds.iter_mut().zip(drawn).zip(expected) {
                let agree = ours.token == expected.token && (ours.logprob - expected.logprob).abs() < 1e-4;
                assert!(agree, "{kernels}: {ours:?} against {expected:?}");
                (feed.token, feed.position) = (ours.token, feed.position + 1);
            }
        }
    }
}
