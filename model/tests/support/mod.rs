//! What several of the model's tests need.
#![allow(dead_code)]

pub mod expected;

use stagger_common::{Trajectory, config};
use stagger_model::{
    Chunk, Compute, Decoder, Holding, KvCache, Lora, Packed, SharedPrompt, Source, TableStart, Training, Values,
    Weights,
};
use tch::{Device, Kind, Tensor};

pub fn load(source: &Source, compute: Compute) -> Weights {
    Weights::load(Values::Stored(source), Holding::plain(compute)).unwrap()
}

/// With clear gradients, in buckets that are padded for three ranks.
pub fn to_train(values: Values, compute: Compute, lora_rank: usize) -> Weights {
    let mut holding = Holding::plain(compute);
    holding.partition.size = 3;
    holding.lora = Lora::new(lora_rank, &config::Lora::default());
    holding.training = Some(Training { seed: 0, slices: Kind::Float });
    let weights = Weights::load(values, holding).unwrap();
    weights.gradients.as_ref().unwrap().clear();
    weights
}

/// Each prompt, with its completions.
pub fn pack(groups: &[(Vec<u32>, Vec<Vec<u32>>)], device: Device) -> Packed {
    let trajectory = |ids: &Vec<u32>| Trajectory::of_tokens(ids.clone());
    let all = Vec::from_iter(groups.iter().map(|(_, own)| Vec::from_iter(own.iter().map(trajectory))));
    let shared = groups.iter().zip(&all).map(|((prompt, _), own)| SharedPrompt {
        prompt,
        images: &[],
        trajectories: own.iter().collect(),
    });
    Packed::of(&Vec::from_iter(shared), device)
}

/// Computes each prompt's tokens into its rows, with the table of its own index. Returns the logits after each.
pub fn prefill(decoder: &Decoder, cache: &mut KvCache, prompts: &[(&[u32], &[u32])]) -> Tensor {
    cache.reserve_tables(prompts.len(), 100);
    let start = |(table, (tokens, _)): (usize, &(&[u32], _))| TableStart {
        table,
        rows: &[],
        prompt: tokens.len(),
        images: &[],
    };
    decoder.set_tables(cache, &Vec::from_iter(prompts.iter().enumerate().map(start)));
    let chunks = prompts.iter().enumerate().map(|(table, (tokens, rows))| Chunk { table, position: 0, tokens, rows });
    decoder.extend(cache, &Vec::from_iter(chunks)).unwrap()
}

/// After the tokens 7, 8 and 9.
pub fn logits(decoder: &Decoder) -> Tensor {
    prefill(decoder, &mut decoder.new_cache(3, 3), &[(&[7, 8, 9], &[0, 1, 2])]).get(0).to_kind(Kind::Float)
}
