//! The one owner of parallel work: which rank holds which slice, and the collectives between the ranks. On a rank that
//! is alone each collective does nothing, so there is one code path.
//!
//! The model's tensors go from device to device. Commands and single numbers go from host to host, since a rank may wait
//! long for those, and NCCL waits in a kernel that spins.

use anyhow::{Context, Result};
use stagger_common::config::Shard;
use tch::{Device, Kind, Tensor};

use crate::bridge::{Group, Operation, Rendezvous};

/// What one rank holds. Each flat tensor divides into `size` equal slices, and a rank updates its own.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Partition {
    pub rank: usize,
    pub size: usize,
    /// It does not even keep the other slices of a model's weights and gradients.
    pub shards_weights: bool,
}

impl Partition {
    pub const WHOLE: Self = Self { rank: 0, size: 1, shards_weights: false };

    /// The length of `flat` is a multiple of `size`.
    pub fn own_slice(self, flat: &Tensor) -> Tensor {
        let len = (flat.numel() / self.size) as i64;
        flat.narrow(0, self.rank as i64 * len, len)
    }
}

/// Every rank must make the same calls in the same order.
pub struct Mesh {
    partition: Partition,
    group: Option<Group>,
    /// Tensors of another device than the group's, each with the copy that stands in for it until the next wait.
    staged: Vec<(Tensor, Tensor)>,
}

impl Mesh {
    /// Begins the error of a rank that is not itself at fault.
    pub const LOST: &str = "lost touch with another learner";

    pub fn alone() -> Self {
        Self { partition: Partition::WHOLE, group: None, staged: Vec::new() }
    }

    /// Blocks until all ranks have joined.
    pub fn join(rendezvous: Rendezvous) -> Result<Self> {
        let partition = Partition { rank: rendezvous.rank, size: rendezvous.size, shards_weights: false };
        Ok(Self { partition, group: Some(Group::join(rendezvous)?), staged: Vec::new() })
    }

    /// Decides whether weights are sharded, before any are loaded. `auto` takes a collective to settle, and so this
    /// cannot be part of joining.
    pub fn shard(&mut self, shard: Shard) {
        self.partition.shards_weights = shard == Shard::Parameters && self.size() > 1;
    }

    pub fn partition(&self) -> Partition {
        self.partition
    }

    pub fn rank(&self) -> usize {
        self.partition.rank
    }

    pub fn size(&self) -> usize {
        self.partition.size
    }

    /// Says that every rank has made its last call. Without it, dropping aborts whatever is under way.
    pub fn part(&mut self) {
        self.group.iter_mut().for_each(|group| group.has_parted = true);
    }

    /// Takes [`Self::part`] back, since there are more calls to make.
    pub fn stay(&mut self) {
        self.group.iter_mut().for_each(|group| group.has_parted = false);
    }

    /// Starts to sum `flat` over the ranks. After [`Self::wait`] only this rank's own slice is meaningful.
    pub fn start_sum_slices(&mut self, flat: &Tensor) -> Result<()> {
        self.start(Operation::SumSlices, flat)
    }

    /// Starts to fill each slice of `flat` from the rank that owns it.
    pub fn start_gather_slices(&mut self, flat: &Tensor) -> Result<()> {
        self.start(Operation::GatherSlices, flat)
    }

    pub fn wait(&mut self) -> Result<()> {
        self.group.as_mut().map_or(Ok(()), Group::wait).context(Self::LOST)?;
        self.staged.drain(..).for_each(|(mut tensor, copy)| tensor.copy_(&copy));
        Ok(())
    }

    /// Sums a whole tensor over the ranks, in place.
    pub fn sum_tensor(&mut self, tensor: &Tensor) -> Result<()> {
        self.start(Operation::Sum, tensor)?;
        self.wait()
    }

    pub fn sum<const N: usize>(&mut self, values: [f64; N]) -> Result<[f64; N]> {
        self.reduce(Operation::Sum, values)
    }

    /// Returns once every rank has called this.
    pub fn meet(&mut self) -> Result<()> {
        self.sum([0.0]).map(drop)
    }

    pub fn max<const N: usize>(&mut self, values: [f64; N]) -> Result<[f64; N]> {
        self.reduce(Operation::Max, values)
    }

    /// Rank 0's bytes. What the others pass is ignored.
    pub fn broadcast(&mut self, bytes: Vec<u8>) -> Result<Vec<u8>> {
        let [len] = self.reduce(Operation::Broadcast, [bytes.len() as f64])?;
        if self.group.is_none() || len == 0.0 {
            return Ok(if len == 0.0 { Vec::new() } else { bytes });
        }
        let tensor = match self.rank() {
            0 => Tensor::from_slice(&bytes),
            _ => Tensor::empty([len as i64], (Kind::Uint8, Device::Cpu)),
        };
        self.on_host(Operation::Broadcast, &tensor)?;
        Ok(tensor.try_into()?)
    }

    fn reduce<const N: usize>(&mut self, operation: Operation, mut values: [f64; N]) -> Result<[f64; N]> {
        let tensor = Tensor::from_slice(&values);
        self.on_host(operation, &tensor)?;
        tensor.copy_data(&mut values, N);
        Ok(values)
    }

    fn on_host(&mut self, operation: Operation, tensor: &Tensor) -> Result<()> {
        self.group.as_mut().map_or(Ok(()), |group| group.on_host(operation, tensor)).context(Self::LOST)
    }

    fn start(&mut self, operation: Operation, tensor: &Tensor) -> Result<()> {
        let Some(group) = &mut self.group else { return Ok(()) };
        let local = tensor.to_device(group.device);
        group.start(operation, &local)?;
        if tensor.device() != group.device {
            self.staged.push((tensor.shallow_clone(), local));
        }
        Ok(())
    }
}
