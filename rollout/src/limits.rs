//! How much an engine may hold, and how it decodes.

use stagger_common::Config;
use stagger_model::{Architecture, CacheShape, Compute, is_batch_invariant};

use crate::Nucleus;

#[derive(Clone, Debug)]
pub struct Limits {
    pub lanes: usize,
    pub cache_rows: usize,
    pub max_new_tokens: usize,
    /// Decode one group at a time, for kernels whose results depend on the batch.
    pub alone: bool,
    /// The longest prompt, if decode steps should be CUDA graphs wherever they can.
    pub replay: Option<usize>,
    /// Never for training, whose ratios need the whole distribution.
    pub nucleus: Option<Nucleus>,
}

impl Limits {
    /// The cache is no larger than its lanes could fill, and always holds the longest sequence.
    pub fn new(config: &Config, architecture: &Architecture, compute: Compute) -> Self {
        let lanes = config.lanes();
        let prompt = config.prompts.max_tokens.min(architecture.context);
        let alone = config.deterministic && !is_batch_invariant(config.kernels, architecture, compute);
        let usable = if config.has_episodes() {
            config.episodes_in_flight() * (prompt + config.longest_sample())
        } else {
            lanes.div_ceil(config.group_size) * prompt + lanes * config.max_new_tokens
        };
        // Pausing a sequence would change the batch of a group that decodes alone.
        let together = if alone && !config.has_episodes() { config.largest_group() } else { 1 };
        let least = prompt + config.longest_sample() * together;
        let shape = CacheShape::new(architecture, compute.kind.elt_size_in_bytes());
        let fits = |rows: usize| shape.bytes(rows, lanes, config.longest_sample()) as f64 <= config.cache_gb() * 1e9;
        // The most rows that fit, found a bit at a time.
        let affordable = (0..31).rev().fold(0, |rows, bit| if fits(rows | 1 << bit) { rows | 1 << bit } else { rows });
        Self {
            lanes,
            cache_rows: usable.min(affordable).max(least).min(i32::MAX as usize - 1),
            max_new_tokens: config.longest_sample(),
            alone,
            replay: config.rollout.cuda_graphs.then_some(prompt),
            nucleus: None,
        }
    }
}
