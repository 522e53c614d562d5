//! Conversations through the prefix cache, on real models with every kind of layer.

use std::time::Duration;

use stagger_common::config::Kernels;
use stagger_common::random::Seed;
use stagger_common::{Snapshot, Trajectory, Version};
use stagger_model::{Compute, Decoder, Output, Packed, SharedPrompt, Source};
use stagger_rollout::{Engine, Limits, Reply, Request, Sampling};
use tch::{Device, Kind};

const MODELS: [&str; 4] = ["qwen3", "families/gemma3", "families/qwen3.5", "families/granite-moe"];
const SYSTEM: usize = 150;

fn decoder(model: &str, kind: Kind) -> Decoder {
    let source = Source::open(&format!("{}/../tests/fixtures/pytorch/{model}", env!("CARGO_MANIFEST_DIR"))).unwrap();
    Decoder::load(&source, Compute { device: Device::Cpu, kind }, Kernels::Auto).unwrap()
}

fn roomy() -> Limits {
    let (cache_rows, longest_sample, step_tokens, prefix_rows) = (9000, 100, 512, 9000);
    Limits {
        lanes: 8,
        cache_rows,
        longest_sample,
        episodes: None,
        step_tokens,
        prefix_rows,
        exact: true,
        alone: false,
        graphs: true,
    }
}

fn text(seed: u64, length: usize) -> Vec<u32> {
    (0..length).map(|at| 3 + Seed::new(seed).bits(at as u64) as u32 % 200).collect()
}

fn ask(engine: &mut Engine, requests: &[Request]) -> Vec<Reply> {
    let pending = Vec::from_iter(requests.iter().map(|request| engine.submit(request.clone())));
    while !engine.is_idle() {
        engine.step(Duration::ZERO).unwrap();
    }
    pending.into_iter().map(|mut replies| replies.try_recv().unwrap().remove(0)).collect()
}

fn opening(index: u64) -> Request {
    let sampling = Sampling { temperature: 2.0, max_tokens: 9 + index as usize, ..Sampling::default() };
    Request::new([text(0, SYSTEM), text(1 + index / 2, 7)].concat(), 1, sampling, Seed::new(index))
}

/// Six conversations of three turns, which share a system prompt, and in pairs their question. Gives each turn's prompt
/// and reply.
fn converse(engine: &mut Engine) -> Vec<(Vec<u32>, Reply)> {
    let mut requests = Vec::from_iter((0..6).map(opening));
    let mut turns = Vec::new();
    for turn in 0..3 {
        for (reply, request) in ask(engine, &requests).into_iter().zip(&mut requests) {
            turns.push((request.prompt.clone(), reply.clone()));
            request.sampled.push(request.prompt.len()..request.prompt.len() + reply.tokens.len());
            request.prompt.extend([reply.ids(), text(9 + turn, 40)].concat());
        }
    }
    turns
}

#[test]
fn no_bit_depends_on_whether_the_prefix_cache_is_on_off_or_overflowing_or_on_the_chunks() {
    for (model, kind) in MODELS.into_iter().flat_map(|model| [(model, Kind::Float), (model, Kind::BFloat16)]) {
        let run = |limits: Limits| {
            let mut engine = Engine::new(decoder(model, kind), limits);
            let drawn =
                |(_, reply): (_, Reply)| (Vec::from_iter(reply.tokens.iter().map(|own| own.drawn)), reply.experts);
            (Vec::from_iter(converse(&mut engine).into_iter().map(drawn)), engine.take_effort().cached_tokens)
        };
        let (expected, most_hits) = run(roomy());
        for (limits, hits) in [
            (Limits { prefix_rows: 0, ..roomy() }, 0..1),
            (Limits { prefix_rows: 200, step_tokens: 37, ..roomy() }, 1..most_hits),
            (Limits { cache_rows: 330, lanes: 3, ..roomy() }, 1..most_hits),
        ] {
            let (ours, own_hits) = run(limits.clone());
            assert!(
                ours == expected && hits.contains(&own_hits),
                "{model} in {kind:?}: {own_hits} hits with {limits:?}"
            );
        }
    }
}

#[test]
fn a_turn_computes_only_what_is_new_and_agrees_with_a_training_pass_even_if_it_was_paused() {
    for model in MODELS {
        for cache_rows in [9000, 330] {
            let mut engine = Engine::new(decoder(model, Kind::Float), Limits { exact: false, cache_rows, ..roomy() });
            let (turns, learner) = (converse(&mut engine), decoder(model, Kind::Float).replaying_experts(true));
            for (index, (prompt, reply)) in turns.into_iter().enumerate() {
                // The last turn's last token was never fed.
                assert!(cache_rows < 9000 || index < 6 || reply.cached == prompt.len() - 41, "turn {index} of {model}");
                let sample: Trajectory = reply.into_completion(prompt.len()).unwrap();
                let packed = Packed::of(
                    &[SharedPrompt { prompt: &prompt, images: &[], trajectories: vec![&sample] }],
                    Device::Cpu,
                );
                let trained = Vec::<f32>::try_from(learner.measure(&packed, Output::LogProbs(2.0))).unwrap();
                assert!(
                    trained.iter().zip(&sample.logprobs).all(|(a, b)| (a - b).abs() < 1e-4),
                    "turn {index} of {model}"
                );
            }
            assert_eq!(engine.pauses() > 0, cache_rows < 9000, "{model}");
        }
    }
}

#[test]
fn a_new_sequence_takes_no_row_of_older_weights() {
    let decoder = decoder("qwen3", Kind::Float);
    let zeros = Snapshot::new(Version(1), vec![0; decoder.weights.version_len()]);
    let mut engine = Engine::new(decoder, roomy());
    let mut cached = |swaps: bool| {
        swaps.then(|| engine.swap(&zeros).unwrap());
        ask(&mut engine, &[opening(0)])[0].cached
    };
    assert_eq!([false, false, true, false].map(&mut cached), [0, SYSTEM + 6, 0, SYSTEM + 6]);
}

#[test]
fn where_groups_go_alone_a_window_s_chunks_do_not_depend_on_the_lanes() {
    let [few, many] = [1, 8].map(|lanes| {
        let limits = Limits { lanes, prefix_rows: 0, exact: false, alone: true, ..roomy() };
        let mut engine = Engine::new(decoder("families/mistral", Kind::Float), limits);
        let _pending = engine.submit(Request { prompt: text(0, 400), ..opening(0) });
        engine.step(Duration::ZERO).unwrap();
        engine.take_effort().prefill_tokens
    });
    assert_eq!(few, many);
}

#[test]
fn a_first_token_is_as_old_as_the_weights_that_began_to_read_its_prompt() {
    let decoder = decoder("qwen3", Kind::Float);
    let zeros = Snapshot::new(Version(1), vec![0; decoder.weights.version_len()]);
    let mut engine = Engine::new(decoder, Limits { step_tokens: 50, ..roomy() });
    let mut pending = engine.submit(opening(0));
    engine.step(Duration::ZERO).unwrap();
    engine.swap(&zeros).unwrap();
    ask(&mut engine, &[]);
    let tokens = pending.try_recv().unwrap().remove(0).tokens;
    assert_eq!([tokens[0].version, tokens[1].version], [Version(0), Version(1)]);
}
