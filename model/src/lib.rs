//! The network: the libtorch bridge, the decoder and its kernels, and model files.
//!
//! This crate is internal to Stagger, and any of its items may change.

mod architecture;
mod bridge;
mod check;
mod decoder;
mod device;
mod family;
mod files;
mod layers;
mod mesh;
mod ops;
mod python;
mod ranks;
pub mod runtime;
mod sight;
mod weights;

pub use architecture::Architecture;
pub use architecture::share::Share;
pub use bridge::{AdamStep, Meeting, Moments, Rendezvous, adamw};
pub use check::{KernelCheck, Uses, check_kernels};
pub use decoder::{
    CHUNK_IN_WINDOW, CHUNK_LOGITS, CacheShape, Carried, Chunk, Decoder, Draw, Drawing, Drawn, FUSED_CHUNK_LOGITS, Feed,
    Graphs, Keep, KvCache, OutOfMemory, Output, PassMemory, Reach, Recency, Scorer, TableStart, Tape, load_rewards,
};
pub use device::{Arriving, Mark, Peak, copy_in, copy_out, download, lasting_zeros, simulated, upload};
pub use files::export::{Destination, export};
pub use files::source::{ModelFiles, Source};
pub use layers::matrix::WIDENED;
pub use mesh::{Mesh, Partition};
pub use ops::cuda::is_built as has_gpu_kernels;
pub use ops::packing::{Packed, SharedPrompt};
pub use ops::parts::Parts;
pub use ops::{CUT_EVERY, Format, is_batch_invariant};
pub use ranks::Ranks;
pub use runtime::{Compute, trace};
pub use sight::Sight;
pub use weights::buckets::Buckets;
pub use weights::lora::{Frozen, Lora};
pub use weights::publisher::Publisher;
pub use weights::storage::{Keeping, Storage};
pub use weights::versions::{Holder, Wanted};
pub use weights::{Holding, Training, Values, Weights};
