//! How much an engine may hold, and how it decodes.

use stagger_common::Config;
use stagger_common::config::Demand;
use stagger_model::{Architecture, CacheShape, Compute, is_batch_invariant};

/// A device is at its full speed with so many tokens in a pass, and decoding waits for no more.
const CPU_STEP_TOKENS: usize = 512;
const GPU_STEP_TOKENS: usize = 4096;
/// A host gives a cache memory only as it is used, so idle rows would take it from other programs.
const CPU_PREFIX_BYTES: usize = 1 << 30;
/// What the prefix cache itself takes to list a row.
const ROW_RECORD_BYTES: usize = 128;

#[derive(Clone, Debug)]
pub struct Limits {
    pub lanes: usize,
    pub cache_rows: usize,
    /// The most tokens that may follow a prompt.
    pub longest_sample: usize,
    /// How many may be under way at once, if samples are episodes.
    pub episodes: Option<usize>,
    /// The most tokens that a step reads, of prompts and of paused sequences.
    pub step_tokens: usize,
    /// The most rows that the prefix cache keeps while no sequence holds them. With 0 there is no such cache.
    pub prefix_rows: usize,
    /// A token has the same bits whether it was found in the cache, or is computed for the first time or again.
    pub exact: bool,
    /// Decode one group at a time, for kernels whose results depend on the batch.
    pub alone: bool,
    /// Decode steps are CUDA graphs wherever they can be.
    pub graphs: bool,
}

impl Limits {
    /// The cache is no larger than its lanes could fill, and always holds the longest sequence.
    pub fn new(config: &Config, demand: Demand, architecture: &Architecture, compute: Compute) -> Self {
        let Demand { longest_sample, episodes, .. } = demand.within(architecture.context);
        let lanes = demand.lanes(config.rollout.lanes);
        let prompt = config.prompts.max_tokens.min(architecture.context);
        let alone = config.deterministic && !is_batch_invariant(config.kernels, architecture, compute);
        let usable = match episodes {
            Some(episodes) => episodes * (prompt + longest_sample),
            None => lanes.div_ceil(demand.group_size) * prompt + lanes * longest_sample,
        };
        // Pausing a sequence would change the batch of a group that decodes alone.
        let together = if alone && episodes.is_none() { demand.largest_group } else { 1 };
        let least = prompt + longest_sample * together;
        let shape = CacheShape::new(architecture, compute.kind.elt_size_in_bytes());
        let fits = |rows: usize| shape.bytes(rows, lanes, longest_sample) as f64 <= config.cache_gb() * 1e9;
        // The most rows that fit, found a bit at a time.
        let affordable = (0..31).rev().fold(0, |rows, bit| if fits(rows | 1 << bit) { rows | 1 << bit } else { rows });
        let cache_rows = usable.min(affordable).max(least).min(i32::MAX as usize - 1);
        let on_gpu = compute.device.is_cuda();
        let prefix_rows = match config.rollout.prefix_cache && !alone {
            false => 0,
            true if on_gpu => cache_rows,
            true => (CPU_PREFIX_BYTES / (shape.row_bytes + ROW_RECORD_BYTES)).max(least),
        };
        Self {
            lanes,
            cache_rows,
            longest_sample,
            episodes,
            step_tokens: Self::step_tokens(on_gpu),
            prefix_rows,
            exact: config.deterministic && !alone,
            alone,
            graphs: config.rollout.cuda_graphs,
        }
    }

    pub fn step_tokens(on_gpu: bool) -> usize {
        if on_gpu { GPU_STEP_TOKENS } else { CPU_STEP_TOKENS }
    }
}
