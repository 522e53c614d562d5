//! The engine and the server, on small models with random weights.

mod support;

use std::collections::BTreeSet;
use std::sync::Arc;

use stagger_common::config::Kernels;
use stagger_common::{Config, Group, Lease, Order, Report, Slot, Snapshot, Task, Trajectory, Version};
use stagger_model::{Chunk, Compute, Decoder, Output, Packed, Publisher, SharedPrompt, Source};
use stagger_rollout::{Engine, Limits, Origin, Server, Setup};
use stagger_task::Tokenizer;
use support::{complete, limits};
use tch::{Device, Kind};

const CPU: Compute = Compute { device: Device::Cpu, kind: Kind::Float };
const PROMPT: [u32; 4] = [9, 1, 40, 7];

fn source() -> Source {
    Source::open(concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/fixtures/pytorch/qwen3")).unwrap()
}

/// The fixture, with its weights scaled so that each version is very different.
fn decoder(version: u64) -> Decoder {
    let decoder = Decoder::load(&source(), CPU, Kernels::Auto).unwrap();
    decoder.weights.trained.kept().iter_mut().for_each(|bucket| drop(bucket.g_mul_scalar_(1.0 - 0.2 * version as f64)));
    decoder
}

fn snapshot(version: u64) -> Arc<Snapshot> {
    let published = Publisher::new(&decoder(version).weights.trained, CPU.kind).publish(Version(version));
    Arc::new(Snapshot::new(Version(version), published.bytes().to_vec()))
}

fn generate(limits: Limits, temperature: f64, groups: usize) -> Vec<Trajectory> {
    let tokenizer = Tokenizer::new(&source().files).unwrap();
    let prompts = vec![PROMPT.to_vec(); groups];
    complete(&mut Engine::new(decoder(0), limits), &prompts, temperature, tokenizer.stop_ids()).unwrap()
}

fn roomy() -> Limits {
    limits(24, 10_000, 40)
}

fn largest_gap(decoder: &Decoder, samples: &[Trajectory], temperature: f64) -> f32 {
    let group = SharedPrompt { prompt: &PROMPT, images: &[], trajectories: samples.iter().collect() };
    let learner =
        Vec::<f32>::try_from(decoder.measure(&Packed::of(&[group], Device::Cpu), Output::LogProbs(temperature)))
            .unwrap();
    let sampler: Vec<f32> = samples.iter().flat_map(|sample| sample.logprobs.clone()).collect();
    assert_eq!(learner.len(), sampler.len());
    learner.iter().zip(sampler).map(|(a, b)| (a - b).abs()).fold(0.0, f32::max)
}

#[test]
fn the_learner_finds_the_sampler_s_probabilities_for_any_ids_at_any_temperature() {
    let tokenizer = Tokenizer::new(&source().files).unwrap();
    for temperature in [0.6, 1.0, 1.5] {
        let samples = generate(roomy(), temperature, 12);
        assert!(largest_gap(&decoder(0), &samples, temperature) < 1e-4);
        // Among them are ids that the tokenizer lacks, and sequences that would not survive a trip through text.
        assert!(samples.iter().any(|sample| sample.tokens.iter().any(|id| *id >= 272)));
        assert!(samples.iter().any(|sample| tokenizer.decode(&sample.tokens).contains('\u{fffd}')));
    }
}

#[test]
fn every_stop_id_ends_a_completion_and_is_kept() {
    let mut endings = BTreeSet::new();
    for sample in generate(roomy(), 1.5, 60) {
        let stop = sample.tokens.iter().position(|id| [1, 2].contains(id));
        assert_eq!((sample.tokens.len(), sample.truncated), (stop.map_or(40, |at| at + 1), stop.is_none()));
        endings.insert(stop.map(|at| sample.tokens[at]));
    }
    assert_eq!(endings, [None, Some(1), Some(2)].into());
}

#[test]
fn a_full_cache_makes_requests_wait_and_changes_no_token() {
    let tokens =
        |limits| generate(limits, 1.0, 6).into_iter().map(|sample| sample.into_content().tokens).collect::<Vec<_>>();
    assert_eq!(tokens(Limits { cache_rows: 4 + 4 * 40, ..roomy() }), tokens(roomy()));
}

#[test]
fn greedy_decoding_is_finite_and_the_same_in_every_lane() {
    let samples = generate(roomy(), 0.0, 2);
    assert!(samples.iter().all(|sample| sample.tokens == samples[0].tokens && sample.entropy.is_finite()));
    assert!(largest_gap(&decoder(0), &samples, 1.0) < 1e-4);
}

#[test]
fn broken_weights_are_an_error_and_logits_carry_no_gradient_on_any_thread() {
    let work = || {
        let decoder = decoder(0);
        let mut cache = decoder.new_cache(4, 4);
        cache.reserve_tables(1, 4);
        let prompt = Chunk { table: 0, position: 0, tokens: &PROMPT, rows: &[0, 1, 2, 3] };
        assert!(!decoder.extend(&mut cache, &[prompt]).unwrap().requires_grad());
        let mut engine = Engine::new(decoder, roomy());
        engine.swap(&Snapshot::new(Version(3), vec![0xff; snapshot(0).bytes().len()])).unwrap();
        complete(&mut engine, &[PROMPT.into()], 1.0, &[1]).unwrap_err().to_string()
    };
    assert!(std::thread::spawn(work).join().unwrap().contains("version 3 give logits that are not finite"));
}

/// A server, and a learner that answers its fetches at once.
struct Harness {
    server: Server,
    latest: u64,
}

impl Harness {
    fn new(seed: u64) -> Self {
        let config = Config { seed, max_new_tokens: 32, ..Config::default() };
        let (setup, source) = (Setup { config, compute: CPU, team: None }, source());
        let mut harness =
            Self { server: Server::new(setup, &source.files, Origin::Stored(&source), 0).unwrap(), latest: 0 };
        harness.publish(0);
        harness
    }

    fn publish(&mut self, version: u64) {
        self.latest = version;
        self.server.receive(Order::Latest(Version(version)));
    }

    fn lease(&mut self, slot: u64, version: u64, pinned: bool) {
        let (task, version) = (Task::Train { slot: Slot(slot), attempt: 0 }, Version(version));
        self.server.receive(Order::Lease(Lease {
            images: Vec::new(),
            task,
            prompt: PROMPT.into(),
            answer: "1".into(),
            row: String::new(),
            version,
            pinned,
        }));
    }

    fn turns(&mut self, count: usize) -> Vec<Group> {
        let mut groups = Vec::new();
        for _ in 0..count {
            for report in self.server.turn().unwrap() {
                match report {
                    Report::Fetch(v) => {
                        self.server.receive(Order::Weights(Some(snapshot(v.map_or(self.latest, |v| v.0)))))
                    }
                    Report::Group(group) => groups.push(group),
                    Report::Status(_) => {}
                }
            }
        }
        groups
    }
}

#[test]
fn samples_depend_on_the_seed_and_the_slot_but_not_on_the_server() {
    let sample = |seed, slot| {
        let mut harness = Harness::new(seed);
        harness.lease(slot, 0, false);
        harness.turns(40).remove(0).samples.into_iter().map(|sample| sample.into_content().tokens).collect::<Vec<_>>()
    };
    assert_eq!(sample(1, 0), sample(1, 0));
    assert_eq!([sample(1, 0), sample(1, 1), sample(2, 0)].concat().iter().collect::<BTreeSet<_>>().len(), 24);
}

#[test]
fn a_swap_labels_each_token_and_later_groups_see_nothing_of_the_old_weights() {
    let mut harness = Harness::new(0);
    harness.lease(0, 0, false);
    harness.turns(10);
    harness.publish(1);
    harness.lease(1, 1, false);
    let groups = harness.turns(50);
    assert_eq!(
        groups.iter().map(Group::versions).collect::<Vec<_>>(),
        [(Version(0), Version(1)), (Version(1), Version(1))]
    );
    assert!(groups[0].samples.iter().all(|sample| sample.versions.is_sorted()));
    assert!(largest_gap(&decoder(1), &groups[1].samples, 1.0) < 1e-4);
    assert!(largest_gap(&decoder(0), &groups[1].samples, 1.0) > 0.1);
}

#[test]
fn a_pinned_lease_waits_for_a_drain_and_then_holds_off_every_swap() {
    let mut harness = Harness::new(0);
    harness.publish(2);
    harness.lease(0, 2, false);
    harness.turns(5);
    harness.lease(1, 1, true);
    let mut groups = harness.turns(40);
    harness.publish(3);
    harness.lease(2, 3, false);
    groups.extend(harness.turns(80));
    assert_eq!(groups.iter().map(Group::versions).collect::<Vec<_>>(), [2, 1, 3].map(|v| (Version(v), Version(v))));
    assert!(largest_gap(&decoder(1), &groups[1].samples, 1.0) < 1e-4);
}
