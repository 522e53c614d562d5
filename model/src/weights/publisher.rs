//! Versions of the weights, from a learner to a sampler. A version's bytes are its named tensors, end to end.
//!
//! With sharded weights, each learner publishes its own slices.
//!
//! A version costs the training thread next to nothing. It starts as a view of the learner's own
//! tensors, which a sampler in the same process copies from. Before they change, it must be [kept](Snapshot::keep) or
//! [given up](Snapshot::give_up). A GPU's weights that are kept go to the host on a thread of their own, beside the next
//! step's passes. That step's update [waits](Publisher::await_copies) for it.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use bytes::Bytes;
use stagger_common::weights::Deferred;
use stagger_common::{Snapshot, Version};
use tch::{Kind, Tensor};

use crate::Buckets;
use crate::device::{self, HostBuffer, HostBuffers, Mark};

pub struct Publisher {
    weights: Buckets,
    /// The type of the bytes, which is the sampler's.
    kind: Kind,
    buffers: HostBuffers,
    /// The versions that may still be reading the weights.
    versions: Vec<Weak<Shared>>,
}

struct InPlace(Arc<Shared>);

struct Shared {
    kind: Kind,
    buffers: HostBuffers,
    is_kept: AtomicBool,
    place: Mutex<Place>,
}

enum Place {
    Learner(Buckets),
    /// It is to be copied, as it is at this mark.
    Leaving(Buckets, Mark),
    Host(HostBuffer),
    Gone,
}

impl Publisher {
    pub fn new(weights: &Buckets, kind: Kind) -> Self {
        let len = weights.held().iter().map(Tensor::numel).sum::<usize>() * kind.elt_size_in_bytes();
        Self { weights: weights.clone(), kind, buffers: HostBuffers::new(len), versions: Vec::new() }
    }

    pub fn kind(&self) -> Kind {
        self.kind
    }

    /// What this rank holds of the weights, as they are now.
    pub fn publish(&mut self, version: Version) -> Snapshot {
        let place = Mutex::new(Place::Learner(self.weights.clone()));
        let shared = Arc::new(Shared { kind: self.kind, buffers: self.buffers.clone(), is_kept: false.into(), place });
        self.versions.push(Arc::downgrade(&shared));
        Snapshot::deferred(version, InPlace(shared))
    }

    /// Must come before any change to the weights.
    pub fn await_copies(&mut self) {
        self.versions.drain(..).filter_map(|version| version.upgrade()).for_each(|version| version.finish_leaving());
    }
}

/// The learner's tensors, if this version is still in those.
pub(super) fn learner_of(snapshot: &Snapshot) -> Option<Buckets> {
    let InPlace(shared) = snapshot.source()?;
    if let Place::Learner(learner) = &*shared.lock() { Some(learner.clone()) } else { None }
}

impl Shared {
    fn lock(&self) -> MutexGuard<'_, Place> {
        self.place.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Never waits for a copy, which holds the lock.
    fn lock_unless_kept(&self) -> Option<MutexGuard<'_, Place>> {
        (!self.is_kept.load(Ordering::Acquire)).then(|| self.lock())
    }

    /// Makes the copy that is due, or waits for the thread that is making it.
    fn finish_leaving(&self) {
        let mut place = self.lock();
        *place = match std::mem::replace(&mut *place, Place::Gone) {
            Place::Leaving(weights, mark) => {
                let mut buffer = self.buffers.take();
                mark.then(|| {
                    let mut rest = buffer.as_mut();
                    // A bucket's tensors move in one copy, which keeps a GPU's bus full. A slice may have more digits than
                    // the learner computes with.
                    for part in weights.held().into_iter().filter(|part| part.numel() > 0) {
                        let bytes = rest.split_off_mut(..part.numel() * self.kind.elt_size_in_bytes());
                        let values = part.to_kind(weights.compute().kind).to_kind(self.kind);
                        device::copy_out(&values, bytes.expect("the buffer has room for all"));
                    }
                });
                Place::Host(buffer)
            }
            other => other,
        };
    }
}

impl Deferred for InPlace {
    fn keep(&self) {
        let Some(mut place) = self.0.lock_unless_kept() else { return };
        let Place::Learner(weights) = &*place else { return };
        let device = weights.compute().device;
        *place = Place::Leaving(weights.clone(), Mark::after_queued_work(device));
        self.0.is_kept.store(true, Ordering::Release);
        drop(place);
        // The simulated device leaves the copy to whoever first waits for it. A CPU has no time in which to hide it.
        if device.is_cuda() {
            let shared = self.0.clone();
            std::thread::spawn(move || shared.finish_leaving());
        } else if !device::has_queue(device) {
            self.0.finish_leaving();
        }
    }

    fn give_up(&self) {
        if let Some(mut place) = self.0.lock_unless_kept()
            && let Place::Learner(_) = *place
        {
            *place = Place::Gone;
        }
    }

    fn bytes(&self) -> Bytes {
        self.keep();
        self.0.finish_leaving();
        let Place::Host(buffer) = std::mem::replace(&mut *self.0.lock(), Place::Gone) else {
            panic!("a version of the weights was read after the learner had given it up")
        };
        Bytes::from_owner(buffer)
    }
}
