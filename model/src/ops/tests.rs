//! The CPU kernels against libtorch, in both precisions, at sizes that are no multiple of any vector or block.

use tch::{Device, Kind, Tensor};

use super::cpu::Cpu;
use super::portable::Portable;
use super::{Ops, Qkv};
use crate::packing::Spans;

/// Seeded by its arguments, since libtorch's generator is shared among the tests' threads.
fn random(seed: u64, shape: &[i64], kind: Kind) -> Tensor {
    let stream = stagger_common::random::Stream::new(seed);
    let values: Vec<f64> = (0..shape.iter().product::<i64>() as u64).map(|index| stream.normal(index)).collect();
    Tensor::from_slice(&values).view(shape).to_kind(kind)
}

fn agree(compute: impl Fn(&dyn Ops, Kind) -> Vec<Tensor>) {
    for (kind, tolerance) in [(Kind::Float, 1e-5), (Kind::BFloat16, 2e-2)] {
        for (index, (ours, expected)) in compute(&Cpu, kind).iter().zip(compute(&Portable, kind)).enumerate() {
            assert_eq!(ours.size(), expected.size());
            let (ours, expected) = (ours.to_kind(Kind::Float), expected.to_kind(Kind::Float));
            let error = ((ours - &expected).abs().max() / expected.abs().max()).double_value(&[]);
            assert!(error < tolerance, "result {index} in {kind:?} is off by {error}");
        }
    }
}

#[test]
fn norms_match_libtorch() {
    agree(|ops, kind| {
        let (x, weight) = (random(0, &[300, 70], Kind::Float), random(1, &[70], kind));
        let totals = [random(2, &[300, 70], Kind::Float), random(3, &[70], Kind::Float)];
        ops.rms_norm_backward(&random(4, &[300, 70], kind), &x, &weight, 0.01, totals.each_ref());
        [ops.rms_norm(&x, &weight, 0.01)].into_iter().chain(totals).collect()
    });
}

#[test]
fn rotation_and_gating_match_libtorch() {
    agree(|ops, kind| {
        let (x, angles) = (random(0, &[300, 100], kind), random(1, &[300, 10], Kind::Float));
        ops.rotate(&x.narrow(1, 0, 60), &angles.cos(), &angles.sin());
        let gate_up = random(2, &[300, 74], kind) * 40.0;
        vec![x, ops.swiglu(&gate_up), ops.swiglu_backward(&random(3, &[300, 37], kind), &gate_up)]
    });
}

#[test]
fn packed_attention_matches_libtorch() {
    agree(|ops, kind| {
        let queries = Spans::new(vec![0..70, 70..71, 71..104], Device::Cpu);
        let keys = Spans::new(vec![0..70, 70..141, 141..244], Device::Cpu);
        let (q, kv) = (random(0, &[104, 120], kind), random(1, &[244, 80], kind));
        let qkv = Qkv { q: &q, k: &kv.narrow(1, 0, 40), v: &kv.narrow(1, 40, 40), head_size: 20 };
        let saved = ops.attend(qkv, &queries, &keys);
        let gradients = ops.attend_backward(&random(2, &[104, 120], kind), qkv, &queries, &keys, &saved);
        saved.into_iter().take(1).chain(gradients).collect()
    });
}

#[test]
fn cached_attention_matches_two_spans_merged_by_logsumexp() {
    agree(|ops, kind| {
        let prompts = Spans::new(vec![50..90, 50..90, 3..4], Device::Cpu);
        let own = Spans::new(vec![90..91, 100..119, 10..45], Device::Cpu);
        let attend = |head_size: i64| {
            let [q, k, v] = [(0, 3, 6), (1, 120, 2), (2, 120, 2)]
                .map(|(seed, rows, heads)| random(seed, &[rows, heads * head_size], kind));
            ops.attend_cached(Qkv { q: &q, k: &k, v: &v, head_size }, [&prompts, &own])
        };
        [20, 48, 64, 128].map(attend).into()
    });
}

#[test]
fn log_probs_and_draws_match_libtorch() {
    agree(|ops, kind| {
        let (logits, targets) =
            (random(0, &[40, 1301], kind) * 4.0, Tensor::arange(40, (Kind::Int64, Device::Cpu)) * 33);
        let temperatures = Tensor::from_slice(&[0f32, 0.6, 1.0, 1.5]).repeat([10]);
        let drawn = ops.sample(&logits, &Tensor::stack(&[temperatures, random(1, &[40], Kind::Float).sigmoid()], 1));
        let log_probs = ops.log_probs(&logits, &targets, 0.7);
        let gradient = ops.log_probs_backward(&random(2, &[40], Kind::Float), logits, &targets, 0.7);
        drawn.unbind(1).into_iter().chain([log_probs, gradient]).collect()
    });
}

#[test]
fn evenly_spread_uniforms_draw_each_token_in_proportion() {
    let logits = Tensor::from_slice(&[1e-44f32, 0.5, 0.3, 0.15, 0.05, 1e-44]).log().repeat([102, 1]);
    let uniforms: Vec<f32> = (0..100).map(|i| (i as f32 + 0.5) / 100.0).chain([1e-20, 1.0]).collect();
    let uniforms = Tensor::from_slice(&uniforms);
    for ops in [&Cpu as &dyn Ops, &Portable] {
        let tokens = ops.sample(&logits, &Tensor::stack(&[&uniforms.ones_like(), &uniforms], 1)).select(1, 0);
        let counts: Vec<i64> = tokens.to_kind(Kind::Int64).bincount(None::<Tensor>, 6).try_into().unwrap();
        assert_eq!(counts, [0, 51, 30, 15, 6, 0]);
    }
}

#[test]
fn bf16_products_match_fp32_ones_across_every_block_boundary() {
    use super::product;

    for (rows, outputs, inputs) in [(1, 64, 64), (29, 192, 1600), (1601, 128, 64), (14, 1664, 128)] {
        let [x, dy, weight] = [[rows, inputs], [rows, outputs], [outputs, inputs]]
            .map(|s| random(s[0] as u64 + 7 * s[1] as u64, &s, Kind::BFloat16));
        assert_eq!(product::suits(&weight), crate::runtime::cpu_has_avx512());
        if !product::suits(&weight) {
            continue;
        }
        let total = random(3, &[outputs, inputs], Kind::Float);
        let [x32, dy32, weight32] = [&x, &dy, &weight].map(|tensor| tensor.to_kind(Kind::Float));
        let expected = &total + dy32.tr().mm(&x32);
        product::accumulate(&total, &dy, &x);
        assert!(total.allclose(&expected, 1e-4, 1e-3, false));
        let y = product::forward(&x, &weight);
        assert!(y.equal(&product::packed(&x, &product::pack(&weight.copy()))));
        assert!(y.to_kind(Kind::Float).allclose(&x32.mm(&weight32.tr()), 4e-3, 1e-3, false));
        assert!(product::backward(&dy, &weight).to_kind(Kind::Float).allclose(&dy32.mm(&weight32), 4e-3, 1e-3, false));
    }
}
