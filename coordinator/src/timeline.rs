//! When each rollout server worked, pieced together from the effort in its heartbeats.

use std::collections::BTreeMap;

use stagger_common::messages::Effort;
use stagger_common::records::{Span, Work};

#[derive(Default)]
pub struct Timeline {
    /// Each server's stretches of work: start, end, and what was done.
    stretches: BTreeMap<u32, Vec<(f64, f64, Effort)>>,
    /// Of all servers' prompts: their tokens, and those that were in a cache.
    prompt_tokens: f64,
    cached_tokens: f64,
}

pub fn busy_s(effort: &Effort) -> f64 {
    effort.decode_s + effort.prefill_s + effort.swap_s
}

impl Timeline {
    /// Servers report as soon as they run out of work, so the effort is taken to have ended `now`.
    pub fn add(&mut self, rank: u32, effort: Effort, now: f64) {
        self.prompt_tokens += effort.prompt_tokens as f64;
        self.cached_tokens += effort.cached_tokens.min(effort.prompt_tokens) as f64;
        if busy_s(&effort) == 0.0 {
            return;
        }
        let (stretches, start) = (self.stretches.entry(rank).or_default(), (now - busy_s(&effort)).max(0.0));
        match stretches.last_mut() {
            // A pause far shorter than the work around it is not worth a row. Rows stay short enough to show
            // how the time of a decode step varies with its size.
            Some((began, end, total)) if start - *end < 0.05 * (now - *began) && now - *began < 0.5 => {
                *end = now;
                total.decode_steps = total.decode_steps.saturating_add(effort.decode_steps);
                total.decode_tokens = total.decode_tokens.saturating_add(effort.decode_tokens);
                total.prefill_tokens = total.prefill_tokens.saturating_add(effort.prefill_tokens);
                total.decode_s += effort.decode_s;
                total.prefill_s += effort.prefill_s;
                total.swap_s += effort.swap_s;
                total.least_decode_s += effort.least_decode_s;
            }
            _ => stretches.push((start, now, effort)),
        }
    }

    /// The share of their GPUs' bandwidth that the servers have used while they decoded, since the last [`Self::take`].
    pub fn bandwidth_share(&self) -> Option<f64> {
        let on_gpus =
            || self.stretches.values().flatten().map(|(.., effort)| effort).filter(|own| own.least_decode_s > 0.0);
        let decode_s: f64 = on_gpus().map(|effort| effort.decode_s).sum();
        (decode_s > 0.0).then(|| on_gpus().map(|effort| effort.least_decode_s).sum::<f64>() / decode_s)
    }

    /// The share of their prompts' tokens that the servers did not have to compute, since the last [`Self::take`].
    pub fn prefix_hit_share(&self) -> Option<f64> {
        (self.prompt_tokens > 0.0).then(|| self.cached_tokens / self.prompt_tokens)
    }

    /// The spans since the last call, and the seconds of work in them.
    pub fn take(&mut self) -> (Vec<Span>, f64) {
        let (mut spans, mut busy) = (Vec::new(), 0.0);
        for (rank, stretches) in std::mem::take(self).stretches {
            for (start_s, end_s, effort) in stretches {
                busy += busy_s(&effort);
                let Effort { decode_steps, decode_tokens, decode_s, prefill_tokens, prefill_s, swap_s, .. } = effort;
                let work = Work::Rollout { decode_steps, decode_tokens, decode_s, prefill_tokens, prefill_s, swap_s };
                spans.push(Span { rank, start_s, end_s, work });
            }
        }
        (spans, busy)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_share_of_the_bandwidth_is_over_all_the_time_that_gpus_decoded() {
        let mut timeline = Timeline::default();
        let effort =
            |decode_s, least_decode_s| Effort { decode_s, least_decode_s, prefill_s: 9.0, ..Effort::default() };
        timeline.add(0, effort(5.0, 0.0), 20.0);
        assert_eq!(timeline.bandwidth_share(), None);
        timeline.add(1, effort(1.0, 0.75), 20.0);
        timeline.add(2, effort(3.0, 1.25), 20.0);
        assert_eq!(timeline.bandwidth_share(), Some(0.5));
    }
}
