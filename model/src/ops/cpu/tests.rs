//! The products in every instruction set that this processor has, against libtorch in double precision.

use tch::{Kind, Tensor};

use super::Products;
use super::tile::Kernel;
use crate::ops::tests::random;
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
            for keep in [false, true] {
                let own = weight.copy();
                let packed = products.pack(&own, keep);
                assert!(products.packed(&x, &packed, Some(&bias)).equal(&ours), "{}", what("packed"));
                assert!(!keep || own.equal(&weight), "{}", what("a kept weight"));
            }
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
        assert_close(&products.packed(&x, &products.pack(&flat, false), None), &exact(&flat), 64, name);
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
