//! The KV cache as a pool: what a small one costs, and that neither its size nor the batch changes a bit.

mod support;

use std::time::Duration;

use stagger_common::config::Kernels;
use stagger_common::messages::Effort;
use stagger_common::random::Seed;
use stagger_common::{Snapshot, Trajectory, Version};
use stagger_model::{Compute, Decoder, Output, Packed, SharedPrompt, Source};
use stagger_rollout::{Engine, Limits, Request, Sampling};
use support::{GROUP, complete, limits};
use tch::{Device, Kind};

struct Outcome {
    samples: Vec<Trajectory>,
    effort: Effort,
    pauses: u64,
}

fn prompt(id: usize) -> Vec<u32> {
    (0..1 + id * 5 % 23).map(|index| (30 + 7 * index + id) as u32).collect()
}

/// Completions of about 25 tokens, with a long tail.
fn generate(kernels: Kernels, kind: Kind, groups: usize, limits: Limits) -> anyhow::Result<Outcome> {
    generate_with("qwen3", &Vec::from_iter(0..12), kernels, kind, groups, limits)
}

fn source(model: &str) -> Source {
    Source::open(&format!("{}/../tests/fixtures/pytorch/{model}", env!("CARGO_MANIFEST_DIR"))).unwrap()
}

fn generate_with(
    model: &str,
    stops: &[u32],
    kernels: Kernels,
    kind: Kind,
    groups: usize,
    limits: Limits,
) -> anyhow::Result<Outcome> {
    let source = source(model);
    let decoder = Decoder::load(&source, Compute { device: Device::Cpu, kind }, kernels)?;
    let mut engine = Engine::new(decoder, limits);
    let samples = complete(&mut engine, &Vec::from_iter((0..groups).map(prompt)), 3.0, stops)?;
    Ok(Outcome { samples, effort: engine.take_effort(), pauses: engine.pauses() })
}

fn on_cpu(kind: Kind, limits: Limits) -> Outcome {
    generate(Kernels::Auto, kind, 16, limits).unwrap()
}

#[test]
fn a_cache_that_holds_only_the_tokens_written_decodes_every_lane_at_once() {
    let ample = on_cpu(Kind::Float, limits(64, 64 * 4096 + 1000, 4096));
    let lengths = || ample.samples.iter().map(|sample| sample.tokens.len());
    let written = lengths().sum::<usize>() + (0..16).map(|id| prompt(id).len()).sum::<usize>();
    assert!(written < 4096, "the cache is too small for even one lane of the greatest length");

    let exact = on_cpu(Kind::Float, limits(64, written, 4096));
    // All start together, so there are as many steps as the longest has tokens after its first.
    assert_eq!((exact.effort.decode_steps as usize + 1, exact.pauses), (lengths().max().unwrap(), 0));
    assert!(exact.samples == ample.samples);
}

#[test]
fn neither_a_small_cache_nor_the_number_of_lanes_changes_a_bit() {
    for kind in [Kind::Float, Kind::BFloat16] {
        let ample = on_cpu(kind, limits(64, 10_000, 60));
        // The least holds the longest prompt and one completion.
        for cache_rows in [23 + 59, 150, 400] {
            let small = on_cpu(kind, limits(64, cache_rows, 60));
            assert!(small.pauses > 0 && small.samples == ample.samples, "{cache_rows} rows in {kind:?}");
        }
        for lanes in [GROUP, 7, 33] {
            assert!(on_cpu(kind, limits(lanes, 10_000, 60)).samples == ample.samples, "{lanes} lanes in {kind:?}");
        }
    }
}

/// Their steps are queued ahead, so the tokens that end sequences are noticed one step late.
fn check_stops_pauses_and_batches(model: &str) {
    let run = |kernels, limits| generate_with(model, &Vec::from_iter(0..50), kernels, Kind::Float, 2, limits).unwrap();
    let expected = run(Kernels::Portable, limits(8, 1000, 5));
    let (ours, tight) = (run(Kernels::Interpreted, limits(8, 1000, 5)), run(Kernels::Interpreted, limits(8, 22, 5)));
    let lengths = Vec::from_iter(ours.samples.iter().map(|sample| sample.tokens.len()));
    assert!(lengths.contains(&5) && lengths.iter().any(|length| (2..5).contains(length)), "{model}: {lengths:?}");
    assert!(tight.pauses > 0 && tight.samples == ours.samples, "{model}");
    assert_eq!(
        (ours.samples.len(), expected.samples.len(), ours.effort.decode_tokens),
        (8, 8, expected.effort.decode_tokens)
    );
    for (ours, expected) in ours.samples.iter().zip(&expected.samples) {
        assert_eq!((&ours.tokens, &ours.experts), (&expected.tokens, &expected.experts), "{model}");
        assert!(ours.logprobs.iter().zip(&expected.logprobs).all(|(a, b)| (a - b).abs() < 1e-4));
    }
}

#[test]
fn interpreted_dense_kernels_decode_as_portable_ones_do() {
    check_stops_pauses_and_batches("qwen3");
}

#[test]
fn interpreted_kernels_of_linear_attention_decode_as_portable_ones_do() {
    check_stops_pauses_and_batches("families/qwen3.5");
}

#[test]
fn interpreted_kernels_of_experts_decode_as_portable_ones_do() {
    check_stops_pauses_and_batches("families/granite-moe");
}

#[test]
fn an_interpreted_token_has_the_version_that_its_step_was_queued_with() {
    let (source, compute) = (source("qwen3"), Compute { device: Device::Cpu, kind: Kind::Float });
    let decoder = Decoder::load(&source, compute, Kernels::Interpreted).unwrap();
    let zeros = Snapshot::new(Version(1), vec![0; decoder.weights.version_len()]);
    let mut engine = Engine::new(decoder, limits(1, 100, 4));
    let sampling = Sampling { temperature: 1.0, max_tokens: 4, ..Sampling::default() };
    let mut replies = engine.submit(Request::new(prompt(0), 1, sampling, Seed::new(0)));
    // It reads the prompt, and queues a decode step whose token is still on the device.
    engine.step(Duration::ZERO).unwrap();
    engine.swap(&zeros).unwrap();
    while !engine.is_idle() {
        engine.step(Duration::ZERO).unwrap();
    }
    let sample = replies.try_recv().unwrap().remove(0).into_completion(prompt(0).len()).unwrap();
    let uniform = -(source.architecture.vocabulary as f32).ln();
    let is_uniform = Vec::from_iter(sample.logprobs.iter().map(|logprob| (logprob - uniform).abs() < 1e-5));
    assert_eq!((&sample.versions[..], &is_uniform[..]), (&[0, 0, 1, 1][..], &[false, false, true, true][..]));
}

#[test]
fn a_sequence_that_outgrows_the_whole_cache_is_an_error_and_no_endless_wait() {
    let error = generate(Kernels::Auto, Kind::Float, 16, limits(64, 30, 60)).err().unwrap();
    assert!(error.to_string().contains("larger than the whole engine"));
}

/// The sequences are longer than a window and the tokens that are computed again at once.
#[test]
fn windows_states_and_experts_survive_pauses_and_agree_with_a_training_pass() {
    for model in ["gemma3", "mistral", "qwen3.5", "granite-moe"].map(|name| format!("families/{name}")) {
        let run = |kernels, rows| generate_with(&model, &[], kernels, Kind::Float, 2, limits(6, rows, 330)).unwrap();
        let (roomy, tight, portable) = (run(Kernels::Auto, 9000), run(Kernels::Auto, 900), run(Kernels::Portable, 900));
        assert!(roomy.pauses == 0 && tight.pauses > 0, "{model}");
        assert!(roomy.samples == tight.samples, "{model}");
        let (source, compute) = (source(&model), Compute { device: Device::Cpu, kind: Kind::Float });
        let decoder = Decoder::load(&source, compute, Kernels::Auto).unwrap().replaying_experts(true);
        for (index, sample) in [tight, portable].iter().flat_map(|outcome| outcome.samples.iter().enumerate()) {
            assert_eq!(sample.experts_per_token(), source.architecture.experts_per_token());
            let packed = Packed::of(
                &[SharedPrompt { prompt: &prompt(index / GROUP), images: &[], trajectories: vec![sample] }],
                Device::Cpu,
            );
            let trained = Vec::<f32>::try_from(decoder.measure(&packed, Output::LogProbs(3.0))).unwrap();
            assert_eq!(trained.len(), sample.logprobs.len());
            assert!(trained.iter().zip(&sample.logprobs).all(|(a, b)| (a - b).abs() < 1e-4), "{model}");
        }
    }
}

#[test]
fn a_window_holds_no_more_memory_however_long_its_sequence_grows() {
    let shape = stagger_model::CacheShape::new(&source("families/mistral").architecture, 4);
    assert_eq!(shape.bytes(2000, 4, 500), shape.bytes(200_000, 4, 50_000));
    // Four sequences of 500 tokens, with recent rows for 270 of each.
    let outcome = generate_with("families/mistral", &[], Kernels::Auto, Kind::Float, 1, limits(4, 2010, 500)).unwrap();
    assert!(shape.recent_rows(2010, 4, 500) == 4 * 270 && outcome.pauses == 0);
}

#[test]
fn a_teacher_with_other_experts_ignores_those_that_the_sampler_chose() {
    let compute = Compute { device: Device::Cpu, kind: Kind::Float };
    // One takes four experts for a token, and the other six.
    for [sampler, teacher] in [["qwen3-moe", "granite-moe"], ["granite-moe", "qwen3-moe"]] {
        let sampled =
            generate_with(&format!("families/{sampler}"), &[], Kernels::Auto, Kind::Float, 1, limits(4, 100, 9));
        let recorded = sampled.unwrap().samples.remove(0);
        let plain = Trajectory::of_tokens(recorded.tokens.clone());
        let source = source(&format!("families/{teacher}"));
        let decoder = Decoder::load(&source, compute, Kernels::Auto).unwrap();
        let [ours, expected] = [&recorded, &plain].map(|sample| {
            let packed = Packed::of(
                &[SharedPrompt { prompt: &prompt(0), images: &[], trajectories: vec![sample] }],
                Device::Cpu,
            );
            decoder.measure(&packed, Output::LogProbs(1.0))
        });
        assert!(recorded.experts_per_token() > 0 && ours.equal(&expected), "{teacher} after {sampler}");
    }
}
