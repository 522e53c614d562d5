//! The network: the libtorch bridge, the decoder and its kernels, model files, and the tokenizer.

mod architecture;
mod bridge;
mod buckets;
mod compat;
mod decoder;
mod export;
mod family;
pub mod hub;
mod layers;
mod linear;
mod lora;
mod ops;
mod packing;
mod published;
mod python;
pub mod runtime;
mod scorer;
mod source;
mod tokenizer;
#[doc(hidden)]
pub mod trace;
mod transfer;
mod weights;

pub use architecture::Architecture;
pub use bridge::{AdamStep, Collective, HostBuffer, HostBuffers, Meeting, Rendezvous, adamw, copy_in, copy_out};
pub use buckets::Buckets;
pub use compat::{Lane, Replay};
pub use decoder::{
    CHUNK_LOGITS, Decoder, Draw, Drawn, FUSED_CHUNK_LOGITS, Feed, Graphs, KvCache, Output, Prefill, Tape,
};
pub use export::export;
pub use lora::Lora;
pub use ops::check::{KernelCheck, check_kernels};
pub use packing::{Continuations, Packed};
pub use published::Published;
pub use runtime::Compute;
pub use scorer::Scorer;
pub use source::{ModelFiles, Source};
pub use tokenizer::{Prompt, Tokenizer};
pub use transfer::{download, upload};
pub use weights::Weights;
