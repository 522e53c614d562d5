//! What several of the model's tests need.
#![allow(dead_code)]

use stagger_common::{Trajectory, config};
use stagger_model::{
    Compute, Decoder, Holding, Lora, Packed, Prefill, SharedPrompt, Source, Training, Values, Weights,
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
    let shared =
        groups.iter().zip(&all).map(|((prompt, _), own)| SharedPrompt { prompt, trajectories: own.iter().collect() });
    Packed::of(&Vec::from_iter(shared), device)
}

/// After the tokens 7, 8 and 9.
pub fn logits(decoder: &Decoder) -> Tensor {
    let prompt = Prefill { tokens: &[7, 8, 9], rows: &[0, 1, 2] };
    decoder.prefill_rows(&mut decoder.new_cache(3, 3), &[prompt]).get(0).to_kind(Kind::Float)
}
