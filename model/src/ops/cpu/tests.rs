//! The products in every instruction set that this processor has, against libtorch in double precision.

use tch::{Kind, Tensor};

use super::Products;
use super::tile::Kernel;
use crate::ops::tests::random;
use crate::ops::{Format, Quantized};
use crate::runtime::instructions::Isa;

fn every_form() -> impl Iterator<Item = (&'static str, Products)> {
    let real = Isa::at_hand().map(|isa| (isa.name(), Products::new(|format| Kernel::new(isa, format))));
    real.chain([("AVX-512's shapes", Products::new(Kernel::like_avx512))])
}

/// Rows, outputs and inputs: single ones, odd ones, and enough of each for several blocks or slabs.
const SHAPES: [[i64; 3]; 9] = [
    [1, 1, 1],
    [1, 64, 64],
    [7, 37, 71],
    [29, 192, 1600],
    [5, 70, 3101],
    [1601, 24, 64],
    [3, 3300, 8],
    [310, 130, 258],
    [2, 3073, 1538],
];

/// To within one rounding of the result, and the error of an fp32 sum of so many terms.
fn assert_close(ours: &Tensor, exact: &Tensor, terms: i64, what: &str) {
    let rounding = if ours.kind() == Kind::Float { 1e-7 } else { 1.0 / 256.0 };
    assert!(ours.to_kind(Kind::Double).allclose(exact, rounding, 1e-6 + 3e-7 * terms as f64, false), "{what}");
}

fn pack(products: &Products, weight: &Tensor) -> super::PackedWeight {
    let (shape, kind) = (weight.size2().unwrap().into(), weight.kind());
    let packed = products.weight_in(&random(0, &[products.words(shape, kind)], Kind::Float), shape, kind);
    packed.set(weight);
    packed
}

#[test]
fn products_match_exact_ones_in_every_instruction_set_and_across_every_boundary() {
    for ([rows, outputs, inputs], kind) in SHAPES.into_iter().flat_map(|s| [(s, Kind::Float), (s, Kind::BFloat16)]) {
        let (x, dy) = (random(0, &[rows, inputs], kind), random(1, &[rows, outputs], kind));
        let (weight, bias) = (random(2, &[outputs, inputs], kind), random(3, &[outputs], kind));
        let start = random(4, &[outputs, inputs], Kind::Float);
        let [x64, dy64, weight64] = [&x, &dy, &weight].map(|tensor| tensor.to_kind(Kind::Double));
        let (y, dx) = (x64.mm(&weight64.tr()) + &bias, dy64.mm(&weight64));
        let gradient = dy64.tr().mm(&x64) + &start;
        for (name, products) in every_form() {
            let what = |product: &str| format!("{product} in {name} and {kind:?}, {rows} x {outputs} x {inputs}");
            let (ours, total) = (products.forward(&x, &weight, Some(&bias)), start.copy());
            assert_close(&ours, &y, inputs, &what("forward"));
            assert_close(&products.backward(&dy, &weight), &dx, outputs, &what("backward"));
            products.accumulate(&total, &dy, &x);
            assert_close(&total, &gradient, rows + 1, &what("the weight's gradient"));
            let packed = pack(&products, &weight);
            assert!(products.packed(&x, &packed, Some(&bias)).equal(&ours), "{}", what("packed"));
            assert!(packed.rows(0..outputs).equal(&weight), "{}", what("a weight that is taken back"));
        }
    }
}

#[test]
fn a_row_has_the_same_bits_in_any_batch_in_every_instruction_set() {
    for kind in [Kind::Float, Kind::BFloat16] {
        let (x, weight) = (random(0, &[120, 1700], kind), random(1, &[70, 1700], kind));
        for (name, products) in every_form() {
            let whole = products.forward(&x, &weight, None);
            for count in [1, 2, 5, 8, 32] {
                let some = products.forward(&x.narrow(0, 9, count), &weight, None);
                assert!(some.equal(&whole.narrow(0, 9, count)), "{name} in {kind:?} with {count} rows");
            }
        }
    }
}

#[test]
fn operands_may_be_views_at_odd_places() {
    let [x, weight] = [0, 1].map(|seed| random(seed, &[64, 67], Kind::BFloat16).narrow(1, 1, 64));
    let flat = random(2, &[1 + 64 * 64], Kind::BFloat16).narrow(0, 1, 64 * 64).view([64, 64]);
    let exact = |weight: &Tensor| x.to_kind(Kind::Double).mm(&weight.to_kind(Kind::Double).tr());
    for (name, products) in every_form() {
        assert_close(&products.forward(&x, &weight, None), &exact(&weight), 64, name);
        assert_close(&products.packed(&x, &pack(&products, &flat), None), &exact(&flat), 64, name);
    }
}

#[test]
fn kernels_run_on_all_of_libtorch_s_threads() {
    let threads = std::sync::Mutex::new(std::collections::HashSet::new());
    let expected = tch::get_num_threads() as usize;
    crate::bridge::on_each_thread(&|| assert!(threads.lock().unwrap().insert(std::thread::current().id())));
    assert_eq!(threads.into_inner().unwrap().len(), expected);
}

#[test]
fn exponentials_are_within_two_units_in_the_last_place_and_masked_scores_give_zero() {
    let exponents = Vec::from_iter((0..175_000).map(|step| step as f32 * 1e-3 - 87.0));
    let mut powers = exponents.clone();
    super::vector::exp(&mut powers, |x| x);
    for (x, power) in exponents.into_iter().zip(powers) {
        assert!(power.to_bits().abs_diff((f64::from(x).exp() as f32).to_bits()) <= 2, "e^{x} is not {power}");
    }
    let mut edges = [f32::NEG_INFINITY, -88.0, 0.0, f32::INFINITY, f32::NAN];
    super::vector::exp(&mut edges, |x| x);
    assert!(edges[..3] == [0.0, 0.0, 1.0] && edges[3].is_finite() && edges[4].is_nan(), "{edges:?}");
}

#[test]
fn integers_are_rounded_as_libtorch_rounds_them_and_lie_within_a_step_of_their_weights() {
    for (format, kind) in [(Format::Int8, Kind::Float), (Format::Int4, Kind::Float), (Format::Int4, Kind::BFloat16)] {
        let weights = random(0, &[3, 70, 101], kind);
        let _ = weights.get(1).narrow(1, 32, 32).zero_();
        let [ours, theirs] = [&weights, &weights.ones_like()].map(|values| Quantized::of(format, values));
        theirs.set_portably(&weights);
        assert!(ours.codes.equal(&theirs.codes) && ours.scales.equal(&theirs.scales), "{format:?} of {kind:?}");
        let widened = super::quantized::widen(&ours, Kind::Float);
        assert!(widened.equal(&ours.widen_portably(Kind::Float)), "{format:?} of {kind:?}");
        // By hand: a group of 32 normal values reaches about 2.4, and an even error is a step over the root of 12.
        let expected = 2.4 / f64::from(1 << (format.bits() - 1)) / 12f64.sqrt();
        let error = (widened - &weights).std(false).double_value(&[]);
        assert!((0.8 * expected..1.2 * expected).contains(&error), "{format:?} is off by {error}");
    }
}

#[test]
fn quantized_products_match_exact_ones_and_ignore_the_batch_in_every_instruction_set() {
    for (format, isa) in Isa::at_hand().flat_map(|isa| [(Format::Int8, isa), (Format::Int4, isa)]) {
        let (x, bias) = (random(0, &[79, 101], Kind::Float), random(1, &[70], Kind::Float));
        // Some models have a few inputs far above the rest.
        let _ = x.get(3).get(7).fill_(3000.0);
        let weight = Quantized::of(format, &random(2, &[1, 70, 101], Kind::Float));
        let product = |x: &Tensor| {
            super::quantized::product(super::Tiles::new(isa), x, &weight, Some(&bias), &[(0, 0, x.size()[0])])
        };
        let (ours, exact) = (product(&x), x.mm(&weight.widen_portably(Kind::Float).get(0).tr()) + &bias);
        let errors = (&ours - &exact).abs().amax([1], false) / exact.abs().amax([1], false);
        assert!(errors.max().double_value(&[]) < 2e-4, "{format:?} in {isa:?}: {errors}");
        assert!([1, 3, 8].iter().all(|count| product(&x.narrow(0, 9, *count)).equal(&ours.narrow(0, 9, *count))));
        let _ = x.get(0).get(5).fill_(f64::NAN);
        assert_eq!(product(&x).isnan().sum(Kind::Int64).int64_value(&[]), 70);
    }
}
