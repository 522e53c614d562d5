//! The network: the libtorch bridge, the decoder and its kernels, model files, and the tokenizer.

mod architecture;
mod bridge;
mod buckets;
mod decoder;
mod export;
pub mod hub;
mod linear;
mod lora;
mod ops;
mod packing;
pub mod runtime;
mod scorer;
mod source;
mod tokenizer;
mod weights;

pub use architecture::Architecture;
pub use bridge::{AdamStep, Collective, Meeting, Rendezvous, adamw, copy_in, copy_out};
pub use buckets::Buckets;
pub use decoder::{CHUNK_LOGITS, Decoder, Draw, Drawn, KvCache, Lane, Output, Replay, Tape};
pub use export::export;
pub use lora::Lora;
pub use packing::{Continuations, Packed};
pub use runtime::Compute;
pub use scorer::Scorer;
pub use source::{ModelFiles, Source};
pub use tokenizer::{Prompt, Tokenizer};
pub use weights::Weights;
