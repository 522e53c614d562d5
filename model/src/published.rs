//! A version of the learner's weights as a [`Snapshot`] that costs the training thread next to nothing.
//!
//! It starts as a view of the learner's own tensors, which a sampler in the same process copies from. Before they
//! change, it must be [kept](Snapshot::keep), which starts a copy to the host, or [given up](Snapshot::give_up).
//! Whoever first wants its bytes waits for that copy, on its own thread.

use std::sync::{Mutex, MutexGuard, PoisonError};

use anyhow::Result;
use bytes::Bytes;
use stagger_common::weights::Deferred;
use stagger_common::{Snapshot, Version};
use tch::Kind;

use crate::bridge::{self, Event, HostBuffer, HostBuffers};
use crate::{Buckets, Collective};

pub struct Published {
    /// The type of its bytes, which is the sampler's.
    kind: Kind,
    buffers: HostBuffers,
    place: Mutex<Place>,
}

enum Place {
    Learner(Buckets),
    /// The buffer is whole once the event, if there is one, has passed.
    Copying(HostBuffer, Option<Event>),
    Gone,
}

impl Published {
    /// `buffers` have the length of `weights` as `kind`.
    pub fn snapshot(version: Version, weights: &Buckets, kind: Kind, buffers: &HostBuffers) -> Snapshot {
        let place = Mutex::new(Place::Learner(weights.share()));
        Snapshot::deferred(version, Self { kind, buffers: buffers.clone(), place })
    }

    /// Of sharded weights, which go to rank 0's host a bucket at a time. Every rank must call this, and only that one
    /// gets the snapshot.
    #[doc(hidden)]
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
            let len = (bucket.numel() * kind.elt_size_in_bytes()) as i64;
            bridge::start_copy(&buffer.tensor().narrow(0, start, len).view_dtype(kind), &bucket.to_kind(kind));
            start += len;
        })?;
        let copying = |buffer| Mutex::new(Place::Copying(buffer, Event::after_queued_work(weights.compute().device)));
        Ok(buffer
            .map(|buffer| Snapshot::deferred(version, Self { kind, buffers: buffers.clone(), place: copying(buffer) })))
    }

    /// Nothing for a snapshot that came as bytes.
    pub fn of(snapshot: &Snapshot) -> Option<&Self> {
        snapshot.source()
    }

    /// Sets `weights` from the learner's tensors, and returns false if it has left those.
    pub(crate) fn copy_in_place(&self, weights: &Buckets) -> bool {
        let Place::Learner(learner) = &*self.lock() else { return false };
        weights.copy_from(learner);
        true
    }

    fn lock(&self) -> MutexGuard<'_, Place> {
        self.place.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Deferred for Published {
    fn keep(&self) {
        let mut place = self.lock();
        if let Place::Learner(weights) = &*place {
            let mut buffer = self.buffers.take();
            weights.start_copy(self.kind, buffer.tensor());
            *place = Place::Copying(buffer, Event::after_queued_work(weights.compute().device));
        }
    }

    fn give_up(&self) {
        let mut place = self.lock();
        if let Place::Learner(_) = *place {
            *place = Place::Gone;
        }
    }

    fn bytes(&self) -> Bytes {
        self.keep();
        let Place::Copying(buffer, event) = std::mem::replace(&mut *self.lock(), Place::Gone) else {
            panic!("a version of the weights was read after the learner had given it up")
        };
        event.inspect(Event::wait);
        Bytes::from_owner(buffer)
    }
}
