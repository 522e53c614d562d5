//! What a run needs of memory, and the batch, the kernels and the sizes that its devices get.

pub mod layouts;
pub mod memory;
pub mod on_gpus;
pub mod probe;
pub mod ranks;
pub mod shapes;
pub mod sizes;
pub mod tuning;
pub mod workload;
