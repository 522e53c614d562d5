//! How many completions a step has on a GPU, and how long they may be, where the user has not said.
//!
//! It goes by the model and the GPU's whole memory alone. So the runs of a sweep get the same, whatever their layouts and
//! their algorithms, and so does a deterministic run on any number of servers.

use stagger_common::Config;
use stagger_model::{Architecture, CacheShape};

use super::sizes::USABLE;

/// Decoding is bound by reading the weights until a batch has about so many sequences.
const SEQUENCES: usize = 256;
const LENGTHS: [usize; 5] = [4096, 2048, 1024, 512, 256];
const GROUPS: [usize; 4] = [64, 32, 16, 8];

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Workload {
    pub prompts_per_step: usize,
    pub max_new_tokens: usize,
}

impl Workload {
    /// The longest completions of which a server decodes a full batch at once, and then the most groups that it does. A
    /// sequence is taken to hold half its limit, as it does on average while it grows.
    pub fn on_gpu(model: &Architecture, longest_prompt: usize, gpu_gb: f64) -> Self {
        let laptop = Config::default();
        let cache = CacheShape::new(model, 2);
        let room = USABLE * gpu_gb * 1e9 - 2.0 * model.parameters() as f64;
        let fits =
            |sequences: usize, length: usize| cache.bytes(sequences * length / 2, sequences, length / 2) as f64 <= room;
        let largest = |choices: &[usize], fits: &dyn Fn(usize) -> bool| {
            choices.iter().copied().find(|choice| fits(*choice)).unwrap_or(choices[choices.len() - 1])
        };
        // A prompt that fits the model's context on a CPU still does.
        let left_by_prompt = model.context.saturating_sub(longest_prompt).max(laptop.max_new_tokens);
        let max_new_tokens = largest(&LENGTHS, &|length| fits(SEQUENCES, length)).min(left_by_prompt);
        let prompts_per_step = largest(&GROUPS, &|groups| fits(groups * laptop.group_size, max_new_tokens));
        Self { prompts_per_step, max_new_tokens }
    }
}
