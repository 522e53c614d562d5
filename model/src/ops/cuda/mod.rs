//! The operations as Triton kernels, whose source is in `model/kernels`. Products stay with cuBLAS, and attention in
//! training with libtorch.
//!
//! Each method describes a [`Launch`], which a back end hands to the CUDA driver or to Triton's interpreter. So all of
//! this file runs on a CPU too.

mod delta;
mod driver;
mod experts;
mod interpreter;
mod launch;
mod libraries;
mod long_spans;
mod quantized;
mod variants;

use anyhow::{Result, ensure};
pub use interpreter::Interpreter;
pub use launch::{Backend, Launch};
pub use libraries::fewest_rows;
use tch::{Device, Kind, Tensor};
#[cfg(test)]
pub use variants::Variant;
pub use variants::is_built;

use super::{
    Activation, Attended, CacheWrite, Delta, DeltaStates, Extensions, Format, Gated, Heads, Lanes, Mixed, Norm, Normed,
    Ops, Purpose, Qkv, Quantized, Rotation, Routed, Router, Scanned, Sequences, Sinks, Sorted,
};
use crate::architecture::spec::LayerSpec;
use crate::device::simulated;
use crate::ops::packing::{Gather, Spans, indices};
use crate::{Architecture, runtime, trace};

/// The largest shapes that have a variant.
const MAX_HIDDEN: i64 = 16_384;
const MAX_HEAD_SIZE: i64 = 512;
const MAX_VOCABULARY: i64 = LOGIT_BLOCK * LOGIT_BLOCKS;

const LOGIT_BLOCK: i64 = 4096;
const LOGIT_BLOCKS: i64 = 256;
const GATE_BLOCK: i64 = 2048;
const HEAD_TILE: i64 = 16;
/// Decode attention cuts a sequence into at most so many stretches, none shorter than this.
const SPLITS: i64 = 32;
const SHORTEST_STRETCH: i64 = 256;

pub struct Fused<B>(pub B);

pub fn on_gpu(architecture: &Architecture) -> Result<&'static dyn Ops> {
    check_shape(architecture)?;
    Ok(&Fused(driver::Driver))
}

pub fn interpreted(architecture: &Architecture, device: Device) -> Result<&'static dyn Ops> {
    ensure!(device == Device::Cpu, "`--kernels interpreted` runs on a CPU; add `--device cpu`");
    check_shape(architecture)?;
    interpreter::start()?;
    simulated::start();
    Ok(&Fused(Interpreter))
}

fn check_shape(architecture: &Architecture) -> Result<()> {
    ensure!(is_built(), "this build has no fused GPU kernels, since the PyTorch that it was built with had no Triton");
    let (delta, mixture) = (architecture.delta_shape(), architecture.specs().find_map(LayerSpec::experts));
    for (name, size, most) in [
        ("head size in linear attention", delta.map_or(0, |own| own.key_size.max(own.value_size)), delta::MAX_SIZE),
        ("convolution", delta.map_or(0, |own| own.taps), delta::MAX_TAPS),
        ("number of experts", mixture.map_or(0, |own| own.down.shape[0]), experts::MAX_EXPERTS),
        ("number of active experts", mixture.map_or(0, |own| own.active), experts::MAX_ACTIVE),
        ("hidden size", architecture.hidden, MAX_HIDDEN),
        ("head size", architecture.head_size, MAX_HEAD_SIZE),
        ("vocabulary", architecture.vocabulary, MAX_VOCABULARY),
    ] {
        ensure!(size <= most, "the fused GPU kernels take a {name} of at most {most}, and this model's is {size}");
    }
    Ok(())
}

fn shape(matrix: &Tensor) -> (i64, i64) {
    matrix.size2().expect("a matrix")
}

fn blocks(count: i64, block: i64) -> i64 {
    (count + block - 1) / block
}

fn floats(shape: &[i64], beside: &Tensor) -> Tensor {
    Tensor::empty(shape, (Kind::Float, beside.device()))
}

/// With the type of `other`.
fn like(other: &Tensor, shape: &[i64]) -> Tensor {
    Tensor::empty(shape, (other.kind(), other.device()))
}

/// Of the queries and of the keys. Without norms a kernel is given `unused`, and does not read it.
fn head_norms<'a>(rotation: Rotation<'a>, unused: &'a Tensor) -> [&'a Tensor; 2] {
    rotation.head_norms.map_or([unused; 2], |norms| [&norms.queries.weight.value, &norms.keys.weight.value])
}

/// Ends the arguments of either gate kernel.
fn with_activation(launch: Launch<'_>, activation: Activation) -> Launch<'_> {
    let ((slope, cubic), (limit, shift)) = (activation.coefficients(), activation.bounds());
    launch.float(slope).float(cubic).float(limit).float(shift).constant("BLOCK", GATE_BLOCK)
}

/// Ends the arguments of either rotation kernel.
fn with_rotation<'a>(launch: Launch<'a>, Rotation { heads, angles, head_norms }: Rotation) -> Launch<'a> {
    let (pairs, norm) = (shape(&angles.cos).1, head_norms.map(|norms| norms.keys));
    launch
        .ints([heads.queries, heads.keys, heads.size / 2, pairs, norm.is_some().into()])
        .float(norm.map_or(0.0, |norm| norm.eps))
        .float(norm.map_or(0.0, |norm| norm.offset))
        .constant("HEADS", HEAD_TILE)
        .at_least("HALF", heads.size / 2)
        .constant("PARTIAL", (2 * pairs < heads.size).into())
}

impl<B: Backend> Fused<B> {
    fn run(&self, launch: Launch) {
        launch.run_on(&self.0);
    }

    fn gather_sums(&self, out: &Tensor, gather: &Gather, x: &Tensor, adds: bool) {
        const BLOCK: i64 = 1024;
        let (copies, width) = (gather.copies(), shape(x).1);
        let launch = Launch::new("sum_rows", &[copies.rows.size()[0], blocks(width, BLOCK)])
            .tensors([x])
            .strided(out)
            .tensors([&copies.rows, &copies.starts, &copies.places])
            .ints([width, out.stride()[0], adds.into()]);
        self.run(launch.constant("BLOCK", BLOCK));
    }

    fn add_column_sums(&self, total: &Tensor, x: &Tensor) {
        const BLOCK: i64 = 32;
        let (rows, width) = shape(x);
        let launch = Launch::new("add_column_sums", &[1, blocks(width, BLOCK)]).tensors([x, total]).ints([rows, width]);
        self.run(launch.constant("BLOCK", BLOCK));
    }
}

impl<B: Backend> Ops for Fused<B> {
    fn linear(&self, x: &Tensor, weight: &Tensor, bias: Option<&Tensor>, purpose: Purpose) -> Tensor {
        libraries::linear(x, weight, bias, purpose)
    }

    fn linear_backward(&self, dy: &Tensor, weight: &Tensor) -> Tensor {
        libraries::linear_backward(dy, weight)
    }

    fn add_weight_gradient(&self, total: &Tensor, dy: &Tensor, x: &Tensor) {
        libraries::add_weight_gradient(total, dy, x);
    }

    fn grouped_linear(&self, x: &Tensor, weights: &Tensor, ends: &Tensor, purpose: Purpose) -> Tensor {
        self.grouped_product(x, weights, true, ends, purpose)
    }

    fn grouped_linear_backward(&self, dy: &Tensor, weights: &Tensor, ends: &Tensor) -> Tensor {
        self.grouped_product(dy, weights, false, ends, Purpose::Training)
    }

    fn add_grouped_weight_gradient(&self, total: &Tensor, dy: &Tensor, x: &Tensor, ends: &Tensor) {
        self.add_grouped_gradient(total, dy, x, ends);
    }

    fn widen(&self, weight: &Quantized, kind: Kind) -> Tensor {
        if weight.format == Format::Fp8 { weight.widen_portably(kind) } else { self.widen_integers(weight, kind) }
    }

    fn quantized_linear(&self, x: &Tensor, weight: &Quantized, bias: Option<&Tensor>, purpose: Purpose) -> Tensor {
        // In a deterministic process, a row's bits must not depend on how many others there are.
        let is_for_few = shape(x).0 <= quantized::MOST_ROWS || runtime::is_deterministic();
        match weight.format {
            Format::Fp8 => self.product_in_fp8(x, weight, bias),
            _ if purpose == Purpose::Sampling && is_for_few => self.integer_product(x, weight, bias, None),
            _ => self.linear(x, &self.widen(weight, x.kind()).get(0), bias, purpose),
        }
    }

    fn grouped_quantized_linear(&self, x: &Tensor, weights: &Quantized, ends: &Tensor, purpose: Purpose) -> Tensor {
        match purpose {
            Purpose::Sampling => self.integer_product(x, weights, None, Some(ends)),
            Purpose::Training => self.grouped_linear(x, &self.widen(weights, x.kind()), ends, purpose),
        }
    }

    fn grouped_quantized_backward(&self, dy: &Tensor, weights: &Quantized, ends: &Tensor) -> Tensor {
        self.grouped_linear_backward(dy, &self.widen(weights, dy.kind()), ends)
    }

    fn route(&self, logits: &Tensor, router: Router, given: Option<&Tensor>, record: Option<CacheWrite>) -> Routed {
        self.choose(logits, router, given, record)
    }

    fn sort_choices(&self, chosen: &Tensor, experts: i64) -> Sorted {
        self.sort(chosen, experts)
    }

    fn mix_rows(&self, x: &Tensor, places: &Tensor, weights: &Tensor) -> Tensor {
        self.mix(x, places, weights)
    }

    fn mix_rows_backward(&self, dy: &Tensor, x: &Tensor, sorted: &Sorted, weights: &Tensor) -> Mixed {
        self.mix_backward(dy, x, &sorted.places, weights)
    }

    fn delta_scan(&self, layer: &Delta, projected: &Tensor, sequences: &Sequences, starts: Option<&Tensor>) -> Scanned {
        self.scan(layer, projected, sequences, starts)
    }

    fn delta_scan_backward(&self, layer: &Delta, projected: &Tensor, sequences: &Sequences, dy: &Tensor) -> Tensor {
        self.scan_backward(layer, projected, sequences, dy)
    }

    fn delta_steps(
        &self,
        layer: &Delta,
        projected: &Tensor,
        states: &DeltaStates,
        lanes: &Lanes,
        runs: &Spans,
    ) -> Tensor {
        self.step_runs(layer, projected, states, lanes, runs)
    }

    fn take_gates(&self, projected: &Tensor, heads: Heads) -> Gated {
        const HEADS: i64 = 8;
        let (rows, all_heads) = (shape(projected).0, heads.queries + 2 * heads.keys);
        let of_heads = |count: i64| like(projected, &[rows, count * heads.size]);
        let parts = Gated { qkv: of_heads(all_heads), gates: of_heads(heads.queries) };
        let launch = Launch::new("take_gates", &[rows, blocks(all_heads, HEADS)])
            .tensors([projected, &parts.qkv, &parts.gates])
            .ints([heads.queries, heads.keys, heads.size]);
        self.run(launch.constant("HEADS", HEADS).at_least("SIZE", heads.size));
        parts
    }

    fn add_rows(&self, total: &Tensor, gather: &Gather, x: &Tensor) {
        self.gather_sums(total, gather, x, true);
    }

    fn sum_rows(&self, out: &Tensor, gather: &Gather, x: &Tensor) {
        self.gather_sums(out, gather, x, false);
    }

    fn add_norm(&self, residual: &Tensor, change: Option<&Tensor>, Norm { weight, eps, offset }: Norm) -> Normed {
        let (rows, width) = shape(residual);
        let input = change.map_or_else(|| residual.shallow_clone(), |_| residual.empty_like());
        let output = Tensor::empty([rows, width], (weight.value.kind(), residual.device()));
        let launch = Launch::new("add_norm", &[rows])
            .tensors([residual, change.unwrap_or(&output), &weight.value, &input, &output])
            .ints([width, change.is_some().into()])
            .float(eps)
            .float(offset);
        self.run(launch.at_least("BLOCK", width));
        Normed { input, output }
    }

    fn norm_backward(&self, dy: &Tensor, x: &Tensor, Norm { weight, eps, offset }: Norm, dx: &Tensor) -> Tensor {
        // Enough programs to fill a GPU, each with a row of the weight's gradient to itself.
        const PROGRAMS: i64 = 1024;
        let (rows, width) = shape(x);
        let rows_each = blocks(rows, PROGRAMS).max(2);
        let (rounded, parts) = (dy.empty_like(), floats(&[blocks(rows, rows_each), width], x));
        let launch = Launch::new("norm_backward", &[shape(&parts).0])
            .tensors([dy, x, &weight.value, dx, &rounded, &parts])
            .ints([rows, rows_each, width])
            .float(eps)
            .float(offset);
        self.run(launch.at_least("BLOCK", width));
        if let Some(total) = &weight.gradient {
            self.add_column_sums(total, &parts);
        }
        rounded
    }

    fn rotate(&self, qkv: &Tensor, rotation: Rotation, cache: Option<CacheWrite>) -> Tensor {
        let Rotation { heads, angles, .. } = rotation;
        let [query_weight, key_weight] = head_norms(rotation, qkv);
        let (rotated, no_rows) = (qkv.empty_like(), Tensor::empty([1], (Kind::Int64, qkv.device())));
        let CacheWrite { pool, rows } = cache.unwrap_or(CacheWrite { pool: qkv, rows: &no_rows });
        let launch = Launch::new("rotate", &[shape(qkv).0, blocks(heads.queries + 2 * heads.keys, HEAD_TILE)])
            .tensors([qkv, &rotated, &angles.cos, &angles.sin, query_weight, key_weight, pool, rows])
            .ints([cache.is_some().into()]);
        self.run(with_rotation(launch, rotation));
        rotated
    }

    fn rotate_backward(&self, d_qkv: &Tensor, qkv: &Tensor, rotation: Rotation) {
        let Rotation { heads, angles, .. } = rotation;
        let [query_weight, key_weight] = head_norms(rotation, qkv);
        let (rows, tiles) = (shape(qkv).0, blocks(heads.queries + heads.keys, HEAD_TILE));
        let parts = floats(&[if rotation.head_norms.is_some() { rows * tiles } else { 1 }, 2, heads.size], qkv);
        let launch = Launch::new("rotate_backward", &[rows, tiles]).tensors([
            d_qkv,
            qkv,
            &angles.cos,
            &angles.sin,
            query_weight,
            key_weight,
            &parts,
        ]);
        self.run(with_rotation(launch, rotation));
        if let Some(norms) = rotation.head_norms {
            let sums = parts.sum_dim_intlist(0, false, Kind::Float);
            norms.queries.weight.add_gradient(|| sums.get(0));
            norms.keys.weight.add_gradient(|| sums.get(1));
        }
    }

    fn swiglu(&self, gate_up: &Tensor, activation: Activation) -> Tensor {
        let (rows, width) = (shape(gate_up).0, shape(gate_up).1 / 2);
        let gated = Tensor::empty([rows, width], (gate_up.kind(), gate_up.device()));
        let launch = Launch::new("swiglu", &[rows, blocks(width, GATE_BLOCK)]).tensors([gate_up, &gated]).ints([width]);
        self.run(with_activation(launch, activation));
        gated
    }

    fn swiglu_backward(&self, dy: &Tensor, gate_up: Tensor, activation: Activation) -> Tensor {
        let (rows, width) = shape(dy);
        let launch = Launch::new("swiglu_backward", &[rows, blocks(width, GATE_BLOCK)]).tensors([&gate_up, dy]);
        self.run(with_activation(launch.ints([width]), activation));
        gate_up
    }

    fn attend(&self, qkv: &Qkv, sinks: Sinks, queries: &Spans, keys: &Spans) -> Attended {
        trace::as_one("attention", || long_spans::attend(qkv, sinks, queries, keys))
    }

    fn attend_backward(
        &self,
        dy: &Tensor,
        qkv: &Qkv,
        sinks: Sinks,
        queries: &Spans,
        keys: &Spans,
        attended: &Attended,
    ) -> Qkv {
        trace::as_one("attention backward", || long_spans::attend_backward(dy, qkv, sinks, queries, keys, attended))
    }

    fn extend_tables(&self, Lanes { tables, lane_tables, positions, .. }: &Lanes, rows: &Tensor) {
        const BLOCK: i64 = 128;
        let count = rows.size()[0];
        let launch = Launch::new("extend_tables", &[blocks(count, BLOCK)])
            .tensors([tables, lane_tables, positions, rows])
            .ints([count, shape(tables).1]);
        self.run(launch.constant("BLOCK", BLOCK));
    }

    fn attend_cached(&self, qkv: &Tensor, heads: Heads, sinks: Sinks, pool: &Tensor, lanes: &Lanes) -> Tensor {
        const MERGED_HEADS: i64 = 4;
        let window = heads.window.unwrap_or(lanes.longest).min(lanes.longest);
        let (count, stretches) = (shape(qkv).0, blocks(window, SHORTEST_STRETCH).min(SPLITS));
        let parts = floats(&[count, heads.queries, stretches, heads.size], qkv);
        let log_masses = floats(&[count, heads.queries, stretches], qkv);
        let output = Tensor::empty([count, heads.query_width()], (qkv.kind(), qkv.device()));
        let run = |launch: Launch| {
            self.run(
                launch.at_least("SIZE", heads.size).constant("SPLITS", SPLITS).constant("SHORTEST", SHORTEST_STRETCH),
            );
        };
        let tiles = heads.keys * blocks(heads.queries / heads.keys, HEAD_TILE);
        run(Launch::new("attend_stretches", &[count, tiles, stretches])
            .tensors([qkv, pool, &lanes.tables, &lanes.lane_tables, &lanes.positions, &parts, &log_masses])
            .ints([shape(&lanes.tables).1, window, heads.queries, heads.keys, heads.size])
            .float(heads.scale)
            .constant("HEADS", HEAD_TILE));
        run(Launch::new("merge_stretches", &[count, blocks(heads.queries, MERGED_HEADS)])
            .tensors([&parts, &log_masses, &lanes.positions, sinks.map_or(qkv, |own| &own.value), &output])
            .ints([sinks.is_some().into(), stretches, window, heads.queries, heads.size])
            .constant("HEADS", MERGED_HEADS));
        output
    }

    fn attend_extended(
        &self,
        qkv: &Tensor,
        heads: Heads,
        sinks: Sinks,
        pool: &Tensor,
        lanes: &Lanes,
        new: &Extensions,
    ) -> Tensor {
        let (count, sharing) = (shape(qkv).0, (heads.queries / heads.keys) as usize);
        let tile = if qkv.kind() == Kind::Float { 16 } else { 64 };
        let firsts = new.all.iter().flat_map(|own| (own.lanes.start * sharing..own.lanes.end * sharing).step_by(tile));
        let tiles = indices(firsts.chain([count as usize * sharing]), qkv.device());
        let output = like(qkv, &[count, heads.query_width()]);
        let launch = Launch::new("attend_extensions", &[tiles.size()[0] - 1, heads.keys])
            .tensors([
                qkv,
                pool,
                &lanes.tables,
                &lanes.lane_tables,
                &lanes.positions,
                &tiles,
                sinks.map_or(qkv, |own| &own.value),
                &output,
            ])
            .ints([
                sinks.is_some().into(),
                shape(&lanes.tables).1,
                heads.window.unwrap_or(lanes.longest),
                heads.queries,
                heads.keys,
                heads.size,
            ])
            .float(heads.scale);
        self.run(launch.constant("QUERIES", tile as i64).at_least("SIZE", heads.size));
        output
    }

    fn log_probs(&self, logits: &Tensor, targets: &Tensor, temperature: f64, with_entropy: bool) -> Tensor {
        let ((rows, width), outputs) = (shape(logits), 1 + i64::from(with_entropy));
        let result = floats(&[rows, outputs], logits);
        let launch = Launch::new("log_probs", &[rows]).tensors([logits, targets, &result]).ints([width, outputs]);
        self.run(launch.float(temperature.recip()));
        result.squeeze_dim(1)
    }

    fn log_probs_backward(&self, dy: &Tensor, logits: Tensor, targets: &Tensor, temperature: f64) -> Tensor {
        let ((rows, width), dy) = (shape(&logits), dy.contiguous());
        let launch = Launch::new("log_probs_backward", &[rows]).tensors([&logits, targets, &dy]);
        self.run(launch.ints([width, dy.numel() as i64 / rows]).float(temperature.recip()));
        logits
    }

    fn sample(&self, logits: &Tensor, draws: &Tensor) -> Tensor {
        let (rows, width) = shape(logits);
        let count = blocks(width, LOGIT_BLOCK);
        let (sums, drawn) = (floats(&[rows, count, 3], logits), floats(&[rows, 3], logits));
        let launch = Launch::new("sum_up_blocks", &[rows, count]).tensors([logits, draws, &sums]).ints([width]);
        self.run(launch.constant("BLOCK", LOGIT_BLOCK));
        let launch = Launch::new("draw", &[rows]).tensors([logits, draws, &sums, &drawn]).ints([width]);
        self.run(launch.constant("BLOCK", LOGIT_BLOCK).constant("BLOCKS", LOGIT_BLOCKS));
        drawn
    }
}
