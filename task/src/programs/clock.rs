//! An episode's own time, which leaves out its waits for the model and for its turn in a worker. Those depend on the load.

use std::sync::Mutex;
use std::time::{Duration, Instant};

pub struct Clock(Mutex<State>);

struct State {
    /// It moves later by the length of each pause.
    start: Instant,
    /// When each pause that is under way began.
    pauses: Vec<Instant>,
}

/// The clock stands still while this lives. Unless it is [finished](Self::finish), that time counts after all, so an agent
/// cannot go on for ever by hanging up on its requests.
pub struct Pause<'a> {
    clock: &'a Clock,
    since: Instant,
}

impl Clock {
    pub fn start() -> Self {
        Self(Mutex::new(State { start: Instant::now(), pauses: Vec::new() }))
    }

    fn with<T>(&self, act: impl FnOnce(&mut State) -> T) -> T {
        act(&mut self.0.lock().expect("nothing panics under this lock"))
    }

    pub fn pause(&self) -> Pause<'_> {
        let since = Instant::now();
        self.with(|state| state.pauses.push(since));
        Pause { clock: self, since }
    }

    /// Returns once the episode has had `limit`.
    pub async fn run_out(&self, limit: Duration) {
        let used = || self.with(|state| state.pauses.first().copied().unwrap_or_else(Instant::now) - state.start);
        while let Some(left) = limit.checked_sub(used()) {
            tokio::time::sleep(left.max(Duration::from_millis(20))).await;
        }
    }
}

impl Pause<'_> {
    pub fn finish(self) {
        self.clock.with(|state| state.start += self.since.elapsed());
    }
}

impl Drop for Pause<'_> {
    fn drop(&mut self) {
        self.clock.with(|state| state.pauses.retain(|since| *since != self.since));
    }
}
