//! The last word on a form of the kernels: a whole model decodes as it does in a run, and the learner must agree.
//!
//! Comparing operations one by one misses what lies between them: capture, replay, steps that are queued ahead, and
//! memory that is used again.

use std::mem::discriminant;
use std::ops::Range;

use anyhow::{Result, ensure};
use stagger_common::config::Kernels;
use stagger_common::{Content, Trajectory};
use tch::{Kind, Tensor};

use crate::architecture::spec::LayerSpec;
use crate::decoder::{Carried, Chunk, Decoder, Draw, Drawing, Drawn, Feed, Graphs, KvCache, Output, TableStart};
use crate::{Architecture, Compute, Holding, Packed, SharedPrompt, Values, Weights, download, upload};

/// The cases for single operations have the whole vocabulary.
const VOCABULARY: i64 = 512;
/// In each step. They take graphs of three sizes.
const LANES: [usize; 6] = [17, 9, 3, 3, 2, 2];

/// On the model's own widths, with one block of each kind that it has.
pub fn with_random_weights(model: &Architecture, kernels: Kernels, compute: Compute) -> Result<()> {
    let mut model = model.clone();
    let kind = |block: &[LayerSpec]| {
        let attention =
            |layer: &LayerSpec| layer.attention().map(|spec| (spec.heads, spec.rope.clone(), spec.keys, spec.lends_as));
        Vec::from_iter(block.iter().map(|layer| (discriminant(&layer.kind), attention(layer))))
    };
    for block in std::mem::take(&mut model.blocks) {
        if model.blocks.iter().all(|other| kind(other) != kind(&block)) {
            model.blocks.push(block);
        }
    }
    model.layers = model.blocks.len();
    model.vocabulary = model.vocabulary.min(VOCABULARY);
    // With random weights, a tied output layer would be sure of each token's own repetition.
    model.tied = false;
    model.scorer = false;
    model.scales.logits = 1.0;

    let weights = Weights::load(Values::Zeros(&model), Holding::plain(compute))?;
    tch::manual_seed(0);
    weights.trained.named().for_each(|(name, mut tensor)| randomize(name, &mut tensor, model.scales.norm_offset));
    let decoder = Decoder::new(weights, kernels)?.replaying_experts(true);
    // Lengths beyond 1,024 have another graph, and the interpreter would take minutes to reach them.
    let gap = largest_gap(&decoder, if compute.device.is_cuda() { 1021 } else { 5 })?;
    let limit = if compute.kind == Kind::Float { 2e-3 } else { 0.12 };
    ensure!(gap < limit, "the sampler's log-probabilities differ from the learner's by up to {gap:.1e}");
    Ok(())
}

/// Each layer then keeps the size of its input, and so matters to the result.
fn randomize(name: &str, tensor: &mut Tensor, norm_offset: f64) {
    let _ = match name {
        _ if name.ends_with("linear_attn.norm.weight") => tensor.fill_(1.0),
        _ if name.ends_with("scale") || name.ends_with("scalar") => tensor.fill_(1.0),
        _ if name.ends_with("norm.weight") || name.contains("layernorm_") => tensor.fill_(1.0 - norm_offset),
        // States fade slowly, so that a token which is taken in twice shows.
        _ if name.ends_with("A_log") => tensor.fill_(-3.0),
        _ => tensor.normal_(0.0, (tensor.size()[tensor.dim() - 1] as f64).sqrt().recip()),
    };
}

/// A sequence that is being sampled.
struct Sequence {
    prompt: usize,
    /// The cache rows of its prompt, and of each token that was fed.
    rows: Vec<u32>,
    sample: Content,
}

fn draws(step: usize, lanes: usize) -> Vec<Draw> {
    let uniform = |lane: usize| ((step * 31 + lane * 7) % 19) as f32 / 19.0 + 0.02;
    (0..lanes).map(|lane| Draw { temperature: 1.0, uniform: uniform(lane) }).collect()
}

/// Between the log-probability with which a token was drawn and that of a learner's pass. As in a run, each step is queued
/// before the last one's tokens are read, and a recurrent state stays in one recent row.
pub fn largest_gap(decoder: &Decoder, longest_prompt: usize) -> Result<f32> {
    let token = |index: usize| (index as i64 * 37 % decoder.architecture.vocabulary) as u32;
    let prompts = [longest_prompt, 2].map(|length| Vec::from_iter((length..2 * length).map(token)));
    let prompt_rows = [Vec::from_iter(2..2 + longest_prompt as u32), vec![1, 0]];
    let mut free_rows = 2 + longest_prompt as u32..;

    let rows = longest_prompt + 2 + LANES.iter().sum::<usize>();
    let is_recurrent = decoder.architecture.delta_shape().is_some();
    let mut cache = decoder.new_cache(rows, if is_recurrent { LANES[0] + 2 } else { rows });
    for (prompt, rows) in prompt_rows.iter().enumerate().filter(|_| is_recurrent) {
        rows.iter().for_each(|row| cache.set_recent_row(*row, (LANES[0] + prompt) as u32));
    }
    cache.reserve_tables(LANES[0], longest_prompt + LANES.len());
    let start = |table: usize, rows| TableStart { table, rows, prompt: prompts[table % 2].len(), images: &[] };
    decoder.set_tables(&mut cache, &[start(0, &[][..]), start(1, &[])]);
    let chunk = |table: usize, own: Range<usize>| Chunk {
        table,
        position: own.start,
        tokens: &prompts[table][own.clone()],
        rows: &prompt_rows[table][own],
    };
    // The longer prompt comes in two chunks.
    let _ = decoder.extend(&mut cache, &[chunk(0, 0..longest_prompt / 2)])?;
    let logits = decoder.extend(&mut cache, &[chunk(0, longest_prompt / 2..longest_prompt), chunk(1, 0..2)])?;
    let logits = logits.repeat([LANES[0] as i64, 1]).narrow(0, 0, LANES[0] as i64);
    let new = |prompt: usize| Sequence { prompt, rows: prompt_rows[prompt].clone(), sample: Content::default() };
    let mut sequences = Vec::from_iter((0..LANES[0]).map(|lane| new(lane % 2)));
    extend(&mut sequences, decoder.sample(&logits, &draws(0, LANES[0])));
    decoder.set_tables(&mut cache, &Vec::from_iter((0..LANES[0]).map(|table| start(table, &prompt_rows[table % 2]))));

    let mut graphs = Graphs::new(decoder);
    let mut queued = None::<Drawing>;
    for (step, lanes) in LANES.into_iter().enumerate() {
        let mut feeds = Vec::new();
        for (table, Sequence { rows, sample, .. }) in sequences[..lanes].iter_mut().enumerate() {
            let row = free_rows.next().expect("the rows have no end");
            feeds.push(Feed { token: sample.tokens[sample.tokens.len() - 1], position: rows.len(), table, row });
            rows.push(row);
            cache.set_recent_row(row, if is_recurrent { table as u32 } else { row });
        }
        let drawn = match &mut graphs {
            Some(graphs) => {
                let carried = Vec::from_iter((0..lanes).filter(|_| step > 0).map(|to| Carried { from: to, to }));
                let next = graphs.start(decoder, &cache, &feeds, &draws(step + 1, lanes), &carried)?;
                queued.replace(next).map(Drawing::wait).unwrap_or_default()
            }
            None => decoder.sample(&decoder.feed(&mut cache, &feeds), &draws(step + 1, lanes)),
        };
        extend(&mut sequences, drawn);
    }
    extend(&mut sequences, queued.map(Drawing::wait).unwrap_or_default());
    gap_to_learner(decoder, &cache, &prompts, sequences)
}

fn extend(sequences: &mut [Sequence], drawn: Vec<Drawn>) {
    for (Sequence { sample, .. }, Drawn { token, logprob, .. }) in sequences.iter_mut().zip(drawn) {
        sample.tokens.push(token);
        sample.logprobs.push(logprob);
        sample.versions.push(0);
    }
}

/// NaN, if the learner has one.
fn gap_to_learner(
    decoder: &Decoder,
    cache: &KvCache,
    prompts: &[Vec<u32>],
    mut sequences: Vec<Sequence>,
) -> Result<f32> {
    let width = decoder.architecture.experts_per_token();
    let device = decoder.compute().device;
    for Sequence { prompt, rows, sample } in sequences.iter_mut().filter(|_| width > 0) {
        let mut experts: Vec<u8> = cache.experts_of(rows.iter().copied()).wait();
        // The last token was never fed.
        experts.resize(experts.len() + width, 0);
        sample.experts = experts.split_off(prompts[*prompt].len() * width).into();
        sample.prompt_experts = experts.into();
    }
    let samples: Vec<_> = sequences.iter().map(|own| Trajectory::new(own.sample.clone())).collect::<Result<_, _>>()?;
    let group = |(index, prompt)| SharedPrompt {
        prompt,
        images: &[],
        trajectories: samples
            .iter()
            .zip(&sequences)
            .filter(|(_, own)| own.prompt == index)
            .map(|(sample, _)| sample)
            .collect(),
    };
    let groups = Vec::from_iter(prompts.iter().map(Vec::as_slice).enumerate().map(group));
    let learned = decoder.measure(&Packed::of(&groups, device), Output::LogProbs(1.0));
    let sampled = Vec::from_iter(groups.iter().flat_map(|own| &own.trajectories).flat_map(|own| own.logprobs.clone()));
    Ok(download::<f32>(&(learned - upload(&Tensor::from_slice(&sampled), device)).abs().max())[0])
}
