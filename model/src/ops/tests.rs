//! Both fused forms against libtorch, in both precisions, at sizes that are no multiple of any vector or block. The
//! GPU's kernels run in Triton's interpreter.

use serde_json::json;
use tch::{Device, Kind, Tensor};

use super::cpu::Cpu;
use super::cuda::{self, Launch};
use super::{Ops, Portable};
use crate::check::{Bench, CASES};
use crate::{Architecture, Compute};

/// Seeded by its arguments, since libtorch's generator is shared among the tests' threads.
pub fn random(seed: u64, shape: &[i64], kind: Kind) -> Tensor {
    let stream = stagger_common::random::Seed::new(seed);
    let values: Vec<f64> = (0..shape.iter().product::<i64>() as u64).map(|index| stream.normal(index)).collect();
    Tensor::from_slice(&values).view(shape).to_kind(kind)
}

/// The widths of the stream, of the MLP and of the logits; then query heads, key heads and their size.
fn model(family: &str, [hidden, inner, vocabulary]: [i64; 3], [heads, kv_heads, size]: [i64; 3]) -> Architecture {
    let config = json!({
        "model_type": family, "hidden_size": hidden, "intermediate_size": inner, "vocab_size": vocabulary,
        "num_hidden_layers": 1, "num_attention_heads": heads, "num_key_value_heads": kv_heads, "head_dim": size,
    });
    Architecture::from_json(config.to_string().as_bytes()).unwrap()
}

fn small() -> Architecture {
    model("qwen2", [70, 37, 1301], [6, 2, 20])
}

fn interpreted() -> &'static dyn Ops {
    cuda::interpreted(&small(), Device::Cpu).unwrap()
}

fn benches(model: &Architecture, rows: i64) -> [Bench; 2] {
    [Kind::Float, Kind::BFloat16].map(|kind| Bench {
        model: model.clone(),
        compute: Compute { device: Device::Cpu, kind },
        rows,
    })
}

const OF_LINEAR_ATTENTION: [&str; 3] =
    ["linear attention", "linear attention in decoding", "linear attention over a cached state"];

/// All cases, or those that are named.
fn agree(ops: &dyn Ops, model: &Architecture, rows: i64, names: &[&str]) {
    assert!(names.iter().all(|name| CASES.iter().any(|(known, _)| known == name)));
    for bench in benches(model, rows) {
        for (name, case) in CASES.into_iter().filter(|(name, _)| names.is_empty() || names.contains(name)) {
            if let Err(error) = bench.compare(ops, case) {
                panic!("{name} in {:?} with {rows} rows: {error}; {model:?}", bench.compute.kind);
            }
        }
    }
}

#[test]
fn cpu_kernels_match_libtorch() {
    for (family, size) in [("qwen2", 20), ("qwen3", 48), ("qwen2", 64), ("qwen3", 128)] {
        agree(&Cpu, &model(family, [70, 37, 1301], [6, 2, size]), 300, &[]);
    }
    agree(&Cpu, &small(), 1, &[]);
}

#[test]
fn interpreted_kernels_match_libtorch_at_odd_widths_and_with_one_row() {
    agree(interpreted(), &model("qwen3", [1031, 2051, 8195], [6, 2, 22]), 5, &[]);
    agree(interpreted(), &model("qwen2", [64, 128, 16], [4, 4, 16]), 1, &[]);
}

#[test]
fn interpreted_kernels_match_libtorch_at_every_head_size_and_with_many_heads_to_a_key() {
    let cases = ["rotation", "decode attention", "attention over a cached prefix"];
    for (index, size) in [16, 32, 40, 64, 80, 96, 128, 192, 256, 512].into_iter().enumerate() {
        agree(interpreted(), &model(["qwen2", "qwen3"][index % 2], [8, 8, 8], [3, 1, size]), 3, &cases);
    }
    agree(interpreted(), &model("qwen3", [8, 8, 8], [38, 2, 16]), 3, &cases);
}

#[test]
fn cpu_and_interpreted_kernels_match_libtorch_on_what_the_later_families_add() {
    for (family, size, names) in [
        ("gemma3_text", 20, &["norm", "SwiGLU", "decode attention", "sliding windows"][..]),
        ("qwen3_5_text", 40, &[&["rotation", "attention's gates"][..], &OF_LINEAR_ATTENTION].concat()),
        ("granitemoe", 8, &["routing", "experts", "attention in training", "quantized products"]),
        ("gpt_oss", 16, &["SwiGLU", "decode attention", "attention over a cached prefix", "sliding windows"]),
    ] {
        for widths in [[72, 40, 8], [70, 37, 8]] {
            let config = json!({
                "model_type": family, "hidden_size": widths[0], "intermediate_size": widths[1], "vocab_size": widths[2],
                "num_hidden_layers": 4, "num_attention_heads": 6, "num_key_value_heads": 2, "head_dim": size,
                "linear_num_key_heads": 1, "linear_num_value_heads": 2, "linear_key_head_dim": widths[0],
                "linear_value_head_dim": widths[1], "attention_multiplier": 0.1,
            });
            let model = Architecture::from_json(config.to_string().as_bytes()).unwrap();
            [&Cpu, interpreted()].into_iter().for_each(|ops| agree(ops, &model, 3, names));
        }
    }
}

#[test]
fn interpreted_kernels_match_libtorch_at_the_sizes_of_real_linear_attention_and_real_routers() {
    let config = json!({
        "model_type": "qwen3_5_text", "hidden_size": 8, "intermediate_size": 8, "vocab_size": 8, "num_hidden_layers": 4,
        "num_attention_heads": 8, "num_key_value_heads": 2, "linear_num_key_heads": 2, "linear_num_value_heads": 2,
    });
    let names = [&["attention's gates"][..], &OF_LINEAR_ATTENTION].concat();
    agree(interpreted(), &Architecture::from_json(config.to_string().as_bytes()).unwrap(), 3, &names);
    let config = json!({
        "model_type": "qwen3_moe", "hidden_size": 136, "intermediate_size": 8, "vocab_size": 8, "num_hidden_layers": 1,
        "num_attention_heads": 4, "num_key_value_heads": 2, "num_experts": 128, "num_experts_per_tok": 8,
        "moe_intermediate_size": 72, "norm_topk_prob": true,
    });
    let mixture = Architecture::from_json(config.to_string().as_bytes()).unwrap();
    agree(interpreted(), &mixture, 9, &["routing", "experts"]);

    // More copies than the kernel sorts at once.
    let chosen = random(0, &[700, 7], Kind::Float).argsort(1, false).narrow(1, 0, 3).contiguous();
    let [ours, expected] = [interpreted(), &Portable].map(|ops| ops.sort_choices(&chosen, 8));
    assert!(ours.rows.equal(&expected.rows) && ours.places.equal(&expected.places) && ours.ends.equal(&expected.ends));
}

#[test]
fn interpreted_norms_match_libtorch_in_every_block_size_and_with_many_rows_to_a_program() {
    for hidden in [3, 256, 896, 1536, 3584, 8192, 16_384] {
        agree(interpreted(), &model("qwen2", [hidden, 8, 8], [1, 1, 2]), 3, &["norm"]);
    }
    agree(interpreted(), &small(), 261, &["norm"]);
}

#[test]
fn interpreted_decode_attention_lengthens_its_stretches_and_keeps_a_lane_s_bits_in_any_batch() {
    let [bench, _] = benches(&model("qwen2", [8, 8, 8], [2, 1, 16]), 0);
    bench
        .compare(interpreted(), |bench, ops| bench.attend_over(ops, bench.model.attention_heads(), &[8192, 8193, 257]))
        .unwrap();

    let heads = bench.model.attention_heads();
    let (qkv, pool) = (random(0, &[2, 64], Kind::Float), random(1, &[2000, 32], Kind::Float));
    let tables = Tensor::arange(2000, (Kind::Int, Device::Cpu)).flip(0).view([1, -1]);
    let attend = |positions: &[i64]| {
        let (longest, positions) = (positions.iter().max().unwrap() + 1, Tensor::from_slice(positions));
        let lanes = super::Lanes { tables: tables.copy(), lane_tables: positions.zeros_like(), positions, longest };
        interpreted().attend_cached(&qkv.narrow(0, 0, lanes.positions.size()[0]), heads, None, &pool, &lanes).get(0)
    };
    assert!(attend(&[599]).equal(&attend(&[599, 1999])));
}

#[test]
fn cpu_and_interpreted_extensions_keep_their_bits_wherever_they_are_cut() {
    let config = json!({
        "model_type": "qwen3_5_text", "hidden_size": 8, "intermediate_size": 8, "vocab_size": 8, "num_hidden_layers": 4,
        "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16, "linear_num_key_heads": 1,
        "linear_num_value_heads": 2, "linear_key_head_dim": 16, "linear_value_head_dim": 16,
    });
    for bench in benches(&Architecture::from_json(config.to_string().as_bytes()).unwrap(), 0) {
        [&Cpu, interpreted()].into_iter().for_each(|ops| bench.invariance_to_cuts(ops).unwrap());
    }
}

#[test]
fn interpreted_long_spans_padded_for_dense_attention_match_packed_attention() {
    let [bench, _] = benches(&model("qwen2", [8, 8, 8], [2, 1, 8]), 0);
    bench.compare(interpreted(), Bench::long_attention).unwrap();
}

#[test]
fn a_row_of_the_sampler_s_products_has_the_same_bits_in_any_batch() {
    for model in [small(), model("llama", [576, 1536, 640], [9, 3, 64])] {
        benches(&model, 0).iter().for_each(|bench| bench.invariance(&Cpu, 3).unwrap());
    }
}

#[test]
fn a_kernel_that_leaves_its_tensors_or_gets_the_wrong_type_is_an_error() {
    interpreted();
    let swiglu = |gate_up: Tensor, rows: i64| {
        let out = Tensor::empty([2, 8], (Kind::Float, Device::Cpu));
        let launch = Launch::new("swiglu", &[rows]).tensors([&gate_up, &out]).ints([8]).float(1.0).float(0.0);
        let launch = launch.float(f64::INFINITY).float(0.0);
        crate::runtime::guard(|| {
            launch.run_on(&cuda::Interpreter);
            Ok(())
        })
    };
    swiglu(random(0, &[2, 16], Kind::Float), 2).unwrap();
    assert!(swiglu(random(0, &[2, 16], Kind::Float), 3).unwrap_err().to_string().contains("outside its tensors"));
    assert!(swiglu(random(0, &[2, 16], Kind::BFloat16), 2).unwrap_err().to_string().contains("no variant of swiglu"));
}

#[test]
fn logits_that_are_not_numbers_give_a_token_in_range_and_no_log_probability() {
    let logits = Tensor::from_slice(&[f32::NAN; 10]).view([2, 5]);
    let drawn = interpreted().sample(&logits, &Tensor::from_slice(&[1f32, 0.5, 0.0, 0.5]).view([2, 2]));
    for row in 0..2 {
        assert!((0.0..5.0).contains(&drawn.double_value(&[row, 0])) && drawn.double_value(&[row, 1]).is_nan());
    }
}

fn python_test(name: &str) -> std::process::Command {
    let library = crate::bridge::library();
    let mut python = crate::python::beside(std::path::Path::new(&library).ancestors().nth(2).unwrap());
    python.arg(format!("{}/tests/{name}_test.py", env!("CARGO_MANIFEST_DIR")));
    python
}

#[test]
fn the_build_s_proof_tells_a_32_bit_offset_from_a_64_bit_one() {
    let cache = tempfile::tempdir().unwrap();
    assert!(python_test("offsets").env("TRITON_CACHE_DIR", cache.path()).status().unwrap().success());
}

#[test]
fn every_kernel_assembles_for_hopper_and_blackwell() {
    assert!(python_test("assembly").arg(concat!(env!("OUT_DIR"), "/ptx")).status().unwrap().success());
}

#[test]
fn evenly_spread_uniforms_draw_each_token_in_proportion() {
    let logits = Tensor::from_slice(&[1e-44f32, 0.5, 0.3, 0.15, 0.05, 1e-44]).log().repeat([102, 1]);
    let uniforms: Vec<f32> = (0..100).map(|i| (i as f32 + 0.5) / 100.0).chain([1e-20, 1.0]).collect();
    let uniforms = Tensor::from_slice(&uniforms);
    for ops in [&Cpu as &dyn Ops, &Portable, interpreted()] {
        let tokens = ops.sample(&logits, &Tensor::stack(&[&uniforms.ones_like(), &uniforms], 1)).select(1, 0);
        let counts: Vec<i64> = tokens.to_kind(Kind::Int64).bincount(None::<Tensor>, 6).try_into().unwrap();
        assert_eq!(counts, [0, 51, 30, 15, 6, 0]);
    }
}

#[test]
fn interpreted_inputs_are_rounded_to_fp8_as_libtorch_rounds_them() {
    let [_, in_bf16] = benches(&small(), 1);
    in_bf16.compare(interpreted(), Bench::fp8_products).unwrap();
}
