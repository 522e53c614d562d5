//! Both families that see, against what transformers and its processors make of tests/fixtures/pytorch/vision.

mod support;

use std::collections::BTreeMap;

use stagger_common::config::Kernels;
use stagger_common::{Config, Placed, Trajectory};
use stagger_model::{Chunk, Compute, Decoder, Feed, Packed, SharedPrompt, Source, TableStart, Values};
use stagger_task::Tokenizer;
use stagger_task::data::{Reader, Row, Use};
use stagger_task::vision::pixels;
use support::expected::{Expected, assert_pass, native};
use support::to_train;
use tch::{Device, Kind};
use xxhash_rust::xxh3::xxh3_64;

const VISION: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/fixtures/pytorch/vision");

fn read(name: &str) -> Vec<u8> {
    std::fs::read(format!("{VISION}/{name}")).unwrap()
}

/// The rows have one image, none, three and one. Their ids must be the processor's.
fn each_case(check: impl Fn(&str, &Decoder, Kernels, &[Row], &Expected)) {
    for family in ["gemma3", "qwen3.5"] {
        let source = Source::open(&format!("{VISION}/{family}")).unwrap();
        let expected: Expected = serde_json::from_slice(&read(&format!("{family}/expected.json"))).unwrap();
        let (config, tokenizer) = (&Config::default(), &Tokenizer::new(&source.files).unwrap());
        let reader = Reader { config, tokenizer, context: 512, vocabulary: 275, usage: Use::Complete };
        let (rows, _) = reader.read(&format!("{VISION}/rows.jsonl").parse().unwrap()).unwrap();
        assert_eq!(Vec::from_iter(rows.iter().map(|row| row.images.len())), [1, 0, 3, 1]);
        for (row, (ids, _)) in rows.iter().zip(&expected.groups) {
            assert_eq!(&tokenizer.plain_ids(&row.prompt), ids, "{family}");
        }
        // The interpreter is slow, and only Gemma's images change what happens around a kernel.
        let interpreted = (family == "gemma3").then_some((Kernels::Interpreted, Device::Cpu));
        for (kernels, device) in native().into_iter().chain(interpreted) {
            let weights = to_train(Values::Stored(&source), Compute { device, kind: Kind::Float }, 0);
            let decoder = Decoder::new(weights, kernels).unwrap();
            check(&format!("{family} with {kernels} kernels"), &decoder, kernels, &rows, &expected);
        }
    }
}

#[test]
fn each_kind_of_file_has_the_pixels_that_pillow_finds_and_none_that_is_cut_short_has_any() {
    for (name, hash) in serde_json::from_slice::<BTreeMap<String, String>>(&read("pixels.json")).unwrap() {
        let file = read(&format!("images/{name}"));
        assert_eq!(format!("{:016x}", xxh3_64(&pixels::decode(&file).unwrap())), hash, "{name}");
        assert!(pixels::decode(&file[..file.len() - 40]).is_err(), "{name}");
    }
}

#[test]
fn a_batch_with_one_image_several_and_none_has_the_gradients_of_transformers_and_sees_each_image_once() {
    each_case(|name, decoder, kernels, rows, expected| {
        let completions =
            |(_, all): &(_, Vec<Vec<u32>>)| Vec::from_iter(all.iter().cloned().map(Trajectory::of_tokens));
        let all = Vec::from_iter(expected.groups.iter().map(completions));
        let groups = rows.iter().zip(&all).map(|(row, own)| SharedPrompt {
            prompt: &row.prompt,
            images: &row.images,
            trajectories: own.iter().collect(),
        });
        let packed = Packed::of(&Vec::from_iter(groups), decoder.compute().device);
        assert_pass(name, decoder, &packed, kernels, expected);
        if kernels != Kernels::Interpreted {
            let _ = decoder.measure(&packed, stagger_model::Output::LogProbs(1.0));
        }
        assert_eq!(decoder.weights.sight.as_ref().unwrap().runs(), 5, "{name}");
    });
}

#[test]
fn a_prompt_of_several_images_goes_on_as_in_transformers_wherever_it_may_be_cut() {
    each_case(|name, decoder, kernels, rows, expected| {
        let (prompt, completion) = (&rows[2].prompt, &expected.groups[2].1[0]);
        let (images, cache_rows) = (Placed::all(prompt, &rows[2].images).unwrap(), Vec::from_iter(0..200));
        let is_inside = |cut: &usize| images.iter().any(|own| own.start < *cut && *cut < own.positions().end);
        let cuts = (1..prompt.len()).rev().filter(|cut| !(decoder.architecture.sees_images_whole() && is_inside(cut)));
        for cut in cuts.skip(20).step_by(3).take(if kernels == Kernels::Interpreted { 1 } else { usize::MAX }) {
            let mut cache = decoder.new_cache(200, 200);
            cache.reserve_tables(1, 200);
            decoder
                .set_tables(&mut cache, &[TableStart { table: 0, rows: &[], prompt: prompt.len(), images: &images }]);
            let [_, first] = [0..cut, cut..prompt.len()].map(|own| {
                let chunk =
                    Chunk { table: 0, position: own.start, tokens: &prompt[own.clone()], rows: &cache_rows[own] };
                decoder.extend(&mut cache, &[chunk]).unwrap()
            });
            let second =
                decoder.feed(&mut cache, &[Feed { token: completion[0], position: prompt.len(), table: 0, row: 199 }]);
            // Each row before has completions of 2 and 13 tokens.
            for ((logits, token), theirs) in [first, second].iter().zip(completion).zip(&expected.log_probs[30..]) {
                let ours = logits.log_softmax(1, Kind::Float).double_value(&[0, (*token).into()]);
                assert!(
                    (ours - f64::from(*theirs)).abs() < 1e-4,
                    "{name} gives {ours}, not {theirs}, when cut at {cut}"
                );
            }
        }
    });
}
