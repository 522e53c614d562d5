//! Memory for tensors that last as long as a run.

use tch::{Device, Kind, Tensor};

/// A vector of zeros of each length.
///
/// On a CPU they share one allocation. The allocator rounds each one's size up, and huge pages make those gaps take
/// real memory.
pub fn lasting_zeros(lengths: &[i64], options: (Kind, Device)) -> Vec<Tensor> {
    match options {
        (_, Device::Cpu) => Tensor::zeros([lengths.iter().sum::<i64>()], options).split_with_sizes(lengths, 0),
        _ => lengths.iter().map(|length| Tensor::zeros([*length], options)).collect(),
    }
}
