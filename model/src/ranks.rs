//! The ranks of one server, as its layers see them. Like libtorch's calls, a collective within a pass panics on an error.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use anyhow::{Result, anyhow};
use tch::{Kind, Tensor};

use crate::device::simulated;
use crate::{Mesh, Rendezvous, Share, runtime};

/// Every rank must make the same calls in the same order.
#[derive(Clone)]
pub struct Ranks(Arc<Mutex<Mesh>>);

fn lost(error: anyhow::Error) -> anyhow::Error {
    anyhow!("lost touch with another rank of this server: {}", error.root_cause())
}

impl Ranks {
    /// Blocks until all ranks have joined.
    pub fn join(rendezvous: Rendezvous) -> Result<Self> {
        Ok(Self(Arc::new(Mutex::new(Mesh::join(rendezvous).map_err(lost)?))))
    }

    pub fn share(&self) -> Share {
        let mesh = self.mesh();
        Share { rank: mesh.rank(), ranks: mesh.size() }
    }

    /// Rank 0's bytes, from host to host.
    pub fn broadcast(&self, bytes: Vec<u8>) -> Result<Vec<u8>> {
        self.mesh().broadcast(bytes).map_err(lost)
    }

    /// The largest of the ranks' numbers, from host to host.
    pub fn max(&self, own: u8) -> Result<u8> {
        self.mesh().max([own.into()]).map(|[most]| most as u8).map_err(lost)
    }

    /// The sum of the ranks' tensors, which may be in place.
    pub(crate) fn sum(&self, own: Tensor) -> Tensor {
        if !runtime::is_deterministic() {
            self.on_device(&own, Mesh::sum_tensor);
            return own;
        }
        // An all-reduce adds in an order that depends on a number's place, and so on the batch.
        let mut all = self.gather(&own).unbind(0).into_iter();
        let first = all.next().expect("there is a rank").to_kind(Kind::Float);
        all.fold(first, |sum, term| sum + term).to_kind(own.kind())
    }

    /// Each rank's tensor, along a new first dimension.
    pub(crate) fn gather(&self, own: &Tensor) -> Tensor {
        let Share { rank, ranks } = self.share();
        let all = Tensor::empty([&[ranks as i64], &own.size()[..]].concat(), (own.kind(), own.device()));
        all.get(rank as i64).copy_(own);
        self.on_device(&all, |mesh, flat| mesh.start_gather_slices(flat).and_then(|()| mesh.wait()));
        all
    }

    /// A graph records it, on a GPU and on the simulated device alike.
    fn on_device(&self, tensor: &Tensor, collective: fn(&mut Mesh, &Tensor) -> Result<()>) {
        let ranks = self.clone();
        let result = simulated::launch(&[&tensor.view(-1)], move |flat| collective(&mut ranks.mesh(), &flat[0]));
        result.unwrap_or_else(|error| panic!("{}", lost(error)));
    }

    fn mesh(&self) -> MutexGuard<'_, Mesh> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
