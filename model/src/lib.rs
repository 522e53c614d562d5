//! The network: the libtorch bridge, the decoder and its kernels, and model files.

mod allocation;
mod architecture;
mod bridge;
mod buckets;
mod compat;
mod config_file;
mod decoder;
mod device;
mod export;
mod family;
mod instructions;
mod layers;
mod linear;
mod lora;
mod ops;
mod packing;
mod peft;
mod published;
mod python;
mod rope;
pub mod runtime;
mod scorer;
mod shards;
mod source;
mod spinning;
mod stored;
#[doc(hidden)]
pub mod trace;
mod weights;

pub use allocation::lasting_zeros;
pub use architecture::Architecture;
pub use bridge::{AdamStep, Collective, Meeting, Rendezvous, adamw};
pub use buckets::Buckets;
pub use compat::*;
pub use decoder::{
    CHUNK_LOGITS, CacheShape, Carried, Decoder, Draw, Drawing, Drawn, FUSED_CHUNK_LOGITS, Feed, Graphs, KvCache,
    OutOfMemory, Output, PassMemory, Prefill, REFEED_TOKENS, Tape,
};
pub use device::{Arriving, HostBuffer, HostBuffers, Mark, Peak, copy_in, copy_out, download, simulated, upload};
pub use export::{export, export_over};
pub use lora::Lora;
pub use ops::check::{KernelCheck, check_kernels};
pub use packing::{Packed, SharedPrompt};
pub use published::Published;
pub use runtime::Compute;
pub use scorer::{Scorer, load_rewards};
pub use source::{ModelFiles, Source};
pub use weights::Weights;
