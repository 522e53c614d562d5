//! An episode's own time, which leaves out its waits for the model. Those depend on the load, and other limits bound them.

use std::sync::Mutex;
use std::time::{Duration, Instant};

pub struct Clock(Mutex<State>);

struct State {
    /// It moves later by the length of each turn.
    start: Instant,
    turn_start: Option<Instant>,
}

/// The clock stands still while this lives. Unless it is [finished](Self::finish), that time counts after all, so an agent
/// cannot go on for ever by hanging up on its requests.
pub struct Pause<'a>(&'a Clock);

impl Clock {
    pub fn new() -> Self {
        Self(Mutex::new(State { start: Instant::now(), turn_start: None }))
    }

    fn with<T>(&self, act: impl FnOnce(&mut State) -> T) -> T {
        act(&mut self.0.lock().expect("nothing panics under this lock"))
    }

    pub fn pause(&self) -> Pause<'_> {
        self.with(|state| state.turn_start = Some(Instant::now()));
        Pause(self)
    }

    /// Returns once the episode has had `limit`.
    pub async fn run_out(&self, limit: Duration) {
        let used = || self.with(|state| state.turn_start.unwrap_or_else(Instant::now) - state.start);
        while let Some(left) = limit.checked_sub(used()) {
            tokio::time::sleep(left.max(Duration::from_millis(20))).await;
        }
    }
}

impl Pause<'_> {
    pub fn finish(self) {
        self.0.with(|state| state.start += state.turn_start.take().map(|start| start.elapsed()).unwrap_or_default());
    }
}

impl Drop for Pause<'_> {
    fn drop(&mut self) {
        self.0.with(|state| state.turn_start = None);
    }
}
