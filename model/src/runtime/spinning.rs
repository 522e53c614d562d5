//! Keeps libtorch's threads from spinning while other programs want the cores.
//!
//! An OpenMP thread that waits spins for milliseconds. On cores of its own that is the fastest, but beside another program
//! it spins on the very core that the thread it waits for needs, and a run takes thirty times as long. GNU OpenMP reads its
//! spin count only as it is loaded, but it spins just briefly while it has more threads than there are cores. So for as
//! long as this process is being pushed off its cores, it keeps a spare team of threads asleep.

use std::sync::mpsc::{self, Sender};
use std::time::Duration;

use nix::sys::resource::{UsageWho, getrusage};

use crate::bridge;

const PERIOD: Duration = Duration::from_millis(100);
/// In one period. The kernel's own work causes a few, and a busy rival dozens for each core that it wants.
const MANY_PREEMPTIONS: i64 = 12;
/// So many periods without that end the spare team.
const CALM_PERIODS: usize = 10;

/// For the rest of the process.
pub fn watch() {
    let preemptions = || getrusage(UsageWho::RUSAGE_SELF).map_or(0, |usage| usage.involuntary_context_switches());
    std::thread::spawn(move || {
        let mut before = preemptions();
        let mut calm = 0;
        let mut team = None;
        loop {
            std::thread::sleep(PERIOD);
            let now = preemptions();
            calm = if now - std::mem::replace(&mut before, now) >= MANY_PREEMPTIONS { 0 } else { calm + 1 };
            if calm == 0 {
                team.get_or_insert_with(spare_team);
            } else if calm == CALM_PERIODS {
                team = None;
            }
        }
    });
}

/// A team lasts as long as the thread that began it, which ends when the result is dropped.
fn spare_team() -> Sender<()> {
    let (team, ended) = mpsc::channel();
    std::thread::spawn(move || {
        bridge::stagger_begin_spare_team();
        let _ = ended.recv();
    });
    team
}
