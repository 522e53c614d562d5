//! transformers has several names for one tensor, by its version and by the class that saved it. Here each has one.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use safetensors::tensor::TensorView;

use crate::Architecture;
use crate::architecture::spec::Stack;
use crate::files::encoded::SCALES;
use crate::files::stored::shape_of;

pub(crate) const EMBEDDING: &str = "model.embed_tokens.weight";
pub(crate) const HEAD: &str = "lm_head.weight";
pub(crate) const SCORE: &str = "score.weight";

pub(crate) type Tensors<'a> = BTreeMap<String, TensorView<'a>>;

/// The name that a tensor has in the checkpoint of a causal model without other towers.
pub(crate) fn own_name(stored: &str) -> String {
    let name = stored.replacen("language_model.", "", 1).replacen("vision_model.", "", 1);
    // Granite's router has an inner layer in its checkpoints, and none in memory.
    let name = name.replacen("moe.router.layer.", "moe.router.", 1).replacen("moe.router.", "moe.router.layer.", 1);
    // A model that was saved without its output layer has no prefix.
    let bare = name.trim_start_matches("model.");
    if bare.starts_with("lm_head.") || bare.starts_with("score.") { bare.into() } else { format!("model.{bare}") }
}

/// Experts that are stored joined become the tensors that the architecture lists.
pub(crate) fn divide_experts(tensors: &mut Tensors, architecture: &Architecture) -> Result<()> {
    for Stack { joined, tensors: parts, shape, .. } in
        architecture.stacks().filter(|own| own.joined != own.tensors[0].0)
    {
        let Some(whole) = tensors.remove(joined) else { continue };
        let found = shape_of(&whole);
        ensure!(found == shape, "{joined} has shape {found:?}, and config.json calls for {shape:?}");
        for ((name, shape), bytes) in parts.iter().zip(whole.data().chunks(whole.data().len() / parts.len())) {
            let shape = shape.iter().map(|&size| size as usize).collect();
            tensors.insert(name.clone(), TensorView::new(whole.dtype(), shape, bytes)?);
        }
        // In FP8 their scales are joined too.
        for ending in SCALES {
            let Some(scales) = tensors.remove(&format!("{joined}{ending}")) else { continue };
            let across = scales.shape().last().copied().unwrap_or(1);
            let down = scales.shape().iter().product::<usize>() / across / parts.len();
            ensure!(down > 0, "the scales of {joined} do not divide among its experts");
            for ((name, _), bytes) in parts.iter().zip(scales.data().chunks(scales.data().len() / parts.len())) {
                tensors.insert(format!("{name}{ending}"), TensorView::new(scales.dtype(), vec![down, across], bytes)?);
            }
        }
    }
    Ok(())
}
