//! A version of the learner's weights as a [`Snapshot`] that costs the training thread next to nothing.
//!
//! It starts as a view of the learner's own tensors, which a sampler in the same process copies from. Before they
//! change, it must be [kept](Snapshot::keep) or [given up](Snapshot::give_up). A GPU's weights that are kept go to the
//! host on a thread of their own, beside the next step's passes. That step's update [waits](Buckets::await_copies) for it.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use anyhow::Result;
use bytes::Bytes;
use stagger_common::weights::Deferred;
use stagger_common::{Snapshot, Version};
use tch::Kind;

use crate::device::{self, HostBuffer, HostBuffers, Mark};
use crate::{Buckets, Collective};

pub struct Published(Arc<Shared>);

pub(crate) struct Shared {
    /// The type of its bytes, which is the sampler's.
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

impl Published {
    /// `buffers` have the length of `weights` as `kind`.
    pub fn snapshot(version: Version, weights: &Buckets, kind: Kind, buffers: &HostBuffers) -> Snapshot {
        let place = Mutex::new(Place::Learner(weights.share()));
        let shared = Shared { kind, buffers: buffers.clone(), is_kept: AtomicBool::new(false), place };
        Snapshot::deferred(version, Self(Arc::new(shared)))
    }

    /// Of sharded weights, which go to rank 0's host a bucket at a time. Every rank must call this, and only that one
    /// gets the snapshot.
    pub fn gathered(
        version: Version,
        weights: &Buckets,
        kind: Kind,
        buffers: &HostBuffers,
        collective: &mut Collective,
    ) -> Result<Option<Snapshot>> {
        let (mut buffer, mut start) = ((collective.rank() == 0).then(|| buffers.take()), 0);
        weights.gather_each(collective, |_, bucket| {
            let Some(buffer) = &mut buffer else { return };
            let len = bucket.numel() * kind.elt_size_in_bytes();
            device::copy_out(&bucket.to_kind(kind), &mut buffer.as_mut()[start..start + len]);
            start += len;
        })?;
        Ok(buffer.map(|buffer| Snapshot::new(version, Bytes::from_owner(buffer))))
    }

    /// Nothing for a snapshot that came as bytes.
    pub fn of(snapshot: &Snapshot) -> Option<&Self> {
        snapshot.source()
    }

    /// Sets `weights` from the learner's tensors, and returns false if it has left those.
    pub(crate) fn copy_in_place(&self, weights: &Buckets) -> bool {
        let Place::Learner(learner) = &*self.0.lock() else { return false };
        weights.copy_from(learner);
        true
    }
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
    pub fn finish_leaving(&self) {
        let mut place = self.lock();
        *place = match std::mem::replace(&mut *place, Place::Gone) {
            Place::Leaving(weights, mark) => {
                let mut buffer = self.buffers.take();
                mark.then(|| weights.write_bytes(self.kind, buffer.as_mut()));
                Place::Host(buffer)
            }
            other => other,
        };
    }
}

impl Deferred for Published {
    fn keep(&self) {
        let Some(mut place) = self.0.lock_unless_kept() else { return };
        let Place::Learner(weights) = &*place else { return };
        let device = weights.compute().device;
        weights.note_copy(Arc::downgrade(&self.0));
        *place = Place::Leaving(weights.share(), Mark::after_queued_work(device));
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
