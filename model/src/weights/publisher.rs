//! Versions of the weights, from a learner to a sampler. A version's bytes are its named tensors, end to end.
//!
//! A version of whole weights costs the training thread next to nothing. It starts as a view of the learner's own
//! tensors, which a sampler in the same process copies from. Before they change, it must be [kept](Snapshot::keep) or
//! [given up](Snapshot::give_up). A GPU's weights that are kept go to the host on a thread of their own, beside the next
//! step's passes. That step's update [waits](Publisher::await_copies) for it.

use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use anyhow::Result;
use bytes::Bytes;
use stagger_common::weights::Deferred;
use stagger_common::{Snapshot, Version};
use tch::{Kind, Tensor};

use crate::device::{self, HostBuffer, HostBuffers, Mark};
use crate::{Buckets, Mesh};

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
        Self { weights: weights.clone(), kind, buffers: HostBuffers::new(weights.byte_len(kind)), versions: Vec::new() }
    }

    /// The weights as they are now. Every rank must call this, and only rank 0 gets them. Sharded ones go to its host
    /// at once, a bucket at a time.
    pub fn publish(&mut self, version: Version, mesh: &mut Mesh) -> Result<Option<Snapshot>> {
        let is_head = mesh.rank() == 0;
        if self.weights.is_whole() {
            return Ok(is_head.then(|| self.in_place(version)));
        }
        let places = self.weights.byte_ranges(self.kind);
        let mut buffer = is_head.then(|| self.buffers.take());
        self.weights.gather_each(mesh, |index, bucket| {
            if let Some(buffer) = &mut buffer {
                device::copy_out(&bucket.to_kind(self.kind), &mut buffer.as_mut()[places[index].1.clone()]);
            }
        })?;
        Ok(buffer.map(|buffer| Snapshot::new(version, Bytes::from_owner(buffer))))
    }

    fn in_place(&mut self, version: Version) -> Snapshot {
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

impl Buckets {
    /// Of a version in this type.
    pub fn byte_len(&self, kind: Kind) -> usize {
        self.byte_ranges(kind).last().map_or(0, |(_, range)| range.end)
    }

    /// Takes on a version's values, in place: from the learner's tensors if it is still in those.
    pub fn set(&self, snapshot: &Snapshot) {
        if let Some(InPlace(shared)) = snapshot.source()
            && let Place::Learner(learner) = &*shared.lock()
        {
            return self.unpadded().iter_mut().zip(learner.unpadded()).for_each(|(own, theirs)| own.copy_(&theirs));
        }
        for (bucket, range) in self.byte_ranges(self.compute().kind).into_iter().filter(|(_, range)| !range.is_empty())
        {
            device::copy_in(&bucket, &snapshot.bytes()[range]);
        }
    }

    /// Each bucket, and where it lies in a version. A bucket's tensors move in one copy, which keeps a GPU's bus full.
    fn byte_ranges(&self, kind: Kind) -> Vec<(Tensor, Range<usize>)> {
        let mut end = 0;
        let place = |bucket: Tensor| {
            let start = end;
            end += bucket.numel() * kind.elt_size_in_bytes();
            (bucket, start..end)
        };
        self.unpadded().into_iter().map(place).collect()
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
    fn finish_leaving(&self) {
        let mut place = self.lock();
        *place = match std::mem::replace(&mut *place, Place::Gone) {
            Place::Leaving(weights, mark) => {
                let mut buffer = self.buffers.take();
                mark.then(|| {
                    for (bucket, range) in
                        weights.byte_ranges(self.kind).into_iter().filter(|(_, range)| !range.is_empty())
                    {
                        device::copy_out(&bucket.to_kind(self.kind), &mut buffer.as_mut()[range]);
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
