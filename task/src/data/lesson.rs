//! A supervised row as the pairs of ids that it teaches, however its trajectories share them.

use stagger_common::TrajectoryGroup;

/// Stored checkpoints hold a hash of its encoding, so that must never change.
#[derive(Clone, PartialEq, prost::Message)]
pub struct Lesson {
    #[prost(message, repeated, tag = "1")]
    pub parts: Vec<LessonPart>,
}

/// A trained span after all that precedes it, or a ranked text with no completion.
#[derive(Clone, PartialEq, prost::Message)]
pub struct LessonPart {
    #[prost(uint32, repeated, tag = "1")]
    pub prompt: Vec<u32>,
    #[prost(uint32, repeated, tag = "2")]
    pub completion: Vec<u32>,
}

impl Lesson {
    pub fn of(groups: &[TrajectoryGroup]) -> Self {
        let mut parts = Vec::new();
        for group in groups {
            for (trajectory, whole) in group.samples.iter().zip(group.whole_texts()) {
                for span in trajectory.trained_spans() {
                    let prompt = whole[..group.prompt.len() + span.start].to_vec();
                    parts.push(LessonPart { prompt, completion: trajectory.tokens[span].to_vec() });
                }
                if trajectory.trained_len() == 0 {
                    parts.push(LessonPart { prompt: whole, completion: Vec::new() });
                }
            }
        }
        Self { parts }
    }
}
