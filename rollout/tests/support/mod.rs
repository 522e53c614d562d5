use std::time::Duration;

use anyhow::Result;
use stagger_common::Trajectory;
use stagger_common::random::Seed;
use stagger_rollout::{Engine, Limits, Request, Sampling};

pub const GROUP: usize = 4;

pub fn limits(lanes: usize, cache_rows: usize, longest_sample: usize) -> Limits {
    let (step_tokens, prefix_rows) = (512, cache_rows);
    Limits {
        lanes,
        cache_rows,
        longest_sample,
        episodes: None,
        step_tokens,
        prefix_rows,
        exact: true,
        alone: false,
        graphs: true,
    }
}

/// A group for each prompt, as long as the engine allows, in the order of the prompts.
pub fn complete(engine: &mut Engine, prompts: &[Vec<u32>], temperature: f64, stops: &[u32]) -> Result<Vec<Trajectory>> {
    let max_tokens = engine.limits().longest_sample;
    let sampling = Sampling { temperature, max_tokens, stop_ids: stops.into(), ..Sampling::default() };
    let request = |(prompt, id): (&Vec<u32>, u64)| Request::new(prompt.clone(), GROUP, sampling.clone(), Seed::new(id));
    let pending = Vec::from_iter(prompts.iter().zip(0..).map(|pair| engine.submit(request(pair))));
    while !engine.is_idle() {
        engine.step(Duration::ZERO)?;
    }
    let mut samples = Vec::new();
    for (mut replies, prompt) in pending.into_iter().zip(prompts) {
        for reply in replies.try_recv()? {
            samples.push(reply.into_completion(prompt.len())?);
        }
    }
    Ok(samples)
}
