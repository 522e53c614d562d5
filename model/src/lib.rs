//! The network: the libtorch bridge, the decoder and its kernels, and model files.

mod architecture;
mod bridge;
mod check;
mod compat;
mod decoder;
mod device;
mod family;
mod files;
mod layers;
mod ops;
mod python;
pub mod runtime;
mod weights;

pub use architecture::Architecture;
pub use bridge::{AdamStep, Collective, Meeting, Rendezvous, adamw};
pub use check::{KernelCheck, check_kernels};
pub use compat::*;
pub use decoder::{
    CHUNK_LOGITS, CacheShape, Carried, Decoder, Draw, Drawing, Drawn, FUSED_CHUNK_LOGITS, Feed, Graphs, KvCache,
    OutOfMemory, Output, PassMemory, Prefill, REFEED_TOKENS, Scorer, Tape, load_rewards,
};
pub use device::{
    Arriving, HostBuffer, HostBuffers, Mark, Peak, copy_in, copy_out, download, lasting_zeros, simulated, upload,
};
pub use files::export::{export, export_over};
pub use files::source::{ModelFiles, Source};
pub use ops::packing::{Packed, SharedPrompt};
pub use runtime::{Compute, trace};
pub use weights::Weights;
pub use weights::buckets::Buckets;
pub use weights::lora::Lora;
pub use weights::publisher::Published;
