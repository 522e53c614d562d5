//! Compares each operation of a fused form with the portable one, on a model's shapes. The tests do that on a CPU, and
//! a run does it on its GPU before it trusts the kernels. The last word is [a whole model](crate::check::whole_model).

mod cached;
mod experts;
mod linear_attention;
mod quantized;
pub mod whole_model;

use std::collections::BTreeSet;

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};
use stagger_common::Config;
use stagger_common::config::{Kernels, SamplerPrecision};
use tch::{Kind, Tensor};

use crate::architecture::spec::{KindSpec, LayerSpec};
use crate::ops::Parameter;
use crate::ops::packing::{Gather, Spans, indices};
use crate::ops::{Activation, Angles, CacheWrite, Form, HeadNorms, Heads, Norm, Ops, Portable, Purpose, Rotation};
use crate::runtime::Fallback;
use crate::{Architecture, Compute, runtime};

/// One comparison, by the name that a user is told.
pub struct KernelCheck {
    pub name: &'static str,
    /// What a failure calls for.
    pub fallback: Fallback,
    run: Box<dyn Fn() -> Result<()>>,
}

impl KernelCheck {
    /// A kernel that fails on a GPU may leave the process unable to use that GPU again.
    pub fn run(&self) -> Result<()> {
        runtime::guard(&self.run)
    }
}

/// What a run asks of the kernels, besides its model.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Uses {
    pub lora_rank: usize,
    pub rounds_to_fp8: bool,
}

impl Uses {
    pub fn of(config: &Config) -> Self {
        Self { lora_rank: config.lora_rank, rounds_to_fp8: config.rollout.precision == SamplerPrecision::Fp8 }
    }
}

/// The checks for these kernels and this model. In a deterministic process they include batch invariance.
pub fn check_kernels(
    kernels: Kernels,
    architecture: &Architecture,
    Uses { lora_rank, rounds_to_fp8 }: Uses,
    compute: Compute,
) -> Result<Vec<KernelCheck>> {
    let ops = Form::of(kernels, compute.device).ops(architecture, compute.device)?;
    // The interpreter takes milliseconds for each row.
    let rows = if compute.device.is_cuda() { 2100 } else { 5 };
    let bench = || Bench { model: architecture.clone(), compute, rows };
    let comparison = |(name, case): (&'static str, Case)| {
        let bench = bench();
        KernelCheck { name, fallback: Fallback::PortableKernels, run: Box::new(move || bench.compare(ops, case)) }
    };
    let mut checks = Vec::from(CASES.map(comparison));
    if compute.kind == Kind::BFloat16 && runtime::gpu_has_fp8(compute.device) && rounds_to_fp8 {
        checks.push(comparison(("products in FP8", Bench::fp8_products)));
    }
    let whole = architecture.clone();
    checks.push(KernelCheck {
        name: "a whole model",
        fallback: Fallback::PortableKernels,
        run: Box::new(move || whole_model::with_random_weights(&whole, kernels, compute)),
    });
    if compute.has_flash(architecture.head_size) && !runtime::is_deterministic() {
        let check = comparison(("attention over long sequences", Bench::long_attention));
        checks.push(KernelCheck { fallback: Fallback::FlashAttention, ..check });
    }
    if runtime::is_deterministic() && crate::ops::is_batch_invariant(kernels, architecture, compute) {
        let bench = bench();
        checks.push(KernelCheck {
            name: "batch invariance",
            fallback: Fallback::GroupsAlone,
            run: Box::new(move || bench.invariance(ops, lora_rank as i64)),
        });
    }
    Ok(checks)
}

/// Runs some operations on inputs that are the same each time, and returns all that they wrote.
pub type Case = fn(&Bench, &dyn Ops) -> Vec<Tensor>;

pub const CASES: [(&str, Case); 18] = [
    ("norm", Bench::norm),
    ("rotation", Bench::rotation),
    ("SwiGLU", Bench::swiglu),
    ("decode attention", Bench::decode_attention),
    ("attention over a cached prefix", Bench::extended_attention),
    ("sampling", Bench::sampling),
    ("log-probabilities", Bench::log_probs),
    ("sums by row", Bench::row_sums),
    ("products", Bench::products),
    ("quantized products", Bench::quantized_products),
    ("attention in training", Bench::attention),
    ("sliding windows", Bench::windows),
    ("attention's gates", Bench::gates),
    ("routing", Bench::routing),
    ("experts", Bench::experts),
    ("linear attention", Bench::linear_attention),
    ("linear attention in decoding", Bench::linear_attention_steps),
    ("linear attention over a cached state", Bench::extended_linear_attention),
];

pub struct Bench {
    pub model: Architecture,
    pub compute: Compute,
    pub rows: i64,
}

impl Bench {
    pub fn compare(&self, ops: &dyn Ops, case: Case) -> Result<()> {
        let tolerance = if self.compute.kind == Kind::Float { 1e-5 } else { 2e-2 };
        // A GPU's exponentials are approximate, and its long sums go in another order.
        let tolerance = if self.compute.device.is_cuda() { f64::max(tolerance, 2e-4) } else { tolerance };
        let all_ours = case(self, ops);
        let all_expected = case(self, &Portable);
        assert_eq!(all_ours.len(), all_expected.len());
        for (index, (ours, expected)) in all_ours.iter().zip(all_expected).enumerate() {
            ensure!(ours.size() == expected.size(), "result {index} is {:?}, not {:?}", ours.size(), expected.size());
            if !expected.is_floating_point() {
                ensure!(ours.equal(&expected), "result {index} has other integers than libtorch's");
                continue;
            }
            let ours = ours.to_kind(Kind::Float);
            let expected = expected.to_kind(Kind::Float);
            let error = ((ours - &expected).abs().max() / (expected.abs().max() + 1e-30)).double_value(&[]);
            ensure!(error < tolerance, "result {index} differs from libtorch's by {error:.1e} of its largest value");
        }
        Ok(())
    }

    /// Evenly spread, with mean 0 and variance 1. It depends on the arguments alone.
    fn random_as(&self, kind: Kind, seed: i64, shape: &[i64]) -> Tensor {
        let index = Tensor::arange(shape.iter().product::<i64>(), (Kind::Double, self.compute.device));
        let uniform = ((index * 1.7 + seed as f64 * 0.3).sin() * 98_765.432_1).remainder(1.0);
        ((uniform - 0.5) * 12f64.sqrt()).view(shape).to_kind(kind)
    }

    fn random(&self, seed: i64, shape: &[i64]) -> Tensor {
        self.random_as(self.compute.kind, seed, shape)
    }

    fn floats(&self, seed: i64, shape: &[i64]) -> Tensor {
        self.random_as(Kind::Float, seed, shape)
    }

    fn indices(&self, values: impl IntoIterator<Item = i64>) -> Tensor {
        indices(values.into_iter().map(|value| value as usize), self.compute.device)
    }

    fn parameter(&self, seed: i64, width: i64) -> Parameter {
        Parameter { value: self.random(seed, &[width]), gradient: Some(self.floats(seed + 1, &[width])) }
    }

    fn norm_with<'a>(&self, weight: &'a Parameter) -> Norm<'a> {
        Norm { weight, eps: 0.01, offset: self.model.scales.norm_offset }
    }

    /// With the model's own scale, and no window.
    fn heads(&self) -> Heads {
        let first = self.model.specs().find_map(LayerSpec::attention);
        let widest = self.model.attention_heads();
        Heads { scale: first.map_or(widest.scale, |spec| spec.heads.scale), ..widest }
    }

    fn sinks(&self) -> Option<Parameter> {
        let spec = self.model.specs().find_map(LayerSpec::attention)?;
        spec.sinks
            .as_ref()
            .map(|_| self.parameter(9, spec.heads.queries))
            .map(|own| Parameter { value: own.value + 3.0, ..own })
    }

    fn qkv(&self, seed: i64, rows: i64) -> Tensor {
        let heads = self.model.attention_heads();
        self.random(seed, &[rows, heads.query_width() + 2 * heads.key_width()])
    }

    fn kv(&self, seed: i64, rows: i64) -> Tensor {
        self.random(seed, &[rows, 2 * self.model.attention_heads().key_width()])
    }

    fn norm(&self, ops: &dyn Ops) -> Vec<Tensor> {
        let shape = [self.rows, self.model.hidden];
        let weight = self.parameter(0, shape[1]);
        let x = self.floats(2, &shape);
        let dx = self.floats(3, &shape);
        let norm = self.norm_with(&weight);
        let alone = ops.add_norm(&x, None, norm);
        let added = ops.add_norm(&x, Some(&self.random(4, &shape)), norm);
        let rounded = ops.norm_backward(&self.random(5, &shape), &x, norm, &dx);
        [alone.input, alone.output, added.input, added.output, rounded, dx].into_iter().chain(weight.gradient).collect()
    }

    fn rotation(&self, ops: &dyn Ops) -> Vec<Tensor> {
        let heads = self.model.attention_heads();
        let rows = self.rows;
        let first = self.model.specs().find_map(LayerSpec::attention);
        let angles = self.floats(0, &[rows, first.map_or(1, |spec| spec.rope.frequencies.len()) as i64]) * 3.0;
        let angles = Angles { cos: angles.cos(), sin: angles.sin() };
        let queries = self.parameter(1, heads.size);
        let keys = self.parameter(3, heads.size);
        let [query_norm, key_norm] = [&queries, &keys].map(|weight| self.norm_with(weight));
        let has_head_norms = first.and_then(|spec| spec.qk_norms.as_ref()).is_some_and(|norms| norms.by_head);
        let head_norms = has_head_norms.then_some(HeadNorms { queries: query_norm, keys: key_norm });
        let rotation = Rotation { heads, angles: &angles, head_norms };

        let pool = self.kv(5, 2 * rows);
        let cache_rows = self.indices((0..rows).rev().map(|row| 2 * row + 1));
        let cached = ops.rotate(&self.qkv(6, rows), rotation, Some(CacheWrite { pool: &pool, rows: &cache_rows }));
        let plain = ops.rotate(&self.qkv(7, rows), rotation, None);
        let gradient = self.qkv(8, rows);
        ops.rotate_backward(&gradient, &self.qkv(7, rows), rotation);
        [cached, pool, plain, gradient].into_iter().chain(queries.gradient).chain(keys.gradient).collect()
    }

    fn swiglu(&self, ops: &dyn Ops) -> Vec<Tensor> {
        let rows = self.rows.min(64);
        let width = self.model.intermediate;
        let of_layer = |layer: &LayerSpec| match &layer.kind {
            KindSpec::Mlp(spec) => Some(spec.activation),
            _ => layer.experts().map(|spec| spec.activation),
        };
        let activation = self.model.specs().find_map(of_layer).unwrap_or(Activation::Silu);
        let both = |scale: f64| {
            let gate_up = self.random(0, &[rows, 2 * width]) * scale;
            [
                ops.swiglu(&gate_up, activation),
                ops.swiglu_backward(&self.random(1, &[rows, width]), gate_up, activation),
            ]
        };
        // The second overflows an exponential.
        [both(2.0), both(80.0)].into_iter().flatten().collect()
    }

    fn sampling(&self, ops: &dyn Ops) -> Vec<Tensor> {
        let rows = self.rows.min(12);
        let width = self.model.vocabulary;
        let temperatures = [1.0f32, 0.0, 0.6, 1.3].into_iter().cycle().take(rows as usize).collect::<Vec<_>>();
        let temperatures = Tensor::from_slice(&temperatures).to_device(self.compute.device);
        // Among a great many equal masses, rounding alone would decide the draw. So a few dozen stand out.
        let standing_out = self.indices(0..width).remainder(width / 40 + 1).eq(0) * temperatures.sign().unsqueeze(1);
        let logits = (self.floats(0, &[rows, width]) + standing_out * 30.0).to_kind(self.compute.kind);
        let uniforms = self.floats(1, &[rows]) / 12f64.sqrt() + 0.5;
        let drawn = ops.sample(&logits, &Tensor::stack(&[temperatures, uniforms], 1));
        vec![drawn.select(1, 0).to_kind(Kind::Int64), drawn.select(1, 1), drawn.select(1, 2)]
    }

    fn log_probs(&self, ops: &dyn Ops) -> Vec<Tensor> {
        let rows = self.rows.min(12);
        let width = self.model.vocabulary;
        let logits = || self.random(0, &[rows, width]) * 4.0;
        let targets = self.indices((0..rows).map(|row| (width - 1 + row * 7919) % width));
        let with_entropy = ops.log_probs(&logits(), &targets, 0.7, true);
        // With no gradient for the log-probability, which would dwarf the entropy's.
        let of_entropy = self.floats(2, &[rows, 2]) * self.indices([0, 1]);
        let gradients = [self.floats(1, &[rows]), self.floats(2, &[rows, 2]), of_entropy]
            .map(|dy| ops.log_probs_backward(&dy, logits(), &targets, 0.7));
        let plain = ops.log_probs(&logits(), &targets, 0.7, false);
        [plain, with_entropy.select(1, 0), with_entropy.select(1, 1)].into_iter().chain(gradients).collect()
    }

    fn row_sums(&self, ops: &dyn Ops) -> Vec<Tensor> {
        let rows = self.rows as usize;
        let width = self.model.attention_heads().key_width();
        let gather = Gather::new((0..rows).rev().chain((0..rows).map(|row| row / 3)).collect(), self.compute.device);
        let total = self.floats(0, &[self.rows + 1, self.model.hidden]);
        let out = self.qkv(1, self.rows);
        ops.add_rows(&total, &gather, &self.floats(2, &[2 * self.rows, self.model.hidden]));
        ops.sum_rows(&out.narrow(1, width, width), &gather, &self.random(3, &[2 * self.rows, width]));
        vec![total, out]
    }

    fn products(&self, ops: &dyn Ops) -> Vec<Tensor> {
        let rows = self.rows;
        let inputs = self.model.hidden;
        let outputs = self.model.attention_heads().query_width();
        let x = self.random(0, &[rows, inputs]);
        let dy = self.random(1, &[rows, outputs]);
        let weight = self.random(2, &[outputs, inputs]);
        let bias = self.random(3, &[outputs]);
        let total = self.floats(4, &[outputs, inputs]) * (rows as f64).sqrt();
        ops.add_weight_gradient(&total, &dy, &x);
        let [sampling, training] =
            [Purpose::Sampling, Purpose::Training].map(|purpose| ops.linear(&x, &weight, Some(&bias), purpose));
        vec![total, sampling, training, ops.linear_backward(&dy, &weight)]
    }

    /// Spans with so many queries, and so many keys.
    fn attend_spans(&self, ops: &dyn Ops, heads: Heads, lengths: &[(usize, usize)]) -> Vec<Tensor> {
        let (queries, keys) = lengths.iter().copied().unzip();
        let [queries, keys] = [queries, keys].map(|lengths: Vec<_>| Spans::of_lengths(lengths, self.compute.device));
        let [query_rows, key_rows] = [&queries, &keys].map(|spans| spans.ranges[lengths.len() - 1].end as i64);
        let qkv = heads.split(&self.qkv(0, query_rows), &self.kv(1, key_rows));
        let sinks = self.sinks();
        let attended = ops.attend(&qkv, sinks.as_ref(), &queries, &keys);
        let gradients =
            ops.attend_backward(&self.random(2, &qkv.q.size()), &qkv, sinks.as_ref(), &queries, &keys, &attended);
        // A span's later rows are small means of many values, so each span is compared by itself.
        let by_span = |x: &Tensor, spans: &Spans| -> Vec<Tensor> {
            spans.ranges.iter().map(|rows| x.narrow(0, rows.start as i64, rows.len() as i64)).collect()
        };
        let of_queries = [&attended.output, &gradients.q].map(|x| by_span(x, &queries));
        let of_keys = [&gradients.k, &gradients.v].map(|x| by_span(x, &keys));
        of_queries.into_iter().chain(of_keys).flatten().chain(sinks.and_then(|own| own.gradient)).collect()
    }

    fn attention(&self, ops: &dyn Ops) -> Vec<Tensor> {
        self.attend_spans(ops, self.heads(), &[(70, 70), (1, 71), (33, 103)])
    }

    fn windows(&self, ops: &dyn Ops) -> Vec<Tensor> {
        if self.model.specs().filter_map(LayerSpec::attention).all(|spec| spec.heads.window.is_none()) {
            return Vec::new();
        }
        let heads = |window| Heads { window: Some(window), ..self.heads() };
        let mut results = self.attend_over(ops, heads(270), &[5, 270, 400]);
        results.extend(self.attend_spans(ops, heads(37), &[(70, 70), (33, 103)]));
        results.extend(self.extend_over(ops, heads(37), &[0..5, 130..171]));
        results
    }

    fn gates(&self, ops: &dyn Ops) -> Vec<Tensor> {
        let Some(spec) = self.model.specs().filter_map(LayerSpec::attention).find(|spec| spec.is_gated) else {
            return Vec::new();
        };
        let parts = ops.take_gates(&self.random(0, &[self.rows, spec.qkv.shape()[0]]), spec.heads);
        vec![parts.qkv, parts.gates]
    }

    pub fn long_attention(&self, ops: &dyn Ops) -> Vec<Tensor> {
        self.attend_spans(ops, self.heads(), &[(40, 40), (9, 49), (2400, 2440), (5, 45)])
    }

    /// The sampler's calls into libraries give a row the same bits wherever it stands, in a batch of any size.
    pub fn invariance(&self, ops: &dyn Ops, lora_rank: i64) -> Result<()> {
        let options = self.compute.options();
        let on_gpu = self.compute.device.is_cuda();
        // cuBLAS chooses its kernel by the number of rows. These are all that a graph has, and some of an extend pass's.
        let of_graphs = (1..=1024).map(|lanes| crate::decoder::padded(lanes) as i64);
        let mut counts = BTreeSet::from([1, 7, 16, 25, 70]);
        counts.extend(of_graphs.chain([17, 97, 333, 701, 1500, 2049, 3071, 4096]).filter(|_| on_gpu));
        let most = counts.last().copied().unwrap_or_default();
        let mut products = BTreeSet::from([([self.model.vocabulary, self.model.hidden], false)]);
        for projection in self.model.specs().flat_map(LayerSpec::projections) {
            products.insert((projection.shape(), projection.bias));
            for (_, outputs) in projection.parts.iter().filter(|_| lora_rank > 0) {
                products.extend([([lora_rank, projection.shape()[1]], false), ([*outputs, lora_rank], false)]);
            }
        }
        for (shape, has_bias) in products {
            let weight = Tensor::randn(shape, options);
            let bias = has_bias.then(|| Tensor::randn([shape[0]], options));
            let x = Tensor::randn([most + 9, shape[1]], options);
            let product = |x: &Tensor| ops.linear(&x.copy(), &weight, bias.as_ref(), Purpose::Sampling);
            let whole = product(&x);
            for &count in &counts {
                let same = product(&x.narrow(0, 9, count)).equal(&whole.narrow(0, 9, count));
                ensure!(same, "a product with weights {shape:?} gives other bits in a batch of {count}");
            }
        }
        self.invariance_to_cuts(ops)
    }
}
