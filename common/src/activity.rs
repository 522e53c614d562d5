//! What a command is busy with, said on standard error whenever nothing else has been for a few seconds.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{LazyLock, Mutex};
use std::time::{Duration, Instant};

use crate::terminal;

/// Starts each line, so that a reader of a log can leave them out.
pub const MARK: &str = "... ";
const LONGEST_SILENCE: Duration = Duration::from_secs(5);
const UNPOISONED: &str = "nothing panics under this lock";

/// In the order in which they began.
static UNDER_WAY: Mutex<BTreeMap<u64, Entry>> = Mutex::new(BTreeMap::new());
static LAST_HEARD: LazyLock<Mutex<Instant>> = LazyLock::new(|| Mutex::new(Instant::now()));

struct Entry {
    describe: Box<dyn Fn() -> String + Send>,
    since: Instant,
    /// It is said only when no particular one is under way, nor a newer general one.
    is_general: bool,
}

/// Some work, which is under way until this is dropped.
#[must_use]
pub struct Activity(u64);

impl Activity {
    pub fn begin(what: impl Into<String>) -> Self {
        let what = what.into();
        Self::changing(move || what.clone())
    }

    /// `describe` is called for each line.
    pub fn changing(describe: impl Fn() -> String + Send + 'static) -> Self {
        Self::add(Box::new(describe), false)
    }

    /// Stands for whatever a command does that has no activity of its own.
    pub fn general(what: &'static str) -> Self {
        Self::add(Box::new(|| what.into()), true)
    }

    fn add(describe: Box<dyn Fn() -> String + Send>, is_general: bool) -> Self {
        static COUNT: AtomicU64 = AtomicU64::new(0);
        let id = COUNT.fetch_add(1, Ordering::Relaxed);
        UNDER_WAY.lock().expect(UNPOISONED).insert(id, Entry { describe, since: Instant::now(), is_general });
        Self(id)
    }

    /// Changes its words, and not its time.
    pub fn set(&self, what: String) {
        if let Some(entry) = UNDER_WAY.lock().expect(UNPOISONED).get_mut(&self.0) {
            entry.describe = Box::new(move || what.clone());
        }
    }
}

impl Drop for Activity {
    fn drop(&mut self) {
        UNDER_WAY.lock().expect(UNPOISONED).remove(&self.0);
    }
}

/// The words of the particular activity that began last.
pub fn newest() -> Option<String> {
    UNDER_WAY.lock().expect(UNPOISONED).values().rfind(|entry| !entry.is_general).map(|entry| (entry.describe)())
}

/// The user has just been shown something.
pub fn heard() {
    *LAST_HEARD.lock().expect(UNPOISONED) = Instant::now();
}

/// From now on, this process fills each silence in which it has an activity.
pub fn report() {
    heard();
    std::thread::spawn(|| {
        loop {
            std::thread::sleep(Duration::from_millis(250));
            if LAST_HEARD.lock().expect(UNPOISONED).elapsed() >= LONGEST_SILENCE {
                say_what_is_under_way();
            }
        }
    });
}

/// It keeps the lock while it writes, so that no line follows its activity's end, and a command's error stays its last line.
fn say_what_is_under_way() {
    let all = UNDER_WAY.lock().expect(UNPOISONED);
    let text = |entry: &Entry| format!("{} ({} s)", (entry.describe)(), entry.since.elapsed().as_secs());
    let mut parts = Vec::from_iter(all.values().filter(|entry| !entry.is_general).map(text));
    if parts.is_empty() {
        parts.extend(all.values().next_back().map(text));
    }
    if !parts.is_empty() {
        terminal::say(&format!("{MARK}{}", parts.join("; ")));
    }
}
