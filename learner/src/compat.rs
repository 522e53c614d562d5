//! The first release's items that have moved or been replaced, as re-exports and thin wrappers.
#![allow(deprecated)]

use std::borrow::Cow;
use std::net::TcpListener;
use std::path::Path;
use std::sync::Arc;

use anyhow::Result;
use stagger_common::records::StepMetrics;
use stagger_common::{Snapshot, Trajectory, TrajectoryGroup, Version};
use stagger_coordinator::{Command, HeldOut, Orchestrator, ResumeState, ServedModel, StepResult};
#[deprecated(note = "these moved to `stagger_coordinator`")]
pub use stagger_coordinator::{
    Coordinator, Ending, RlOrchestrator as Leader, SupervisedMetrics, SupervisedOrchestrator as Tutor, ledger,
};
use stagger_model::Source;
use stagger_proto::Access;
use stagger_proto::wire::{Batch, Lesson, lesson::Part};

use crate::Trainer;
use crate::checkpoint::Checkpoint;

/// A batch's supervised groups, followed by any that it gives as `lessons`.
pub(crate) fn with_lessons<'a>(groups: &'a [TrajectoryGroup], lessons: &[Lesson]) -> Cow<'a, [TrajectoryGroup]> {
    let mut all = Cow::Borrowed(groups);
    lessons.iter().for_each(|lesson| all.to_mut().extend(groups_of(lesson)));
    all
}

fn groups_of(Lesson { parts }: &Lesson) -> Vec<TrajectoryGroup> {
    if parts.first().is_some_and(|part| part.completion.is_empty()) {
        return vec![TrajectoryGroup::to_rank(&Vec::from_iter(parts.iter().map(|part| part.prompt.clone())))];
    }
    let group = |Part { prompt, completion }: &Part| TrajectoryGroup {
        prompt: prompt.clone(),
        samples: vec![Trajectory { tokens: completion.clone(), ..Trajectory::default() }],
        masked: false,
    };
    parts.iter().map(group).collect()
}

#[deprecated(note = "use `stagger_coordinator::Orchestrator`")]
pub trait Lead: Orchestrator {
    fn next(&mut self, version: Version) -> Result<Command> {
        self.next_command(version)
    }

    fn publish(
        &mut self,
        trainer: &Trainer,
        batch: &Batch,
        metrics: StepMetrics,
        held_out: Option<[f64; 2]>,
    ) -> Result<()> {
        let held_out = held_out.map(|[loss, accuracy]| HeldOut { loss, accuracy });
        let (weights, token_details) = (trainer.snapshot(), trainer.token_details.clone());
        self.finish_step(batch, StepResult { metrics, weights, held_out, token_details })
    }

    fn standing(&mut self) -> Result<(ResumeState, u64)> {
        Ok((self.resume_state()?, self.data_fingerprint()))
    }
}

impl<T: Orchestrator> Lead for T {}

impl Trainer {
    #[deprecated(note = "use `train`")]
    pub fn run(&mut self, folder: &Path, lead: Option<&mut dyn Lead>) -> Result<Ending> {
        self.train(folder, lead.map(|lead| lead as &mut dyn Orchestrator))
    }
}

impl Checkpoint {
    #[deprecated(note = "use `resume_state`")]
    pub fn standing(&self) -> Result<ResumeState> {
        self.resume_state()
    }
}

#[deprecated(note = "use `stagger_coordinator::Service`")]
#[derive(Clone)]
pub struct Service;

impl Service {
    pub fn start(
        coordinator: Arc<Coordinator>,
        source: &Source,
        frozen: Option<Snapshot>,
        listener: TcpListener,
        access: Access,
    ) -> Result<tokio::runtime::Runtime> {
        let model = ServedModel {
            files: source.files.0.clone(),
            vocabulary: source.architecture.vocabulary as u32,
            fingerprint: source.fingerprint()?,
            frozen,
        };
        stagger_coordinator::Service::start(coordinator, model, listener, access)
    }
}

pub(crate) mod objective {
    use stagger_common::Config;
    use tch::Tensor;

    use crate::objective::{ValueTargets, critic_loss};

    #[deprecated(note = "use `critic_loss`")]
    pub fn value_loss(config: &Config, values: &Tensor, targets: &[Tensor; 3]) -> Tensor {
        let [old, returns, share] = targets.each_ref().map(Tensor::shallow_clone);
        critic_loss(config, values, &ValueTargets { old, returns, share })
    }
}

#[deprecated(note = "it moved to `stagger_task::data`")]
pub mod data {
    use anyhow::Result;
    use stagger_common::{Config, Task};
    use stagger_model::Architecture;
    use stagger_proto::wire::Lesson;
    pub use stagger_task::data::{Use, is_built_in, numbers};
    use stagger_task::{Tokenizer, data as now, lesson_of};

    #[derive(Clone, Debug, Default, PartialEq)]
    pub struct Row {
        pub line: usize,
        pub prompt: Vec<u32>,
        pub answer: String,
        pub context: String,
        pub lesson: Lesson,
    }

    impl Row {
        pub fn longest(&self) -> usize {
            self.to_new().longest()
        }

        fn from_new(now::Row { line, prompt, answer, context, groups, .. }: now::Row) -> Self {
            Self { line, prompt, answer, context, lesson: lesson_of(&groups) }
        }

        fn to_new(&self) -> now::Row {
            let Self { line, prompt, answer, context, lesson } = self.clone();
            now::Row { line, prompt, answer, context, groups: super::groups_of(&lesson), ..now::Row::default() }
        }
    }

    fn old_rows(rows: Vec<now::Row>) -> Vec<Row> {
        rows.into_iter().map(Row::from_new).collect()
    }

    #[derive(Clone, Debug, Default)]
    pub struct Data {
        pub train: Vec<Row>,
        pub held_out: Vec<Row>,
        pub pretraining: Vec<Row>,
        pub skipped: usize,
    }

    impl Data {
        pub fn fingerprint(&self) -> u64 {
            now::Data::from(self).fingerprint()
        }

        pub fn row(&self, task: Task, seed: u64) -> &Row {
            now::row_of(task, seed, &self.train, &self.held_out)
        }
    }

    impl From<&Data> for now::Data {
        fn from(Data { train, held_out, pretraining, skipped }: &Data) -> Self {
            let new = |rows: &[Row]| rows.iter().map(Row::to_new).collect();
            let (pretraining, skipped) = (new(pretraining), *skipped);
            Self { train: new(train), held_out: new(held_out), pretraining, skipped, ..Self::default() }
        }
    }

    impl From<Data> for now::Data {
        fn from(data: Data) -> Self {
            Self::from(&data)
        }
    }

    #[derive(Clone, Copy)]
    pub struct Reader<'a> {
        pub config: &'a Config,
        pub tokenizer: &'a Tokenizer,
        pub architecture: &'a Architecture,
        pub usage: Use,
    }

    impl Reader<'_> {
        pub fn for_training(&self) -> Result<Data> {
            let now::Data { train, held_out, pretraining, skipped, .. } = self.inner().for_training()?;
            Ok(Data {
                train: old_rows(train),
                held_out: old_rows(held_out),
                pretraining: old_rows(pretraining),
                skipped,
            })
        }

        pub fn for_testing(&self, name: &str) -> Result<(Vec<Row>, usize)> {
            self.inner().for_testing(name).map(|(rows, skipped)| (old_rows(rows), skipped))
        }

        pub fn read(&self, name: &str) -> Result<(Vec<Row>, usize)> {
            self.inner().read(name).map(|(rows, skipped)| (old_rows(rows), skipped))
        }

        pub fn read_completed(&self, name: &str) -> Result<Vec<(Row, String)>> {
            Ok(self.inner().read_completed(name)?.into_iter().map(|(row, text)| (Row::from_new(row), text)).collect())
        }

        fn inner(&self) -> now::Reader<'_> {
            let Self { config, tokenizer, architecture, usage } = *self;
            let (context, vocabulary) = (architecture.context, architecture.vocabulary as u32);
            now::Reader { config, tokenizer, context, vocabulary, usage }
        }
    }
}
