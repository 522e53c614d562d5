//! Saves the last whole step the moment that the run is asked to stop. A scheduler kills soon after it asks, and the step under
//! way may take longer than that.
//!
//! The optimizer's state does not change until that step's update. So until then each rank keeps its part of a checkpoint
//! ready, and a thread starts to write it at the request. Before the update the ranks agree on whether any was asked.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use anyhow::Result;
use stagger_model::Mesh;

use super::PARTIAL_AT_STOP;
use super::saving::{Ready, Saving};

const POLL: Duration = Duration::from_millis(20);

#[derive(Default)]
pub(crate) struct Standby {
    stop: Arc<AtomicBool>,
    slot: Arc<Mutex<Slot>>,
    /// What was on offer until the last update.
    pub withdrawn: Option<Ready>,
}

#[derive(Default)]
enum Slot {
    #[default]
    Empty,
    Ready(Box<Ready>),
    Saving(Saving),
}

/// Ends a step on every rank, since the one before it is being saved.
#[derive(Debug, thiserror::Error)]
#[error("the step was given up")]
pub(crate) struct GivenUp;

impl Slot {
    fn start_saving(&mut self) {
        *self = match std::mem::take(self) {
            Self::Ready(ready) => Self::Saving(ready.start(PARTIAL_AT_STOP, Vec::new())),
            other => other,
        };
    }
}

fn lock(slot: &Mutex<Slot>) -> MutexGuard<'_, Slot> {
    slot.lock().expect("nothing panics under this lock")
}

impl Standby {
    pub fn watching(stop: &Arc<AtomicBool>) -> Self {
        let standby = Self { stop: stop.clone(), ..Self::default() };
        let (stop, slot) = (stop.clone(), Arc::downgrade(&standby.slot));
        std::thread::spawn(move || {
            while slot.strong_count() > 0 {
                if let Some(slot) = stop.load(Ordering::Relaxed).then(|| slot.upgrade()).flatten() {
                    lock(&slot).start_saving();
                }
                std::thread::sleep(POLL);
            }
        });
        standby
    }

    /// Every rank offers its part at the same point of its work.
    pub fn offer(&mut self, ready: Ready) {
        self.withdrawn = None;
        *lock(&self.slot) = Slot::Ready(Box::new(ready));
    }

    /// Every rank calls this before the optimizer's state changes. If any has been asked to stop, then all save what is on offer
    /// instead, and this says so.
    pub fn is_saving_instead(&mut self, mesh: &mut Mesh) -> Result<bool> {
        let offered = std::mem::take(&mut *lock(&self.slot));
        if matches!(offered, Slot::Empty) {
            return Ok(false);
        }
        let is_asked = matches!(offered, Slot::Saving(_)) || self.stop.load(Ordering::Relaxed);
        match (mesh.max([is_asked.into()])? == [1.0], offered) {
            (false, Slot::Ready(ready)) => {
                self.withdrawn = Some(*ready);
                Ok(false)
            }
            (_, mut offered) => {
                self.stop.store(true, Ordering::Relaxed);
                offered.start_saving();
                *lock(&self.slot) = offered;
                Ok(true)
            }
        }
    }

    /// Waits for the checkpoint, if one was begun.
    pub fn wait(&mut self) -> Result<()> {
        let Slot::Saving(saving) = std::mem::take(&mut *lock(&self.slot)) else { return Ok(()) };
        saving.wait()
    }
}
