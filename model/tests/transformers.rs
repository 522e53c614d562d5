//! Each family against what transformers computes for it. scripts/make_fixtures.py makes the answers.

mod support;

use std::collections::HashMap;

use serde::Deserialize;
use serde_json::{Value, json};
use stagger_common::config::Kernels;
use stagger_common::{Snapshot, Version};
use stagger_model::{Compute, Decoder, Destination, Feed, Keep, Mesh, Output, Publisher, Source, TableStart, Values};
use stagger_task::{Prompt, Tokenizer};
use support::{logits, pack, to_train};
use tch::{Device, Kind, Tensor};

const FIXTURES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/fixtures/pytorch");
const TEMPERATURE: f64 = 0.7;

#[derive(Deserialize)]
struct Inputs {
    groups: Vec<(Vec<u32>, Vec<Vec<u32>>)>,
    chats: Vec<(Vec<Value>, Vec<u32>)>,
    text: (String, Vec<u32>),
}

struct Case {
    name: String,
    source: Source,
    decoder: Decoder,
    inputs: Inputs,
    expected: HashMap<String, Tensor>,
    tolerance: f64,
}

/// Every family in both precisions, on every device at hand.
fn cases() -> Vec<Case> {
    let devices = [Device::Cpu].into_iter().chain(tch::Cuda::is_available().then_some(Device::Cuda(0)));
    let computes = devices.flat_map(|device| [Kind::Float, Kind::BFloat16].map(|kind| Compute { device, kind }));
    let case = |family: &str, compute: Compute| {
        let source = Source::open(&format!("{FIXTURES}/{family}")).unwrap();
        Case {
            name: format!("{family} on {compute:?}"),
            decoder: Decoder::load(&source, compute, Kernels::Auto).unwrap(),
            inputs: serde_json::from_slice(&std::fs::read(format!("{FIXTURES}/{family}.json")).unwrap()).unwrap(),
            expected: Tensor::read_safetensors(format!("{FIXTURES}/{family}.safetensors"))
                .unwrap()
                .into_iter()
                .collect(),
            tolerance: if compute.kind == Kind::Float { 2e-5 } else { 6e-2 },
            source,
        }
    };
    computes.flat_map(|compute| ["llama", "qwen2", "qwen3"].map(|family| case(family, compute))).collect()
}

fn with(kernels: Kernels, case: Case) -> Case {
    let name = format!("{} with {kernels} kernels", case.name);
    Case { name, decoder: Decoder::new(case.decoder.weights, kernels).unwrap(), ..case }
}

fn is_on_gpu(case: &Case) -> bool {
    case.decoder.compute().device.is_cuda()
}

/// With those, each in the form of the kernels that is not its device's default.
fn native() -> Vec<Case> {
    let other = |case: Case| with(if is_on_gpu(&case) { Kernels::Fused } else { Kernels::Portable }, case);
    cases().into_iter().chain(cases().into_iter().map(other)).collect()
}

/// The interpreter is slow, so it takes each family in one precision.
fn interpreted() -> Vec<Case> {
    let is_chosen = |case: &Case| case.name.starts_with("qwen2") == (case.decoder.compute().kind == Kind::BFloat16);
    let chosen = cases().into_iter().filter(|case| !is_on_gpu(case) && is_chosen(case));
    chosen.map(|case| with(Kernels::Interpreted, case)).collect()
}

impl Case {
    fn check(&self, what: &str, ours: &Tensor) {
        let (ours, expected) = (ours.to_device(Device::Cpu).to_kind(Kind::Float), &self.expected[what]);
        assert_eq!(ours.size(), expected.size(), "{what} of {}", self.name);
        let error = ((ours - expected).norm() / expected.norm()).double_value(&[]);
        assert!(error < self.tolerance, "{what} of {} is off by {error}", self.name);
    }
}

#[test]
fn logits_match_with_the_cache_and_without() {
    check_logits(native());
}

#[test]
fn interpreted_logits_match_with_the_cache_and_without() {
    check_logits(interpreted());
}

fn check_logits(cases: Vec<Case>) {
    for case in cases {
        let (decoder, (prompt, completions)) = (&case.decoder, &case.inputs.groups[0]);
        let whole = [&prompt[..], &completions[2]].concat();
        let mut cache = decoder.new_cache(1000, 1000);
        let rows_from = |start: u32, count: usize| Vec::from_iter((start..).take(count));
        let rows = Vec::from_iter((0..8).map(|extra| rows_from(100 * extra, prompt.len() + extra as usize)));
        let prefixes = Vec::from_iter(rows.iter().map(|rows| (&whole[..rows.len()], &rows[..])));
        case.check("logits", &support::prefill(decoder, &mut cache, &prefixes));

        let rows = &rows_from(905, prompt.len())[..];
        let mut logits = vec![support::prefill(decoder, &mut cache, &[(prompt, rows)])];
        decoder.set_tables(&mut cache, &[TableStart { table: 1, rows, prompt: prompt.len(), images: &[] }]);
        for (index, &token) in completions[2][..7].iter().enumerate() {
            let feed = |table, token, start: u32| Feed {
                token,
                position: prompt.len() + index,
                table,
                row: start + index as u32,
            };
            logits.push(decoder.feed(&mut cache, &[feed(0, 5, 30), feed(1, token, 3)]).narrow(0, 1, 1));
        }
        case.check("logits", &Tensor::cat(&logits, 0));
    }
}

#[test]
fn packed_gradients_match_whether_chunked_recomputed_or_neither() {
    check_gradients(native());
}

#[test]
fn interpreted_packed_gradients_match_whether_chunked_recomputed_or_neither() {
    check_gradients(interpreted());
}

fn check_gradients(cases: Vec<Case>) {
    for mut case in cases {
        for (keep, rows_in_a_chunk) in [(Keep::Activations, 1000), (Keep::Input, 7)] {
            case.decoder.weights = to_train(Values::Stored(&case.source), case.decoder.compute(), 0);
            case.decoder.chunk_logits = rows_in_a_chunk * case.source.architecture.vocabulary;
            let device = case.decoder.compute().device;
            let packed = pack(&case.inputs.groups, device);
            assert_eq!(packed.rows(), 40 + 2 + 36 + 1 + 16, "each prompt is computed once");
            let (log_probs, tape) =
                case.decoder.forward(&packed, Output::LogProbs(TEMPERATURE), keep, &mut |_| Ok(())).unwrap();
            case.check("log_probs", &log_probs);
            let gradients = case.decoder.weights.gradients.as_ref().unwrap();
            let upstream = case.expected["upstream"].to_device(device);
            let mut sent = Vec::new();
            let mut finished = |bucket: usize| {
                sent.insert(0, gradients.kept()[bucket].copy());
                Ok(())
            };
            case.decoder.backward(tape, &upstream, &mut finished).unwrap();
            gradients.named().for_each(|(name, gradient)| case.check(name, &gradient));
            assert!(gradients.kept() == sent, "a bucket was sent early, or not at all");
        }
    }
}

#[test]
fn prompts_get_the_same_ids_with_one_bos_or_none() {
    for Case { name, source, inputs, .. } in cases() {
        let tokenizer = Tokenizer::new(&source.files).unwrap();
        for (messages, ids) in inputs.chats {
            assert_eq!(tokenizer.encode(&Prompt::Chat(messages)).unwrap(), ids, "{name}");
        }
        let (text, ids) = inputs.text;
        assert_eq!(ids.iter().filter(|id| **id == 0).count(), usize::from(name.starts_with("llama")));
        assert_eq!(tokenizer.encode(&Prompt::Text(tokenizer.show(&ids))).unwrap(), ids, "{name}");
        assert_eq!(tokenizer.encode(&Prompt::Text(text)).unwrap(), ids, "{name}");
        let refusal = tokenizer.encode(&Prompt::Chat(vec![json!({"role": "robot", "content": ""})])).unwrap_err();
        assert!(format!("{refusal:#}").contains("unknown role robot"));
    }
}

#[test]
fn new_weights_reach_the_head_tied_or_not_and_survive_an_export() {
    for case in cases() {
        let (architecture, compute) = (&case.source.architecture, case.decoder.compute());
        let before = logits(&case.decoder);
        let learner = to_train(Values::Random(architecture, 0), compute, 0);
        let version = Publisher::new(&learner.trained, compute.kind).publish(Version(1));
        case.decoder.weights.set(&Snapshot::new(Version(1), version.bytes().to_vec())).unwrap();
        let folder = tempfile::tempdir().unwrap();
        stagger_model::export(&case.source, &learner, &mut Mesh::alone(), Destination::run(folder.path())).unwrap();
        let exported = Source::open(folder.path().join("model").to_str().unwrap()).unwrap();
        assert_eq!(&exported.architecture, architecture);
        assert_eq!(exported.files.0["tokenizer.json"], case.source.files.0["tokenizer.json"]);

        let expected = logits(&Decoder::new(learner, Kernels::Auto).unwrap());
        assert!(
            logits(&case.decoder).allclose(&expected, 0.0, 1e-6, false) && !before.allclose(&expected, 0.0, 0.1, false)
        );
        let reloaded = Decoder::load(&exported, compute, Kernels::Auto).unwrap();
        assert!(logits(&reloaded).allclose(&expected, 0.0, 1e-6, false));
    }
}

#[test]
fn a_libtorch_error_becomes_one_line_and_leaves_autograd_working() {
    let x = Tensor::ones([2, 3], (Kind::Float, Device::Cpu)).set_requires_grad(true);
    let error = stagger_model::runtime::guard(|| Ok(x.mm(&x))).unwrap_err().to_string();
    assert_eq!(error, "mat1 and mat2 shapes cannot be multiplied (2x3 and 2x3)");
    assert!(Tensor::run_backward(&[x.sum(Kind::Float)], &[&x], false, false)[0].equal(&x.ones_like()));
}
