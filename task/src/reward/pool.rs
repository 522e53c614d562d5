//! Threads that each wait on one call at a time to a scorer outside this process.

use std::ops::Range;
use std::sync::mpsc::{self, Sender};
use std::sync::{Arc, Mutex};

use anyhow::Result;

use super::{Case, Score, Verdict};

pub struct Call {
    pub ticket: u64,
    pub term: usize,
    pub case: Arc<Case>,
    pub samples: Range<usize>,
}

/// Its threads end after it is dropped.
pub struct Pool {
    calls: Sender<Call>,
    takes_groups: bool,
}

impl Pool {
    /// Each scorer must give a score for each sample that it is asked about, or an error, within its timeout.
    pub fn new<Scorer, Given>(
        scorers: impl Iterator<Item = Scorer>,
        takes_groups: bool,
        verdicts: &Sender<Verdict>,
    ) -> Self
    where
        Scorer: FnMut(&Case, Range<usize>) -> Result<Vec<Given>> + Send + 'static,
        Given: Into<Score>,
    {
        let (calls, queue) = mpsc::channel::<Call>();
        let queue = Arc::new(Mutex::new(queue));
        for mut scorer in scorers {
            let (queue, verdicts) = (queue.clone(), verdicts.clone());
            let next = move || queue.lock().ok()?.recv().ok();
            std::thread::spawn(move || {
                std::iter::from_fn(next).try_for_each(|Call { ticket, term, case, samples }| {
                    let scores = scorer(&case, samples.clone()).map(|all| all.into_iter().map(Into::into).collect());
                    verdicts.send(Verdict { ticket, term, scores, samples }).ok()
                })
            });
        }
        Self { calls, takes_groups }
    }

    pub fn submit(&self, call: Call) {
        let size = if self.takes_groups { call.samples.len() } else { 1 };
        for start in call.samples.clone().step_by(size) {
            let part = Call { case: call.case.clone(), samples: start..start + size, ..call };
            self.calls.send(part).expect("the threads outlive the pool");
        }
    }
}
