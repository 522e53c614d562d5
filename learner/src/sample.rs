//! A trajectory as a step sees it.

use stagger_common::{Image, Trajectory, TrajectoryGroup};
use stagger_model::Parts;

/// With what the step has worked out for each trained token. What it has not is empty.
pub struct Sample<'a> {
    /// Samples of one group lie next to each other.
    pub group: usize,
    pub prompt: &'a [u32],
    /// Its group's.
    pub images: &'a [Image],
    pub trajectory: &'a Trajectory,
    /// What that takes of a micro-batch, in tokens.
    pub cost: usize,
    /// It counts in its group's baseline, and nowhere else.
    pub masked: bool,
    /// Log-probabilities by the learner before this step, and by the starting model.
    pub old: Vec<f32>,
    pub reference: Vec<f32>,
    pub teacher: Vec<f32>,
    /// The critic's, before this step.
    pub values: Vec<f32>,
    pub advantages: Vec<f64>,
    /// The critic's targets.
    pub returns: Vec<f64>,
}

impl<'a> Sample<'a> {
    pub fn all(groups: &'a [TrajectoryGroup]) -> Vec<Self> {
        let mut all = Vec::new();
        for (group, TrajectoryGroup { prompt, images, samples, .. }) in groups.iter().enumerate() {
            for trajectory in samples {
                let (old, reference, teacher, values, advantages, returns) = Default::default();
                all.push(Self {
                    group,
                    prompt,
                    images,
                    trajectory,
                    cost: Parts::cost_of(trajectory),
                    masked: false,
                    old,
                    reference,
                    teacher,
                    values,
                    advantages,
                    returns,
                });
            }
        }
        all
    }

    pub fn same_group(&self, other: &Self) -> bool {
        self.group == other.group
    }
}
