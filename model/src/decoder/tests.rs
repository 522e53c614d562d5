//! What a pass asks of a GPU, counted on a CPU, and whole models on the simulated device.

use std::path::PathBuf;

use anyhow::Result;
use serde_json::{Value, json};
use stagger_common::Trajectory;
use stagger_common::config::Kernels;
use tch::{Device, Kind};

use super::*;
use crate::ops::cuda::{Backend, Fused, Launch, Variant};
use crate::{SharedPrompt, Training, simulated, trace};

const BF16: Compute = Compute { device: Device::Cpu, kind: Kind::BFloat16 };

/// Takes each launch that has a compiled variant, and runs nothing. It only makes unwritten indices and tokens valid.
struct Idle;

impl Backend for Idle {
    fn run(&self, launch: &Launch, variant: &'static Variant) -> Result<()> {
        assert!(variant.ptx().contains(&format!(".entry {}(", variant.kernel)));
        let tensors = launch.arguments.iter().filter_map(|argument| argument.tensor());
        let indices = tensors.filter(|own| !own.is_floating_point() || variant.kernel == "draw");
        indices.for_each(|own| drop(own.shallow_clone().nan_to_num_(0.0, None, None).clamp_min_(0)));
        Ok(())
    }
}

/// A family's shape at a sixteenth of a real model's widths, with `changes` to its config.
fn shape(family: &str, changes: Value) -> Architecture {
    let mut config = json!({
        "model_type": family, "vocab_size": 64, "hidden_size": 256, "intermediate_size": 768, "num_hidden_layers": 4,
        "num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 32, "max_position_embeddings": 8192,
        "linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 64, "linear_value_head_dim": 64,
        "num_experts": 16, "num_local_experts": 16, "num_experts_per_tok": 4, "moe_intermediate_size": 96,
        "residual_multiplier": 0.22, "global_head_dim": 64, "hidden_size_per_layer_input": 32,
        "vocab_size_per_layer_input": 64,
    });
    changes.as_object().unwrap().iter().for_each(|(key, value)| config[key] = value.clone());
    Architecture::from_json(config.to_string().as_bytes()).unwrap()
}

/// In bf16. The GPU's kernels are only counted, and not run.
fn to_train(model: &Architecture, kernels: Kernels) -> Decoder {
    simulated::start();
    let training = Some(Training { seed: 0, slices: Kind::Float });
    let weights = Weights::load(Values::Random(model, 0), Holding { training, ..Holding::plain(BF16) }).unwrap();
    match kernels {
        Kernels::Interpreted => {
            Decoder { ops: &Fused(Idle), form: Form::Interpreted, ..Decoder::new(weights, Kernels::Auto).unwrap() }
        }
        _ => Decoder::new(weights, kernels).unwrap(),
    }
}

/// So many groups, each of a prompt and two completions of these lengths.
fn packed(groups: usize, prompt: usize, completion: usize) -> Packed {
    let (prompt, sample) = (vec![1; prompt], Trajectory::of_tokens(vec![2; completion]));
    Packed::of(
        &vec![SharedPrompt { prompt: &prompt, images: &[], trajectories: vec![&sample; 2] }; groups],
        Device::Cpu,
    )
}

fn train(decoder: &Decoder, packed: &Packed, keeps_activations: bool) {
    let keep = if keeps_activations { Keep::Activations } else { Keep::Input };
    let (log_probs, tape) = decoder.forward(packed, Output::LogProbs(1.0), keep, &mut |_| Ok(())).unwrap();
    decoder.backward(tape, &log_probs, &mut |_| Ok(())).unwrap();
}

fn waits(calls: &[String]) -> usize {
    calls.iter().filter(|call| *call == trace::WAIT).count()
}

/// How many more calls `work` makes with a third block than with two, all of the kind that `changes` ask for.
fn calls_for_a_block(family: &str, changes: Value, work: impl Fn(&Decoder)) -> usize {
    let [fewer, more] = [2, 3].map(|layers| {
        let mut changes = changes.clone();
        changes["num_hidden_layers"] = layers.into();
        let decoder = to_train(&shape(family, changes), Kernels::Interpreted);
        let calls = trace::calls(|| work(&decoder));
        assert_eq!(waits(&calls), 0, "{family}: {calls:?}");
        calls.len()
    });
    more - fewer
}

const FEED: Feed = Feed { token: 1, position: 0, table: 0, row: 3 };

fn cache_for_one(decoder: &Decoder) -> KvCache {
    let mut cache = decoder.new_cache(10, 10);
    cache.reserve_tables(1, 10);
    cache
}

#[test]
fn a_block_launches_one_kernel_for_each_of_its_operations_in_a_decode_step() {
    // Each layer has a norm and two products around its own kernels.
    let layer = |own: &[&str]| 3 + own.len();
    let mlp = layer(&["swiglu"]);
    let attention = layer(&["rotate", "attend_stretches", "merge_stretches"]);
    let gates = ["take_gates", "their product with the result"].len();
    let linear_attention = layer(&["the delta rule"]);
    let experts = layer(&["the router's product", "route", "sort", "the copies of each token", "swiglu", "mix"]);
    let multipliers = ["of attention's result", "of the experts'"].len();
    let step = |decoder: &Decoder| drop(decoder.feed(&mut cache_for_one(decoder), &[FEED]));
    for (family, changes, expected) in [
        ("qwen2", json!({}), attention + mlp),
        ("qwen3", json!({}), attention + mlp),
        ("qwen3_5_text", json!({"full_attention_interval": 9}), linear_attention + mlp),
        ("qwen3_5_text", json!({"full_attention_interval": 1}), attention + gates + mlp),
        ("qwen3_moe", json!({}), attention + experts),
        ("granitemoe", json!({}), attention + experts + multipliers),
    ] {
        assert_eq!(calls_for_a_block(family, changes, step), expected, "{family}");
    }
}

#[test]
fn a_decode_step_is_one_graph_and_the_host_waits_only_for_its_tokens() {
    for family in ["qwen3", "qwen3_5_text", "qwen3_moe", "gemma4_text"] {
        let decoder = to_train(&shape(family, json!({})), Kernels::Interpreted);
        let (cache, mut graphs) = (cache_for_one(&decoder), Graphs::new(&decoder).unwrap());
        let draw = Draw { temperature: 1.0, uniform: 0.5 };
        let mut start = |carried: &[Carried]| graphs.start(&decoder, &cache, &[FEED], &[draw], carried).unwrap();
        let first = start(&[]);
        let queuing = trace::calls(|| drop(start(&[Carried { from: 0, to: 0 }])));
        let graphs = queuing.iter().filter(|call| *call == "graph").count();
        assert!(graphs == 1 && waits(&queuing) == 0 && queuing.len() < 12, "{family}: {queuing:?}");
        assert_eq!(trace::calls(|| drop(first.wait())), [trace::WAIT]);
    }
}

#[test]
fn training_launches_thirty_one_kernels_for_a_block_and_never_waits() {
    // Two norms, four products, the rotation, the copies of the prompt's keys, attention and SwiGLU.
    let forward = 2 + 4 + 1 + 1 + 1 + 1;
    // A norm has its gradient and its weight's. So has a product, and the one bias has a sum and an addition.
    let of_weights = 2 * 2 + 4 * 2 + 2;
    // The keys' copies again, attention, the gradients of queries, keys and values, the rotation and SwiGLU.
    let backward = of_weights + 1 + 1 + 3 + 1 + 1;
    let calls = calls_for_a_block("qwen2", json!({}), |decoder| train(decoder, &packed(1, 3, 3), true));
    assert_eq!(calls, forward + backward);
}

#[test]
fn a_training_pass_launches_no_more_kernels_for_many_sequences_than_for_few() {
    for family in ["qwen3", "qwen3_5_text", "qwen3_moe", "granitemoe", "gemma4_text"] {
        let decoder = to_train(&shape(family, json!({})), Kernels::Interpreted);
        let [few, many] = [packed(1, 3, 3), packed(9, 5, 70)].map(|own| trace::calls(|| train(&decoder, &own, true)));
        assert!(few == many && waits(&few) == 0, "{family}: {} and {} calls", few.len(), many.len());
    }
}

#[test]
fn the_planned_memory_of_a_pass_covers_what_it_allocates_with_little_to_spare() {
    let families = ["qwen2", "qwen3", "olmo2", "gemma3_text", "gemma4_text", "qwen3_5_text", "qwen3_moe"];
    let short = |kernels| families.map(|family| (family, kernels, packed(2, 20, 120)));
    // The last goes to cuDNN, whose spans are padded.
    let long = ("qwen3", Kernels::Interpreted, packed(1, 300, 2200));
    let mut misses = Vec::new();
    for (family, kernels, packed) in
        [short(Kernels::Interpreted), short(Kernels::Fused)].into_iter().flatten().chain([long])
    {
        let model = shape(family, json!({"num_hidden_layers": if packed.rows() > 2000 { 4 } else { 8 }}));
        let (decoder, plan) = (to_train(&model, kernels), PassMemory::new(&model, kernels, BF16));
        for recomputes in [false, true] {
            let before = simulated::memory().live;
            train(&decoder, &packed, !recomputes);
            let taken = (simulated::memory().peak - before) as f64 / packed.rows() as f64;
            // With blocks computed again, the bound on what one layer works with is a larger part of the whole.
            let (ratio, most) = (plan.in_training(recomputes) / taken, if recomputes { 1.5 } else { 1.25 });
            misses.extend((!(1.0..most).contains(&ratio)).then_some((family, kernels, recomputes, ratio)));
        }
    }
    assert!(misses.is_empty(), "{misses:?}");
}

#[test]
fn the_work_of_a_pass_and_of_a_decode_step_is_what_a_count_by_hand_gives() {
    let decoder = to_train(&shape("qwen3", json!({})), Kernels::Interpreted);
    // A block multiplies by 256 x (384 + 256 + 3 x 768) weights. The prompt has 3 rows, and each completion 2.
    let (weights, rows, outputs) = (4.0 * 256.0 * 2944.0, 7.0, 6.0);
    let scores = (1.0 + 2.0 + 3.0) + 2.0 * (4.0 + 5.0);
    train(&decoder, &packed(1, 3, 3), false);
    assert_eq!(decoder.take_flops(), 6.0 * (rows * weights + outputs * 256.0 * 64.0 + 4.0 * 2.0 * 256.0 * scores));
    let feeds = [Feed { position: 9, ..FEED }, Feed { position: 19, ..FEED }];
    assert_eq!(decoder.decode_bytes(&feeds), 2.0 * (weights + 256.0 * 64.0 + 4.0 * 128.0 * 30.0));
}

#[test]
fn a_trace_sees_casts_and_reads_but_no_views() {
    let x = Tensor::ones([2, 3], (Kind::Float, Device::Cpu));
    let calls = trace::calls(|| {
        let _ = x.narrow(0, 0, 1).to_kind(Kind::Float).to_kind(Kind::BFloat16).double_value(&[0, 0]);
    });
    assert!(calls[0] == "_to_copy" && waits(&calls) == 1, "{calls:?}");
}

fn fixture(name: &str) -> Source {
    let folder = PathBuf::from(env!("CARGO_MANIFEST_DIR")).join("../tests/fixtures/pytorch").join(name);
    Source::open(folder.to_str().unwrap()).unwrap()
}

/// The check with which a run on a GPU starts.
fn agrees_with_its_learner(family: &str, kernels: Kernels, kind: Kind) {
    let model = fixture(&format!("families/{family}")).architecture;
    let checked = crate::check::whole_model::with_random_weights(&model, kernels, Compute { kind, ..BF16 });
    checked.unwrap_or_else(|error| panic!("{family} in {kind:?} with {kernels} kernels: {error:#}"));
}

#[test]
fn a_whole_model_s_decoding_agrees_with_its_learner() {
    for family in ["qwen3.5", "granite-moe", "gemma3", "gemma4", "gemma4-moe"] {
        for kind in [Kind::Float, Kind::BFloat16] {
            [Kernels::Fused, Kernels::Portable].into_iter().for_each(|own| agrees_with_its_learner(family, own, kind));
        }
    }
}

#[test]
fn interpreted_graphs_take_each_token_into_a_recurrent_state_once() {
    agrees_with_its_learner("qwen3.5", Kernels::Interpreted, Kind::Float);
}

#[test]
fn interpreted_graphs_of_linear_attention_agree_with_the_learner_in_bf16() {
    agrees_with_its_learner("qwen3.5", Kernels::Interpreted, Kind::BFloat16);
}

#[test]
fn interpreted_graphs_of_experts_and_of_windows_agree_with_the_learner() {
    agrees_with_its_learner("granite-moe", Kernels::Interpreted, Kind::BFloat16);
    agrees_with_its_learner("gemma3", Kernels::Interpreted, Kind::Float);
}

/// On a GPU the portable kernels have graphs too. Between these steps the lengths grow, and the tables move.
#[test]
fn graphs_of_libtorch_s_own_calls_draw_what_plain_steps_do() {
    simulated::start();
    for source in ["qwen3", "families/qwen3.5"].map(fixture) {
        let prompts = [
            Chunk { table: 0, position: 0, tokens: &[9, 1, 40], rows: &[199, 120, 150] },
            Chunk { table: 1, position: 0, tokens: &[5], rows: &[198] },
        ];
        let start = |table: usize| TableStart { table, rows: prompts[table % 2].rows, prompt: 0, images: &[] };
        let [(plain, mut plain_cache), (decoder, mut cache)] = [Kernels::Auto, Kernels::Portable].map(|kernels| {
            let decoder = Decoder::load(&source, Compute { kind: Kind::Float, ..BF16 }, kernels).unwrap();
            let mut cache = decoder.new_cache(200, 200);
            cache.reserve_tables(11, 4);
            let _ = decoder.extend(&mut cache, &prompts).unwrap();
            decoder.set_tables(&mut cache, &Vec::from_iter((0..11).map(start)));
            (decoder, cache)
        });
        let feed = |table: usize| Feed { token: table as u32, position: prompts[table % 2].rows.len(), table, row: 0 };
        let mut feeds: Vec<Feed> = (0..11).map(feed).collect();
        let (mut graphs, mut free_rows) = (Graphs::default(), 0..);
        for (step, count) in [11, 9, 8, 7, 1, 1].into_iter().enumerate() {
            feeds.drain(..feeds.len() - count);
            feeds.iter_mut().for_each(|feed| feed.row = free_rows.next().unwrap());
            [&mut plain_cache, &mut cache].into_iter().for_each(|cache| cache.reserve_tables(11, 4 + step));
            let draw = |index: usize| Draw {
                temperature: [0.7, 0.0, 1.3][index % 3],
                uniform: (index as f32 + 0.5) / count as f32,
            };
            let draws: Vec<Draw> = (0..count).map(draw).collect();
            let expected = plain.sample(&plain.feed(&mut plain_cache, &feeds), &draws);
            let drawn = graphs.start(&decoder, &cache, &feeds, &draws, &[]).unwrap().wait();
            assert_eq!((drawn.len(), expected.len()), (count, count));
            for ((feed, ours), expected) in feeds.iter_mut().zip(drawn).zip(expected) {
                let agree = ours.token == expected.token && (ours.logprob - expected.logprob).abs() < 1e-4;
                assert!(agree, "{ours:?} against {expected:?}");
                feed.token = ours.token;
                feed.position += 1;
            }
        }
    }
}
